"""Members come and go."""

import pytest

from tests.inbox.consumer.scene import assigned, wait_shared
from tests.support.waiting import wait_until

LONG_SESSION = {"session.timeout.ms": 120_000}


@pytest.fixture
def scene(new_scene):
    return new_scene(partitions=8)


def instance(name):
    return {"RELAY_KAFKA_INSTANCE_ID": name}


@pytest.mark.parametrize("protocol", ["cooperative", "eager", "consumer"])
def test_scaling_from_one_to_four_to_two_under_load(scene, protocol):
    with scene.load():
        sinks = [scene.start(protocol=protocol)]
        scene.wait_for_progress(40)
        sinks += [scene.start(protocol=protocol) for _ in range(3)]
        wait_shared(sinks, 8)
        workers = "SELECT count(DISTINCT worker) FROM effects"
        wait_until(lambda: scene.database.value(workers) >= 3, what="the new members to work")
        assert [sinks.pop().stop(), sinks.pop().stop()] == [0, 0]
        wait_shared(sinks, 8)
        scene.wait_for_progress(40)
    scene.finish()

    group = scene.group()
    assert group.type.name == ("CONSUMER" if protocol == "consumer" else "CLASSIC")
    assignors = {"cooperative": "cooperative-sticky", "eager": "range", "consumer": "uniform"}
    assert group.partition_assignor == assignors[protocol]
    assert (sinks[0].logs("revoked")[0]["total"] == 0) == (protocol == "eager")


def test_changing_protocol_by_rolling_restarts(scene):
    with scene.load():
        old = scene.start(protocol="eager")
        scene.wait_for_progress()
        # The two classic protocols cannot share a group: the newcomer says so, and waits for its turn.
        classic = scene.start(protocol="cooperative")
        assert "protocol" in classic.wait_for_log("kafka_error")["error"]
        assert old.stop() == 0
        wait_shared([classic], 8)

        modern = scene.start(protocol="consumer")
        wait_shared([classic, modern], 8)
        assert classic.stop() == 0
        wait_shared([modern], 8)
        scene.wait_for_progress(40)
    scene.finish()


def test_a_static_member_restarts_without_a_rebalance(scene):
    def start(name):
        return scene.start(static_membership=True, env=instance(name), properties=LONG_SESSION)

    with scene.load():
        steady, restarted = start("a"), start("b")
        wait_shared([steady, restarted], 8)
        wait_until(lambda: assigned(steady) == 4 and scene.group().state.name == "STABLE")
        revocations = steady.logs("revoked")
        for end in ("stop", "kill"):
            getattr(restarted, end)()
            restarted = start("b")
            wait_shared([steady, restarted], 8)
        scene.wait_for_progress(40)
    scene.finish()
    assert steady.logs("revoked") == revocations
    assert sorted(member.group_instance_id for member in scene.group().members) == ["a", "b"]


def test_a_duplicate_instance_id_ends_the_older_classic_member(scene):
    older = scene.start(static_membership=True, env=instance("twin"))
    wait_shared([older], 8)
    scene.start(static_membership=True, env=instance("twin"))

    assert older.wait(60) == 78
    error = older.logs("failed")[0]["error"]
    assert "'twin'" in error
    assert "RELAY_KAFKA_INSTANCE_ID" in error
    scene.send(40)
    scene.finish()


def test_a_duplicate_instance_id_waits_under_the_consumer_protocol(scene):
    options = {"protocol": "consumer", "static_membership": True, "env": instance("twin")}
    older = scene.start(**options)
    wait_shared([older], 8)
    newer = scene.start(**options)

    assert "'twin'" in newer.wait_for_log("outage", loop=f"sink-{scene.name}")["error"]
    newer.wait_for(lambda: newer.metric("relay_errors_total", kind="kafka") >= 4)
    assert not newer.logs("outage_over", loop=f"sink-{scene.name}")
    assert older.stop() == 0
    scene.send(40)
    scene.finish()
    assert len(newer.logs("outage", loop=f"sink-{scene.name}", level="error")) == 1


def test_the_consumer_protocol_refuses_classic_properties_by_name(scene):
    refused = scene.drain(protocol="consumer", properties={"session.timeout.ms": 9000}, expect=78)
    assert "remove session.timeout.ms" in refused.stderr


def test_workers_run_side_by_side_and_keep_each_aggregate_on_one(scene):
    sink = scene.start(workers=3, static_membership=True, handler_timeout=120, properties=LONG_SESSION)

    def shares():
        group = scene.group()
        held = [[p.partition for p in member.assignment.topic_partitions] for member in group.members]
        return len(held) == 3 and sorted(map(len, held)) == [2, 3, 3] and held

    held = wait_until(shares, interval=0.2)
    sink.wait_for(lambda: sink.metric("relay_sink_assigned_partitions") == 8)
    gates = [scene.send_gate(prefix=f"G{own[0]}-", partition=own[0]) for own in held]
    for gate in gates:
        gate.wait_reached()
    for gate in gates:
        gate.open()
    scene.send(400, aggregates=40)
    scene.finish()

    per_aggregate = "SELECT DISTINCT count(DISTINCT worker) FROM effects GROUP BY aggregate"
    assert scene.database.column(per_aggregate) == [1]
    assert sink.stop() == 0
