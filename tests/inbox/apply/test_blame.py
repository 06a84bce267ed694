"""A failure that follows one event stops only its aggregate. The same failure for every event parks nothing."""

import json

import pytest

from tests.inbox.apply import faulty
from tests.inbox.consumer.scene import Scene
from tests.support.waiting import wait_until

PARKED_BY = {
    "slow_statement": "57014",
    "hang": "did not return in time",
    "deadlock": "40P01",
    "ltree": "42601",
    "policy": "42501",
    "internal": "XX000",
}


@pytest.fixture
def scene(relay, database, topics):
    scene = Scene(relay, database, topics, partitions=1)
    scene.sink |= {"python": "tests.inbox.apply.faulty:handle", "handler_timeout": "2s"}
    database.execute(faulty.SCHEMA)
    return scene


def fail(scene, aggregate, kind):
    scene.database.execute("INSERT INTO faults VALUES (%s, %s)", [aggregate, kind])


def cure(scene):
    scene.database.execute("DELETE FROM faults")


def holds(scene):
    return scene.database.execute("SELECT error, attempts FROM relay.sink_holds")


def command(scene, *arguments, expect=0):
    settings = {"sinks": {scene.name: scene.sink}}
    return scene.relay.run(*arguments, database=scene.database, settings=settings, expect=expect).stdout


def attention(scene):
    return {
        found["kind"]: found
        for found in json.loads(command(scene, "status", "--json", expect=3))["attention"]
    }


def restarting(scene, condition):
    """Runs the sink as a service manager would, until the condition holds. Returns every process."""
    processes = [scene.start()]

    def met():
        if processes[-1].returncode is not None:
            processes.append(scene.start())
        return condition(processes)

    wait_until(met, 150, interval=0.1)
    return processes


@pytest.mark.parametrize("kind", PARKED_BY)
def test_an_event_that_always_fails_is_parked_and_the_others_are_applied(scene, kind):
    fail(scene, "bad0", kind)
    scene.send(3, prefix="bad", aggregates=1)
    scene.send(60)
    sink = scene.start(settings={"retry": {"attempts": 1}})
    sink.wait_for(lambda: scene.count() == 60)

    [(error, attempts)] = holds(scene)
    assert PARKED_BY[kind] in error
    assert attempts == 1
    sink.wait_for_log("parked", event_id="bad0-1")
    assert bool(sink.logs("handler_hung", event_id="bad0-1")) == (kind == "hang")

    cure(scene)
    command(scene, "parked", "retry", "--all")
    sink.wait_for(lambda: scene.count() == 63)
    scene.finish()


@pytest.mark.parametrize("kind", [*PARKED_BY, "unavailable", "foreign_server"])
def test_a_failure_of_every_event_is_an_outage_and_parks_nothing(scene, kind):
    fail(scene, "*", kind)
    scene.send(20)
    sink = scene.start()

    def failures():
        return sum(sink.metric("relay_errors_total", kind=kind) or 0 for kind in ("database", "unavailable"))

    sink.wait_for_log("outage")
    sink.wait_for(lambda: failures() >= 3, 120)
    assert (holds(scene), scene.count()) == ([], 0)

    cure(scene)
    scene.finish()
    assert sink.logs("parked") == []


def test_an_event_that_kills_the_process_is_named_and_parked(scene):
    fail(scene, "bad0", "exit")
    scene.send(3, prefix="bad", aggregates=1)
    scene.send(200)
    processes = restarting(scene, lambda _: scene.count() == 200)

    [(error, _)] = holds(scene)
    assert "the process died" in error
    assert any(process.logs("handler_crashed", event_id="bad0-1") for process in processes)
    assert len(processes) <= 6

    cure(scene)
    command(scene, "parked", "retry", "--all")
    wait_until(lambda: scene.count() == 203)
    scene.finish()


def test_a_kill_in_a_large_batch_does_not_cost_a_transaction_for_each_event(scene):
    scene.sink["handler_timeout"] = "60s"
    gate = scene.send_gate()
    scene.send(1000)
    killed = scene.start()
    gate.wait_reached()
    killed.kill()
    assert scene.database.value("SELECT cardinality(event_ids) FROM relay.sink_calls") > 200
    gate.open()
    scene.start()
    scene.finish()
    assert scene.database.value("SELECT count(DISTINCT xmin::text) FROM inbox_events") < 100


def test_a_process_that_dies_on_every_event_parks_nothing(scene):
    fail(scene, "*", "exit")
    scene.send(20)
    restarting(scene, lambda processes: len(processes) > 5)[-1].kill()
    assert holds(scene) == []

    cure(scene)
    assert scene.drain().logs("parked") == []
    scene.finish()


def test_an_aggregate_whose_dependency_is_down_waits_and_resumes_unaided(scene):
    fail(scene, "bad0", "unavailable")
    scene.send(3, prefix="bad", aggregates=1)
    scene.send(60)
    sink = scene.start(settings={"retry": {"attempts": 1}})
    sink.wait_for(lambda: scene.count() == 60)
    sink.wait_for(lambda: sink.metric("relay_sink_waiting_aggregates") == 1)

    [(_, attempts)] = holds(scene)
    assert (attempts, sink.logs("parked")) == (0, [])
    assert "the price list is down" in attention(scene)["waiting"]["why"]
    [line] = scene.drain(expect=3).logs("needs_attention")
    assert "1 aggregate(s) wait" in line["what"]

    cure(scene)
    sink.wait_for(lambda: scene.count() == 63)
    scene.finish()


def test_a_witness_is_found_beyond_a_batch_that_one_aggregate_fills(scene):
    fail(scene, "bad0", "internal")
    scene.send(500, prefix="bad", aggregates=1)
    scene.send(10)
    scene.drain(expect=3, batch_size=20)
    assert (scene.count(), len(holds(scene))) == (10, 1)


@pytest.mark.parametrize("batch_size", [1000, 10])
def test_a_witness_is_found_behind_the_repeats_of_every_aggregate(scene, batch_size):
    applied = scene.send(20)
    scene.drain()
    fail(scene, "bad0", "internal")
    scene.send(1, prefix="bad")
    scene.topics.produce(scene.topic, applied)
    scene.send(40)
    scene.drain(expect=3, batch_size=batch_size)
    assert (scene.count(), len(holds(scene))) == (60, 1)


def test_a_refused_row_is_kept_with_its_hold_and_stays_out_of_the_log(scene):
    fail(scene, "A0", "check")
    scene.send(2)
    sink = scene.drain(expect=3)
    [(error, _)] = holds(scene)
    assert "Failing row contains (refused)" in error
    assert "checked_secret_check" in sink.stderr
    assert "refused" not in sink.stderr


def test_status_shows_a_jump_of_the_groups_offset_with_the_way_back(scene):
    scene.send(2)
    scene.drain()
    scene.send(7)
    scene.commit_as_operator({0: 9})
    scene.drain()
    found = attention(scene)["skipped"]
    assert "7 record(s)" in found["why"]
    assert "--to-offset 2" in found["fix"]
