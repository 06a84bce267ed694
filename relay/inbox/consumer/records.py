"""Reads any Kafka record as an event. It never raises: what is wrong with a record travels with it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256

from relay.config import SinkSettings, limits
from relay.errors import BadEvent
from relay.errors.text import describe
from relay.event import TRACE_HEADERS, UNREAD, Event
from relay.formats import envelopes as formats

Headers = Sequence[tuple[str, bytes | None]]

UNREADABLE_HEADERS = (
    "a header's name is not UTF-8, so the Kafka client can read none of the record's headers. "
    "A retry applies the record without them"
)

# Lengths in characters, which have up to four bytes. Below these, no limit needs a closer look.
_SHORT_ID = limits.ID_BYTES // 4
_SMALL_RECORD = limits.HEADER_BYTES // 4
# Every header that `Reader._complete` acts on when a record has an id. A record with none of them can skip it.
_CLOUDEVENT_HEADERS = frozenset(
    ["content-type", "ce_id", "ce_type", *(f"ce_{name}" for name in TRACE_HEADERS)]
)
_LOOKS_ESCAPED = re.compile(r"\\x([0-9a-f]{2})+")


@dataclass(slots=True, eq=False, repr=False)
class Received(Event):
    """An event with the record that it came from, which is what gets parked."""

    timestamp: int = 0
    key: bytes | None = None
    value: bytes | None = None
    raw_headers: Headers = ()
    size: int = 0
    problem: str | None = None
    hold: bytes | None = None

    def forget_payload(self) -> None:
        self._payload = UNREAD


def as_text(value: bytes | str | None) -> str | None:
    """What PostgreSQL's text cannot hold becomes \\x and hex. So does text like that, to keep the two apart."""
    if value is None:
        return None
    raw = value if isinstance(value, bytes) else value.encode(errors="surrogatepass")
    try:
        text = raw.decode()
    except UnicodeDecodeError:
        return "\\x" + raw.hex()
    return "\\x" + raw.hex() if "\0" in text or _LOOKS_ESCAPED.fullmatch(text) else text


def aggregate_digest(event: Event) -> bytes | None:
    return (
        None
        if event.aggregate_id is None
        else sha256(f"{event.topic}\0{event.aggregate_id}".encode()).digest()
    )


def lone_digest(event_id: str) -> bytes:
    """The hold of an event that holds nothing back."""
    return sha256(f"\0{event_id}".encode()).digest()


class Reader:
    def __init__(self, settings: SinkSettings) -> None:
        self._settings = settings
        self._plain = settings.format == "json" and not (settings.event_id or settings.aggregate_id)

    def hold_of(self, event: Received) -> bytes:
        """An event without an aggregate, or of a sink that holds nothing back, stands alone."""
        if event.hold is None:
            shared = aggregate_digest(event) if self._settings.hold else None
            event.hold = shared or lone_digest(event.id)
        return event.hold

    def read(
        self,
        topic: str,
        partition: int,
        offset: int,
        timestamp: int,
        key: bytes | None,
        value: bytes | None,
        raw_headers: Headers | None,
    ) -> Received:
        """`raw_headers` is None if they could not be read."""
        headers: dict[str, str | None]
        try:
            headers = {name: header.decode() for name, header in raw_headers}  # type: ignore[union-attr]
            aggregate: str | None = key.decode()  # type: ignore[union-attr]
            flat = aggregate + "".join(headers.values())  # type: ignore[operator, arg-type]
            ordinary = "\0" not in flat and "\\x" not in flat
        except (AttributeError, TypeError, UnicodeDecodeError):
            ordinary = False
        if not ordinary:
            headers, aggregate = {name: as_text(header) for name, header in raw_headers or ()}, as_text(key)
            flat = "".join(filter(None, [aggregate, *headers.values()]))
        get, size = headers.get, len(flat) + len(value or b"") + 1
        event = Received(
            get("id") or "",
            get("eventType"),
            get("aggregateType"),
            aggregate,
            value,
            headers,
            topic,
            partition,
            offset,
            timestamp,
            key,
            value,
            raw_headers or (),
            size,
            UNREADABLE_HEADERS if raw_headers is None else None,
        )
        if not (
            self._plain
            and 0 < len(event.id) <= _SHORT_ID
            and size <= _SMALL_RECORD
            and _CLOUDEVENT_HEADERS.isdisjoint(headers)
        ):
            self._complete(event)
        return event

    def _complete(self, event: Received) -> None:
        try:
            _check_sizes(event)
            self._unwrap(event)
            if self._settings.aggregate_id:
                event.aggregate_id = self._named(event, self._settings.aggregate_id) or event.aggregate_id
            if source := self._settings.event_id:
                # Not the id header: it would be another id than the one that the setting names.
                event.id = self._named(event, source) or ""
                if not event.id and event.raw is not None:
                    raise BadEvent(f"the record has no {source}, which is to be its event id")
        except BadEvent as error:
            event.problem = event.problem or describe(error)
        except (ValueError, RecursionError) as error:
            event.problem = event.problem or describe(formats.not_json(error))
        if self._settings.format == "bytes":
            event._payload = event.raw
        get = event.headers.get
        event.type = event.type or get("ce_type")
        if not event.id and get("ce_id") and get("ce_source"):
            event.id = f"{get('ce_source')} {get('ce_id')}"
        event.id = event.id or f"{event.topic}:{event.partition}:{event.offset}:{event.timestamp}"
        if (size := len(event.id.encode())) > limits.ID_BYTES:
            excess = limits.excess("event id", size, limits.ID_BYTES)
            event.problem = f"{excess}. Discard it, or set the sink's event_id to a shorter header or field"
            event.id = "sha256:" + sha256(event.id.encode()).hexdigest()

    def _unwrap(self, event: Received) -> None:
        headers = event.headers
        as_bytes = self._settings.format == "bytes"
        content_type = (headers.get("content-type") or "").lower()
        if self._settings.format == "connect":
            event.aggregate_id = as_text(_connect_key(event.key))
            event.raw = formats.from_connect(event.raw)
        elif event.raw is not None and content_type.startswith("application/cloudevents"):
            attributes, event.raw = formats.from_cloudevent(event.raw, as_bytes=as_bytes)
            headers.update({as_text(name) or "": as_text(text) for name, text in attributes.items()})
        if event.raw == b"" and "ce_id" in headers and not as_bytes:
            event.raw = b"null"  # a CloudEvent without data, which is not a tombstone
        for name in TRACE_HEADERS:
            if f"ce_{name}" in headers:
                headers.setdefault(name, headers[f"ce_{name}"])

    @staticmethod
    def _named(event: Received, source: str) -> str | None:
        kind, _, name = source.partition(".")
        if kind == "header":
            return event.headers.get(name)
        return None if event.raw is None else as_text(formats.field(event.raw, name.split(".")))


def _check_sizes(event: Received) -> None:
    if event.size <= _SMALL_RECORD:
        return
    if (size := len(event.value or b"")) > limits.EVENT_BYTES:
        excess = limits.excess("value", size, limits.EVENT_BYTES)
        raise BadEvent(f"{excess}. Retry it with a shorter payload, or discard it")
    if (size := sum(len(value or b"") for value in dict(event.raw_headers).values())) > limits.HEADER_BYTES:
        raise BadEvent(f"{limits.excess('header block', size, limits.HEADER_BYTES)}. Discard it")


def _connect_key(key: bytes | None) -> bytes | None:
    """Keys often have the string converter when values have the JSON one."""
    try:
        return formats.from_connect(key) if key and key.startswith((b'"', b"{")) else key
    except (ValueError, RecursionError):
        return key
