"""When a process's second worker takes a turn."""

from types import SimpleNamespace

import pytest

from relay.outbox import pacing
from relay.outbox.pacing import Pace


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0)
    monkeypatch.setattr(pacing, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_a_spare_stays_out_until_the_first_workers_batch_is_slow(clock):
    pace = Pace(last_work=clock.now)
    for _ in range(10):
        assert pace.until_next_poll(spare=False) == 0
        clock.now += 0.005
        assert pace.until_next_poll(spare=True) == pytest.approx(0.015)
    clock.now += 0.016
    assert pace.until_next_poll(spare=True) == 0


def test_a_spare_works_on_a_backlog_however_quick_its_batches_are(clock):
    pace = Pace(last_work=clock.now, backlog=True)
    assert pace.until_next_poll(spare=False) == pace.until_next_poll(spare=True) == 0


def test_a_spare_takes_over_the_idle_polls_of_a_first_worker_that_is_stuck(clock):
    pace = Pace(last_work=clock.now - 10, last_empty_poll=clock.now)
    assert pace.until_next_poll(spare=False) == pytest.approx(0.1)
    assert pace.until_next_poll(spare=True) == 0.5
    clock.now += 0.5
    assert pace.until_next_poll(spare=True) == 0
