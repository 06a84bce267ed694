"""A short run of the fault suite, and proof that its verdict can be bad."""

import contextlib
import itertools

import psycopg
import pytest

from tests.chaos import faults, orders, transactions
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


@pytest.mark.parametrize("mode", ["mark", pytest.param("leave", marks=pytest.mark.long)])
def test_random_faults_break_no_guarantee(rig, mode):
    verdict, done, surprises = orders.run(rig, seed=1, seconds=20, rate=RATE, after_publish=mode)
    assert done["repartition"] == 1
    assert done.total() > 2
    verdict.assert_clean()
    assert surprises == []


@pytest.mark.parametrize(
    "mode",
    ["mark", pytest.param("delete", marks=pytest.mark.long), pytest.param("leave", marks=pytest.mark.long)],
)
def test_random_faults_repeat_nothing_with_transactions(rig, mode):
    verdict, done, surprises = orders.run(
        rig, seed=1, seconds=20, rate=RATE, after_publish=mode, transactional=True
    )
    assert done.keys() >= {"repartition", *transactions.COORDINATOR_FAULTS, *transactions.SESSION_FAULTS}
    assert verdict.protocol["batches resolved as committed"] > 0
    assert verdict.protocol["batches resolved as aborted"] > 0
    verdict.assert_clean()
    assert (verdict.repeats, surprises) == (0, [])


def broker_links(scene):
    return [link for name, link in scene.rig.links.items() if name.startswith("broker")]


def wait_for_mark(scene, ids):
    marked = f"SELECT count(*) FROM outbox WHERE event_id = ANY (%s) AND NOT {scene.unpublished}"
    scene.wait_for(lambda: scene.source.value(marked, [ids]), "a mark", PATIENCE)


def wait_for_effects(scene, ids):
    applied = "SELECT count(*) FROM effects WHERE event_id = ANY (%s)"
    scene.wait_for(lambda: scene.target.value(applied, [ids]) == len(ids), "the effects", PATIENCE)


def sit_through_an_outage(scene, database):
    """Lasts until the relay has failed often enough to narrow a batch down to one event."""
    with scene.outage(database, "XX000"):
        scene.wait_for(lambda: orders.failures_in_outages(database) >= 40, "failures in the outage", PATIENCE)


@pytest.mark.long
def test_each_bad_event_stops_only_its_own_aggregate(rig):
    """All at once, since one after another they would take minutes. The writers go on meanwhile."""
    spare = itertools.count(orders.AGGREGATES)  # aggregates that no writer uses
    with Orders(rig, rate=RATE, handler_timeout=2) as scene:
        sit_through_an_outage(scene, scene.source)
        sit_through_an_outage(scene, scene.target)
        bad, held = {}, []
        for kind in orders.BAD_EVENTS:
            order = ORDER if kind == "unmarkable row" else next(spare)
            bad[kind] = scene.write_bad(kind, order)
            held += scene.write(order)
        with scene.slow_trigger(slow := next(spare)):
            for kind, ids in bad.items():
                scene.wait_until_set_aside(kind, ids, 3 * PATIENCE)
            others = [slow, *itertools.islice(spare, 60)]
            wait_for_effects(scene, [id for order in others for id in scene.write(order)])
        assert not scene.target.column("SELECT event_id FROM effects WHERE event_id = ANY (%s)", [held])

        for kind, ids in bad.items():
            scene.cure(kind, ids)
        scene.settle()
        verdict = scene.verdict()
        verdict.assert_clean()
        assert verdict.repeats < verdict.committed, "rows that could not be marked were sent again and again"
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
    with scene.bad_event("oversized event", ORDER):
        wait_for_mark(scene, scene.write(ORDER))


def abort_a_transaction(scene):
    with scene.aborted_transaction():
        pass


def fail_everything(scene):
    """The event gets to the sink too, since its mark fails only after it was sent."""

    def parked_on_both_sides():
        return {side for side, _, _ in scene.wrongly_parked()} == {"outbox", "sink"}

    with scene.outage(scene.target, "XX000"), scene.outage(scene.source, "XX000"):
        scene.write(ORDER)
        scene.wait_for(parked_on_both_sides, "a good event to be parked", PATIENCE)


@pytest.mark.long
@pytest.mark.parametrize(
    ("mutant", "provoke", "finding", "env"),
    [
        ("mark_before_acknowledgement", lose_a_round, "lost", {}),
        ("no_lane_lock", freeze_a_publisher_mid_batch, "overtaken", {"RELAY_OUTBOX_PRODUCE_TIMEOUT": "30"}),
        ("no_dedup", repeat_events, "doubled", {}),
        ("no_hold", park_an_event, "overtaken", {}),
        ("reads_aborted_transactions", abort_a_transaction, "phantom", {}),
        ("no_witness", fail_everything, "wrongly parked", {}),
    ],
)
def test_the_verdict_catches_a_broken_relay(rig, mutant, provoke, finding, env):
    """The writers have stopped, so that a provocation races with no batch but its own."""
    with Orders(rig, rate=RATE, mutant=mutant, env=env) as scene:
        scene.empty_the_outbox()
        provoke(scene)
        scene.settle()
        assert scene.verdict().counts()[finding] > 0


def commit_once_the_gap_is_gone(scene):
    is_open = "SELECT (SELECT count(*) FROM unnest(unpublished)) > 1 FROM relay.cursors"
    with scene.late_commit():
        wait_for_mark(scene, scene.write(ORDER))
        scene.wait_for(lambda: not scene.source.value(is_open), "the gap to be retired", PATIENCE)


def commit_between_the_snapshots(scene):
    between = (
        "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'"
    )
    for _ in range(3):  # in case the commit misses the moment
        with scene.late_commit():
            wait_for_mark(scene, scene.write(ORDER))
            scene.write(ORDER)
            scene.wait_for(lambda: scene.source.value(between), "the first read", PATIENCE)


@pytest.mark.long
@pytest.mark.parametrize(
    ("mutant", "provoke", "finding"),
    [
        ("retires_gaps_early", commit_once_the_gap_is_gone, "lost"),
        ("reads_in_two_snapshots", commit_between_the_snapshots, "overtaken"),
    ],
)
def test_the_verdict_catches_a_broken_cursor(rig, mutant, provoke, finding):
    with Orders(rig, rate=RATE, mutant=mutant, after_publish="leave") as scene:
        scene.empty_the_outbox()
        provoke(scene)
        scene.settle()
        assert scene.verdict().counts()[finding] > 0


@pytest.mark.long
@pytest.mark.parametrize(
    ("mutant", "moment", "finding"),
    [
        ("takes_doubt_for_an_abort", "after", "doubled"),
        ("takes_doubt_for_a_commit", "before", "lost"),
        # Each is right at the other moment, so the finding is the mutant's doing, and the moment is exact.
        pytest.param("takes_doubt_for_an_abort", "before", None, marks=pytest.mark.long),
        pytest.param("takes_doubt_for_a_commit", "after", None, marks=pytest.mark.long),
    ],
)
def test_the_verdict_catches_a_guess_about_a_batch_in_doubt(rig, mutant, moment, finding):
    with Orders(rig, rate=RATE, mutant=mutant, transactional=True) as scene:
        scene.empty_the_outbox()
        ids = []
        with scene.transaction_faults.end_session(moment, lambda: ids.extend(scene.write(ORDER))):
            scene.settle()
        assert scene.verdict().topic.faults() == ({finding: ids} if finding else {})


def test_a_fault_is_mended_when_its_test_fails(rig):
    database = rig.database(0)
    with pytest.raises(AssertionError), faults.cut(rig.links["postgres-0"]):
        raise AssertionError
    with psycopg.connect(rig.proxied(database)) as conn:
        assert conn.execute("SELECT 1").fetchone() == (1,)
