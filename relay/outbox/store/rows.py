"""Reads outbox rows by their addresses: the heavy rows of a claim, the oldest rows of holds, and controls."""

import random
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

import psycopg

from relay.errors import Unavailable
from relay.errors.text import describe
from relay.outbox.batch import NO_ORDER, Address, Row, make_row
from relay.postgres.arrays import integers
from relay.postgres.connection import Connection
from relay.postgres.pipeline import Statement
from relay.postgres.queries import Queries


class Unreadable(Unavailable):
    """The server refused a read. One row may be the cause, such as one with text that has no form in UTF-8."""

    def __init__(self, cause: psycopg.Error) -> None:
        super().__init__(describe(cause))
        self.cause = cause
        self.timed_out = isinstance(cause, psycopg.errors.QueryCanceled | psycopg.errors.LockNotAvailable)


class RowReader:
    """Works inside the caller's transaction. `newest` is the store's query for rows that are ready."""

    def __init__(self, conn: Connection, queries: Queries, newest: bytes, batch_bytes: int) -> None:
        self.conn, self.queries, self._newest, self.batch_bytes = conn, queries, newest, batch_bytes

    def fill_in_heavy(self, rows: list[Row]) -> list[Row]:
        """Reads the rows that a claim left empty for their size. The list ends before the first that did not fit."""
        if None not in map(attrgetter("topic"), rows):
            return rows
        budget = self.batch_bytes - sum(len(row.payload or b"") for row in rows)
        filled = iter(self.read_whole([row for row in rows if row.topic is None], budget))
        for place, row in enumerate(rows):
            if row.topic is None:
                whole = next(filled, None)
                if whole is None:
                    return rows[:place]
                rows[place] = whole._replace(lane=row.lane)
        return rows

    def read_whole(self, rows: Sequence[Row | Address], budget: int) -> list[Row]:
        """Stops at the budget of bytes, or at a row that has changed since its address was read."""
        parameters = {**address_columns(rows), "budget": max(budget, 1)}
        [found] = fetch(self.conn, Statement(self.queries["read_heavy"], parameters, make_row))
        changed = next((place for place, row in enumerate(found) if row.order is None), len(found))
        return found[:changed]

    def renders(self, row: Address) -> bool:
        """Reads a row, published or not. Returns whether it is still there, or raises Unreadable."""
        return bool(fetch(self.conn, Statement(self.queries["render"], address_columns([row])))[0])

    def any_rows(self) -> list[Address]:
        """A few rows, published or not."""
        return self.addresses(self.queries["any_rows"])

    def ready_rows(self, oldest: int) -> Iterator[Address]:
        """Rows that wait to be published, in a new order each time, to try as controls.

        The newest are the least likely to share the fault of the `oldest`. Others come from a random depth, so
        that any good row is found in the end.
        """
        if last := sorted(self.addresses(self._newest, up_to=NO_ORDER), reverse=True):
            depth = random.randint(min(oldest, last[0].order), last[0].order)
            others = self.addresses(self._newest, up_to=depth) + last
            random.shuffle(others)
            # Not always first: a row that hangs may use up the time of a whole search.
            yield from dict.fromkeys(last[: random.randint(0, 3)] + others)

    def addresses(self, query: bytes, **parameters: object) -> list[Address]:
        return [Address(order, ctid.encode()) for order, ctid in self.conn.run(query, **parameters)]


def fetch(conn: Connection, *statements: Statement) -> list[list[Any]]:
    """Runs statements that read the outbox, in one round trip. Raises Unreadable unless the connection is lost."""
    try:
        return conn.pipelined.run(*statements)
    except psycopg.Error as error:
        if conn.closed:
            raise
        raise Unreadable(error) from None


def address_columns(rows: Sequence[Row | Address]) -> dict[str, str]:
    """The rows' addresses, as the two parallel arrays that a query takes."""
    ctids = b'{"' + b'","'.join(map(attrgetter("ctid"), rows)) + b'"}' if rows else b"{}"
    return {"ids": integers(map(attrgetter("order"), rows)), "ctids": ctids.decode()}
