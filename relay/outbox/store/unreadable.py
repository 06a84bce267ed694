"""Reads the oldest rows of aggregates, and finds those that the server cannot render."""

import time
from collections.abc import Mapping
from typing import Any

import psycopg

from relay.outbox.delivery.encoder import Row, Stop
from relay.outbox.store.controls import find_control, ready_rows
from relay.outbox.store.table import Address, Outbox, Unreadable
from relay.postgres.connection import Connection

_SEARCH_TIME = 2.0


def read_oldest(conn: Connection, outbox: Outbox, lane: int) -> tuple[list[Row], list[tuple[Row, Stop]]]:
    oldest = conn.run(outbox.queries["oldest"], lane=lane)
    return read_heads(conn, outbox, [(order, ctid.encode()) for order, ctid in oldest], {})


def read_heads(
    conn: Connection, outbox: Outbox, heads: list[Address], attempts: Mapping[int, int]
) -> tuple[list[Row], list[tuple[Row, Stop]]]:
    """Returns the rows that were read and the rows to park, within bounds on bytes and time.

    Raises the server's error if other rows cannot be read either. `attempts` tells which are parked already.
    """
    if len(heads) != 1 and not isinstance(found := _read(conn, outbox, heads), Unreadable):
        return found, []
    rows: list[Row] = []
    stops: list[tuple[Row, Stop]] = []
    deadline, size = time.monotonic() + _SEARCH_TIME, 0
    for head in heads:
        found = _read(conn, outbox, [head])
        if isinstance(found, Unreadable) and not attempts.get(head[0]):
            _raise_if_outage(conn, outbox, head, found)
            found = _read(conn, outbox, [head])  # an outage may have ended just before the control
        if isinstance(found, Unreadable):
            blank: Any = (*head, False, b"", *[None] * 10)
            # The cause comes last: the log finds row data in it by the SQLSTATE at its end.
            why = f"the row cannot be read. Fix the row, then run `relay parked retry`. Cause: {found}"
            stops.append((blank, Stop("parked", why)))
        else:
            rows += found
            size += sum(len(row[10] or b"") for row in found)
        if size >= outbox.batch_bytes or time.monotonic() >= deadline:
            break
    return rows, stops


def _read(conn: Connection, outbox: Outbox, heads: list[Address]) -> list[Row] | Unreadable:
    try:
        with conn.transaction():
            return outbox.read_whole(conn, heads, outbox.batch_bytes)
    except Unreadable as error:
        return error


def _raise_if_outage(conn: Connection, outbox: Outbox, head: Address, error: Unreadable) -> None:
    def renders(row: Address) -> bool:
        try:
            with conn.transaction():
                return outbox.renders(conn, row)
        except Unreadable:
            return False

    # A published row is as good a control as any.
    stored = [(order, ctid.encode()) for order, ctid in conn.run(outbox.queries["any_rows"])]
    others = [row for row in (*ready_rows(conn, outbox, head[0]), *stored) if row != head]
    # The table's only row has no control, so there the error's class decides.
    of_a_value = isinstance(error.cause, psycopg.DataError | psycopg.errors.ProgramLimitExceeded)
    if not (find_control(others, renders, _SEARCH_TIME) if others else of_a_value):
        raise error.cause
