"""The long run's bookkeeping: what counts as a fault, as growth, and towards the goal."""

import contextlib
import math
from types import SimpleNamespace

import pytest

from tests.chaos import growth
from tests.chaos.faults import Fault, Injector, Missed
from tests.chaos.lag import Lag
from tests.chaos.series import FINDINGS, OVERHEAD, SHORTEST_RUN, Series, report
from tests.chaos.soak import Mode, Result


def result(seed, events, faults, **findings):
    return Result(
        seed,
        Mode("leave", registry=True),
        seconds=60,
        events=events,
        applied_under_faults=events // 2,
        faults={"link cut": faults},
        missed={"full disk": 7},
        findings=dict.fromkeys(FINDINGS, 0) | findings,
    )


def test_a_series_goes_on_from_its_file_and_counts_only_finished_runs(tmp_path):
    file = tmp_path / "new" / "series.jsonl"
    runs = [result(1, 4000, 30), Result(2, Mode(), error="no broker"), result(3, 2000, 20, lost=3)]
    for run in runs:
        Series(file, 10_000, 100).add(run, "a commit")
    series = Series(file, 10_000, 100)
    assert series.results == runs
    assert series.missing() == (4000, 50)
    assert [run.failed for run in runs] == [False, True, True]
    text = report(series.results)
    assert "| All |  | 2.0 | 6,000 | 50% | 50 | 0 | 3 | 0 | 0 | 0 | 0 |" in text
    assert "| full disk | 0 | 14 |" in text
    assert "Seed 2 (mark) did not finish" in text
    assert "Seed 3 (leave, registry) failed" in text


@pytest.mark.parametrize(
    ("events", "faults", "time_left", "seconds"),
    [
        (0, 0, math.inf, 240),
        (10**6, 0, math.inf, 240),
        (0, 1000, math.inf, 240),
        (10**6, 999, math.inf, SHORTEST_RUN),
        (10**6, 1000, math.inf, None),
        (0, 0, 100 + OVERHEAD, 100),
        (0, 0, SHORTEST_RUN + OVERHEAD - 1, None),
    ],
)
def test_the_next_run_fits_the_goal_and_the_time(tmp_path, events, faults, time_left, seconds):
    series = Series(tmp_path / "series.jsonl", 10**6, 1000)
    series.add(result(1, events, faults), "a commit")
    assert series.next_length(240, 1000, 60, time_left) == seconds


def test_a_fault_counts_as_what_it_amounted_to():
    @contextlib.contextmanager
    def missing(instead):
        yield
        raise Missed(instead)

    faults = [
        Fault("aimed", 0, "a", contextlib.nullcontext, 0),
        Fault("aimed", 0, "b", lambda: missing("plain"), 0),
        Fault("aimed", 0, "c", lambda: missing(None), 0),
    ]
    injector = Injector(SimpleNamespace(check_running=lambda: None), [], seed=1)
    injector.run(lambda: True, [(0, fault) for fault in faults])
    assert (injector.done, injector.missed) == ({"aimed": 1, "plain": 1}, {"aimed": 1})


def test_faults_wait_from_a_high_lag_until_the_sinks_have_nearly_caught_up():
    behind, states = iter([2000, 2600, 2000, 1000, 2000]), []
    lag = Lag(written=lambda: 9000, applied=lambda: 9000 - next(behind), rate=100)
    for _ in range(5):
        lag.measure()
        states.append(lag.is_high)
    assert states == [False, True, True, False, False]


@pytest.mark.parametrize(
    ("threads", "grows"),
    [
        ([20 + n // 8 for n in range(100)], True),
        ([20] * 50 + [60] * 50, False),
        ([20 + n * (n % 5 == 0) for n in range(100)], False),
        ([20 + n // 25 for n in range(100)], False),
    ],
    ids=["a leak", "one step", "spikes", "within what is allowed"],
)
def test_only_a_steady_rise_is_growth(threads, grows):
    levels = {"sink": {"threads": growth.quarters(threads)}}
    assert growth.grown(levels) == [("sink", "threads")] * grows
