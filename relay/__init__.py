"""The public API. Importing it does not load the Kafka client, so applications can afford it anywhere."""

from relay.emitter import emit, emit_async
from relay.errors import Unavailable
from relay.event import Event

__all__ = ["Event", "Unavailable", "emit", "emit_async"]
