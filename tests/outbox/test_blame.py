"""A failure that follows one row is that row's, whatever its SQLSTATE. One that follows every row is an outage."""

from collections import Counter
from itertools import pairwise

import psycopg
import pytest

from relay.errors import ConfigError, Unavailable
from relay.ops.migrate import carry_out
from relay.outbox.delivery import routes
from relay.outbox.store import settlement
from relay.outbox.store.settlement import Settlement
from tests.outbox.rig import assert_in_outbox_order, delete, holds, ids, insert, insert_many, pending
from tests.support.topics import unique_name
from tests.support.waiting import wait_until

RETRY = "UPDATE relay.outbox_holds SET retry_at = now()"
BAD = "aggregate_id LIKE 'bad-%'"
NO_TRIGGER = "DROP TRIGGER fault ON outbox"


def trigger(action):
    return f"""CREATE FUNCTION fault() RETURNS trigger LANGUAGE plpgsql AS $$
               BEGIN IF OLD.{BAD} THEN {action}; END IF; RETURN coalesce(NEW, OLD); END $$;
               CREATE TRIGGER fault BEFORE UPDATE OR DELETE ON outbox FOR EACH ROW EXECUTE FUNCTION fault()"""


# For each: after_publish, what breaks the rows of the aggregates `bad-*`, and what cures them.
FAULTS = {
    "check": (
        "mark",
        f"ALTER TABLE outbox ADD CONSTRAINT fault CHECK (published_at IS NULL OR NOT {BAD})",
        "ALTER TABLE outbox DROP CONSTRAINT fault",
    ),
    "foreign key": (
        "delete",
        f"""CREATE TABLE notes (id bigint REFERENCES outbox DEFERRABLE INITIALLY DEFERRED);
            INSERT INTO notes SELECT id FROM outbox WHERE {BAD}""",
        "DROP TABLE notes",
    ),
    "policy": (
        "mark",
        f"""ALTER TABLE outbox ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
            CREATE POLICY fault ON outbox USING (true) WITH CHECK (published_at IS NULL OR NOT {BAD})""",
        "ALTER TABLE outbox DISABLE ROW LEVEL SECURITY",
    ),
    "08006": ("mark", trigger("RAISE SQLSTATE '08006'"), NO_TRIGGER),
    "XX000": ("delete", trigger("RAISE SQLSTATE 'XX000'"), NO_TRIGGER),
    "53100, by RAISE": ("mark", trigger("RAISE disk_full"), NO_TRIGGER),
    "skipped": ("delete", trigger("RETURN NULL"), NO_TRIGGER),
    "undone": ("mark", trigger("RETURN OLD"), NO_TRIGGER),
    "hang": ("mark", trigger("PERFORM pg_sleep(60)"), NO_TRIGGER),
    "crash": ("mark", trigger("PERFORM pg_terminate_backend(pg_backend_pid())"), NO_TRIGGER),
}
SLOW_FAULTS = "hang", "crash"


def turn(loop):
    """One step, as the supervisor takes it. Returns whether it failed."""
    try:
        loop.step()
    except (psycopg.Error, Unavailable):
        loop.recover()
        return True
    return False


def turn_until(rig, condition):
    wait_until(lambda: [turn(rig.retrier), turn(rig.worker)] and condition())


def copies(topics, topic):
    return Counter(ids([record])[0] for record in topics.read(topic))


def broken(new_rig, database, topic, fault, bad, good, **outbox):
    after_publish, breaks, _ = FAULTS[fault]
    timeout = 1 if fault == "hang" else 60
    rig = new_rig(database, topic=topic, after_publish=after_publish, timeout=timeout, **outbox)
    patient = rig.settings.database.model_copy(update={"timeout": 60})
    list(carry_out(rig.settings.model_copy(update={"database": patient})))
    insert_many(database, bad, prefix="bad-")
    insert_many(database, good, aggregates=20)
    database.execute(breaks)
    return rig


@pytest.mark.parametrize(
    ("fault", "bad"),
    [
        *((name, 5 if name in SLOW_FAULTS else 25) for name in FAULTS),
        pytest.param("check", 2500, marks=pytest.mark.long),
    ],
)
def test_the_oldest_rows_cannot_be_settled_and_are_parked(new_rig, database, topics, topic, fault, bad):
    rig = broken(new_rig, database, topic, fault, bad, 200, batch_size=1000)
    turn_until(rig, lambda: len(holds(database)) == len(pending(database)) == bad)
    assert set(holds(database).values()) == {"parked"}
    assert database.value(f"SELECT bool_and({BAD}) FROM relay.outbox_holds")
    sent = copies(topics, topic)
    assert max(sent.values()) <= 2

    database.execute(RETRY)
    turn_until(rig, lambda: database.value("SELECT min(attempts) FROM relay.outbox_holds") == 2)
    assert copies(topics, topic) == sent

    database.execute(f"{FAULTS[fault][2]}; {RETRY}")
    turn_until(rig, lambda: not (pending(database) or holds(database)))
    assert len(copies(topics, topic)) == bad + 200
    assert_in_outbox_order(topics.read(topic))


@pytest.mark.parametrize("fault", FAULTS)
def test_no_row_can_be_settled_and_none_is_parked_or_sent_again(
    new_rig, database, topics, topic, fault, monkeypatch
):
    monkeypatch.setattr(settlement, "_DOUBT_LASTS", 0)
    rig = broken(new_rig, database, topic, fault, 60, 0)
    assert all(turn(rig.worker) for _ in range(3 if fault == "hang" else 10))
    assert (holds(database), topics.count(topic)) == ({}, 60)
    database.execute(FAULTS[fault][2])
    rig.publish()
    assert (pending(database), topics.count(topic), rig.health.in_doubt) == ([], 120, False)


@pytest.mark.parametrize("refused", [BAD, "true"])
def test_a_published_row_is_the_control_when_only_bad_rows_wait(rig, database, topics, topic, refused):
    insert_many(database, 3)
    rig.publish()
    history = "SELECT id, published_at FROM outbox WHERE id <= 3 ORDER BY id"
    before = database.execute(history)
    insert_many(database, 25, prefix="bad-")
    database.execute(f"ALTER TABLE outbox ADD CHECK (published_at IS NULL OR NOT {refused}) NOT VALID")
    failures = [turn(rig.worker) for _ in range(5)]
    assert (sum(failures), len(holds(database))) == ((1, 25) if refused == BAD else (5, 0))
    assert (database.execute(history), topics.count(topic)) == (before, 28)


def test_an_outage_does_not_park_an_event_that_waited_for_its_topic(new_rig, database, topics):
    missing = unique_name()
    rig = broken(new_rig, database, missing, "check", 5, 0)
    rig.publish()
    topics.create(missing)
    for _ in range(5):
        wait_until(lambda: turn(rig.retrier))
    assert (list(holds(database).values()), topics.count(missing)) == (["waiting"] * 5, 0)


@pytest.mark.parametrize("stage", ["mark", "delete", "read"])
def test_a_full_disk_parks_no_row_although_others_find_room(new_rig, database, topics, topic, stage):
    no_room = """CREATE OR REPLACE FUNCTION write_to_disk() RETURNS void LANGUAGE plpgsql SECURITY DEFINER
                 AS $$ BEGIN COPY (SELECT 1) TO '/dev/{}'; END $$"""
    database.execute(no_room.format("full"), superuser=True)
    insert_many(database, 25, prefix="bad-")
    insert_many(database, 100)
    if stage == "read":
        rig = unreadable(new_rig, database, topic, "PERFORM write_to_disk()")
    else:
        rig = new_rig(database, topic=topic, after_publish=stage)
        database.execute(trigger("PERFORM write_to_disk()"))
    for _ in range(4):
        with pytest.raises(psycopg.errors.DiskFull):
            wait_until(lambda: rig.worker.step() is None, 10)
        rig.worker.recover()
    assert holds(database) == {}
    database.execute(no_room.format("null"), superuser=True)
    turn_until(rig, lambda: not pending(database))
    assert holds(database) == {}
    assert_in_outbox_order(topics.read(topic))


def test_a_healthy_batch_is_settled_once(rig, database, monkeypatch):
    rig.publish()
    sizes, settle = [], Settlement.settle
    monkeypatch.setattr(Settlement, "settle", lambda s, rows: sizes.append(len(rows)) or settle(s, rows))
    insert_many(database, 100)
    rig.publish()
    assert sizes == [100]


def test_a_batch_shrinks_to_what_a_slow_trigger_allows_and_stays_there(
    new_rig, database, topics, topic, monkeypatch
):
    monkeypatch.setattr(settlement, "_DOUBT_LASTS", 0)
    rig = new_rig(database, topic=topic, timeout=2)
    insert_many(database, 300, prefix="bad-", aggregates=3)
    database.execute(trigger("PERFORM pg_sleep(0.02)"))
    failures = 0
    while pending(database):
        failures += turn(rig.worker)
        assert failures <= 1
    assert (failures, holds(database), topics.count(topic)) == (1, {}, 600)
    assert_in_outbox_order(topics.read(topic))


def unreadable(new_rig, database, topic, action):
    """The payload's cast to text fails for the label `bad`."""
    database.execute(
        f"""CREATE TYPE label AS ENUM ('good', 'bad');
            CREATE FUNCTION render(label) RETURNS text LANGUAGE plpgsql AS $$
            BEGIN IF $1 = 'bad' THEN {action}; END IF; RETURN '1'; END $$;
            ALTER TABLE outbox ALTER payload DROP DEFAULT,
                ALTER payload TYPE label USING CASE WHEN {BAD} THEN 'bad' ELSE 'good' END::label;
            CREATE CAST (label AS text) WITH FUNCTION render"""
    )
    return new_rig(database, topic=topic)


@pytest.mark.parametrize("state", ["XX001", "42501", "57014", "22021"])
def test_rows_that_cannot_be_read_are_parked(new_rig, database, topics, topic, state):
    insert_many(database, 25, prefix="bad-")
    insert_many(database, 100)
    rig = unreadable(new_rig, database, topic, f"RAISE SQLSTATE '{state}'")
    turn_until(rig, lambda: len(holds(database)) == len(pending(database)) == 25)
    assert topics.count(topic) == 100
    database.execute(f"DROP CAST (label AS text); {RETRY}")
    rig.retrier.recover()
    turn_until(rig, lambda: not pending(database))


@pytest.mark.parametrize("state", ["XX001", "22021"])
def test_no_row_can_be_read_and_none_is_parked(new_rig, database, topic, state):
    insert_many(database, 25, prefix="bad-")
    rig = unreadable(new_rig, database, topic, f"RAISE SQLSTATE '{state}'")
    assert all(turn(rig.worker) for _ in range(10))
    assert holds(database) == {}


def test_a_retry_that_ends_its_connection_does_not_block_the_others(rig, database):
    insert_many(database, 1, prefix="bad-", topic="not legal")
    insert_many(database, 100, topic="not legal")
    rig.publish()
    database.execute("UPDATE outbox SET topic = NULL")
    # The holds follow their rows to the default topic, so that the retrier is the one to send them.
    outbox = rig.store
    database.execute(
        f"UPDATE relay.outbox_holds SET hold = {outbox.mapping.hold.as_string()} FROM outbox o WHERE o.id = head"
    )
    database.execute(f"{trigger('PERFORM pg_terminate_backend(pg_backend_pid())')}; {RETRY}")
    wait_until(lambda: [turn(rig.retrier)] and len(pending(database)) == 1)
    assert database.execute("SELECT aggregate_id, state FROM relay.outbox_holds") == [("bad-0", "parked")]


def test_retries_that_all_end_their_connection_use_no_attempt(rig, database, topics, topic):
    insert_many(database, 10, prefix="bad-")
    insert_many(database, 10)
    database.execute(FAULTS["check"][1])
    turn_until(rig, lambda: len(holds(database)) == len(pending(database)) == 10)
    sent = topics.count(topic)
    crash = trigger("PERFORM pg_terminate_backend(pg_backend_pid())").replace(f"OLD.{BAD}", "true")
    database.execute(f"{FAULTS['check'][2]}; {crash}")
    for _ in range(3):
        database.execute(RETRY)
        assert turn(rig.retrier)
    assert (database.column("SELECT attempts FROM relay.outbox_holds"), topics.count(topic)) == (
        [1] * 10,
        sent,
    )
    database.execute(NO_TRIGGER)
    turn_until(rig, lambda: not (pending(database) or holds(database)))


@pytest.mark.parametrize(
    ("fault", "outage"),
    [
        ("check", "REVOKE UPDATE ON outbox FROM CURRENT_USER"),
        ("check", "ALTER TABLE outbox ADD CONSTRAINT all_rows CHECK (published_at IS NULL) NOT VALID"),
        ("XX000", "REVOKE DELETE ON outbox FROM CURRENT_USER"),
    ],
)
def test_an_outage_uses_no_attempt_when_only_parked_rows_are_left(new_rig, database, topic, fault, outage):
    rig = broken(new_rig, database, topic, fault, 1, 10)
    turn_until(rig, lambda: len(holds(database)) == len(pending(database)) == 1)
    attempts = "SELECT attempts FROM relay.outbox_holds"
    database.execute(RETRY)
    turn_until(rig, lambda: database.value(attempts) == 2)  # the retrier is connected and knows the topic
    database.execute(f"{outage}; {RETRY}")
    with pytest.raises((psycopg.Error, ConfigError)):
        rig.retrier.step()
    assert database.value(attempts) == 2


def test_a_probe_takes_turns_among_the_holds_of_one_lane(new_rig, database, monkeypatch):
    monkeypatch.setattr("relay.outbox.retrier.LONGEST_BACKOFF", 0)
    rig = new_rig(database, topic=unique_name())
    insert_many(database, 300)
    lane = rig.store.mapping.lane.as_string()
    database.execute(f"DELETE FROM outbox o WHERE {lane} <> 0")
    rig.publish()
    tried, try_heads = [], rig.retrier._try_heads
    monkeypatch.setattr(rig.retrier, "_try_heads", lambda *a, **k: tried.append(a[1]) or try_heads(*a, **k))
    rig.run_until(lambda: len(tried) >= 6)
    assert all(earlier != later for earlier, later in pairwise(tried))
    assert set(holds(database).values()) == {"waiting"}


def test_a_probe_moves_on_from_a_hold_that_cannot_be_tried(new_rig, database, topics):
    missing = unique_name()
    rig = new_rig(database, topic=missing)
    insert_many(database, 50)
    rig.publish()
    frozen = database.connect()
    frozen.execute(
        "SELECT FROM relay.lanes WHERE lane = (SELECT min(lane) FROM relay.outbox_holds) FOR UPDATE"
    )
    topics.create(missing)
    rig.run_until(lambda: not holds(database))
    assert topics.count(missing) > 40


def test_a_quiet_topic_that_is_created_again_with_fewer_partitions_moves_no_key(
    rig, database, topics, topic, monkeypatch
):
    monkeypatch.setattr(routes, "_QUIET", 0.01)
    insert_many(database, 50)
    rig.publish()
    delete(topics, topic)
    topics.create(topic, partitions=2)
    rig.routes._next_confirmation = 0
    for _ in range(2):
        insert_many(database, 50)
        rig.run_until(lambda: not pending(database))
    assert len({(record.key, record.partition) for record in topics.read(topic)}) == 50


def test_a_busy_topic_is_not_described_again(rig, database, monkeypatch):
    monkeypatch.setattr(routes, "_QUIET", 60)
    insert(database, "A", "a1")
    rig.publish()
    monkeypatch.setattr(rig.routes.cluster, "ask", lambda _: pytest.fail("A worker asked Kafka"))
    insert(database, "A", "a2")
    assert rig.publish() == 1
