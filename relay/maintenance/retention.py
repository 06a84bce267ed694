"""The daemon's retention loops.

Each table is read whole once, at start. After that, a range of pages is read again when its oldest row expires, and
at the latest after one retention period, which is the soonest that a row written since could expire.
"""

import heapq
import time
from collections.abc import Callable
from functools import partial
from threading import Event

import psycopg
import structlog

from relay.config import Settings
from relay.kafka.cluster import Cluster
from relay.maintenance.database import LazyDatabase
from relay.maintenance.pruning import (
    KEYS_AT_ONCE,
    Extent,
    IdempotencyKeyPruner,
    OutboxPruner,
    Pruner,
    SinkBehind,
    SinkPruner,
    saga_pruner,
)
from relay.outbox.store import StoreSource, open_store
from relay.postgres.connection import Connection
from relay.runtime.loop import Loop, Service

log = structlog.get_logger()

_PAUSE_FACTOR = 4  # a pause lasts this many times as long as the work before it
_IDLE = 1.0
_EXTENT_INTERVAL = 30.0
_KEY_INTERVAL = 60.0
_REPORT_INTERVAL = 60.0
# A range of pages whose rows expire one by one is read at most this many times in a retention period.
_MOST_VISITS = 20


class Schedule:
    """When each range of a table's pages is next worth reading, on the monotonic clock."""

    def __init__(self, pruner: Pruner) -> None:
        self.pruner = pruner
        self._extent = Extent(range(0), None)
        self._next_extent = 0.0
        self._visits: list[tuple[float, int]] = []

    def step(self, now: float) -> int | None:
        """Returns the rows that it deleted, or None if no range was due."""
        retention = self.pruner.retention
        if now >= self._next_extent:
            self._follow(self.pruner.extent())
            self._next_extent = now + min(_EXTENT_INTERVAL, retention)
        if not self._visits or self._visits[0][0] > now:
            return None
        first = self._visits[0][1]
        try:
            rows, next_due = self.pruner.sweep(first, self._extent.ranges.step)
        except psycopg.errors.LockNotAvailable:
            rows, wait = 0, min(_EXTENT_INTERVAL, retention)
        else:
            wait = retention if next_due is None else min(max(next_due, retention / _MOST_VISITS), retention)
        heapq.heapreplace(self._visits, (now + max(wait, _IDLE), first))
        return rows

    def _follow(self, extent: Extent) -> None:
        if extent.identity != self._extent.identity:
            self._visits.clear()
        for first in extent.ranges[len(self._visits) :]:
            heapq.heappush(self._visits, (0.0, first))
        self._extent = extent


class _PruningLoop:
    """Prunes one table, and pauses between transactions so that it leaves the database mostly idle."""

    def __init__(self, name: str, db: LazyDatabase, build: Callable[[LazyDatabase], Pruner]) -> None:
        self.name, self._db, self._build = name, db, build
        self._built_on: Connection | None = None
        self._schedule: Schedule | None = None
        self._rows = 0
        self._next_report = 0.0
        self._behind_since: float | None = None

    def step(self) -> float:
        started = time.monotonic()
        schedule = self._current_schedule()
        try:
            rows = schedule.step(started)
        except SinkBehind as why:
            self._behind_since = self._behind_since or started
            if started - self._behind_since > 10 * _REPORT_INTERVAL:
                log.warning("pruning_waits", what=schedule.pruner.name, why=str(why))
                self._behind_since = None
            return _IDLE
        self._behind_since = None
        self._rows += rows or 0
        if self._rows and started >= self._next_report:
            log.info("pruned", what=schedule.pruner.name, rows=self._rows)
            self._rows, self._next_report = 0, started + _REPORT_INTERVAL
        return _IDLE if rows is None else min(_PAUSE_FACTOR * (time.monotonic() - started), _IDLE)

    def _current_schedule(self) -> Schedule:
        """A pruner may depend on its connection. What is known of the table's pages outlasts both."""
        if self._schedule is None or self._built_on is not self._db.conn:
            pruner = self._build(self._db)
            self._schedule = self._schedule or Schedule(pruner)
            self._schedule.pruner, self._built_on = pruner, self._db.conn
        return self._schedule

    def recover(self) -> None:
        self._db.close()

    close = recover


class _IdempotencyKeyLoop:
    """Deletes expired idempotency keys once a minute. It keeps no connection in between."""

    name = "retention-keys"

    def __init__(self, settings: Settings) -> None:
        self._db = LazyDatabase(settings)
        # Starts late, so that the main loops are the ones to report a database that is not set up.
        self._due = time.monotonic() + _IDLE

    def step(self) -> float:
        started = time.monotonic()
        if started < self._due:
            return _IDLE
        keys = IdempotencyKeyPruner(self._db)
        if keys.allowed() and keys.expire() == KEYS_AT_ONCE:
            return min(_PAUSE_FACTOR * (time.monotonic() - started), _IDLE)
        self._db.close()
        self._due = started + _KEY_INTERVAL
        return _IDLE

    def recover(self) -> None:
        self._db.close()

    close = recover


class RetentionService:
    """The retention loops, as a service for the supervisor."""

    linger = 0.0

    def __init__(self, loops: list[Loop]) -> None:
        self.loops, self.stopping = loops, Event()

    def leftovers(self) -> list[str]:
        """A drain does not wait for pruning."""
        return []


def retention_services(
    settings: Settings, cluster: Cluster, *, publishes: bool, sinks: list[str]
) -> list[Service]:
    loops: list[Loop] = [_IdempotencyKeyLoop(settings)]
    if publishes and not settings.outbox.is_many and (kept := settings.outbox.retention):
        loops.append(
            _PruningLoop("retention-outbox", LazyDatabase(settings), partial(_of_outbox, retention=kept))
        )
    for sink in sinks:
        if sink in settings.sinks and (kept := settings.sinks[sink].retention):
            build = partial(SinkPruner, sink=sink, retention=kept, cluster=cluster)
            loops.append(_PruningLoop(f"retention-sink-{sink}", LazyDatabase(settings), build))
    if (kept := settings.sagas.retention) and any(
        settings.sinks[s].sagas for s in sinks if s in settings.sinks
    ):
        loops.append(
            _PruningLoop("retention-sagas", LazyDatabase(settings), partial(saga_pruner, retention=kept))
        )
    return [RetentionService(loops)]


def _of_outbox(db: LazyDatabase, retention: float) -> Pruner:
    return OutboxPruner(db, open_store(db.conn, db.settings), retention)


class _BorrowedDatabase(LazyDatabase):
    """The connection on which another loop has opened an outbox."""

    def __init__(self, settings: Settings, source: StoreSource) -> None:
        super().__init__(settings)
        self._source = source

    @property
    def conn(self) -> Connection:
        return self._source.open().conn


def tenant_pruning(settings: Settings, source: StoreSource, retention: float) -> Loop:
    """The retention loop of one of `outbox.tables`."""
    db = _BorrowedDatabase(settings, source)
    return _PruningLoop("retention-outbox", db, lambda _: OutboxPruner(db, source.open(), retention))
