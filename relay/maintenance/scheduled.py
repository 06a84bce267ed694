"""Moves scheduled events to their outboxes when they are due.

The move itself is the SQL function `move_scheduled`, of migration 0010.
"""

import random
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from datetime import datetime
from threading import Event, Lock
from typing import Any, NamedTuple

import psycopg
import structlog
from psycopg import sql
from psycopg.rows import tuple_row

from relay.config import Settings
from relay.errors.text import without_values
from relay.outbox.store.mapping import map_outbox
from relay.postgres.connection import Connection, opening
from relay.postgres.link import CheckedLink
from relay.postgres.locks import lock_seed
from relay.postgres.migrations import require_migrated
from relay.postgres.queries import fragment, verbatim
from relay.runtime import metrics
from relay.runtime.loop import Loop

log = structlog.get_logger()

MOST_COUNTED = 10_000

# The loop wakes for the next event that it knows of, so this delays only one that is scheduled at shorter notice.
_POLL_INTERVAL = 0.4
_SHORTEST_PAUSE = 0.02
_MEASURE_INTERVAL = 5.0
_DRAIN_PATIENCE = 5.0


class AttemptedMove(NamedTuple):
    """One attempt to move an event. It succeeded if `error` is None."""

    outbox: str
    event_id: str | None
    seconds_late: float
    earlier_attempts: int
    error: str | None


class Overdue(NamedTuple):
    """One outbox's events that should have moved by now. `error` is that of the oldest failed one."""

    events: int = 0
    age: float = 0.0
    failed: int = 0
    error: str | None = None


class Mover:
    """Moves the due events of any outboxes on one connection, and keeps no state.

    With a `timeout`, each statement is a transaction of its own. Without, it joins the caller's.
    """

    def __init__(self, conn: psycopg.Connection[Any], schema: str, *, timeout: float | None = None) -> None:
        self._conn, self._schema, self._timeout = conn, sql.Identifier(schema), timeout

    def next_due(self, outboxes: Collection[str], as_of: datetime | None = None) -> dict[str, float]:
        """The seconds until each outbox's next event or retry, soonest first. Those with none are left out."""
        return dict(self._run("next_due", outboxes=list(outboxes), as_of=as_of))

    def overdue(self, outboxes: Collection[str], grace: float = 1.0) -> dict[str, Overdue]:
        """Counts the events that failed, or were due `grace` seconds ago. Outboxes with none are left out."""
        rows = (
            self._run("overdue", outboxes=list(outboxes), grace=grace, most=MOST_COUNTED) if outboxes else []
        )
        return {name: Overdue(*figures) for name, *figures in rows}

    def move_batch(
        self, outbox: str, as_of: datetime | None = None, *, queues: bool = False
    ) -> list[AttemptedMove]:
        """Tries up to 60 events. It leaves those whose aggregate another transaction has locked.

        With `queues` it first waits for one aggregate's lock, for up to 0.2 s.
        """
        as_owner = as_of is None and self._run("needs_owner", outbox=outbox)[0][0]
        values = {"outbox": outbox, "lock_seed": lock_seed(outbox), "as_of": as_of}
        statement = self._statement("move_as_owner" if as_owner else "move", **values)
        if queues:
            statement = self._statement("after_queueing", statement=statement, **values)
        return [AttemptedMove(outbox, *row) for row in self._execute(statement)]

    def move_all(self, outboxes: Collection[str], as_of: datetime | None = None) -> list[AttemptedMove]:
        """Moves batches until nothing more that is due can move."""
        moves: list[AttemptedMove] = []
        for outbox, seconds in self.next_due(outboxes, as_of).items():
            while seconds <= 0:
                moves += (batch := self.move_batch(outbox, as_of))
                if not _made_progress(batch):
                    break
        return moves

    def _run(self, name: str, **values: object) -> list[Any]:
        return self._execute(self._statement(name, **values))

    def _statement(self, name: str, /, **values: object) -> sql.Composed:
        parts = {k: v if isinstance(v, sql.Composable) else sql.Literal(v) for k, v in values.items()}
        return fragment("maintenance/scheduled", name, schema=self._schema, **parts)

    def _execute(self, statement: sql.Composed) -> list[Any]:
        """Returns the rows of its last query."""
        if self._timeout is not None:
            begin = verbatim(opening(self._timeout, index_plans=True).decode())
            statement = self._statement("whole_transaction", begin=begin, statement=statement)
        with psycopg.Cursor(self._conn, row_factory=tuple_row) as cursor:
            try:
                cursor.execute(statement)
            except psycopg.Error:
                if self._timeout is not None:
                    with suppress(psycopg.Error):
                        cursor.execute("ROLLBACK")
                raise
            return [result.fetchall() for result in cursor.results() if result.description][-1]


def _made_progress(batch: list[AttemptedMove]) -> bool:
    """Whether to go on at once. Retries that fail again are no reason to."""
    return any(move.error is None or not move.earlier_attempts for move in batch)


class ScheduledService:
    """The loop that moves due events beside a publisher. A lock lets a drain share its connection.

    `outboxes` returns the name of each outbox to serve, with its label in the metrics. The default is outbox.table.
    """

    name = "scheduled-events"
    linger = 0.0

    def __init__(self, settings: Settings, outboxes: Callable[[], Mapping[str, str]] | None = None) -> None:
        self._settings, self._outboxes = settings, outboxes
        self.stopping, self._lock = Event(), Lock()
        self.loops: list[Loop] = [self]
        self._link = CheckedLink(settings.database, self._open)
        self._own: dict[str, str] = {}
        self._next_measure = self._next_queueing = 0.0
        self._stalled_since: float | None = None
        metrics.start_scheduled(settings.outbox.label)

    def _open(self, conn: Connection) -> Mover:
        database = self._settings.database
        require_migrated(conn, database)
        if self._outboxes is None:
            self._own = {map_outbox(conn, self._settings).name: self._settings.outbox.table}
        return Mover(conn, database.schema_name, timeout=database.timeout / 4)

    def _labels(self) -> Mapping[str, str]:
        return self._outboxes() if self._outboxes else self._own

    def step(self) -> float:
        """Moves one batch for each outbox that has something due, so that none waits for another's backlog."""
        with self._lock:
            mover, labels, pause = self._link.open(), self._labels(), _POLL_INTERVAL
            next_due, locked = mover.next_due(labels), []
            for outbox, seconds in next_due.items():
                if seconds > 0 or self.stopping.is_set():
                    pause = min(pause, max(seconds, _SHORTEST_PAUSE))
                    break
                if not (batch := mover.move_batch(outbox)):
                    locked.append(outbox)
                elif self._note(labels[outbox], batch):
                    pause = 0.0
            # Every other event waits meanwhile, so a wait in vain is not repeated at once.
            if locked and not self.stopping.is_set() and time.monotonic() >= self._next_queueing:
                outbox = random.choice(locked)
                if self._note(labels[outbox], mover.move_batch(outbox, queues=True)):
                    pause = 0.0
                else:
                    self._next_queueing = time.monotonic() + _POLL_INTERVAL
            if time.monotonic() >= self._next_measure:
                _set_gauges(labels, mover.overdue(next_due))
                self._next_measure = time.monotonic() + _MEASURE_INTERVAL
            return pause

    def _note(self, label: str, batch: list[AttemptedMove]) -> bool:
        """Reports a batch, and returns whether it made progress."""
        _report(label, batch)
        if progress := _made_progress(batch):
            self._stalled_since = None
        return progress

    def leftovers(self) -> list[str] | None:
        """A drain waits for the events that are due, and gives up on those that do not move."""
        with self._lock:
            late = self._link.open().overdue(self._labels(), grace=0)
            if not late:
                self._stalled_since = None
                return []
            self._stalled_since = self._stalled_since or time.monotonic()
            if time.monotonic() - self._stalled_since < _DRAIN_PATIENCE:
                return None
        return [
            f"{outbox}: {each.events} scheduled event(s) are overdue: "
            + without_values(each.error or "a transaction holds them up")
            for outbox, each in late.items()
        ]

    def close(self) -> None:
        with self._lock:
            self._link.close()

    recover = close


def _report(label: str, batch: list[AttemptedMove]) -> None:
    metrics.SCHEDULED_LATENESS.observe(label, [move.seconds_late for move in batch if move.error is None])
    for move in batch:
        # The error is left out, since PostgreSQL may quote the event's values in it.
        if move.error is not None and not move.earlier_attempts:
            fix = "relay scheduled list --overdue"
            log.warning("scheduled_event_failed", outbox=move.outbox, event_id=move.event_id, fix=fix)


def _set_gauges(labels: Mapping[str, str], late: Mapping[str, Overdue]) -> None:
    """Outboxes may share a label."""
    by_label: dict[str, list[Overdue]] = {label: [Overdue()] for label in labels.values()}
    for outbox, each in late.items():
        by_label[labels[outbox]].append(each)
    for label, figures in by_label.items():
        metrics.SCHEDULED_OVERDUE.labels(label).set(sum(each.events for each in figures))
        metrics.SCHEDULED_FAILED.labels(label).set(sum(each.failed for each in figures))
        metrics.SCHEDULED_AGE.labels(label).set(max(each.age for each in figures))
