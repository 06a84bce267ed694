"""Moves scheduled events to their outboxes when they are due.

The move itself is the SQL function `move_scheduled`, of migration 0010.
"""

from collections.abc import Collection
from datetime import datetime
from threading import Event
from typing import Any, NamedTuple

import psycopg
from psycopg import sql
from psycopg.rows import tuple_row

from relay.config import Settings
from relay.outbox.store.mapping import map_outbox
from relay.postgres.connection import Connection, opening
from relay.postgres.link import CheckedLink
from relay.postgres.locks import lock_seed
from relay.postgres.migrations import require_migrated
from relay.postgres.queries import fragment, verbatim
from relay.runtime.loop import Loop

_POLL_INTERVAL = 0.2


class Move(NamedTuple):
    """One attempt to move an event. It succeeded if `error` is None."""

    outbox: str
    event_id: str | None
    seconds_late: float
    earlier_attempts: int
    error: str | None


class Mover:
    """Moves the due events of any outboxes on one connection, and keeps no state.

    With a `timeout`, each statement is a transaction of its own. Without, it joins the caller's.
    """

    def __init__(self, conn: psycopg.Connection[Any], schema: str, *, timeout: float | None = None) -> None:
        self._conn, self._schema, self._timeout = conn, sql.Identifier(schema), timeout

    def next_due(self, outboxes: Collection[str], as_of: datetime | None = None) -> dict[str, float]:
        """The seconds until each outbox's next event or retry, soonest first. Those with none are left out."""
        return dict(self._run("next_due", outboxes=list(outboxes), as_of=as_of))

    def move_batch(self, outbox: str, as_of: datetime | None = None) -> list[Move]:
        """Tries up to 60 events. It leaves those whose aggregate another transaction has locked."""
        as_owner = as_of is None and self._run("needs_owner", outbox=outbox)[0][0]
        query = "move_as_owner" if as_owner else "move"
        rows = self._run(query, outbox=outbox, lock_seed=lock_seed(outbox), as_of=as_of)
        return [Move(outbox, *row) for row in rows]

    def move_all(self, outboxes: Collection[str], as_of: datetime | None = None) -> list[Move]:
        """Moves batches until nothing more that is due can move."""
        moves: list[Move] = []
        for outbox, seconds in self.next_due(outboxes, as_of).items():
            while seconds <= 0:
                moves += (batch := self.move_batch(outbox, as_of))
                if not _made_progress(batch):
                    break
        return moves

    def _run(self, name: str, **values: object) -> list[Any]:
        literals = {key: sql.Literal(value) for key, value in values.items()}
        statement = fragment("maintenance/scheduled", name, schema=self._schema, **literals)
        with psycopg.Cursor(self._conn, row_factory=tuple_row) as cursor:
            if self._timeout is None:
                return cursor.execute(statement).fetchall()
            begin = verbatim(opening(self._timeout, index_plans=True).decode())
            cursor.execute(
                fragment("maintenance/scheduled", "whole_transaction", begin=begin, statement=statement)
            )
            rows: list[Any] = []
            while cursor.nextset():
                rows = cursor.fetchall() if cursor.description else rows
            return rows


def _made_progress(batch: list[Move]) -> bool:
    """Whether to go on at once. Retries that fail again are no reason to."""
    return any(move.error is None or not move.earlier_attempts for move in batch)


class ScheduledService:
    """The loop that moves due events. It runs beside a publisher."""

    name = "scheduled-events"
    linger = 0.0

    def __init__(self, settings: Settings) -> None:
        self._settings, self.stopping = settings, Event()
        self.loops: list[Loop] = [self]
        self._link = CheckedLink(settings.database, self._open)

    def _open(self, conn: Connection) -> tuple[Mover, list[str]]:
        database = self._settings.database
        require_migrated(conn, database)
        mover = Mover(conn, database.schema_name, timeout=database.timeout / 4)
        return mover, [map_outbox(conn, self._settings).name]

    def step(self) -> float:
        mover, outboxes = self._link.open()
        pause = _POLL_INTERVAL
        for outbox, seconds in mover.next_due(outboxes).items():
            if seconds > 0:
                return min(pause, seconds)
            if _made_progress(mover.move_batch(outbox)):
                pause = 0.0
        return pause

    def leftovers(self) -> list[str] | None:
        return []

    def close(self) -> None:
        self._link.close()

    recover = close
