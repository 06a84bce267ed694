"""Faults, and the seeded schedule that does them. Each returns a context that mends it on leaving."""

import contextlib
import random
import signal
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import methodcaller
from typing import NamedTuple

import psycopg

MEAN_GAP = 2.5
AT_ONCE = 3
BROKER_SUBJECT = "a broker"

_TERMINATE = """
SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity
WHERE backend_type = 'client backend' AND pid <> pg_backend_pid() AND random() < 0.7
"""


class Fault(NamedTuple):
    kind: str
    weight: float
    subject: str  # Two faults with one subject never overlap.
    apply: Callable[[], contextlib.AbstractContextManager]
    longest: float
    is_possible: Callable[[], bool] = lambda: True


def standard_faults(rig, fleet):
    faults = []

    def add(kind, weight, longest, apply, subjects):
        for subject, target in subjects:
            faults.append(Fault(kind, weight / len(subjects), subject, partial(apply, target), longest))

    daemons = [(name, name) for name in fleet.daemons]
    add("relay SIGKILL", 20, 2, partial(end_daemon, fleet, signal.SIGKILL), daemons)
    add("relay SIGTERM", 5, 1, partial(end_daemon, fleet, signal.SIGTERM), daemons)
    # The longest freezes outlast the timeout after which the server takes a publisher's lanes back.
    add("relay SIGSTOP", 15, 12, lambda name: frozen(fleet.daemons[name]), daemons)
    brokers = [(BROKER_SUBJECT, broker) for broker in rig.kafka.brokers]
    add("broker SIGKILL", 5, 3, kill_broker, brokers)
    add("broker SIGSTOP", 6, 8, lambda broker: frozen(broker.process), brokers)
    servers = [(f"postgres-{number}", server) for number, server in enumerate(rig.servers)]
    add("PostgreSQL crash", 6, 1, crash_postgres, servers)
    add("backends terminated", 8, 0, terminate_backends, servers)
    links = [(f"link to {name}", link) for name, link in rig.links.items()]
    add("link cut", 8, 4, cut, links)
    add("link silenced", 6, 7, silenced, links)
    add("replies silenced", 6, 7, partial(silenced, requests=False), links)
    return faults


@contextlib.contextmanager
def _then(mend, *subjects):
    """Also after an error: the rig outlives a test that fails."""
    try:
        yield
    finally:
        for subject in subjects:
            mend(subject)


def end_daemon(fleet, number, name):
    fleet.take(name).stop(number)
    return _then(fleet.start, name)


def frozen(*processes):
    for process in processes:
        process.freeze()
    return _then(methodcaller("thaw"), *processes)


def kill_broker(broker):
    broker.kill()
    return _then(methodcaller("start"), broker)


def crash_postgres(server):
    server.crash()
    return _then(methodcaller("start"), server)


def terminate_backends(server):
    with psycopg.connect(server.superuser_url, autocommit=True) as conn:
        conn.execute(_TERMINATE)
    return contextlib.nullcontext()


def cut(*links):
    for link in links:
        link.cut()
    return _then(methodcaller("restore"), *links)


def silenced(*links, requests=True):
    for link in links:
        link.silence(requests=requests)
    return _then(methodcaller("restore"), *links)


class Injector(contextlib.AbstractContextManager):
    """The seed fixes the draws. A draw whose subject is busy is dropped, so timing shapes a run too."""

    def __init__(self, fleet, faults, seed, say=print):
        self.done = Counter()
        self._fleet, self._faults, self._say = fleet, faults, say
        self._chance = random.Random(seed)
        self._pool = ThreadPoolExecutor(2 * AT_ONCE)
        self._busy = {}

    def run(self, finished):
        """Does faults until `finished()`, and returns once all are mended."""
        while not finished():
            self.check()
            [fault] = self._chance.choices(self._faults, [fault.weight for fault in self._faults])
            seconds, gap = self._chance.uniform(0, fault.longest), self._chance.uniform(0, 2 * MEAN_GAP)
            started = len(self._busy) < AT_ONCE and self.start(fault, seconds)
            time.sleep(gap if started else 0.2)
        self.wait()

    def start(self, fault, seconds):
        if fault.subject in self._busy or not fault.is_possible():
            return False
        self._say(f"{fault.kind}: {fault.subject}, {seconds:.1f} s")
        self._busy[fault.subject] = self._pool.submit(self._do, fault, seconds)
        return True

    def check(self):
        self._fleet.check_running()
        for subject, work in list(self._busy.items()):
            if work.done():
                self.done[self._busy.pop(subject).result()] += 1

    def wait(self):
        for work in self._busy.values():
            work.result()
        self.check()

    @staticmethod
    def _do(fault, seconds):
        with fault.apply():
            time.sleep(seconds)
        return fault.kind

    def __exit__(self, *_):
        self._pool.shutdown(wait=False, cancel_futures=True)
