"""Settles rows in a savepoint that is rolled back, so that a row which cannot be settled is not sent."""

import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

import psycopg
from psycopg.errors import QueryCanceled

from relay.errors.text import describe
from relay.outbox.batch import Address, Row, Stop
from relay.outbox.store.controls import find_control
from relay.outbox.store.rows import RowReader
from relay.outbox.store.settlement import Settlement, SettlementHealth, Unsettled
from relay.postgres.errors import is_disk_full

# What a part may take beyond its expected time. Too little only makes the next part smaller.
_PART_SLACK = 0.05
_LOSSES_TO_PARK = 2


@dataclass
class LostConnections:
    """What one thread remembers of rehearsals that ended its connection, as a trigger that crashes does."""

    most_rows: int | None = None  # 1 after a loss, and doubled by each rehearsal that survives
    by_row: Counter[Address] = field(default_factory=Counter)  # alone, just after a control succeeded


class Rehearsal:
    """Finds which rows of one batch can be settled, inside the batch's transaction.

    `attempts` has the failures so far of rows that are parked.
    """

    def __init__(
        self,
        settlement: Settlement,
        reader: RowReader,
        health: SettlementHealth,
        losses: LostConnections,
        attempts: Mapping[int, int],
    ) -> None:
        self._settlement, self._reader, self._health, self._attempts = settlement, reader, health, attempts
        self._losses = losses
        self._control: list[Address] = []  # the last that succeeded, if any
        self._seconds_per_row = health.seconds_per_row

    def screen(self, rows: list[Row]) -> tuple[list[Row], list[tuple[Row, Stop]]]:
        """Returns the rows to send and the rows to park. The rest are left for a later batch."""
        losses, first = self._losses, rows[0]
        if losses.most_rows == 1 and self._has_control(self._others(first)):
            if losses.by_row[first.address] >= _LOSSES_TO_PARK:
                del losses.by_row[first.address]
                return [], [(first, _parked("the connection is lost each time"))]
            losses.by_row[first.address] += 1  # counted first: a loss raises
        outcome = self._sort(rows[: losses.most_rows])
        losses.by_row.clear()
        if losses.most_rows:
            losses.most_rows = 2 * losses.most_rows if losses.most_rows < self._health.most_rows else None
        return outcome

    def _sort(self, rows: list[Row]) -> tuple[list[Row], list[tuple[Row, Stop]]]:
        """Parks a row if it fails alone, while a control succeeds both before and after.

        Without a control it is an outage, and the batch's error is raised. A row that is parked already needs
        none, unless other rows wait, or the table fails the same way without it.
        """
        error = self._failure(rows, self._health.row_timeout)
        if error is None:
            return rows, []
        self._losses.by_row.clear()  # the connection has survived these rows
        candidates = list(self._reader.ready_rows(rows[0].order))
        all_parked = all(self._attempts.get(row.order) for row in rows)
        needs_control = bool(candidates) or not all_parked or self._table_fails_with(error)
        if needs_control and not self._has_control([*candidates, *(row.address for row in rows[:0:-1][:8])]):
            self._health.failed()
            if isinstance(error, QueryCanceled):
                self._health.wait_for_rows(2 * self._health.row_timeout)  # every row may be this slow
            raise error
        passed, stops = self._search(rows)
        again = chain([row.address for row in passed[-1:]], self._others(rows[0]))
        if needs_control and stops and not self._has_control(again):
            raise error
        # Parts that pass one by one may still fail together.
        while passed and self._failure(passed, self._health.row_timeout):
            passed = passed[: len(passed) // 2]
        if not any(self._attempts.values()):  # a parked row's retry says nothing new about the table
            self._health.failed()
        return passed, stops

    def _table_fails_with(self, error: Exception) -> bool:
        """Whether a published row fails with the same error. With another, a trigger may just forbid unmarking."""
        other = self._rehearse(None, self._health.row_timeout)
        return isinstance(other, Exception) and _headline(other) == _headline(error)

    def _others(self, row: Row) -> Iterable[Address]:
        return (other for other in self._reader.ready_rows(row.order) if other != row.address)

    def _has_control(self, candidates: Iterable[Address]) -> bool:
        """Tries the last control, then the candidates, then a published row, in case only bad rows are left."""
        row_timeout = self._health.row_timeout
        found = find_control(chain(self._control, candidates), self._settles, 2 * row_timeout)
        self._control = [found] if found else []
        if found or self._rehearse(None, row_timeout) is True:
            self._health.wait_for_rows(4 * self._seconds_per_row)
            return True
        return False

    def _search(self, rows: list[Row]) -> tuple[list[Row], list[tuple[Row, Stop]]]:
        """Goes through the rows in order, for a bounded time, in parts that double until one fails."""
        passed: list[Row] = []
        stops: dict[object, tuple[Row, Stop]] = {}
        deadline = time.monotonic() + self._health.longest_row_timeout / 2
        start, size, hung = 0, 1, False
        while start < len(rows) and (not start or time.monotonic() < deadline):
            part = [row for row in rows[start : start + size] if row.aggregate not in stops]
            error = self._failure(part, self._timeout_for(part, hung)) if part else None
            if error is None:
                passed += part
                start, size = start + size, size * 2
            elif len(part) > 1:
                size = 1
            else:
                if isinstance(error, QueryCanceled):
                    hung = True
                    # So short a wait may have met a stall of the whole server.
                    if self._control and not self._settles(self._control[0], _PART_SLACK):
                        break
                stops[part[0].aggregate] = part[0], _parked(describe(error))
                start, size = start + size, 1
        return passed, list(stops.values())

    def _timeout_for(self, part: list[Row], hung: bool) -> float:
        """Once a row has `hung`, new rows get little time, or thousands like it would stall their lanes.

        A parked row gets longer with each retry, in case it is only slow. Its lane waits meanwhile.
        """
        attempts = self._attempts.get(part[0].order, 0)
        if len(part) > 1 or (hung and not attempts):
            return _PART_SLACK
        longer = self._health.shortest_row_timeout * (1 + attempts)
        return max(self._health.row_timeout, min(longer, self._health.longest_row_timeout / 2))

    def _settles(self, row: Address, slack: float = 0) -> bool:
        """A row that has left since it was found proves nothing."""
        return self._rehearse([row], slack or self._health.row_timeout) is True

    def _failure(self, rows: list[Row], slack: float) -> Exception | None:
        outcome = self._rehearse(rows, slack)
        return outcome if isinstance(outcome, Exception) else None

    def _rehearse(self, rows: Sequence[Row | Address] | None, slack: float) -> bool | Exception:
        """Whether every row was still there to be settled, or the error. Raises on a lost connection or a full disk.

        None stands for any published row, which is first made pending.
        """
        conn = self._reader.conn
        expected = self._seconds_per_row * (len(rows) if rows else 1)
        seconds = min(slack + 2 * expected, self._health.longest_row_timeout)
        try:
            with conn.transaction(force_rollback=True):
                self._settlement.limit_time(seconds)
                if not (rows := rows or self._settlement.unmark_any()):
                    self._settlement.settle([])  # a missing right shows even without a row
                    return False
                started = time.monotonic()
                complete = self._settlement.settle(rows)
                self._seconds_per_row = (time.monotonic() - started) / len(rows)
        except (psycopg.Error, Unsettled) as error:
            if conn.closed:
                self._losses.most_rows = 1
            elif is_disk_full(error):
                self._losses.by_row.clear()  # the connection has survived these rows
            else:
                return error
            self._health.failed()
            raise
        return complete


def _headline(error: Exception) -> str:
    """The message without its detail, which differs from row to row."""
    return (isinstance(error, psycopg.Error) and error.diag.message_primary) or str(error)


def _parked(why: str) -> Stop:
    # The cause comes last and uncut: the log finds row data in it by the SQLSTATE at its end.
    fix = "Fix the row, or what refuses it, then run `relay parked retry`"
    return Stop("parked", f"its row cannot be marked or deleted. {fix}. Cause: {why}")
