"""SIGTERM ends a sink step by step, within its grace period."""

import signal

from tests.support.waiting import wait_until

STEPS = {
    "stopping",
    "fetching_stopped",
    "batch_finished",
    "batch_rolled_back",
    "offsets_committed",
    "left_group",
    "stopped",
    "stopped_at_once",
}
LONG_SESSION = {"session.timeout.ms": 120_000}


def steps(sink):
    return [line["event"] for line in sink.logs() if line["event"] in STEPS]


def stop_at_gate(scene, grace):
    """The batch in hand has events before the gate and after it."""
    scene.send(10, partition=0)
    gate = scene.send_gate(partition=0)
    scene.send(50, partition=0)
    sink = scene.start(settings={"daemon": {"grace": grace}}, properties=LONG_SESSION, handler_timeout=300)
    gate.wait_reached()
    sink.signal(signal.SIGTERM)
    sink.wait_for_log("fetching_stopped")
    return sink, gate


def test_the_batch_ends_after_the_event_in_hand(scene):
    sink, gate = stop_at_gate(scene, grace=120)
    gate.open()

    assert sink.wait(60) == 0
    assert steps(sink) == [
        *("stopping", "fetching_stopped", "batch_finished"),
        *("offsets_committed", "left_group", "stopped"),
    ]
    assert scene.count() == 11
    assert scene.committed() == scene.stored() == {0: 11, 1: 0, 2: 0}
    assert not scene.group().members
    scene.drain()
    scene.assert_once_in_order()


def test_a_batch_that_does_not_end_is_rolled_back(scene):
    sink, gate = stop_at_gate(scene, grace=9)

    assert sink.wait(60) == 0
    assert steps(sink) == [
        *("stopping", "fetching_stopped", "batch_rolled_back"),
        *("offsets_committed", "left_group", "stopped"),
    ]
    assert scene.count() == scene.stored()[0] == scene.committed()[0] <= 10
    gate.open()
    scene.drain()
    scene.assert_once_in_order()


def test_a_second_signal_exits_at_once(scene):
    sink, _ = stop_at_gate(scene, grace=3600)
    sink.signal(signal.SIGINT)

    assert sink.wait(60) == 1
    assert steps(sink) == ["stopping", "fetching_stopped", "stopped_at_once"]
    others = (
        "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND backend_xid IS NOT NULL"
    )
    wait_until(lambda: scene.database.value(others) == 0)
    assert scene.count() == scene.stored()[0] <= 10
