"""A short run of the fault suite, and proof that its verdict can be bad."""

import contextlib

import psycopg
import pytest

from tests.chaos import faults, orders
from tests.chaos.orders import Orders
from tests.chaos.rig import Rig

pytestmark = [pytest.mark.xdist_group("chaos"), pytest.mark.timeout(900)]

RATE = 300
ORDER = 0
PATIENCE = 60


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


def wait_for_mark(scene, ids):
    marked = "SELECT count(published_at) FROM outbox WHERE event_id = ANY (%s)"
    scene.wait_for(lambda: scene.source.value(marked, [ids]), "a mark", PATIENCE)


@pytest.fixture(scope="class")
def quiet_scene(rig):
    with Orders(rig, rate=RATE) as scene:
        scene.empty_the_outbox()
        yield scene


class TestIsolation:
    """A class, so that its daemons end before the next test breaks their links."""

    @pytest.mark.parametrize("bad_event", orders.BAD_EVENTS)
    def test_other_aggregates_flow_past(self, quiet_scene, bad_event):
        scene, others = quiet_scene, range(orders.BAD_AGGREGATES, orders.BAD_AGGREGATES + 60)
        applied = "SELECT count(*) FROM effects WHERE event_id = ANY (%s)"
        repeats = scene.verdict().repeats
        with getattr(scene, bad_event)() as bad:
            good = [id for order in others for id in scene.write(order)]
            scene.wait_for(lambda: scene.target.value(applied, [good]) == len(good), "the others", PATIENCE)
        scene.settle()
        verdict = scene.verdict()
        verdict.topic.assert_clean()
        verdict.effects.assert_clean()
        # Each of the six workers may send one batch before its process learns that marks fail.
        assert verdict.repeats - repeats <= 6 * len(bad + good)
        assert scene.fleet.surprises() == []


def lose_a_round(scene):
    with faults.cut(*broker_links(scene)):
        wait_for_mark(scene, scene.write(ORDER))


def freeze_a_publisher_mid_batch(scene):
    """The first publisher has an event that Kafka never got, while the others send the next one."""
    first, *others = (scene.fleet.daemons[f"publisher-{number}"] for number in (1, 2, 3))
    in_hand = """SELECT count(*) FROM outbox o JOIN pg_stat_activity ON backend_xid = o.xmax
                 WHERE state = 'idle in transaction' AND now() - state_change > '1 s' AND event_id = ANY (%s)"""
    with contextlib.ExitStack() as until_the_end:
        with faults.frozen(*others):
            wait_for_mark(scene, scene.write(ORDER))  # so that the first knows the topic
            with faults.cut(*broker_links(scene)):
                ids = scene.write(ORDER)
                scene.wait_for(lambda: scene.source.value(in_hand, [ids]), "a batch in hand", PATIENCE)
                until_the_end.enter_context(faults.frozen(first))
        wait_for_mark(scene, scene.write(ORDER))


def repeat_events(scene):
    scene.source.execute("UPDATE outbox SET published_at = NULL")


def park_an_event(scene):
    with scene.oversized_event(ORDER):
        scene.wait_for(lambda: logged(scene, "parked"), "the parking", PATIENCE)
        wait_for_mark(scene, scene.write(ORDER))


def abort_a_transaction(scene):
    with scene.aborted_transaction():
        pass


@pytest.mark.parametrize(
    ("mutant", "provoke", "finding", "env"),
    [
        ("mark_before_acknowledgement", lose_a_round, "lost", {}),
        ("no_lane_lock", freeze_a_publisher_mid_batch, "overtaken", {"RELAY_OUTBOX_PRODUCE_TIMEOUT": "30"}),
        ("no_dedup", repeat_events, "doubled", {}),
        ("no_hold", park_an_event, "overtaken", {}),
        ("reads_aborted_transactions", abort_a_transaction, "phantom", {}),
    ],
)
def test_the_verdict_catches_a_broken_relay(rig, mutant, provoke, finding, env):
    """The writers have stopped, so that a provocation races with no batch but its own."""
    with Orders(rig, rate=RATE, mutant=mutant, env=env) as scene:
        scene.empty_the_outbox()
        provoke(scene)
        scene.settle()
        assert scene.verdict().counts()[finding] > 0


def test_a_fault_is_mended_when_its_test_fails(rig):
    database = rig.database(0)
    with pytest.raises(AssertionError), faults.cut(rig.links["postgres-0"]):
        raise AssertionError
    with psycopg.connect(rig.proxied(database)) as conn:
        assert conn.execute("SELECT 1").fetchone() == (1,)
