"""When a consumer that delivers nothing is built again. The clock is the test's own."""

from types import SimpleNamespace

import pytest

from relay.inbox import monitors
from relay.inbox.consumer.member import Assignment
from relay.inbox.consumer.offsets import SinkPosition

STILL, MOVING = ("topic", 0), ("topic", 1)


@pytest.mark.parametrize(
    ("others_move", "paused", "stalled_after"), [(False, False, 32), (True, False, 302), (False, True, None)]
)
def test_the_wait_counts_from_when_there_was_something_to_read(
    monkeypatch, others_move, paused, stalled_after
):
    now = 0
    monkeypatch.setattr(monitors, "time", SimpleNamespace(monotonic=lambda: now))
    assignments = {partition: Assignment(SinkPosition("id", 5), fetched=5) for partition in (STILL, MOVING)}
    member = SimpleNamespace(assignments=assignments, paused=paused, has_joined=True, last_progress=0)
    worker = SimpleNamespace(stalled=False)
    watch = monitors.LagMonitor("sink", [worker], None)

    idle_until, found = 3600, None
    for now in range(0, idle_until + 600, 2):
        if others_move:
            assignments[MOVING].fetched, member.last_progress = now, now
        watch._find_stalls([(worker, member)], {STILL: 5 if now < idle_until else 6, MOVING: 5})
        if worker.stalled:
            found = now - idle_until
            break

    assert found == stalled_after
