"""What fails in a batch aborts its transaction, and stops only its own aggregate."""

import pytest

from relay.outbox.store import Store
from tests.outbox.rig import assert_in_outbox_order, delete, holds, insert, insert_many, pending
from tests.outbox.transactions.scene import MODES
from tests.support.waiting import wait_until


def aborts(rig):
    return rig.worker._delivery._producer.aborts


@pytest.mark.parametrize("mode", MODES)
def test_refused_records_are_parked_and_the_rest_go_once(new_scene, topics, mode):
    scene = new_scene(mode, topic=topics.create(config={"max.message.bytes": 20_000}))
    scene.write(30, aggregates=10)
    for aggregate in ("A1", "A2"):
        insert(scene.database, aggregate, f"large-{aggregate}", size=30_000)
        insert(scene.database, aggregate, f"behind-{aggregate}")
    insert(scene.database, "C", "illegal", topic="not a topic")
    scene.write(1, aggregates=1)
    rig = scene.rig()
    rig.publish()
    assert holds(scene.database) == dict.fromkeys(["large-A1", "large-A2", "illegal"], "parked")
    scene.assert_each_once_in_order()
    assert rig.store.backlog().held == 2

    before = aborts(rig)
    assert before
    scene.write(1, aggregates=1)
    rig.publish()
    assert aborts(rig) == before

    (scene.relay.folder / "short.json").write_text("{}")
    scene.run("parked", "retry", "large-A1", "--payload", "short.json")
    scene.run("parked", "discard", "large-A2", "illegal", "--reason", "test", "--execute")
    scene.written += ["large-A1", "behind-A1", "behind-A2"]
    rig.run_until(lambda: not holds(scene.database) and not rig.store.backlog().events)
    scene.assert_each_once_in_order()


def test_a_batch_of_several_rounds_is_one_transaction(new_scene, topics):
    scene = new_scene(topic=topics.create(partitions=1, config={"max.message.bytes": 20_000}))
    insert_many(scene.database, 300, aggregates=5, size=1000)
    scene.written = scene.database.column("SELECT event_id::text FROM outbox")
    assert scene.rig().publish() == 1
    scene.assert_each_once_in_order()


def test_a_row_that_cannot_be_marked_never_reaches_a_reader(scene):
    scene.database.execute("ALTER TABLE outbox ADD CHECK (published_at IS NULL OR event_id <> 'unmarkable')")
    insert(scene.database, "B", "unmarkable")
    scene.write()
    scene.run("publish", "--drain", expect=3)
    assert holds(scene.database) == {"unmarkable": "parked"}
    scene.assert_each_once_in_order()


def test_a_settlement_that_would_outlast_its_transaction_shrinks(scene):
    scene.database.execute(
        """
        CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(0.02); RETURN NEW; END';
        CREATE TRIGGER slow BEFORE UPDATE ON outbox FOR EACH ROW EXECUTE FUNCTION slow()
        """
    )
    scene.write(210, aggregates=50)
    publisher = scene.run("publish", "--drain", produce_timeout=2, workers=1)
    assert "more than outbox.produce_timeout" in publisher.logs("outage", loop="publisher-1")[0]["error"]
    scene.assert_each_once_in_order()


def test_a_row_that_is_updated_while_it_is_sent_goes_once(scene, monkeypatch):
    settle = Store.settle

    def update_first(store, batch):
        monkeypatch.undo()
        scene.database.execute("""UPDATE outbox SET payload = '"new"' WHERE event_id = 'e0'""")
        settle(store, batch)

    monkeypatch.setattr(Store, "settle", update_first)
    scene.write()
    rig = scene.rig()
    rig.publish()
    scene.assert_each_once_in_order()
    assert [r.value for r in scene.topics.read(scene.topic) if r.header("id") == "e0"] == [b'"new"']


def test_a_topic_that_is_deleted_waits_and_stops_aborting_the_others(new_scene, topics, monkeypatch):
    monkeypatch.setattr("relay.outbox.delivery.routes._QUIET", 600)
    scene, doomed = new_scene(produce_timeout=2), topics.create()
    rig = scene.rig()
    insert(scene.database, "D", "before", topic=doomed)
    scene.write()
    rig.run_until(lambda: not pending(scene.database))
    delete(topics, doomed)
    for name in ("d1", "d2"):
        insert(scene.database, "D", name, topic=doomed)
    scene.write()
    rig.run_until(
        lambda: pending(scene.database) == ["d1", "d2"] and holds(scene.database) == {"d1": "waiting"}
    )

    before = aborts(rig)
    insert(scene.database, "E", "d3", topic=doomed)
    scene.write()
    rig.run_until(lambda: pending(scene.database) == ["d1", "d2", "d3"])
    assert aborts(rig) == before

    topics.create(doomed)
    rig.run_until(lambda: not pending(scene.database))
    scene.assert_each_once_in_order()
    wait_until(lambda: sorted(scene.seen(doomed)) == ["d1", "d2", "d3"])
    assert_in_outbox_order(topics.read(doomed))


@pytest.mark.parametrize("mode", ["mark", "leave"])
def test_a_replay_is_a_repeat_on_purpose(new_scene, mode):
    scene = new_scene(mode)
    scene.write()
    rig = scene.rig()
    rig.publish()
    scene.run("replay", "--aggregate", "A1", "--execute")
    rig.publish()
    wait_until(lambda: sorted(scene.seen()) == sorted([*scene.written, "e0", "e3"]))
