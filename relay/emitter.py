"""The Python wrapper of the `emit` SQL function."""

from collections.abc import Mapping
from functools import cache
from typing import Any
from uuid import UUID

import psycopg
from psycopg import sql
from psycopg.rows import scalar_row
from psycopg.types.json import Jsonb

from relay.event import TRACE_HEADERS, Event
from relay.postgres.jsonb import dump_json
from relay.postgres.queries import Queries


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
    tombstone. The trace headers of `cause` are passed on. `function` is SCHEMA.NAME of the SQL function.
    """
    values = _values(aggregate_type, aggregate_id, event_type, payload, headers, topic, event_id, cause)
    with psycopg.Cursor(conn, row_factory=scalar_row) as cursor:
        return str(cursor.execute(_call(function), values).fetchone())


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
        await cursor.execute(_call(function), values)
        return str(await cursor.fetchone())


@cache
def _call(function: str) -> bytes:
    return Queries("outbox/emit", function=sql.Identifier(*function.rsplit(".", 1)))["call"]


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
        "payload": payload if payload is None or isinstance(payload, Jsonb) else Jsonb(payload, dump_json),
        "headers": Jsonb(merged, dump_json) if merged else None,
        "topic": topic,
        "event_id": None if event_id is None else str(event_id),
    }
