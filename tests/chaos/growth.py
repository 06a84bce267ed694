"""Whether daemons' memory, threads and file descriptors stay flat."""

import contextlib
import itertools
import statistics
import threading
from collections import defaultdict

import psutil

MEMORY = "memory, MB"
# What each may rise by from one quarter of a daemon's life to the next.
ALLOWED = {MEMORY: 8, "threads": 2, "file descriptors": 2}
LEAST_SAMPLES = 40


class Sampler(contextlib.AbstractContextManager):
    """Samples the processes that `watched()` returns by name. A name's new process starts its samples afresh."""

    def __init__(self, watched, interval=0.5):
        self._watched, self._interval = watched, interval
        self._samples, self._pids = defaultdict(list), {}
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._thread.join()

    def _run(self):
        while not self._stopping.wait(self._interval):
            for name, daemon in self._watched().items():
                if self._pids.get(name) != daemon.pid:
                    self._pids[name], self._samples[name] = daemon.pid, []
                with contextlib.suppress(psutil.Error):
                    process = psutil.Process(daemon.pid)
                    sample = process.memory_info().rss / 1e6, process.num_threads(), process.num_fds()
                    self._samples[name].append(sample)

    def levels(self):
        """By name and resource, its median in each quarter. A process with too few samples is left out."""
        return {
            name: dict(zip(ALLOWED, map(quarters, zip(*samples, strict=True)), strict=True))
            for name, samples in self._samples.items()
            if len(samples) >= LEAST_SAMPLES
        }


def quarters(values):
    edges = [len(values) * quarter // 4 for quarter in range(5)]
    return [round(statistics.median(values[start:end])) for start, end in itertools.pairwise(edges)]


def grown(levels):
    """The (name, resource) pairs that rose by more than is allowed in every quarter.

    One step is not growth: a standby becomes the owner, or a first backlog fills the buffers.
    """
    return [
        (name, resource)
        for name, resources in levels.items()
        for resource, medians in resources.items()
        if all(later - earlier > ALLOWED[resource] for earlier, later in itertools.pairwise(medians))
    ]
