"""The payload as it is: `plain` for an outbox, and `json` or `bytes` for a sink."""

from relay.event import Event
from relay.formats import cloudevents
from relay.formats.base import Format


class Plain(Format):
    """Adds no envelope. A sink still reads a CloudEvent, since its headers say that it is one."""

    is_plain = True

    def decode(self, event: Event, key: bytes | None) -> None:
        cloudevents.decode(event, as_bytes=not self.is_json)
