"""The faults that only `./dev chaos` has: each really happens, and the relay comes through it."""

import contextlib

import psycopg
import pytest

from tests.chaos import growth
from tests.chaos.faults import Injector, frozen
from tests.chaos.hosts import NO_SPACE
from tests.chaos.orders import PUBLISHERS, SINKS
from tests.chaos.soak import Mode, Soak, SoakRig

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("soak"), pytest.mark.timeout(900)]

RATE = 300
SECONDS = 20
ORDER = 0
TIMELINE = "SELECT substr(pg_walfile_name(pg_current_wal_lsn()), 1, 8)::int"


@pytest.fixture(scope="module")
def rig():
    with SoakRig() as rig:
        yield rig


def soak(rig, mode, mutant=None):
    return Soak(rig, mode, seed=1, seconds=SECONDS, rate=RATE, mutant=mutant)


def wait_for_an_event(scene):
    applied, ids = "SELECT count(*) FROM effects WHERE event_id = ANY (%s)", scene.write(ORDER)
    scene.wait_for(lambda: scene.target.value(applied, [ids]), "an effect")


def wait_for_refusals(scene, server, names):
    """Until the daemons have failed often enough to blame an event, or the server has exited for want of WAL."""
    process, daemons = server.primary.process, [scene.fleet.daemons[name] for name in names]
    scene.wait_for(
        lambda: any(NO_SPACE in each.stderr for each in daemons) or process.returncode, "a failure"
    )
    scene.wait_for(
        lambda: process.log.read_text().count(NO_SPACE) >= 30 or process.returncode, "more of them"
    )


def assert_clean(scene):
    scene.settle()
    scene.verdict().assert_clean()
    assert set(scene.writers.acknowledged) <= {event.id for event in scene.writers.committed()}
    assert scene.fleet.surprises() == []


@pytest.mark.parametrize("mode", [Mode("mark"), Mode("leave", transactional=True)], ids=str)
def test_failovers_break_no_guarantee(rig, mode):
    with soak(rig, mode) as scene:
        for server, database in zip(rig.servers, (scene.source, scene.target), strict=True):
            for timeline in (2, 3):  # there and back
                with server.failover(), pytest.raises(psycopg.OperationalError, match="read-only"):
                    database.execute("SELECT")
                assert database.value(TIMELINE, superuser=True) == timeline
                wait_for_an_event(scene)
        assert_clean(scene)


def test_a_full_disk_parks_nothing(rig):
    """With a backlog, since on a full disk some rows can still be marked, in pages that have room."""
    with soak(rig, Mode("mark")) as scene:
        source, target = rig.servers
        publishers = [scene.fleet.daemons[name] for name in PUBLISHERS]
        with contextlib.ExitStack() as pause:
            pause.enter_context(frozen(*publishers))
            for order in range(50):
                scene.write(order, count=100)
            with source.full_disk():
                pause.close()
                wait_for_refusals(scene, source, PUBLISHERS)
        wait_for_an_event(scene)
        with target.full_disk():
            wait_for_refusals(scene, target, SINKS)
        assert_clean(scene)


def test_a_rolling_upgrade_breaks_no_guarantee(rig):
    with soak(rig, Mode("delete", upgrade=True)) as scene:
        old, injector = list(scene.fleet.daemons.values()), Injector(scene.fleet, [], seed=1)
        assert set(old) <= set(scene.fleet.released_relay.processes)
        steps = [(at, fault) for at, fault in scene.owed(SECONDS) if not fault.weight]
        injector.run(lambda: True, steps)
        assert injector.done == {"migration under load": 1, "relay upgraded": len(old), "repartition": 1}
        assert set(scene.fleet.daemons.values()) <= set(scene.fleet.relay.processes)
        assert_clean(scene)


def test_a_registry_outage_breaks_no_guarantee(rig):
    with soak(rig, Mode("leave", registry=True)) as scene:
        for fault in scene.faults(slow=False):
            if fault.subject == "the registry":
                with fault.apply():
                    for name in SINKS:  # so that they know no schema
                        scene.fleet.take(name).stop()
                        scene.fleet.start(name)
                    sinks = [scene.fleet.daemons[name] for name in SINKS]
                    scene.wait_for(
                        lambda sinks=sinks: any(
                            sink.logs("outage", loop="schema-registry") for sink in sinks
                        ),
                        "a sink to miss the registry",
                    )
                wait_for_an_event(scene)
        assert_clean(scene)
        assert {record.value[0] for record in rig.topics.scan(scene.topic)} == {0}, (
            "not the registry's framing"
        )


def test_a_leak_is_found_in_the_daemon_that_has_it(rig):
    with soak(rig, Mode("mark"), mutant="leaks") as scene:
        with growth.Sampler(scene.watched, interval=0.25) as sampler:
            goal = len(scene.writers.acknowledged) + RATE * SECONDS
            scene.wait_for(lambda: len(scene.writers.acknowledged) > goal, "the writers")
        assert sampler.levels().keys() == {PUBLISHERS[0], SINKS[0]}
        assert growth.grown(sampler.levels()) == [(PUBLISHERS[0], resource) for resource in growth.ALLOWED]
