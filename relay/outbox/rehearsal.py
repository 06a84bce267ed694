"""Settles rows in a savepoint that is rolled back, so that a row which cannot be settled is not sent."""

import time
from collections.abc import Mapping, Sequence
from itertools import chain

import psycopg

from relay.database import Connection
from relay.errors import describe
from relay.outbox.controls import find_control, ready_rows
from relay.outbox.settlement import SettlementHealth
from relay.outbox.table import Address, Outbox, Unsettled
from relay.outbox.wire import Row, Stop, aggregate_of

# What a part of several rows may take beyond its expected time. Too little only makes the next part smaller.
_PART_SLACK = 0.05


class Rehearsal:
    """One batch's, inside its transaction. `attempts` has the failures so far of rows that are parked."""

    def __init__(
        self, conn: Connection, outbox: Outbox, health: SettlementHealth, attempts: Mapping[int, int]
    ) -> None:
        self._conn, self._outbox, self._health, self._attempts = conn, outbox, health, attempts
        self._seconds_per_row = health.seconds_per_row

    def screen(self, rows: list[Row]) -> tuple[list[Row], list[tuple[Row, Stop]]]:
        """Returns the rows to send and the rows to park. The rest are left for a later batch.

        A row is parked if it fails alone, while a control succeeds both before and after. Without a control it
        is an outage, and the batch's error is raised. A row that is parked already needs none, unless there are
        other rows and they fail too.
        """
        error = self._failure(rows, self._health.patience)
        if error is None:
            return rows, []
        candidates = list(ready_rows(self._conn, self._outbox, rows[0][0]))
        needs_control = bool(candidates) or not all(self._attempts.get(row[0]) for row in rows)
        control = (
            self._control([*candidates, *(row[:2] for row in rows[:0:-1][:8])]) if needs_control else None
        )
        if needs_control and control is None:
            self._health.failed()
            if isinstance(error, psycopg.errors.QueryCanceled):
                self._health.wait_for_rows(2 * self._health.patience)  # every row may be this slow
            raise error
        passed, stops = self._search(rows)
        if control and stops:
            again = chain(
                [row[:2] for row in passed[-1:]], [control], ready_rows(self._conn, self._outbox, rows[0][0])
            )
            if not find_control(again, self._settles, 2 * self._health.patience):
                raise error
        # Parts that pass one by one may still fail together.
        while passed and self._failure(passed, self._health.patience):
            passed = passed[: len(passed) // 2]
        if not any(self._attempts.values()):  # a parked row's retry says nothing new about the table
            self._health.failed()
        return passed, stops

    def _control(self, candidates: list[Address]) -> Address | None:
        control = find_control(candidates, self._settles, 2 * self._health.patience)
        if control:
            self._health.wait_for_rows(4 * self._seconds_per_row)
        return control

    def _search(self, rows: list[Row]) -> tuple[list[Row], list[tuple[Row, Stop]]]:
        """Goes through the rows in order, for a bounded time, in parts that double until one fails."""
        passed: list[Row] = []
        stops: dict[object, tuple[Row, Stop]] = {}
        deadline = time.monotonic() + self._health.longest_patience / 2
        start, size = 0, 1
        while start < len(rows) and (not start or time.monotonic() < deadline):
            part = [row for row in rows[start : start + size] if aggregate_of(row) not in stops]
            error = self._failure(part, self._patience_for(part)) if part else None
            if error is None:
                passed += part
                start, size = start + size, size * 2
            elif len(part) > 1:
                size = 1
            else:
                why = f"its row cannot be marked or deleted: {describe(error):.500}"
                fix = "Fix the row, or what refuses it, then run `relay parked retry`"
                stops[aggregate_of(part[0])] = part[0], Stop("parked", f"{why}. {fix}")
                start, size = start + size, 1
        return passed, list(stops.values())

    def _patience_for(self, part: list[Row]) -> float:
        """A parked row gets longer with each retry, in case it is only slow. Its lane waits meanwhile."""
        if len(part) > 1:
            return _PART_SLACK
        longer = self._health.shortest_patience * (1 + self._attempts.get(part[0][0], 0))
        return max(self._health.patience, min(longer, self._health.longest_patience / 2))

    def _settles(self, row: Address) -> bool:
        """A row that has left since it was found proves nothing."""
        return self._rehearse([row], self._health.patience) is True

    def _failure(self, rows: list[Row], slack: float) -> Exception | None:
        outcome = self._rehearse(rows, slack)
        return outcome if isinstance(outcome, Exception) else None

    def _rehearse(self, rows: Sequence[Row | Address], slack: float) -> bool | Exception:
        """Whether every row was still there to be settled, or the error. Raises if the connection is lost."""
        conn = self._conn
        seconds = min(slack + 2 * self._seconds_per_row * len(rows), self._health.longest_patience)
        try:
            with conn.transaction(force_rollback=True):
                conn.run(self._outbox.queries["limit_time"], milliseconds=str(int(seconds * 1000) + 1))
                started = time.monotonic()
                complete = self._outbox.settle(conn, rows)
                self._seconds_per_row = (time.monotonic() - started) / len(rows)
        except (psycopg.Error, Unsettled) as error:
            if conn.closed:
                raise
            return error
        return complete
