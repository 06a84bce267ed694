"""Faults, and the seeded schedule that does them. Each returns a context that mends it on leaving."""

import contextlib
import random
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from operator import methodcaller
from typing import NamedTuple

import psycopg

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


class Missed(Exception):
    """Raised by a fault, once it is mended, if it had no effect, or had that of the kind `instead`."""

    def __init__(self, instead=None):
        super().__init__(f"the fault amounted to {instead or 'nothing'}")
        self.instead = instead


class Pace(NamedTuple):
    a_minute: float
    at_once: int
    length: Callable[[random.Random], float]  # draws a fault's length, as a share of its longest
    arrears: float = 0  # how many seconds without a free subject are made up for afterwards


GENTLE = Pace(24, 3, random.Random.random)


def standard_faults(rig, fleet):
    faults = []

    def add(kind, weight, longest, apply, subjects):
        for subject, target in subjects:
            faults.append(Fault(kind, weight / len(subjects), subject, partial(apply, target), longest))

    daemons = [(name, name) for name in fleet.daemons]
    mortal = [(name, name) for name in fleet.daemons if name not in fleet.spared]
    add("relay SIGKILL", 20, 2, partial(end_daemon, fleet, signal.SIGKILL), mortal)
    add("relay SIGTERM", 5, 1, partial(end_daemon, fleet, signal.SIGTERM), mortal)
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
        if conn.execute(_TERMINATE).fetchone() == (0,):
            raise Missed
    return contextlib.nullcontext()


def cut(*links):
    for link in links:
        link.cut()
    return _then(methodcaller("restore"), *links)


def silenced(*links, requests=True):
    for link in links:
        link.silence(requests=requests)
    return _then(methodcaller("restore"), *links)


class Injector:
    """The seed fixes the draws. A draw whose subject is busy is dropped, so timing shapes a run too.

    `done` counts the faults that took effect, by kind, and `missed` those that did not.
    """

    def __init__(self, fleet, faults, seed, say=print, pace=GENTLE):
        self.done, self.missed = Counter(), Counter()
        self._fleet, self._faults, self._say, self._pace = fleet, faults, say, pace
        self._chance = random.Random(seed)
        self._busy = {}

    def run(self, finished, owed=(), held_off=lambda: False):
        """Does faults until `finished()`, and returns once all are mended. None is drawn while `held_off()`.

        Whatever is drawn, it also does each (seconds, fault) of `owed`, as soon after that time as it can.
        """
        began = due = time.monotonic()
        owed, pace = list(owed), self._pace
        while owed or not finished():
            self.check()
            now = time.monotonic()
            owed = [(at, f) for at, f in owed if now < began + at or not self.start(f, 0.75 * f.longest)]
            if self._faults and now >= due and not held_off():
                [fault] = self._chance.choices(self._faults, [fault.weight for fault in self._faults])
                seconds = fault.longest * pace.length(self._chance)
                gap = self._chance.uniform(0, 120 / pace.a_minute)
                if len(self._busy) < pace.at_once and self.start(fault, seconds):
                    due = max(due, now - pace.arrears) + gap
            time.sleep(0.2)
        while self._busy:
            time.sleep(0.2)
            self.check()

    def start(self, fault, seconds):
        if fault.subject in self._busy or not fault.is_possible():
            return False
        self._say(f"{fault.kind}: {fault.subject}, {seconds:.1f} s")
        self._busy[fault.subject] = outcome = Future()
        # Not a pool's thread, which would keep a failed run from exiting while it waits for a server.
        threading.Thread(target=self._do, args=(fault, seconds, outcome), daemon=True).start()
        return True

    def check(self):
        self._fleet.check_running()
        for subject, work in list(self._busy.items()):
            if work.done():
                meant, done = self._busy.pop(subject).result()
                if done:
                    self.done[done] += 1
                else:
                    self.missed[meant] += 1

    @staticmethod
    def _do(fault, seconds, outcome):
        try:
            with fault.apply():
                time.sleep(seconds)
        except Missed as miss:
            outcome.set_result((fault.kind, miss.instead))
        except Exception as error:
            outcome.set_exception(error)
        else:
            outcome.set_result((fault.kind, fault.kind))
