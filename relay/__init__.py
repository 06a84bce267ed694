"""The public API. Importing it does not load the Kafka client, so applications can afford it anywhere."""

from relay.emitter import cancel_scheduled, cancel_scheduled_async, emit, emit_async, emit_at, emit_at_async
from relay.errors import Unavailable
from relay.event import Event

__all__ = [
    "Event",
    "Unavailable",
    "cancel_scheduled",
    "cancel_scheduled_async",
    "emit",
    "emit_async",
    "emit_at",
    "emit_at_async",
]
