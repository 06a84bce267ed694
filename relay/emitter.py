"""The Python wrappers of the SQL functions `emit`, `emit_at` and `cancel_scheduled`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime, timedelta
from functools import cache
from typing import Any
from uuid import UUID

from psycopg import sql
from psycopg.types.json import Jsonb

from relay.event import TRACE_HEADERS, Event
from relay.postgres.borrowed import borrow, borrow_async, server_error
from relay.postgres.jsonb import dump_json
from relay.postgres.queries import Queries, compose

_BINARY = (bytes, bytearray, memoryview)
_SENT_AS_IT_IS = (type(None), Jsonb, *_BINARY)
_UNDEFINED_FUNCTION, _UNDEFINED_SCHEMA = "42883", "3F000"


def emit(
    conn: Any,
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

    `conn` is a psycopg or psycopg2 connection, a SQLAlchemy Session or Connection, or Django's connection.
    Blocks while another open transaction has emitted for the same aggregate. A payload of None is a
    tombstone, and bytes go to a bytea column as they are. The trace headers of `cause` are passed on.
    `function` is SCHEMA.NAME of the SQL function.
    """
    values = _values(aggregate_type, aggregate_id, event_type, payload, headers, topic, event_id, cause)
    with _statement("call", function, payload) as call:
        [(new_id,)] = borrow(conn, "Use `await emit_async(...)`.").fetch(call, values)
    return str(new_id)


async def emit_async(
    conn: Any,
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
    """`emit` for psycopg's AsyncConnection, asyncpg, or SQLAlchemy's AsyncSession or AsyncConnection."""
    values = _values(aggregate_type, aggregate_id, event_type, payload, headers, topic, event_id, cause)
    with _statement("call", function, payload) as call:
        [(new_id,)] = await borrow_async(conn, "Use `emit(...)`.").fetch(call, values)
    return str(new_id)


def emit_at(
    conn: Any,
    due: datetime | timedelta,
    aggregate_type: str,
    aggregate_id: str | int | UUID,
    event_type: str,
    payload: Any,
    *,
    headers: Mapping[str, str] | None = None,
    topic: str | None = None,
    event_id: str | UUID | None = None,
    schedule_key: str | None = None,
    cause: Event | None = None,
    function: str = "relay.emit_at",
) -> str | None:
    """`emit`, for an event that enters the outbox at `due`: a time with a zone, or a delay by the server's clock.

    It replaces a waiting event with the same `schedule_key`. Returns the id that the event will have, or None if
    the outbox numbers its events.
    """
    values = _values(aggregate_type, aggregate_id, event_type, payload, headers, topic, event_id, cause)
    values |= _schedule(due, schedule_key)
    with _statement("call_at", function, payload) as call:
        [(new_id,)] = borrow(conn, "Use `await emit_at_async(...)`.").fetch(call, values)
    return None if new_id is None else str(new_id)


async def emit_at_async(
    conn: Any,
    due: datetime | timedelta,
    aggregate_type: str,
    aggregate_id: str | int | UUID,
    event_type: str,
    payload: Any,
    *,
    headers: Mapping[str, str] | None = None,
    topic: str | None = None,
    event_id: str | UUID | None = None,
    schedule_key: str | None = None,
    cause: Event | None = None,
    function: str = "relay.emit_at",
) -> str | None:
    """`emit_at` for an asynchronous connection or session."""
    values = _values(aggregate_type, aggregate_id, event_type, payload, headers, topic, event_id, cause)
    values |= _schedule(due, schedule_key)
    with _statement("call_at", function, payload) as call:
        [(new_id,)] = await borrow_async(conn, "Use `emit_at(...)`.").fetch(call, values)
    return None if new_id is None else str(new_id)


def cancel_scheduled(conn: Any, schedule_key: str, *, function: str = "relay.cancel_scheduled") -> bool:
    """Removes the waiting event with this key. True means that it is never sent, if `conn`'s transaction commits."""
    borrowed = borrow(conn, "Use `await cancel_scheduled_async(...)`.")
    with _statement("call_cancel", function) as call:
        [(cancelled,)] = borrowed.fetch(call, {"schedule_key": schedule_key})
    return bool(cancelled)


async def cancel_scheduled_async(
    conn: Any, schedule_key: str, *, function: str = "relay.cancel_scheduled"
) -> bool:
    """`cancel_scheduled` for an asynchronous connection or session."""
    borrowed = borrow_async(conn, "Use `cancel_scheduled(...)`.")
    with _statement("call_cancel", function) as call:
        [(cancelled,)] = await borrowed.fetch(call, {"schedule_key": schedule_key})
    return bool(cancelled)


@contextmanager
def _statement(query: str, function: str, payload: Any = None) -> Iterator[bytes]:
    """Yields the call of an SQL function, and says what to do if the database lacks it."""
    is_binary = isinstance(payload, _BINARY)
    try:
        yield _call(query, function, is_binary)
    except Exception as error:
        state, _ = server_error(error) or ("", "")
        if is_binary and state == _UNDEFINED_FUNCTION:
            raise TypeError(
                f"{function} takes no bytes. That needs an outbox whose payload column is bytea, and `relay migrate`"
            ) from error
        if state in (_UNDEFINED_FUNCTION, _UNDEFINED_SCHEMA):
            error.add_note(
                f"If {function} is missing, run `relay migrate` or relay.schema.upgrade(). "
                "With another database.schema, pass its name as function=."
            )
        raise


@cache
def _call(query: str, function: str, is_binary: bool) -> bytes:
    name, payload = sql.Identifier(*function.rsplit(".", 1)), compose("bytea" if is_binary else "text::jsonb")
    return Queries("outbox/emit", function=name, payload=payload)[query]


def _schedule(due: object, schedule_key: str | None) -> dict[str, object]:
    return {"schedule_key": schedule_key, **time_or_delay(due, "due")}


def time_or_delay(given: object, argument: str) -> dict[str, object]:
    """The query parameters `due` and `delay`, of which one is None."""
    if isinstance(given, timedelta):  # in seconds, since an interval's days follow the session's time zone
        return {"due": None, "delay": f"{given.total_seconds():f} seconds"}
    if not isinstance(given, datetime):
        raise TypeError(f"{argument} is a datetime or a timedelta, not a {type(given).__name__}")
    if given.utcoffset() is None:
        raise ValueError(
            f"{argument} has no time zone. Give it one, as datetime.now(UTC) does, or pass a timedelta"
        )
    return {"due": given.isoformat(), "delay": None}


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
