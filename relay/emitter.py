"""The Python wrapper of the `emit` SQL function."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any
from uuid import UUID

import psycopg
from psycopg import sql
from psycopg.rows import scalar_row
from psycopg.types.json import Jsonb

from relay.event import TRACE_HEADERS, Event
from relay.postgres.jsonb import dump_json
from relay.postgres.queries import Queries, compose

_BINARY = (bytes, bytearray, memoryview)
_SENT_AS_IT_IS = (type(None), Jsonb, *_BINARY)


def emit(
    conn: psycopg.Connection[Any],
    aggregate_type: str,
    aggregate_id: str | int | UUID,
    event_type: str,
    payload: Any,
    *,
    headers: Mapping[str, str] | None = None,
    topic: str | None = None,
    event_id: str | UUID | None = None,
    cause: Event | None = None,
    function: str = "relay.emit",
) -> str:
    """Writes an event to the outbox in `conn`'s transaction, and returns its id.

    Blocks while another open transaction has emitted for the same aggregate. A payload of None is a
    tombstone, and bytes go to a bytea column as they are. The trace headers of `cause` are passed on.
    `function` is SCHEMA.NAME of the SQL function.
    """
    values = _values(aggregate_type, aggregate_id, event_type, payload, headers, topic, event_id, cause)
    with psycopg.Cursor(conn, row_factory=scalar_row) as cursor, _statement(function, payload) as call:
        return str(cursor.execute(call, values).fetchone())


async def emit_async(
    conn: psycopg.AsyncConnection[Any],
    aggregate_type: str,
    aggregate_id: str | int | UUID,
    event_type: str,
    payload: Any,
    *,
    headers: Mapping[str, str] | None = None,
    topic: str | None = None,
    event_id: str | UUID | None = None,
    cause: Event | None = None,
    function: str = "relay.emit",
) -> str:
    """`emit` for an asynchronous connection."""
    values = _values(aggregate_type, aggregate_id, event_type, payload, headers, topic, event_id, cause)
    async with psycopg.AsyncCursor(conn, row_factory=scalar_row) as cursor:
        with _statement(function, payload) as call:
            await cursor.execute(call, values)
        return str(await cursor.fetchone())


@contextmanager
def _statement(function: str, payload: Any) -> Iterator[bytes]:
    is_binary = isinstance(payload, _BINARY)
    try:
        yield _call(function, "bytea" if is_binary else "jsonb")
    except psycopg.errors.UndefinedFunction as error:
        if not is_binary:
            raise
        raise TypeError(
            f"{function} takes no bytes. That needs an outbox whose payload column is bytea, and `relay migrate`"
        ) from error


@cache
def _call(function: str, payload_type: str) -> bytes:
    name = sql.Identifier(*function.rsplit(".", 1))
    return Queries("outbox/emit", function=name, payload=compose(payload_type))["call"]


def _values(
    aggregate_type: str,
    aggregate_id: str | int | UUID,
    event_type: str,
    payload: Any,
    headers: Mapping[str, str] | None,
    topic: str | None,
    event_id: str | UUID | None,
    cause: Event | None,
) -> dict[str, object]:
    merged = dict(headers or {})
    if cause and "traceparent" not in merged:  # a tracestate belongs to its own traceparent
        merged = {name: value for name in TRACE_HEADERS if (value := cause.headers.get(name))} | merged
    return {
        "aggregate_type": aggregate_type,
        "aggregate_id": None if aggregate_id is None else str(aggregate_id),
        "event_type": event_type,
        "payload": payload if isinstance(payload, _SENT_AS_IT_IS) else Jsonb(payload, dump_json),
        "headers": Jsonb(merged, dump_json) if merged else None,
        "topic": topic,
        "event_id": None if event_id is None else str(event_id),
    }
