"""Reads any Kafka record as an event. A bad record raises nothing: its event carries the `problem`."""

import codecs
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from relay.config import RegistrySettings, SinkSettings, limits
from relay.errors import BadEvent
from relay.errors.text import describe
from relay.event import UNREAD
from relay.formats import ENVELOPE_HEADERS, SchemaNeeded, WireEvent, fill_id_and_type, jsontext, load_format
from relay.formats.text import as_text

Headers = Sequence[tuple[str, bytes | None]]

UNREADABLE_HEADERS = (
    "a header's name is not UTF-8, so the Kafka client can read none of the record's headers. "
    "A retry applies the record without them"
)

USE_A_HEADER = "Name a header in its place, or set the format that the records have"

_NO_REGISTRY = RegistrySettings()
_BOM_START = codecs.BOM_UTF8[0]
# Lengths in characters, which have up to four bytes. A record below these is within every limit.
_SHORT_ID = limits.ID_BYTES // 4
_SMALL_RECORD = limits.HEADER_BYTES // 4


@dataclass(slots=True, eq=False, repr=False)
class Received(WireEvent):
    """An event together with the raw record that it came from, which is stored if the event is parked."""

    timestamp: int = 0
    key: bytes | None = None
    value: bytes | None = None
    raw_headers: Headers = ()
    size: int = 0
    problem: str | None = None
    hold: bytes | None = None

    def forget_payload(self) -> None:
        self._payload = self.raw if self.as_json else UNREAD


def aggregate_digest(event: WireEvent) -> bytes | None:
    """The name of the hold for the event's aggregate, or None if it has no aggregate."""
    aggregate = event.hold_key or event.aggregate_id
    return None if aggregate is None else sha256(f"{event.topic}\0{aggregate}".encode()).digest()


def lone_digest(event_id: str) -> bytes:
    """The name of a hold for this event alone, which stops no other event."""
    return sha256(f"\0{event_id}".encode()).digest()


class RecordReader:
    """Turns records into events, by one sink's format and its `event_id` and `aggregate_id` settings."""

    def __init__(self, settings: SinkSettings, registry: RegistrySettings = _NO_REGISTRY) -> None:
        self._settings = settings
        self.format = load_format(settings.format)
        self.format.configure(registry, settings)
        self._plain = (
            self.format.is_plain and self.format.is_json and not (settings.event_id or settings.aggregate_id)
        )

    def hold_of(self, event: Received) -> bytes:
        """The hold that the event belongs in: its aggregate's, or its own if it has none or `hold` is false."""
        if event.hold is None:
            shared = aggregate_digest(event) if self._settings.hold else None
            event.hold = shared or lone_digest(event.id)
        return event.hold

    def fetch_and_read(self, *record: Any) -> Received:
        """`read`, for a caller outside any transaction. Raises RegistryUnavailable if a schema cannot be fetched."""
        while True:
            try:
                return self.read(*record)
            except SchemaNeeded as schema:
                schema.fetch()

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
        """Returns the record's event. `raw_headers` is None if the client could not read them.

        Raises SchemaNeeded if the record names a schema that has yet to be fetched.
        """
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
            and ENVELOPE_HEADERS.isdisjoint(headers)
            and (not value or value[0] != _BOM_START)
        ):
            self._complete(event)
        return event

    def _complete(self, event: Received) -> None:
        """The slow path: checks the limits, decodes the format, and finds the id and the aggregate."""
        try:
            self._refuse_if_too_large(event)
            self._remove_bom(event)
            self.format.decode(event, event.key)
            self._remove_bom(event)  # inside an envelope
            if self._settings.aggregate_id and (
                named := self._aggregate_named(event, self._settings.aggregate_id)
            ):
                event.aggregate_id, event.hold_key = named, None
            if source := self._settings.event_id:
                # No fallback to the id header: a repeat could then have two different ids.
                event.id = self._named(event, source) or ""
                if not event.id and event.raw is not None:
                    raise BadEvent(f"the record has no {source}, which is to be its event id")
        except BadEvent as error:
            event.problem = event.problem or describe(error)
        except (ValueError, RecursionError) as error:
            event.problem = event.problem or describe(jsontext.not_json(error, event.raw))
        kind, _, name = (self._settings.aggregate_id or "").partition(".")
        if kind == "header" and event.headers.get(name):  # even if the value could not be decoded
            event.aggregate_id, event.hold_key = event.headers[name], None
        elif kind and event.typed_key is not None:
            event.hold_key = None  # its aggregate's other events are held under the id, not under the key
        if not self.format.is_json:
            event._payload = event.raw
        fill_id_and_type(event)
        event.id = event.id or f"{event.topic}:{event.partition}:{event.offset}:{event.timestamp}"
        if (size := len(event.id.encode())) > limits.ID_BYTES:
            excess = limits.excess("event id", size, limits.ID_BYTES)
            event.problem = f"{excess}. Discard it, or set the sink's event_id to a shorter header or field"
            event.id = "sha256:" + sha256(event.id.encode()).hexdigest()

    def _refuse_if_too_large(self, event: Received) -> None:
        """Its key is decoded all the same, so that it holds its aggregate."""
        try:
            _check_sizes(event)
        except BadEvent:
            event.raw = None
            with suppress(BadEvent):
                self.format.decode(event, event.key)
            event.raw = event.value
            raise

    def _aggregate_named(self, event: Received, source: str) -> str | None:
        """A tombstone has no payload, but its key may be a struct with the same member."""
        kind, _, path = source.partition(".")
        if kind == "payload" and event.raw is None and self.format.has_types and event.aggregate_id:
            with suppress(ValueError, RecursionError):
                return as_text(jsontext.field(event.aggregate_id.encode(), path.split(".")))
        return self._named(event, source)

    def _remove_bom(self, event: Received) -> None:
        if event.raw and event.raw[0] == _BOM_START and self.format.is_json and not event.as_json:
            event.raw = event.raw.removeprefix(codecs.BOM_UTF8)

    def _named(self, event: Received, source: str) -> str | None:
        kind, _, name = source.partition(".")
        if kind == "header":
            return event.headers.get(name)
        try:
            return None if event.raw is None else as_text(jsontext.field(event.raw, name.split(".")))
        except ValueError:
            if self.format.is_json and not event.as_json:
                raise
            raise BadEvent(f"the value is not JSON, so it has no {source}. {USE_A_HEADER}") from None


def _check_sizes(event: Received) -> None:
    if event.size <= _SMALL_RECORD:
        return
    if (size := len(event.value or b"")) > limits.EVENT_BYTES:
        excess = limits.excess("value", size, limits.EVENT_BYTES)
        raise BadEvent(f"{excess}. Retry it with a shorter payload, or discard it")
    if (size := sum(len(value or b"") for value in dict(event.raw_headers).values())) > limits.HEADER_BYTES:
        raise BadEvent(f"{limits.excess('header block', size, limits.HEADER_BYTES)}. Discard it")
