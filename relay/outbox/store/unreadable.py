"""Reads the oldest rows of aggregates, and finds those that the server cannot render."""

import time
from collections.abc import Mapping

import psycopg

from relay.outbox.batch import Address, Row, Stop
from relay.outbox.store.controls import find_control
from relay.outbox.store.rows import RowReader, Unreadable
from relay.postgres.errors import is_disk_full

_SEARCH_TIME = 2.0


def read_heads(
    reader: RowReader, heads: list[Address], attempts: Mapping[int, int]
) -> tuple[list[Row], list[tuple[Row, Stop]]]:
    """Returns the rows that were read and the rows to park, within bounds on bytes and time.

    Raises the server's error if other rows cannot be read either. `attempts` tells which are parked already.
    """
    if len(heads) != 1 and not isinstance(found := _read(reader, heads), Unreadable):
        return found, []
    rows: list[Row] = []
    stops: list[tuple[Row, Stop]] = []
    deadline, size = time.monotonic() + _SEARCH_TIME, 0
    for head in heads:
        found = _read(reader, [head])
        if isinstance(found, Unreadable) and not attempts.get(head.order):
            _raise_if_outage(reader, head, found)
            found = _read(reader, [head])  # an outage may have ended just before the control
        if isinstance(found, Unreadable):
            # The cause comes last: the log finds row data in it by the SQLSTATE at its end.
            why = f"the row cannot be read. Fix the row, then run `relay parked retry`. Cause: {found}"
            stops.append((Row(head.order, head.ctid), Stop("parked", why)))
        else:
            rows += found
            size += sum(len(row.payload or b"") for row in found)
        if size >= reader.batch_bytes or time.monotonic() >= deadline:
            break
    return rows, stops


def _read(reader: RowReader, heads: list[Address]) -> list[Row] | Unreadable:
    try:
        with reader.conn.transaction():
            return reader.read_whole(heads, reader.batch_bytes)
    except Unreadable as error:
        if is_disk_full(error.cause):
            raise error.cause from None
        return error


def _raise_if_outage(reader: RowReader, head: Address, error: Unreadable) -> None:
    def renders(row: Address) -> bool:
        try:
            with reader.conn.transaction():
                return reader.renders(row)
        except Unreadable:
            return False

    # A published row is as good a control as any.
    others = [row for row in (*reader.ready_rows(head.order), *reader.any_rows()) if row != head]
    # The table's only row has no control, so there the error's class decides.
    of_a_value = isinstance(error.cause, psycopg.DataError | psycopg.errors.ProgramLimitExceeded)
    if not (find_control(others, renders, _SEARCH_TIME) if others else of_a_value):
        raise error.cause
