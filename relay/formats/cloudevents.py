"""CloudEvents: written in binary mode, and read in binary or structured mode."""

import base64
import re
from collections.abc import Mapping
from urllib.parse import quote

from relay.config import OutboxSettings
from relay.errors import BadEvent
from relay.event import TRACE_HEADERS, Event
from relay.formats.base import Format, RecordHeaders
from relay.formats.jsontext import members, scalar
from relay.formats.text import as_text
from relay.postgres.catalog import Column

# Every header that this module acts on when a record has an id. A record with none of them needs no decoding.
ENVELOPE_HEADERS = frozenset(["content-type", "ce_id", "ce_type", *(f"ce_{name}" for name in TRACE_HEADERS)])

_JSON_TYPE = re.compile(r"[^;]*[/+]json\s*(;|$)", re.IGNORECASE)


class CloudEvents(Format):
    """Leaves the payload as it is, and adds the event's attributes as `ce_` headers."""

    def prepare(self, settings: OutboxSettings, outbox: str, columns: Mapping[str, Column]) -> None:
        self._source = (settings.source or f"/{quote(outbox)}").encode()

    def encode_headers(
        self, given: RecordHeaders, standard: RecordHeaders, key: bytes | None
    ) -> RecordHeaders:
        attributes = {
            "specversion": b"1.0",
            "id": standard["id"],
            "source": self._source,
            "type": standard["eventType"] or b"event",
            "subject": key and key.decode(errors="backslashreplace").encode(),
            "time": standard["occurredAt"],
        }
        added = {f"ce_{name}": value for name, value in attributes.items() if value}
        return {"content-type": b"application/json", **given, **added}

    def decode(self, event: Event, key: bytes | None) -> None:
        decode(event, as_bytes=not self.is_json)


def decode(event: Event, *, as_bytes: bool) -> None:
    """Reads a CloudEvent in either mode, and leaves any other record as it is."""
    content_type = (event.headers.get("content-type") or "").lower()
    if event.raw is not None and content_type.startswith("application/cloudevents"):
        attributes, event.raw = _from_structured(event.raw, as_bytes=as_bytes)
        event.headers.update({as_text(name) or "": as_text(text) for name, text in attributes.items()})
    decode_binary(event, as_bytes=as_bytes)


def decode_binary(event: Event, *, as_bytes: bool) -> None:
    """Reads the `ce_` headers, which a record may have whatever its value's format."""
    headers = event.headers
    if event.raw == b"" and "ce_id" in headers and not as_bytes:
        event.raw = b"null"  # a CloudEvent without data, which is not a tombstone
    for name in TRACE_HEADERS:
        if f"ce_{name}" in headers:
            headers.setdefault(name, headers[f"ce_{name}"])


def fill_id_and_type(event: Event) -> None:
    """Gives an event that lacks an id or a type the ones in its envelope's headers, even if decoding failed."""
    get = event.headers.get
    event.type = event.type or get("ce_type")
    if not event.id and get("ce_id") and get("ce_source"):
        event.id = f"{get('ce_source')} {get('ce_id')}"


def _from_structured(raw: bytes, *, as_bytes: bool) -> tuple[dict[str, str | None], bytes]:
    """A structured CloudEvent as the headers and the value of its binary form."""
    attributes = members(raw.decode("utf-8-sig"))
    if not all(scalar(attributes.get(name, "null")) for name in ("id", "source")):
        raise BadEvent("a structured CloudEvent is one JSON object with an id and a source, and this is not")
    content_type = scalar(attributes.pop("datacontenttype", "null")) or "application/json"
    data = attributes.pop("data", None)
    if data and as_bytes and not _JSON_TYPE.match(content_type):
        data = scalar(data)
    value = (data or "").encode()
    if encoded := scalar(attributes.pop("data_base64", "null")):
        try:
            value = base64.b64decode(encoded, validate=True)
        except ValueError:
            raise BadEvent("the CloudEvent's data_base64 is not Base64") from None
    headers = {
        name if name in TRACE_HEADERS else f"ce_{name}": scalar(text) for name, text in attributes.items()
    }
    return {**headers, "content-type": content_type}, value
