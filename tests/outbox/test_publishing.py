"""What leaves, in what form and order, and how the command ends."""

import contextlib
import random
import subprocess
import time
from pathlib import Path
from threading import Event

import psycopg
import pytest

from relay.errors import Unavailable
from relay.outbox.batch import Row
from relay.outbox.delivery import Delivery
from relay.outbox.delivery.encoder import Record
from relay.outbox.delivery.producer import UNCONFIRMED, RoundProducer
from relay.sandbox import Kafka, free_port
from tests.outbox.rig import INSERT, assert_in_outbox_order, holds, ids, insert, insert_many, pending
from tests.support.checker import check_topic
from tests.support.topics import unique_name
from tests.support.waiting import wait_until
from tests.support.writers import Writers

# The holder of a lane, between reading its rows and marking them.
MID_BATCH = """
SELECT count(*) FROM pg_stat_activity
WHERE datname = current_database() AND application_name = %s AND backend_xid IS NOT NULL
"""


@pytest.fixture
def before_sending(monkeypatch):
    """Runs a function once, after a batch is read and before it is produced."""
    send, actions = RoundProducer.send, []

    def interrupted(*arguments, **options):
        while actions:
            actions.pop()()
        return send(*arguments, **options)

    monkeypatch.setattr(RoundProducer, "send", interrupted)
    return actions.append


def test_three_publishers_killed_over_and_over_lose_and_reorder_nothing(relay, database, topics):
    topic = topics.create(partitions=6)
    options = {"database": database, "settings": {"outbox": {"topic": topic, "batch_size": 40}}}
    publishers = [relay.start("publish", env={"PGAPPNAME": f"publisher-{n}"}, **options) for n in range(3)]
    watch = database.connect(autocommit=True)
    with Writers(database, aggregates=50, pause=0.01) as writers:
        for victim in (0, 1, 2, 0, 1, 2):
            name = f"publisher-{victim}"
            wait_until(lambda: publishers[victim].metric("relay_outbox_published_total"), interval=0.2)  # noqa: B023
            wait_until(lambda: watch.execute(MID_BATCH, [name]).fetchone()[0], interval=0.003)  # noqa: B023
            publishers[victim].kill()
            publishers[victim] = relay.start("publish", env={"PGAPPNAME": name}, **options)
    wait_until(lambda: not pending(database))
    assert writers.rolled_back
    check_topic(writers.committed(), topics.read(topic)).assert_clean()


def test_a_late_commit_with_a_lower_id_leaves_and_a_rollback_never_does(rig, database, topics, topic):
    late, undone = database.connect(), database.connect()
    insert(late, "A", "late")
    insert(undone, "B", "undone")
    insert_many(database, 100)
    rig.publish()
    assert topics.count(topic) == 100
    late.commit()
    undone.rollback()
    rig.publish()
    published = ids(topics.read(topic))
    assert (len(published), "late" in published, "undone" in published) == (101, True, False)


def test_keys_land_where_the_java_client_puts_them(new_rig, database, topics, tmp_path):
    topic, chance = topics.create(partitions=13), random.Random(0)
    keys = {"", " ", "é", "注文-1", "🙂", "a" * 1024, *(f"order-{n}" for n in range(100))}
    keys |= {"".join(chance.choices("aZ9-ßж語🙂\x7f\x80", k=chance.randint(1, 12))) for _ in range(400)}
    with database.connect() as conn:
        conn.cursor().executemany(INSERT, [(key, str(n), "1", None) for n, key in enumerate(keys)])
    new_rig(database, topic=topic).publish()

    records = topics.read(topic)
    assert {record.key for record in records} == {key.encode() for key in keys}
    (tmp_path / "keys").write_text("".join(f"{record.key.hex()}\n" for record in records))
    with contextlib.closing(Kafka()) as unstarted:
        command = unstarted.java(
            str(Path(__file__).with_name("JavaPartitions.java")), tmp_path / "keys", "13"
        )
        java = subprocess.run(command, capture_output=True, text=True)
    assert [record.partition for record in records] == list(map(int, java.stdout.split())), java.stderr


def test_the_wire_format(rig, database, topics, topic):
    own_topic = topics.create()
    started = time.time()
    database.execute(
        """INSERT INTO outbox
               (id, aggregate_type, aggregate_id, event_type, event_id, payload, created_at, headers, topic)
           VALUES (7, 'Order', 'é', 'Paid', 'e1', '{"b": 1.10, "a": 12345678901234567890123}',
                   '2001-02-03 04:05:06.789+02', '{"traceparent": "t", "sequence": "0", "none": null}', NULL),
                  (8, 'Order', 'é', 'Gone', 'e2', NULL, now(), NULL, %s)""",
        [own_topic],
    )
    rig.publish()
    [record], [tombstone] = topics.read(topic), topics.read(own_topic)
    assert (record.key, record.value) == ("é".encode(), b'{"a": 12345678901234567890123, "b": 1.10}')
    assert record.headers == [
        ("id", b"e1"),
        ("eventType", b"Paid"),
        ("aggregateType", b"Order"),
        ("sequence", b"7"),
        ("occurredAt", b"2001-02-03T02:05:06.789000Z"),
        ("none", None),
        ("traceparent", b"t"),
    ]
    assert started - 1 < record.timestamp / 1000 <= time.time()
    assert (tombstone.key, tombstone.value) == ("é".encode(), None)


@pytest.mark.parametrize("after_publish", ["mark", "delete"])
def test_only_acknowledged_rows_are_settled(new_rig, database, topics, before_sending, after_publish):
    topic = topics.create(config={"max.message.bytes": 20_000})
    insert(database, "A", "sent")
    insert(database, "B", "refused", size=60_000)
    before_sending(lambda: insert(database, "A", "newer"))
    new_rig(database, topic=topic, after_publish=after_publish).step()
    assert pending(database) == ["refused", "newer"]
    assert database.value("SELECT count(*) FROM outbox") == (3 if after_publish == "mark" else 2)
    assert ids(topics.read(topic)) == ["sent"]


@pytest.mark.parametrize(
    ("size", "limits", "most_rows"),
    [
        (10, {"batch_size": 64}, 64),
        (1500, {"batch_bytes": 100_000}, 66),
        (30_000, {"batch_bytes": 100_000}, 4),
    ],
)
def test_batches_are_bounded_in_rows_and_bytes(
    new_rig, database, topics, topic, monkeypatch, size, limits, most_rows
):
    sizes, send = [], Delivery.send
    monkeypatch.setattr(
        Delivery, "send", lambda s, batch, *a: sizes.append(len(batch.rows)) or send(s, batch, *a)
    )
    for _ in range(2):
        insert_many(database, 2 * most_rows, aggregates=3, size=size)
        insert_many(database, 2 * most_rows, aggregates=3, size=size - 1)
    new_rig(database, topic=topic, **limits).publish()
    assert most_rows / 2 < max(sizes) <= most_rows
    records = topics.read(topic)
    assert len(records) == 8 * most_rows
    assert_in_outbox_order(records)


def test_small_rows_never_pass_a_large_one_that_did_not_fit_the_batch(new_rig, database, topics, topic):
    for size in (10, 90_000, 10, 90_000, 90_000, 10):
        insert_many(database, 4, aggregates=2, size=size)
    new_rig(database, topic=topic, batch_bytes=100_000).publish()
    records = topics.read(topic)
    assert len(records) == 24
    assert_in_outbox_order(records)


RECORD = Record(b"{}", b"A", {"id": b"1"}, 100, Row(1, b""))


def test_a_round_that_cannot_be_queued_whole_is_not_sent_at_all(rig, topics, topic):
    producer = RoundProducer(rig.settings, Event())
    assert producer.warm_up(topic, rig.routes.refresh([topic])[topic])
    assert producer.send({(topic, 0): [RECORD]}, 30) == {}
    errors = producer.send({(topic, 0): [RECORD] * 3, (topic, 99): [RECORD]}, 30)
    assert errors.keys() == {(topic, 0), (topic, 99)}
    assert producer.send({(topic, 0): [RECORD]}, 30) == {}
    assert topics.count(topic) == 2


def test_a_round_that_costs_the_client_is_the_last_even_if_it_was_stored(rig, topic, monkeypatch):
    flush = RoundProducer._flush
    monkeypatch.setattr(RoundProducer, "_flush", lambda *arguments: flush(*arguments) or UNCONFIRMED)
    producer = RoundProducer(rig.settings, Event())
    assert producer.send({(topic, 0): [RECORD]}, 30) == {(topic, 0): UNCONFIRMED}


def test_the_application_does_not_wait_for_a_batch_in_flight(rig, database, topics, topic, before_sending):
    insert(database, "A", "a1")
    undone = database.connect()
    undone.execute("SELECT FROM outbox FOR UPDATE")  # makes the publisher check the row's lock
    undone.rollback()

    def write():
        with database.connect(options="-c lock_timeout=200") as conn:
            conn.execute(INSERT + "ON CONFLICT (event_id) DO NOTHING", ["A", "a1", "1", None])
            conn.execute("SELECT FROM outbox FOR UPDATE")
            conn.execute("SELECT relay.emit('order', 'A', 'Changed', '1', event_id => 'a2')")

    before_sending(write)
    rig.publish()
    assert ids(topics.read(topic)) == ["a1", "a2"]


@pytest.mark.parametrize("change", ["UPDATE outbox SET headers = '{}'", "DELETE FROM outbox"])
def test_a_row_that_changes_in_flight_is_no_outage(rig, database, topics, topic, before_sending, change):
    insert(database, "A", "a1")
    before_sending(lambda: database.execute(change))
    rig.publish()
    assert (pending(database), ids(topics.read(topic))) == ([], ["a1"])


@pytest.mark.parametrize("returned", ["NULL", "OLD"])
def test_a_mark_that_a_trigger_undoes_is_an_outage_and_no_endless_repeat(
    rig, database, topics, topic, returned
):
    database.execute(
        f"""CREATE FUNCTION keep() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN {returned}; END';
            CREATE TRIGGER keep BEFORE UPDATE ON outbox FOR EACH ROW EXECUTE FUNCTION keep()"""
    )
    insert(database, "A", "a1")
    for _ in range(5):
        with pytest.raises(Unavailable, match="trigger"):
            rig.step()
        rig.worker.recover()
    # Sent once, before the mark was known to fail.
    assert (topics.count(topic), pending(database), holds(database)) == (1, ["a1"], {})

    database.execute("DROP TRIGGER keep ON outbox")
    rig.publish()
    assert (topics.count(topic), pending(database)) == (2, [])


def test_a_locked_row_is_never_stepped_over_and_others_go_on(rig, database, topics, topic):
    for name in ("a1", "a2", "a3"):
        insert(database, "A", name)
    insert_many(database, 200)
    locker = database.connect()
    locker.execute("SELECT FROM outbox WHERE event_id = 'a2' FOR UPDATE")
    rig.publish()
    rig.retrier.step()
    assert (pending(database), holds(database), topics.count(topic)) == (["a2", "a3"], {"a2": "locked"}, 201)
    locker.commit()
    rig.run_until(lambda: not pending(database))
    assert [r.header("id") for r in topics.read(topic) if r.key == b"A"] == ["a1", "a2", "a3"]


def test_a_row_locked_in_flight_repeats_its_batch_once(rig, database, topics, topic, before_sending):
    insert(database, "A", "a1")
    insert(database, "B", "b1")
    locker = database.connect()
    before_sending(lambda: locker.execute("SELECT FROM outbox WHERE event_id = 'a1' FOR UPDATE"))
    with pytest.raises(psycopg.errors.LockNotAvailable):
        rig.step()
    rig.worker.recover()
    rig.publish()
    assert (pending(database), topics.count(topic)) == (["a1"], 3)


def test_sigterm_in_a_backlog_settles_what_was_sent(relay, database, topics, topic):
    insert_many(database, 10_000, aggregates=50)
    settings = {"outbox": {"topic": topic, "batch_size": 8}}
    publisher = relay.start("publish", database=database, settings=settings)
    wait_until(lambda: topics.count(topic))
    assert publisher.stop() == 0
    assert 0 < topics.count(topic) == 10_000 - len(pending(database)) < 10_000
    assert holds(database) == {}


def test_a_drain_that_times_out_exits_1_and_blames_nothing(relay, database, topic):
    insert(database, "A", "a1", topic=topic)
    nowhere = {"kafka": {"brokers": f"127.0.0.1:{free_port()}"}}
    failed = relay.run("publish", "--drain", "--timeout", "1s", database=database, settings=nowhere, expect=1)
    assert "Not drained after 1 s" in failed.stderr
    assert (pending(database), holds(database)) == (["a1"], {})


def test_a_drain_exits_3_while_events_wait_and_0_once_they_can_leave(relay, database, topics, topic):
    missing = unique_name()
    insert(database, "A", "waits", topic=missing)
    insert(database, "A", "leaves", topic=topic)
    drain = relay.run("publish", "--drain", database=database, expect=3)
    assert f"{missing} does not exist" in drain.logs("needs_attention")[0]["what"]
    assert pending(database) == ["waits"]
    topics.create(missing)
    relay.run("publish", "--drain", "--timeout", "100s", database=database)
    assert ids(topics.read(missing)) == ["waits"]
