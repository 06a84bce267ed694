"""Switching transactions on and off, and publishers or databases that must not work beside each other."""

import contextlib

import pytest

from relay.errors import KafkaUnavailable
from tests.outbox.rig import holds, insert, pending
from tests.support.pgbouncer import PgBouncer
from tests.support.released import ReleasedRelay
from tests.support.waiting import wait_until


def test_every_switch_keeps_the_backlog_and_the_holds(new_scene, topics):
    scene, late = new_scene(), f"{topics.create()}-later"
    for name in ("w1", "w2"):
        insert(scene.database, "W", name, topic=late)
    modes = [
        ("mark", True),
        ("leave", True),
        ("leave", False),
        ("delete", True),
        ("mark", False),
        ("leave", True),
    ]
    for mode, transactional in modes:
        scene.write()
        scene.outbox |= {"after_publish": mode, "transactional": transactional}
        scene.run("migrate")
        with contextlib.closing(scene.rig()) as rig:
            rig.publish()
            assert rig.store.backlog().events == 2
        assert holds(scene.database) == {"w1": "waiting"}
    topics.create(late)
    rig = scene.rig()
    rig.run_until(lambda: scene.seen(late) == ["w1", "w2"])
    scene.assert_each_once_in_order()


@pytest.mark.parametrize(("before", "after"), [("mark", "leave"), ("leave", "delete")])
def test_a_batch_in_doubt_outlasts_a_switch_of_the_store(new_scene, monkeypatch, before, after):
    scene = new_scene(before)
    scene.write()
    scene.leave_in_doubt(monkeypatch, committed=True)
    scene.outbox["after_publish"] = after
    scene.run("migrate")
    scene.write()
    scene.rig().publish()
    scene.assert_each_once_in_order()


def test_switching_off_with_a_batch_in_doubt_loses_nothing(scene, monkeypatch):
    scene.write()
    scene.leave_in_doubt(monkeypatch, committed=False)
    scene.run("migrate", transactional=False)
    scene.run("publish", "--drain", transactional=False)
    scene.assert_each_once_in_order()


def test_settings_that_do_not_say_cannot_switch_it_off(scene):
    refused = scene.relay.run("migrate", database=scene.database, expect=78)
    assert "set up for Kafka transactions, and these settings do not say" in refused.stderr


@pytest.mark.parametrize("mode", ["mark", "leave"])
def test_a_publisher_with_the_other_setting_stops(new_scene, mode):
    scene = new_scene(mode)
    for transactional in (True, False):
        running = scene.start(transactional=transactional)
        running.wait_for_log("publishing")
        scene.run("migrate", transactional=not transactional)
        scene.write()
        refused = scene.run("publish", transactional=transactional, expect=78)
        assert running.wait(60) == 78
        for process in (running, refused):
            assert f"outbox.transactional: it is {str(transactional).lower()} here" in process.stderr
        assert not set(scene.seen()) & set(scene.written[-6:])


def test_a_released_publisher_sends_nothing_and_says_so(new_scene, topics, brokers):
    scene, late = new_scene(transactional=False), f"{topics.create()}-later"
    options = {"database": scene.database, "settings": {"outbox": {"topic": scene.topic}}}
    with contextlib.closing(ReleasedRelay(brokers)) as released:
        running = released.start("publish", **options)
        insert(scene.database, "W", "w1", topic=late)
        running.wait_for(lambda: holds(scene.database))
        scene.run("migrate", transactional=True)
        topics.create(late)
        scene.write()
        running.wait_for(lambda: "outbox_is_transactional_so_stop_this_publisher" in running.stderr)
        assert "not set up for these settings" in released.run("publish", **options, expect=78).stderr
        assert (topics.count(scene.topic), topics.count(late), holds(scene.database)) == (
            0,
            0,
            {"w1": "waiting"},
        )
        scene.run("publish", "--drain", transactional=True)
    scene.assert_each_once_in_order()
    wait_until(lambda: scene.seen(late) == ["w1"])


def test_two_databases_share_a_cluster_and_a_topic(new_scene, new_database):
    scenes = [new_scene(), new_scene(database=new_database())]
    rigs = [scene.rig() for scene in scenes]
    for turn in range(2):
        for number, (scene, rig) in enumerate(zip(scenes, rigs, strict=True)):
            insert(scene.database, f"A{number}", f"{number}-{turn}")
            rig.publish()
    scenes[0].written = ["0-0", "0-1", "1-0", "1-1"]
    scenes[0].assert_each_once_in_order()


def test_a_copy_that_cannot_be_told_from_its_original_stops_when_the_original_publishes(
    new_scene, new_database, scene
):
    """As a base backup does, this copy has the original's identity and a home that fits."""
    copy = new_scene(database=new_database())
    identity = scene.database.value("SELECT identity FROM relay.owners")
    copy.database.execute("UPDATE relay.owners SET identity = %s", [identity])
    original = scene.start(workers=1)
    scene.write()
    scene.wait_until_seen(original)
    insert(copy.database, "C", "from-the-copy")
    stray = copy.start()
    assert "a copy of the database is publishing too" in stray.wait_for_log("transactions_stopped")["problem"]
    scene.write()
    scene.assert_each_once_in_order()
    assert not original.logs("fenced")


def test_a_copy_that_has_fenced_its_idle_original_stops_when_that_publishes(new_scene, new_database, scene):
    copy = new_scene(database=new_database())
    identity = scene.database.value("SELECT identity FROM relay.owners")
    copy.database.execute("UPDATE relay.owners SET identity = %s", [identity])
    rigs = [each.rig(workers=1) for each in (scene, copy)]
    for rig in rigs:
        rig.publish()
    scene.write()
    insert(copy.database, "C", "from-the-copy")
    for rig in rigs:
        with pytest.raises(KafkaUnavailable, match="fenced"):
            rig.publish()
        if rig is rigs[0]:
            rig.publish()
            scene.assert_each_once_in_order()
    wait_until(lambda: rigs[1].owner.step() and copy.stopped())
    assert (scene.stopped(), pending(copy.database)) == (None, ["from-the-copy"])


def test_a_copy_that_is_on_other_transactional_ids_is_noticed_by_its_numbers(new_scene, new_database, scene):
    copy = new_scene(database=new_database())
    identity = scene.database.value("SELECT identity FROM relay.owners")
    copy.database.execute("UPDATE relay.owners SET identity = %s", [identity])
    rigs = [each.rig(workers=1) for each in (scene, copy)]
    rigs[0].publish()
    rigs[0].worker._delivery._use_id(1)  # as after a partition has failed
    rigs[1].publish()
    for each, rig in zip((scene, copy), rigs, strict=True):
        insert(each.database, "A", each.database.name)
        rig.publish()
    for rig in rigs:
        rig.owner._next_copy_check = 0
        rig.owner.step()
    assert "a copy of the database is publishing too" in scene.stopped()
    assert copy.stopped() is None


def test_behind_a_pooler_one_owns_and_one_takes_over(scene):
    with PgBouncer(scene.database) as pooler:
        owner = scene.start(database=pooler.url)
        owner.wait_for_log("took_over")
        standby = scene.start(database=pooler.url)
        standby.wait_for_log("standing_by")
        scene.write()
        scene.wait_until_seen(owner)
        assert not standby.logs("took_over")
        owner.kill()
        scene.write()
        standby.wait_for(lambda: not pending(scene.database))
    scene.assert_each_once_in_order()
