"""The event that a sink's handler receives."""

import json
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

UNREAD: Any = object()
TRACE_HEADERS = ("traceparent", "tracestate")


@dataclass(slots=True, eq=False)
class Event:
    """One Kafka record, as a handler gets it. `raw` is None for a tombstone."""

    id: str
    type: str | None = None
    aggregate_type: str | None = None
    aggregate_id: str | None = None
    raw: bytes | None = field(default=None, repr=False)
    headers: dict[str, str | None] = field(default_factory=dict, repr=False)
    topic: str = ""
    partition: int = 0
    offset: int = 0
    _payload: Any = field(default=UNREAD, init=False, repr=False)

    @property
    def payload(self) -> Any:
        """The value as JSON, decoded when first used. Under `format = "bytes"` it is `raw`."""
        if self._payload is UNREAD:
            self._payload = (
                None if self.raw is None else json.loads(self.raw.decode(), parse_constant=_refuse)
            )
        return self._payload

    @property
    def sequence(self) -> int | None:
        """The event's place in its outbox, if the record says."""
        try:
            sequence = int(self.headers.get("sequence") or self.headers.get("ce_sequence") or "")
        except ValueError:
            return None
        return sequence if -(2**63) <= sequence < 2**63 else None

    @property
    def occurred_at(self) -> datetime | None:
        """When the event was written, if the record says."""
        try:
            time = datetime.fromisoformat(self.headers.get("occurredAt") or self.headers.get("ce_time") or "")
        except ValueError:
            return None
        return time if time.tzinfo else time.replace(tzinfo=UTC)


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not a JSON value")
