"""The orchestrator as the daemon runs it: a sink for the replies, and loops for the timers and the gauges."""

import time

from relay import metrics
from relay.config import Settings
from relay.database import Connection, Link, opening
from relay.inbox.service import SinkService
from relay.kafka import Cluster
from relay.saga.machine import FINISHED
from relay.saga.orchestrator import Orchestrator
from relay.saga.store import OpenCount

_POLL = 0.1
_STEP_TIME = 1.0
_GAUGE_INTERVAL = 2.0
_LOCK_PATIENCE = 0.25
_DRAIN_PATIENCE = 2.0


class _CheckedLink:
    def __init__(self, settings: Settings, orchestrator: Orchestrator) -> None:
        self._link, self._orchestrator = Link(settings.database), orchestrator

    def connect(self) -> Connection:
        if not self._link.is_open:
            self._link.close()
            self._orchestrator.check(self._link.conn)
        return self._link.conn

    def recover(self) -> None:
        self._link.close()

    close = recover


class _Timers(_CheckedLink):
    """Starts new sagas, sends retries and declares timeouts: one saga in each transaction."""

    def __init__(self, settings: Settings, sink: str, orchestrator: Orchestrator, cluster: Cluster) -> None:
        super().__init__(settings, orchestrator)
        self.name, self._cluster = f"sink-{sink}-saga-timers", cluster
        self._begin = opening(settings.database.timeout, lock=_LOCK_PATIENCE)

    def step(self) -> float:
        conn = self.connect()
        if not self._orchestrator.store.any_due(conn):
            return _POLL
        # No reply can come while Kafka is down, so an outage must not use up the retries.
        self._cluster.ping()
        deadline = time.monotonic() + _STEP_TIME
        while time.monotonic() < deadline:
            with conn.atomic(self._begin):
                if not self._orchestrator.fire_timer(conn):
                    return _POLL
        return 0


class _Gauges(_CheckedLink):
    def __init__(self, settings: Settings, sink: str, orchestrator: Orchestrator) -> None:
        super().__init__(settings, orchestrator)
        self.name = f"sink-{sink}-saga-gauges"
        self._names: set[str] = set()

    def step(self) -> float:
        started = time.monotonic()
        counts = {c.saga: (c.moving, c.stuck) for c in self._orchestrator.store.open_counts(self.connect())}
        self._names |= counts.keys()
        for name in self._names:
            moving, stuck = counts.get(name, (0, 0))
            metrics.SAGAS_RUNNING.labels(name).set(moving)
            metrics.SAGAS_STUCK.labels(name).set(stuck)
            # A counter that first appears at 1 shows no increase.
            for counter in (metrics.SAGA_RETRIES, metrics.SAGA_COMPENSATIONS):
                counter.labels(name)
            metrics.SAGA_STEP_TIME.observe(name, [])
            for outcome in FINISHED:
                metrics.SAGAS_FINISHED.labels(name, outcome)
        return min(max(_GAUGE_INTERVAL, 50 * (time.monotonic() - started)), 30.0)


class SagaService(SinkService):
    def __init__(self, settings: Settings, sink: str, cluster: Cluster) -> None:
        orchestrator = Orchestrator(settings, reply_to=next(iter(settings.sinks[sink].topics), ""))
        super().__init__(settings, sink, cluster, orchestrator)
        self.loops += [_Timers(settings, sink, orchestrator, cluster), _Gauges(settings, sink, orchestrator)]
        self._sagas, self._sagas_link = orchestrator.store, _CheckedLink(settings, orchestrator)
        self._still: tuple[list[OpenCount], float] = [], 0.0

    def leftovers(self) -> list[str] | None:
        """A drain waits for no timeout or backoff, and for a reply only while sagas keep moving."""
        notes = super().leftovers()
        conn = self._sagas_link.connect()
        if notes is None or self._sagas.any_due(conn):
            return None
        counts = self._sagas.open_counts(conn)
        if counts != self._still[0]:
            self._still = counts, time.monotonic()
        if any(count.moving for count in counts) and time.monotonic() - self._still[1] < _DRAIN_PATIENCE:
            return None
        return notes + [f"saga {c.saga}: {c.moving} waiting and {c.stuck} stuck" for c in counts]
