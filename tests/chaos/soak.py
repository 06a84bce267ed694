"""A run with every fault: those of orders.py, failovers, full disks, and an upgrade or a registry's outages."""

import contextlib
import gc
import itertools
import math
import shutil
import time
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

from relay.sandbox import SchemaRegistry
from tests.chaos import growth
from tests.chaos.faults import BROKER_SUBJECT, Fault, Injector, Missed, Pace, cut, frozen, standard_faults
from tests.chaos.hosts import HostPair
from tests.chaos.lag import Lag
from tests.chaos.orders import PUBLISHERS, SETTLE_SECONDS, SINKS, SLOW_BAD_EVENT, Orders
from tests.chaos.rig import POSTGRES, Fleet, Rig
from tests.support.proxy import Proxy
from tests.support.registry import RegistryUser, avro_record
from tests.support.waiting import wait_until

SPARED = (PUBLISHERS[0], SINKS[0])
AT_ONCE = 7

_DAEMONS = tuple(itertools.chain(*zip(PUBLISHERS, SINKS, strict=True)))
# A crash tears no page, so whole pages in the WAL would only cost time.
_POSTGRES = POSTGRES | {"shared_buffers": "256MB", "full_page_writes": "off"}
_EMPTY_DISK, _DISK_PER_EVENT = 1 << 30, 1500
_SCHEMA = {"number": "long", "padding": ("string", "")}
# A publisher asks the registry every 10 s, and a request may stay silent for 3 s.
_NOTICING_TIME = 15
# A slow bad event is not drawn this near the end, since the run would wait for it to be parked.
_LAST_SECONDS = 45


class Mode(NamedTuple):
    after_publish: str = "mark"
    transactional: bool = False
    upgrade: bool = False  # starts on the released commit, which has only mark and delete, and no registry
    registry: bool = False

    def __str__(self):
        return ", ".join([self.after_publish, *(name for name in self._fields[1:] if getattr(self, name))])


@dataclass
class Result:
    """What one run did and found. A run that did not get to its verdict has only `error`."""

    seed: int
    mode: Mode
    seconds: float = 0  # from the first fault to the end of the last
    events: int = 0
    applied_under_faults: int = 0
    repeats: int = 0
    faults: dict = field(default_factory=dict)
    missed: dict = field(default_factory=dict)
    protocol: dict = field(default_factory=dict)
    findings: dict = field(default_factory=dict)  # counts, which should all be 0
    examples: list = field(default_factory=list)  # of the findings
    levels: dict = field(default_factory=dict)
    error: str | None = None

    @property
    def failed(self):
        return bool(self.error) or any(self.findings.values())


class SoakRig(Rig):
    """The brokers and the registry serve many runs. Each run has PostgreSQL servers of its own."""

    def _start_postgres(self):
        self.servers = []

    @contextlib.contextmanager
    def postgres(self, disk_size):
        with HostPair(_POSTGRES, disk_size) as source, HostPair(_POSTGRES, disk_size) as target:
            self.servers = [source, target]
            self.links |= {"postgres-0": source, "postgres-1": target}
            yield

    def proxied(self, database):
        [server] = [server for server in self.servers if server.has_port(database.port)]
        return server.proxied(database.url)

    @cached_property
    def registry(self):
        return self.enter_context(SchemaRegistry())


class Soak(Orders):
    """`seconds` is how long the faults are to last, which also sizes the disks."""

    # Larger transactions make an event cheaper to write.
    sizes = (1, 1, 2, 5, 20, 60, 250)

    def __init__(self, rig, mode, seed, seconds, rate, mutant=None):
        super().__init__(
            rig, seed, rate, mutant, after_publish=mode.after_publish, transactional=mode.transactional
        )
        self.mode, self._seconds = mode, seconds
        self._versions, self._last_step = itertools.count(), math.inf

    def _new_fleet(self):
        released = _DAEMONS if self.mode.upgrade else ()
        # Forked, so that a restart does not spend a second on imports.
        return Fleet(self.rig, self._mutant, spared=SPARED, released=released)

    def _new_database(self, server):
        database = self.rig.servers[server].database()
        migration = self.fleet.command("migrate", database=database, released=self.mode.upgrade)
        assert migration.wait(SETTLE_SECONDS) == 0, migration.describe()
        return database

    def _set_up(self):
        most_events = self._rate * (self._seconds + 60)
        self.enter_context(self.rig.postgres(_EMPTY_DISK + int(_DISK_PER_EVENT * most_events)))
        self.callback(self.rig.topics.delete_created)
        super()._set_up()
        if self.mode.registry:
            self._use_registry(self.rig.registry)

    def _start(self):
        super()._start()
        self.end = time.monotonic() + self._seconds

    def faults(self, *, slow):
        """Bad events wait for the upgrade, since the released commit makes fewer promises about them."""
        of_servers = {fault.kind for fault in standard_faults(self.rig, self.fleet)}

        def adjusted(fault):
            if fault.subject == BROKER_SUBJECT:  # a broker's start takes many seconds of processor time
                return fault._replace(weight=fault.weight / 2)
            if fault.kind in of_servers:
                return fault
            return fault._replace(is_possible=partial(self._is_time_for, fault))

        return [*map(adjusted, super().faults(slow=slow)), *self._own_faults()]

    def _is_time_for(self, fault):
        too_late = fault.subject == SLOW_BAD_EVENT and time.monotonic() > self.end - _LAST_SECONDS
        return not too_late and not self.fleet.released and fault.is_possible()

    def _own_faults(self):
        faults = []
        for number, server in enumerate(self.rig.servers):
            faults += [
                Fault("PostgreSQL failover", 0.6, f"postgres-{number}", server.failover, 3),
                Fault("full disk", 1, f"postgres-{number}", server.full_disk, 4),
            ]
        if self.mode.registry:
            faults += [
                Fault(kind, 3, "the registry", partial(self.registry_outage, fault), 8)
                for kind, fault in (
                    ("registry cut off", partial(cut, self._registry_link)),
                    ("registry SIGSTOP", partial(frozen, self.rig.registry.process)),
                )
            ]
        return faults

    def owed(self, seconds):
        """Also each of this module's faults, spread over the run. An upgrade comes early, and all else after it."""
        own = self._own_faults()
        # At this pace, the source would never stay up for as long as a repartition takes.
        owed = [
            (at, f._replace(subject="postgres-0") if f.kind == "repartition" else f)
            for at, f in super().owed(seconds)
        ]
        owed += [*((seconds * n / (len(own) + 2), f) for n, f in enumerate(own, 1))]
        if not self.mode.upgrade:
            return owed
        later = [(at, fault._replace(is_possible=lambda: not self.fleet.released)) for at, fault in owed]
        steps = [
            Fault("relay upgraded", 0, name, partial(self._upgrade, name), 1, partial(self._is_next, name))
            for name in _DAEMONS
        ]
        migration = Fault("migration under load", 0, "the schema", self._migrate, 0)
        return [*((seconds / 12, step) for step in (migration, *steps)), *later]

    def _is_next(self, name):
        """One daemon at a time, with a pause in which both versions share the work."""
        first = next(each for each in _DAEMONS if each in self.fleet.released)
        return name == first and time.monotonic() > self._last_step + self._seconds / 60

    @contextlib.contextmanager
    def _migrate(self):
        """Another fault may end the command. An operator runs it again."""
        for options in (self._publishing, self._sinking):
            wait_until(
                lambda options=options: self.fleet.command("migrate", **options).wait(SETTLE_SECONDS) == 0,
                SETTLE_SECONDS,
                "the migration",
                interval=1,
            )
        self._last_step = time.monotonic()
        yield

    @contextlib.contextmanager
    def _upgrade(self, name):
        self.fleet.take(name).stop()
        yield
        self._last_step = time.monotonic()
        self.fleet.released.remove(name)
        self.fleet.start(name)

    def _use_registry(self, registry):
        self._registry_link = self.enter_context(Proxy(registry.port))
        self._register_version()
        url = registry.url.replace(f":{registry.port}/", f":{self._registry_link.port}/")
        publishing, sinking = self._publishing["settings"], self._sinking["settings"]
        publishing["registry"] = sinking["registry"] = {"url": url}
        publishing["outbox"]["format"] = sinking["sinks"][self._sink]["format"] = "registry"

    def _register_version(self):
        schema = avro_record(**_SCHEMA) | {"doc": f"Version {next(self._versions)} for {self.topic}"}
        RegistryUser(self.rig.registry.url).register(f"{self.topic}-value", schema)

    @contextlib.contextmanager
    def registry_outage(self, fault):
        """Begins once a daemon has logged it. A new schema follows, so that sinks have one to fetch in the next."""

        def outages():
            return sum(len(p.logs("outage", loop="schema-registry", level="error")) for p in daemons())

        def daemons():
            return {*at_first, *self.fleet.daemons.copy().values()}

        at_first = set(self.fleet.daemons.copy().values())
        before, deadline = outages(), time.monotonic() + _NOTICING_TIME
        with fault():
            while not (noticed := outages() > before) and time.monotonic() < deadline:
                time.sleep(1)
            yield
        self._register_version()
        if not noticed:
            raise Missed

    def effects(self):
        return self.target.value("SELECT count(*) FROM effects")

    def lag(self):
        return Lag(lambda: len(self.writers.acknowledged), self.effects, self._rate)

    def watched(self):
        """The daemons that live through the whole run, or since its upgrade."""
        names = self.fleet.spared - self.fleet.released
        return {name: daemon for name, daemon in self.fleet.daemons.copy().items() if name in names}

    def keep_logs(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        for version, relay in zip(("today", "released"), self.fleet.relays(), strict=False):
            for process in relay.processes:
                shutil.copy(process.log, folder / f"{version}-{process.name}-{process.arguments[0]}.log")
        for side, server in zip(("source", "target"), self.rig.servers, strict=True):
            for host, log in enumerate(server.logs()):
                shutil.copy(log, folder / f"postgres-{side}-{host}.log")
        for broker in self.rig.kafka.brokers:
            shutil.copy(broker.process.log, folder)


def run(rig, mode, seed, seconds, rate, faults_a_minute, logs, say=print):
    """Returns the `Result`, or raises if the run cannot finish. A run that fails leaves its logs in `logs`."""
    with Soak(rig, mode, seed, seconds, rate) as scene:
        result = None
        try:
            result = _run(scene, seed, seconds, faults_a_minute, say)
            return result
        finally:
            if not result or result.failed:
                scene.keep_logs(logs)
                say(f"The logs are in {logs}")


def _run(scene, seed, seconds, faults_a_minute, say):
    # Mostly short, so that events still flow between so many faults.
    pace = Pace(faults_a_minute, AT_ONCE, lambda chance: chance.triangular(0.05, 1, 0.05), arrears=20)
    injector, began = Injector(scene.fleet, scene.faults(slow=True), seed, say, pace), time.monotonic()

    def is_over():
        """The writers stop with the last draw, since a bad event may still have to get through the backlog."""
        if over := time.monotonic() > scene.end:
            scene.writers.stop()
        return over

    # A fault that strikes a stalled relay tests little, and without a rest most events would pass after the last.
    with growth.Sampler(scene.watched) as sampler, scene.lag() as lag:
        injector.run(is_over, scene.owed(seconds), lambda: lag.is_high)
    lasted, applied = time.monotonic() - began, scene.effects()
    say(f"Faults are over, with {len(scene.writers.acknowledged):,} events written and {applied:,} applied")
    scene.settle()
    say("Settled")
    with _without_garbage_collection():
        verdict = scene.verdict()
    levels, surprises = sampler.levels(), scene.fleet.surprises()
    grown = growth.grown(levels)
    return Result(
        seed,
        scene.mode,
        seconds=round(lasted, 1),
        events=verdict.committed,
        applied_under_faults=applied,
        repeats=verdict.repeats,
        faults=dict(injector.done),
        missed=dict(injector.missed),
        protocol=verdict.protocol,
        findings=verdict.counts() | {"unexpected errors": len(surprises), "grown": len(grown)},
        examples=[
            *verdict.examples(),
            *map(str, surprises[:5]),
            *(f"{name} grew: {resource}: {levels[name][resource]}" for name, resource in grown),
        ],
        levels=levels,
    )


@contextlib.contextmanager
def _without_garbage_collection():
    """The checker makes millions of tuples and no cycles, and the collector would visit them again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
