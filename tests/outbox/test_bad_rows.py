"""A row or a topic that Kafka will not take holds back only its own aggregate."""

import psycopg
import pytest

from relay.config import limits
from tests.outbox.rig import assert_in_outbox_order, delete, holds, ids, insert, insert_many, pending
from tests.support.topics import unique_name
from tests.support.waiting import wait_until
from tests.support.writers import COMMON_OUTBOX

RETRY = "UPDATE relay.outbox_holds SET retry_at = now()"


@pytest.mark.parametrize("partitions", [1, 3])
def test_an_event_too_large_for_its_topic_holds_only_its_aggregate(new_rig, database, topics, partitions):
    topic = topics.create(partitions=partitions, config={"max.message.bytes": 20_000})
    for name, size in (("a1", 60_000), ("a2", 10), ("a3", 10)):
        insert(database, "A", name, size=size)
    insert_many(database, 300, aggregates=30, size=1000)
    rig = new_rig(database, topic=topic)
    rig.publish()
    assert (pending(database), holds(database), topics.count(topic)) == (
        ["a1", "a2", "a3"],
        {"a1": "parked"},
        300,
    )

    database.execute("UPDATE outbox SET payload = '1' WHERE event_id = 'a1'")
    rig.publish()
    assert topics.count(topic) == 300
    database.execute(RETRY)
    rig.run_until(lambda: not pending(database))
    records = topics.read(topic)
    assert (len(records), ids(records, "A"), holds(database)) == (303, ["a1", "a2", "a3"], {})
    assert_in_outbox_order(records)


def test_a_refusal_after_earlier_writes_is_not_overtaken_either(new_rig, database, topics):
    topic = topics.create(partitions=1, config={"max.message.bytes": 20_000})
    rig = new_rig(database, topic=topic)
    insert_many(database, 500, aggregates=1, size=1000)
    rig.publish()
    for name, size in (("a1", 10), ("a2", 1_500_000), ("a3", 10)):
        insert(database, "A", name, size=size)
    rig.publish()
    assert (pending(database), topics.count(topic)) == (["a2", "a3"], 501)


def test_a_parked_event_is_retried_up_to_the_limit(new_rig, database, topics):
    topic = topics.create(config={"max.message.bytes": 20_000})
    rig = new_rig(database, topic=topic, retry={"attempts": 3, "backoff": "10ms"})
    insert(database, "A", "a1", size=60_000)
    rig.run_until(lambda: database.value("SELECT retry_at IS NULL FROM relay.outbox_holds"))
    assert database.value("SELECT attempts FROM relay.outbox_holds") == 3


def test_an_event_above_a_round_goes_alone_and_one_above_the_limit_is_parked(new_rig, database, topics):
    topic = topics.create(partitions=1, config={"max.message.bytes": 5_000_000})
    for name, size in (("a1", 10), ("a2", 3_000_000), ("a3", 10), ("a4", limits.EVENT_BYTES), ("a5", 10)):
        insert(database, "A", name, size=size)
    new_rig(database, topic=topic).publish()
    assert (ids(topics.read(topic)), holds(database)) == (["a1", "a2", "a3"], {"a4": "parked"})


def test_a_record_that_the_broker_calls_invalid_is_found_among_its_neighbours(new_rig, database, topics):
    topic = topics.create(partitions=1, config={"cleanup.policy": "compact"})
    database.execute("ALTER TABLE outbox ALTER aggregate_id DROP NOT NULL")
    insert_many(database, 100)
    insert(database, None, "keyless")
    insert_many(database, 100)
    new_rig(database, topic=topic).publish()
    assert (pending(database), holds(database), topics.count(topic)) == (
        ["keyless"],
        {"keyless": "parked"},
        200,
    )


def test_missing_and_illegal_topics_among_healthy_traffic(relay, database, topics, topic):
    missing = topic + "s"
    for name in ("m1", "m2"):
        insert(database, "A", name, topic=missing)
    for number, illegal in enumerate(("no spaces", "é", "..", "x" * 5000)):
        insert(database, "A", f"illegal-{number}", topic=illegal)
    insert(database, "A", "a1", topic=topic)
    publisher = relay.start("publish", database=database)
    warning = publisher.wait_for_log("waiting", topic=missing)
    assert f"Did you mean {topic}?" in warning["fix"]
    assert f"--create --topic {missing}" in warning["fix"]
    insert(database, "A", "a2", topic=topic)
    wait_until(lambda: topics.count(topic) == 2)
    assert holds(database) == {"m1": "waiting"} | {f"illegal-{number}": "parked" for number in range(4)}
    assert publisher.metric("relay_outbox_waiting_destinations") == 1

    topics.create(missing)
    publisher.wait_for_log("waiting_over", topic=missing)
    wait_until(lambda: len(pending(database)) == 4)
    assert ids(topics.read(missing)) == ["m1", "m2"]
    assert len(publisher.logs("waiting", level="warning")) == 1


def test_rows_for_a_missing_topic_cost_later_batches_nothing(new_rig, database, topics, topic, monkeypatch):
    rig, missing = new_rig(database, topic=topic, batch_size=100), unique_name()
    insert_many(database, 1000, aggregates=50, topic=missing)
    insert(database, "A", "a1")
    rig.publish()
    with monkeypatch.context() as patch:
        patch.setattr("relay.outbox.delivery.routes._QUIET", 600)
        patch.setattr(rig.routes.cluster, "ask", lambda _: pytest.fail("A worker asked Kafka again"))
        insert(database, "new", "m", topic=missing)
        insert(database, "A", "a2")
        assert rig.publish() == 1
    assert topics.count(topic) == 2

    monkeypatch.setattr("relay.outbox.retrier._RELEASED_AT_ONCE", 20)
    topics.create(missing)
    rig.run_until(lambda: not pending(database))
    records = topics.read(missing)
    assert len(records) == 1001
    assert_in_outbox_order(records)


def test_a_running_publisher_carries_on_when_its_topic_is_deleted_and_created_again(
    relay, database, topics, topic
):
    publisher = relay.start(
        "publish", database=database, settings={"outbox": {"topic": topic, "produce_timeout": 2}}
    )
    insert_many(database, 50)
    wait_until(lambda: not pending(database))
    delete(topics, topic)
    insert_many(database, 50, aggregates=10)
    publisher.wait_for(lambda: holds(database))
    topics.create(topic, partitions=2)
    insert_many(database, 50, aggregates=10)
    publisher.wait_for(lambda: not pending(database))
    records = topics.read(topic)
    assert len(ids(records)) == 100
    assert_in_outbox_order(records)
    assert not publisher.logs("parked")


def test_one_odd_value_affects_its_own_row_alone(rig, database, topics, topic):
    sendable = {
        "infinite": "created_at = 'infinity'",
        "ancient": "created_at = '4000-01-01 BC'",
        "distant": "created_at = '200000-01-01'",
        "deep": "payload = (repeat('[', 3000) || repeat(']', 3000))::jsonb",
        "wide": "payload = '1e100000'",
        "lowest": "id = -9223372036854775807",
        "untyped": "event_type = '', aggregate_type = ''",
        "null headers": "headers = 'null'",
    }
    unsendable = {
        "listed headers": "headers = '[1]'",
        "huge headers": "headers = jsonb_build_object('h', repeat('x', 300000))",
        "long key": "aggregate_id = repeat('k', 100000)",
        "": "event_type = 'without an id'",
    }
    for name, change in (sendable | unsendable).items():
        insert(database, name, name)
        database.execute(f"UPDATE outbox SET {change} WHERE event_id = %s", [name])
    insert_many(database, 50)
    rig.publish()
    assert holds(database) == dict.fromkeys(unsendable, "parked")
    assert (set(pending(database)), topics.count(topic)) == (set(unsendable), 50 + len(sendable))


def test_a_parked_row_without_an_order_value_does_not_stop_a_reconnection(
    relay, new_rig, empty_database, topic
):
    database = empty_database
    database.execute(COMMON_OUTBOX.replace("PRIMARY KEY,", ", topic text,"))
    database.execute("ALTER TABLE outbox ALTER id DROP NOT NULL")
    relay.run("migrate", database=database)
    rig = new_rig(database, topic=topic)
    rig.publish()
    insert(database, "A", "unordered")
    database.execute("UPDATE outbox SET id = NULL")
    rig.publish()
    rig.worker.recover()
    insert(database, "B", "b1")
    rig.publish()
    assert (pending(database), holds(database)) == (["unordered"], {"unordered": "parked"})


def test_a_row_that_the_server_cannot_send_is_parked(
    relay, new_rig, empty_database, postgres_url, topics, topic
):
    database = empty_database
    with psycopg.connect(postgres_url, autocommit=True) as conn:
        conn.execute(f"DROP DATABASE {database.name}")
        conn.execute(
            f"CREATE DATABASE {database.name} OWNER {database.name} ENCODING WIN1252 LOCALE 'C' TEMPLATE template0"
        )
    relay.run("migrate", database=database)
    insert_many(database, 300, aggregates=40)
    for name in ("a1", "a2", "a3", "b1", "c1"):
        insert(database, name[0].upper(), name)
    insert_many(database, 300, aggregates=40)
    # This encoding stores the byte, and gives it no character.
    database.execute(
        r"UPDATE outbox SET payload = to_jsonb(convert_from('\x81', 'WIN1252')) WHERE event_id IN ('a2', 'b1')"
    )
    rig = new_rig(database, topic=topic)
    rig.publish()
    assert (pending(database), holds(database)) == (["a2", "a3", "b1"], {"a2": "parked", "b1": "parked"})

    database.execute(f"UPDATE outbox SET payload = '1' WHERE event_id = 'a2'; {RETRY}")
    rig.run_until(lambda: pending(database) == ["b1"])
    assert database.value("SELECT attempts FROM relay.outbox_holds") == 2
    records = topics.read(topic)
    assert (len(records), ids(records, "A")) == (604, ["a1", "a2", "a3"])
    assert_in_outbox_order(records)
