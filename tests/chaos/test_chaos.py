"""A short run of the fault suite, and proof that its verdict can be bad."""

import pytest

from tests.chaos import faults, orders
from tests.chaos.orders import Orders
from tests.chaos.rig import Rig

pytestmark = [pytest.mark.xdist_group("chaos"), pytest.mark.timeout(900)]

RATE = 300
HOT = 0


@pytest.fixture(scope="module")
def rig():
    with Rig() as rig:
        yield rig


def test_random_faults_break_no_guarantee(rig):
    verdict, done, surprises = orders.run(rig, seed=1, seconds=30, rate=RATE)
    assert done["repartition"] == 1
    assert done.total() > 3
    verdict.topic.assert_clean()
    verdict.effects.assert_clean()
    assert surprises == []


def broker_links(scene):
    return [link for name, link in scene.rig.links.items() if name.startswith("broker")]


def logged(scene, event):
    return any(daemon.logs(event) for daemon in scene.fleet.daemons.values())


def let_events_pass(scene):
    goal = scene.applied() + RATE
    scene.wait_for(lambda: scene.applied() > goal, "more effects")


def lose_a_round(scene):
    marked = "SELECT count(*) FROM outbox WHERE published_at IS NOT NULL AND created_at > %s"
    with faults.cut(*broker_links(scene)):
        since = scene.source.value("SELECT now()")
        scene.wait_for(lambda: scene.source.value(marked, [since]), "marks without Kafka", 20)


def freeze_a_publisher_mid_batch(scene):
    sending = """SELECT count(*) FROM pg_stat_activity
                 WHERE state = 'idle in transaction' AND now() - xact_start > '0.3 s'"""
    with faults.silenced(*broker_links(scene)):
        scene.wait_for(lambda: scene.source.value(sending) > 1, "batches that wait for Kafka", 20)
        scene.fleet.daemons["publisher-1"].freeze()
    let_events_pass(scene)
    scene.fleet.daemons["publisher-1"].thaw()


def repeat_events(scene):
    let_events_pass(scene)
    scene.source.execute("UPDATE outbox SET published_at = NULL WHERE id < 100")


def park_an_event(scene):
    with scene.oversized_event(HOT):
        scene.wait_for(lambda: logged(scene, "parked"), "the parking")
        let_events_pass(scene)


def abort_a_transaction(scene):
    with scene.aborted_transaction():
        pass


@pytest.mark.parametrize(
    ("mutant", "provoke", "finding"),
    [
        ("mark_before_acknowledgement", lose_a_round, "lost"),
        ("no_lane_lock", freeze_a_publisher_mid_batch, "overtaken"),
        ("no_dedup", repeat_events, "doubled"),
        ("no_hold", park_an_event, "overtaken"),
        ("reads_aborted_transactions", abort_a_transaction, "phantom"),
    ],
)
def test_the_verdict_catches_a_broken_relay(rig, mutant, provoke, finding):
    """A provocation is a race with the publishers' batches, which it can lose on a busy machine."""

    def caught():
        with Orders(rig, rate=RATE, mutant=mutant) as scene:
            try:
                provoke(scene)
            except AssertionError as missed:
                print(missed)
                return False
            scene.settle()
            return scene.verdict().counts()[finding] > 0

    assert any(caught() for _ in range(3))
