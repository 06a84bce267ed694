"""Makes the events that a handler gets."""

from collections.abc import Mapping
from datetime import UTC, datetime
from itertools import count
from typing import Any
from uuid import UUID, uuid4

from psycopg.types.json import Jsonb, JsonbDumper

from relay.event import Event
from relay.postgres.jsonb import dump_json

_sequences = count(1)
_EMPTY: Any = object()


def make_event(
    payload: Any = _EMPTY,
    *,
    id: str | int | UUID | None = None,
    type: str = "TestEvent",
    aggregate_type: str = "test",
    aggregate_id: str | int | UUID | None = None,
    headers: Mapping[str, str | None] | None = None,
    topic: str | None = None,
    sequence: int | None = None,
    occurred_at: datetime | None = None,
    event_id: str | int | UUID | None = None,
    event_type: str | None = None,
) -> Event:
    """An event as if it had been emitted and published. Unless told, it has a new id and an aggregate of its own.

    The payload is encoded as by `relay.emit`: None is a tombstone, and bytes are the record's value as they are.
    `event_id` and `event_type` are `emit`'s names for `id` and `type`.
    """
    id = str(next(given for given in (event_id, id, uuid4()) if given is not None))
    type = event_type or type
    own = {
        name: value if isinstance(value, str | None) else dump_json(value).strip('"')
        for name, value in (headers or {}).items()
    }
    number = next(_sequences)
    defaults = {"sequence": str(number), "occurredAt": datetime.now(UTC).isoformat()}
    given = {"id": id, "eventType": type, "aggregateType": aggregate_type}
    if sequence is not None:
        given["sequence"] = str(sequence)
    if occurred_at:
        given["occurredAt"] = occurred_at.isoformat()
    return Event(
        id,
        type,
        aggregate_type,
        str(uuid4() if aggregate_id is None else aggregate_id),
        _encode({} if payload is _EMPTY else payload),
        {**defaults, **own, **given},
        topic or f"outbox.event.{aggregate_type}",
        offset=number,
    )


def _encode(payload: Any) -> bytes | None:
    if payload is None:
        return None
    if isinstance(payload, bytes | bytearray | memoryview):
        return bytes(payload)
    own = payload if isinstance(payload, Jsonb) else Jsonb(payload, dump_json)
    return bytes(JsonbDumper(Jsonb).dump(own) or b"")
