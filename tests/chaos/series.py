"""Runs in every mode, one after another, until their events and faults add up to a goal."""

import contextlib
import dataclasses
import json
import subprocess
import time
import traceback
from collections import Counter

from tests.chaos import growth, soak
from tests.chaos.soak import Mode, Result, SoakRig
from tests.support.programs import program
from tests.support.runner import ROOT

# The first four cover every kind of fault.
MODES = (
    Mode("mark", upgrade=True),
    Mode("leave", registry=True),
    Mode("mark", transactional=True),
    Mode("delete", upgrade=True),
    Mode("leave", transactional=True, registry=True),
    Mode("mark", registry=True),
    Mode("leave"),
    Mode("delete", transactional=True),
)
SHORTEST_RUN = 90
# What a run takes beyond its faults: to set up, to settle and to be checked.
OVERHEAD = 60
FINDINGS = ("lost", "phantom", "doubled", "overtaken", "wrongly parked")


class Series:
    """The results so far, which are kept in `file`, a line of JSON for each run."""

    def __init__(self, file, events, faults):
        self._file, self._goal = file, (events, faults)
        lines = map(json.loads, file.read_text().splitlines()) if file.exists() else ()
        self.results = [Result(**line["result"] | {"mode": Mode(*line["result"]["mode"])}) for line in lines]

    def add(self, result, commit):
        self.results.append(result)
        self._file.parent.mkdir(parents=True, exist_ok=True)
        with self._file.open("a") as file:
            file.write(json.dumps({"commit": commit, "result": dataclasses.asdict(result)}) + "\n")

    def missing(self):
        """The events and the faults that the goal still lacks."""
        events = sum(result.events for result in self.results)
        faults = sum(sum(result.faults.values()) for result in self.results)
        return max(self._goal[0] - events, 0), max(self._goal[1] - faults, 0)

    def next_length(self, longest, rate, faults_a_minute, time_left):
        """The seconds of faults in the next run, or None if the goal is reached or there is no time for one."""
        events, faults = self.missing()
        if not (events or faults) or time_left - OVERHEAD < min(SHORTEST_RUN, longest):
            return None
        needed = 1.2 * max(events / rate, 60 * faults / faults_a_minute)
        return min(longest, time_left - OVERHEAD, max(needed, SHORTEST_RUN))

    def run(self, first_seed, longest, rate, faults_a_minute, time_limit, say):
        """Goes on after a run that fails, unless two in a row could not finish."""
        deadline, commit, rig, unfinished = time.monotonic() + time_limit, _commit(), None, 0
        with contextlib.ExitStack() as servers:
            while unfinished < 2 and (
                seconds := self.next_length(longest, rate, faults_a_minute, deadline - time.monotonic())
            ):
                seed, mode = first_seed + len(self.results), MODES[len(self.results) % len(MODES)]
                say(f"Seed {seed}: {mode}, {seconds:.0f} s")
                rig = rig or servers.enter_context(SoakRig())
                logs = self._file.with_name(f"{self._file.stem}-seed-{seed}")
                try:
                    result = soak.run(rig, mode, seed, seconds, rate, faults_a_minute, logs, say)
                    unfinished = 0
                except Exception:
                    result = Result(seed, mode, error=traceback.format_exc())
                    servers.close()  # some fault may not have been mended
                    rig, unfinished = None, unfinished + 1
                self.add(result, commit)
                outcome = "FAILED" if result.failed else "passed"
                say("Seed {} {}. {:,} events and {:,} faults to go".format(seed, outcome, *self.missing()))


def _commit():
    command = [program("git"), "-C", ROOT, "describe", "--always", "--dirty"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def report(results):
    """Markdown: the runs, the kinds of fault, the long-lived daemons, and whatever went wrong."""
    finished = [result for result in results if not result.error]
    parts = [_runs(finished), _faults(finished), _levels(finished)] if finished else []
    for result in results:
        name = f"Seed {result.seed} ({result.mode})"
        if result.error:
            parts.append(f"{name} did not finish, and is not counted:\n{result.error}")
        elif result.failed:
            parts.append("\n".join([f"{name} failed:", *result.examples]))
        elif not result.levels:
            parts.append(f"{name} was too short to show growth.")
    return "\n\n".join(filter(None, parts))


def _runs(results):
    def row(seed, mode, runs):
        events = sum(run.events for run in runs)
        return [
            seed,
            mode,
            f"{sum(run.seconds for run in runs) / 60:.1f}",
            events,
            f"{sum(run.applied_under_faults for run in runs) / events:.0%}",
            sum(sum(run.faults.values()) for run in runs),
            sum(run.repeats for run in runs),
            *(sum(run.findings[kind] for run in runs) for kind in FINDINGS),
        ]

    headings = ["Seed", "Mode", "Minutes", "Events", "Applied under faults", "Faults", "Repeats in the topic"]
    rows = [row(result.seed, str(result.mode), [result]) for result in results]
    rows += [row("All", "", results)] if len(results) > 1 else []
    return _table([*headings, *map(str.capitalize, FINDINGS)], rows, texts=2)


def _faults(results):
    done, missed, protocol = (
        sum((Counter(getattr(result, name)) for result in results), Counter())
        for name in ("faults", "missed", "protocol")
    )
    rows = [[kind, done[kind], missed[kind]] for kind, _ in (done + missed).most_common()]
    table = _table(["Fault", "Done", "Without effect, not counted"], rows, texts=1)
    steps = ", ".join(f"{count:,} {step}" for step, count in protocol.items())
    return f"{table}\n\nWith transactions: {steps}." if steps else table


def _levels(results):
    rows = [
        [result.seed, name, *(", ".join(map(str, levels[resource])) for resource in growth.ALLOWED)]
        for result in results
        for name, levels in sorted(result.levels.items())
    ]
    headings = ["Seed", "Daemon", *(f"{name[0].upper()}{name[1:]}, by quarter" for name in growth.ALLOWED)]
    return rows and _table(headings, rows, texts=2)


def _table(headings, rows, texts):
    """The first `texts` columns are aligned left."""
    rule = ["---"] * texts + ["---:"] * (len(headings) - texts)
    cells = (
        [f"{cell:,}" if isinstance(cell, int) else cell for cell in row] for row in [headings, rule, *rows]
    )
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)
