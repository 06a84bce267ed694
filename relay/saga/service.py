"""The orchestrator as the daemon runs it: a sink for the replies, and loops for the timers and the gauges."""

import time
from datetime import datetime

import structlog

from relay.config import Settings
from relay.errors import Unavailable
from relay.errors.text import describe
from relay.inbox.service import SinkService
from relay.kafka.cluster import Cluster
from relay.postgres.connection import Connection, opening
from relay.postgres.link import CheckedLink
from relay.runtime import metrics
from relay.saga.machine import FINISHED
from relay.saga.orchestrator import Orchestrator
from relay.saga.store import Instance, OpenCount

log = structlog.get_logger()

_POLL = 0.1
_POSTPONED_POLL = 0.5
_STEP_TIME = 1.0
_TIMER_TIMEOUT = 1.0
_GAUGE_INTERVAL = 2.0
_LOCK_TIMEOUT = 0.25
_DRAIN_TIMEOUT = 2.0


def _checked_link(settings: Settings, orchestrator: Orchestrator) -> CheckedLink[Connection]:
    def check(conn: Connection) -> Connection:
        orchestrator.check(conn)
        return conn

    return CheckedLink(settings.database, check)


class _SagaLoop:
    """The base of the loops below: a connection on which the orchestrator has been checked."""

    def __init__(self, settings: Settings, orchestrator: Orchestrator) -> None:
        self._link, self._orchestrator = _checked_link(settings, orchestrator), orchestrator

    def recover(self) -> None:
        self._link.close()

    close = recover


class _Timers(_SagaLoop):
    """Starts new sagas, sends retries and declares timeouts: one saga in each transaction.

    A saga whose timer fails or is slow is postponed, which hands it to `_PostponedTimers`.
    """

    _role, _postponed = "timers", False

    def __init__(self, settings: Settings, sink: str, orchestrator: Orchestrator, cluster: Cluster) -> None:
        super().__init__(settings, orchestrator)
        self.name, self._cluster = f"sink-{sink}-saga-{self._role}", cluster
        self._store = orchestrator.store
        self._begin = opening(settings.database.timeout, lock=_LOCK_TIMEOUT)
        self._timeout_ms = int(1000 * min(_TIMER_TIMEOUT, settings.database.timeout / 2))

    def step(self) -> float:
        if not self._any_due():
            return _POLL
        deadline = time.monotonic() + _STEP_TIME
        while time.monotonic() < deadline:
            read, error = self._fire_next()
            if read is None:
                return _POLL
            if error:
                log.warning("saga_postponed", **read.key, error=describe(error))
        return 0

    def _any_due(self) -> bool:
        if not self._store.any_due(self._link.open(), postponed=self._postponed):
            return False
        # No reply can come while Kafka is down, so an outage must not use up the retries.
        self._cluster.ping()
        return True

    def _fire_next(self, by: datetime | None = None) -> tuple[Instance | None, Exception | None]:
        """Returns the saga that was due, if any, and the error for which it was postponed, if any."""
        conn, read = self._link.open(), None
        try:
            with conn.atomic(self._begin):
                if read := self._store.claim_due(conn, postponed=self._postponed, by=by):
                    if not self._postponed:
                        conn.run(self._store.queries["set_statement_timeout"], milliseconds=self._timeout_ms)
                    self._orchestrator.fire_timer(conn, read)
        except Exception as error:
            if read is None:
                raise
            # In a new transaction, since the failure may have come at the commit or ended the connection.
            conn = self._link.open()
            with conn.atomic(self._begin):
                self._store.postpone(conn, read, describe(error))
            return read, error
        return read, None


class _PostponedTimers(_Timers):
    """Tries the postponed sagas in turn, with the full statement timeout. It reports an outage while all fail."""

    _role, _postponed = "postponed", True

    def step(self) -> float:
        if not self._any_due():
            return _POSTPONED_POLL
        deadline, began = time.monotonic() + _STEP_TIME, None
        failure, moved = None, False
        while time.monotonic() < deadline:
            # A saga that fails is due again after `began`, so it has one try in each step.
            read, error = self._fire_next(began)
            if read is None:
                break
            began = began or read.read_at
            if error:
                failure = f"the timer of saga {read.saga.name} {read.saga_id} fails: {describe(error)}"
            else:
                moved = True
        if failure and not moved:
            raise Unavailable(failure)
        return 0 if moved else _POSTPONED_POLL


class _SagaGauges(_SagaLoop):
    """Sets the gauges of running and stuck sagas."""

    def __init__(self, settings: Settings, sink: str, orchestrator: Orchestrator) -> None:
        super().__init__(settings, orchestrator)
        self.name = f"sink-{sink}-saga-gauges"
        self._names: set[str] = set()

    def step(self) -> float:
        started = time.monotonic()
        counts = {
            c.saga: (c.moving, c.stuck) for c in self._orchestrator.store.open_counts(self._link.open())
        }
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
    """A sink whose handler is the orchestrator, together with the loops for the sagas' timers and gauges."""

    def __init__(self, settings: Settings, sink: str, cluster: Cluster) -> None:
        orchestrator = Orchestrator(settings, reply_to=next(iter(settings.sinks[sink].topics), ""))
        super().__init__(settings, sink, cluster, orchestrator)
        self.loops += [
            _Timers(settings, sink, orchestrator, cluster),
            _PostponedTimers(settings, sink, orchestrator, cluster),
            _SagaGauges(settings, sink, orchestrator),
        ]
        self._sagas, self._sagas_link = orchestrator.store, _checked_link(settings, orchestrator)
        self._last_change: tuple[list[OpenCount], float] = [], 0.0

    def leftovers(self) -> list[str] | None:
        """As for a sink. A drain also waits for replies while sagas keep changing, but for no timeout or backoff."""
        notes = super().leftovers()
        conn = self._sagas_link.open()
        if notes is None or self._sagas.any_due(conn):
            return None
        counts = self._sagas.open_counts(conn)
        if counts != self._last_change[0]:
            self._last_change = counts, time.monotonic()
        if any(count.moving for count in counts) and time.monotonic() - self._last_change[1] < _DRAIN_TIMEOUT:
            return None
        return notes + [f"saga {c.saga}: {c.moving} waiting and {c.stuck} stuck" for c in counts]
