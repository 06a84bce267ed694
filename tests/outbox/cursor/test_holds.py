"""Parked and waiting aggregates behind a cursor, and the operator's commands on them."""

import pytest

from tests.outbox.cursor.scene import OVERSIZED
from tests.outbox.rig import assert_in_outbox_order, holds, ids, insert, insert_many
from tests.outbox.test_blame import turn, unreadable
from tests.support.topics import unique_name
from tests.support.waiting import wait_until


@pytest.fixture
def parked(scene):
    """a2 is too large, and holds a3 and a4."""
    for id, size in (("a1", 0), ("a2", OVERSIZED), ("b1", 0), ("a3", 0)):
        insert(scene.database, id[0].upper(), id, size=size)
    scene.publish()
    insert(scene.database, "A", "a4")
    insert(scene.database, "B", "b2")
    assert sorted(scene.publish()) == ["a1", "b1", "b2"]
    assert holds(scene.database) == {"a2": "parked"}
    return scene


def finish(scene):
    scene.rig.run_until(lambda: not holds(scene.database))
    scene.publish()
    assert scene.rig.store.backlog().events == 0
    assert scene.repeats() == []
    return scene.sent("A")


def test_every_command_sees_the_parked_and_held_rows(parked):
    insert(parked.database, "A", "a5")  # which the cursor has yet to pass
    listed = {entry["event_id"]: entry["state"] for entry in parked.json("parked", "list")}
    assert listed == {"a2": "parked", "a3": "held", "a4": "held", "a5": "held"}
    status = parked.json("status", expect=3)
    assert [status["outbox"][name] for name in ("backlog", "parked", "held", "oldest_ready_age")] == [
        4,
        1,
        2,
        None,
    ]
    traced = {
        event["event_id"]: event["outbox"]["state"] for event in parked.json("trace", "A", expect=3)["events"]
    }
    assert traced == {"a1": "published", "a2": "parked", "a3": "held", "a4": "held", "a5": "held"}
    parked.run("publish", "--drain", expect=3)


def test_a_corrected_row_leaves_before_those_that_it_held(parked, tmp_path):
    (tmp_path / "fixed.json").write_text("1")
    parked.run("parked", "retry", "a2", "--payload", tmp_path / "fixed.json")
    insert(parked.database, "A", "a5")
    assert finish(parked) == ["a1", "a2", "a3", "a4", "a5"]


def test_a_discarded_row_stays_in_the_table_and_is_never_sent_or_missed(parked):
    insert(parked.database, "A", "a5")
    insert(parked.database, "A", "a6")
    parked.run("parked", "discard", "a2", "a5", "--execute")
    assert finish(parked) == ["a1", "a3", "a4", "a6"]
    assert parked.database.value("SELECT count(*) FROM outbox") == 8
    parked.run("verify")
    [event] = parked.json("trace", "a2")["events"]
    assert event["outbox"]["state"] == "discarded"
    parked.run("replay", "--aggregate", "A", "--execute")
    parked.publish()
    assert sorted(parked.repeats()) == ["a1", "a3", "a4", "a6"]


@pytest.mark.parametrize(
    "by_hand", ["DELETE FROM outbox WHERE event_id = 'a2'", "DELETE FROM relay.outbox_holds"]
)
def test_a_hold_that_is_ended_in_sql_loses_no_row(parked, by_hand):
    parked.database.execute(f"UPDATE outbox SET payload = '1'; {by_hand}")
    insert(parked.database, "A", "a5")
    parked.tidy()
    assert finish(parked) == ["a1", *["a2"] * ("holds" in by_hand), "a3", "a4", "a5"]


def test_a_release_of_many_batches_keeps_new_rows_behind_it(new_scene, database, topics):
    scene, missing = new_scene(database, batch_size=20), unique_name()
    insert_many(database, 200, aggregates=3, topic=missing)
    insert_many(database, 50, prefix="other-")
    assert len(scene.publish()) == 50
    assert set(holds(database).values()) == {"waiting"}

    topics.create(missing)

    def released():
        scene.rig.retrier.step()
        return not holds(database)

    wait_until(released)
    for _ in range(15):
        insert_many(database, 3, topic=missing)
        scene.rig.step()
    scene.rig.publish()
    records = topics.read(missing)
    assert len(ids(records)) == len(records) == 245
    assert_in_outbox_order(records)
    assert database.value(
        "SELECT NOT has_held_rows AND NOT EXISTS (TABLE relay.held_rows) FROM relay.cursors"
    )


@pytest.mark.parametrize("good", [15, 0])
def test_a_row_that_cannot_be_read_is_parked_if_others_can(new_scene, new_rig, database, topic, good):
    insert_many(database, good)
    insert_many(database, 3, prefix="bad-")
    insert_many(database, good)
    unreadable(new_rig, database, topic, "RAISE SQLSTATE 'XX001'")
    scene = new_scene(database, batch_size=10)
    failures = [turn(scene.rig.worker) for _ in range(40)]
    assert (len(holds(database)), all(failures)) == ((3, False) if good else (0, True))
    assert (len(scene.sent()), scene.repeats()) == (2 * good, [])


def test_replayed_rows_leave_in_order_before_newer_ones(scene):
    insert_many(scene.database, 30, aggregates=2)
    first = scene.publish()
    scene.run("replay", "--aggregate", "many-0", "--execute")
    insert(scene.database, "many-0", "newer")
    scene.publish()
    own = [record.header("id") for record in scene.topics.read(scene.topic) if record.key == b"many-0"]
    assert own == [*own[:15], *own[:15], "newer"]
    assert len(first) == 30


def test_a_repartition_moves_the_pin_under_a_running_publisher(scene):
    publisher = scene.start()
    insert_many(scene.database, 100, aggregates=20)
    publisher.wait_for(lambda: scene.topics.count(scene.topic) == 100)
    scene.run("topic", "repartition", scene.topic, "--to", 12, "--execute")
    insert_many(scene.database, 100)
    publisher.wait_for(lambda: scene.topics.count(scene.topic) == 200)
    assert max(record.partition for record in scene.topics.read(scene.topic)) > 6


def test_a_parked_rows_retries_are_counted_and_come_to_an_end(new_scene, database):
    scene = new_scene(database, retry={"attempts": 3, "backoff": "10ms"})
    insert(database, "A", "a1", size=OVERSIZED)
    scene.publish()
    since = database.value("SELECT since FROM relay.outbox_holds")
    state = "SELECT attempts, retry_at, since FROM relay.outbox_holds"
    scene.rig.run_until(lambda: database.execute(state) == [(3, None, since)])


def test_a_row_that_is_read_ahead_stays_behind_a_held_row_of_the_batch_in_hand(
    new_scene, database, monkeypatch
):
    scene = new_scene(database, batch_size=2)
    insert(database, "A", "a1", size=OVERSIZED)
    scene.publish()
    for id in ("a2", "b1", "a3", "b2"):
        insert(database, id[0].upper(), id)
    database.execute("UPDATE outbox SET payload = '1'; UPDATE relay.outbox_holds SET retry_at = now()")

    def retry_meanwhile(_batch):
        monkeypatch.undo()
        wait_until(lambda: [scene.rig.retrier.step()] and not holds(database))

    monkeypatch.setattr(scene.rig.store, "screen", retry_meanwhile)
    scene.publish()
    assert scene.sent("A") == ["a1", "a2", "a3"]


def test_dead_held_rows_are_passed_once_for_a_batch_and_not_for_each_row(scene):
    database, store = scene.database, scene.rig.store
    for key in "AB":
        insert(database, f"{key}-0", key, size=OVERSIZED)
    insert_many(database, 3000, prefix="A-", aggregates=1)
    scene.publish()
    snapshot = database.connect()
    snapshot.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT FROM relay.pins")
    scene.run("parked", "discard", "A", "--execute")

    def entries_read():
        store.conn.execute("SELECT pg_stat_force_next_flush()")
        return store.conn.value(b"SELECT pg_stat_get_tuples_returned('relay.held_rows_by_hold'::regclass)")

    before = entries_read()
    assert len(scene.publish()) == 3000
    assert entries_read() - before < 20 * 3000
