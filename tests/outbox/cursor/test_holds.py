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
    unreadable(new_rig, database, topic, "XX001")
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
