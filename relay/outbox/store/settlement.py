"""Marks or deletes published rows, and keeps track of whether that fails and how long it takes."""

import math
import time
from collections.abc import Sequence

from relay.config import Settings
from relay.errors import Unavailable
from relay.outbox.batch import Address, Row
from relay.outbox.store.rows import address_columns
from relay.postgres.connection import Connection
from relay.postgres.pipeline import Statement
from relay.postgres.queries import Queries

_DOUBT_LASTS = 10.0


class Unsettled(Unavailable):
    """A settlement failed without an error from the server, as when a trigger or a policy keeps a row pending."""


class Settlement:
    """Marks or deletes rows, as `action` says, in the caller's transaction."""

    def __init__(self, conn: Connection, queries: Queries, outbox: str, action: str) -> None:
        self._conn, self._queries, self._outbox, self._action = conn, queries, outbox, action

    def settle(self, rows: Sequence[Row | Address]) -> bool:
        """Returns whether every row was settled. One that the application has changed since it was read stays pending.

        Raises Unsettled if one that has not changed was left.
        """
        addresses = address_columns(rows)
        [[(settled, kept)]] = self._conn.pipelined.run(Statement(self._queries[self._action], addresses))
        if settled < len(rows) and (kept or self._conn.value(self._queries["untouched"], **addresses)):
            raise Unsettled(
                f"a row of {self._outbox} stayed unpublished. Does a trigger or policy keep it so?"
            )
        return bool(settled == len(rows))

    def unmark_any(self) -> list[Address]:
        """Makes one published row pending, if the table keeps any. The caller must roll this back."""
        if self._action != "mark":
            return []
        return [Address(order, ctid.encode()) for order, ctid in self._conn.run(self._queries["unmark_any"])]

    def limit_time(self, seconds: float) -> None:
        """Bounds each statement up to the end of the caller's savepoint."""
        self._conn.run(self._queries["limit_time"], milliseconds=str(int(seconds * 1000) + 1))


class SettlementHealth:
    """What a process has learned from its settlements: whether to rehearse them, and how many rows fit in one.

    The publisher's threads share it. Each field is replaced whole, so it needs no lock.
    """

    def __init__(self, settings: Settings) -> None:
        self._timeout, self._batch_size = settings.database.timeout, settings.outbox.batch_size
        self._is_transactional = settings.outbox.transactional
        if self._is_transactional:  # a settlement then runs while the batch's Kafka transaction is open
            self._timeout = min(self._timeout, settings.outbox.produce_timeout)
        self._failed_at: float | None = None
        self.in_doubt = False  # batches are rehearsed before they are sent
        self.most_rows = self._batch_size
        self.seconds_per_row = 0.0
        self.shortest_row_timeout, self.longest_row_timeout = min(1.0, self._timeout / 4), self._timeout / 2
        self.row_timeout = self.shortest_row_timeout  # how long the rehearsal of one row may take

    def failed(self) -> None:
        self._failed_at, self.in_doubt = time.monotonic(), True

    def settled(self, rows: int, seconds: float) -> None:
        """After the first failure, batches are sized to settle in a third of the timeout.

        Raises Unsettled if this one took too long for a Kafka transaction.
        """
        if self._is_transactional and seconds > self._timeout:
            raise Unsettled(
                f"settling {rows:,} row(s) took {seconds:.1f} s, which is more than outbox.produce_timeout"
            )
        if self._failed_at is None:
            return
        self.seconds_per_row = max(seconds, 1e-6) / rows
        self.most_rows = min(math.ceil(self._timeout / 3 / self.seconds_per_row), self._batch_size)
        if time.monotonic() - self._failed_at > _DOUBT_LASTS:
            self.in_doubt = False

    def wait_for_rows(self, seconds: float) -> None:
        """Sets how long the rehearsal of one row may take, within its bounds."""
        self.row_timeout = min(max(seconds, self.shortest_row_timeout), self.longest_row_timeout)
