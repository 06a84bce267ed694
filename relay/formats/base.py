"""What the publisher and the sink ask of a wire format."""

import codecs
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from relay.config import OutboxSettings, RegistrySettings, SinkSettings
from relay.errors import Unavailable
from relay.event import Event
from relay.formats import jsontext
from relay.postgres.catalog import Column

RecordHeaders = dict[str, bytes | None]
Converter = Callable[[bytes | None], bytes | None]


@dataclass(slots=True, eq=False, repr=False)
class WireEvent(Event):
    """An event, and what a format with schemas knows about it besides."""

    as_json: bytes | None = field(default=None, init=False)  # stands for `raw` where that is not JSON
    typed: Any = field(default=None, init=False)  # the payload, as `relay.formats.values` has it
    typed_key: Any = field(default=None, init=False)
    hold_key: str | None = field(default=None, init=False)  # names its hold, in place of the aggregate id


class OutboxRow(Protocol):
    """What a format may know about the row that it encodes."""

    @property
    def topic(self) -> bytes: ...
    @property
    def aggregate_type(self) -> bytes | None: ...
    @property
    def event_type(self) -> bytes | None: ...
    @property
    def payload(self) -> bytes | None: ...


class MustWait(Unavailable):
    """An event cannot be encoded until something outside it changes, such as its subject being registered."""


class SchemaNeeded(MustWait):
    """A schema is not known yet. Call `fetch` outside any database transaction, and try again.

    `fetch` may block, and raises RegistryUnavailable. It does so at once if there is a `failure`.
    """

    def __init__(self, failure: str | None, fetch: Callable[[], None]) -> None:
        super().__init__(failure or "its schema has yet to be fetched from the schema registry")
        self.failure, self.fetch = failure, fetch


class Format(ABC):
    """One wire format, in both directions. Only `encode` and `decode` are usually needed, and none may do I/O."""

    # True if an ordinary record is the same before and after, so that the hot loops may skip the format.
    is_plain = False
    # Who else writes keys in this format, for `relay doctor`.
    key_writer = "another producer"
    # True if a key's members are always named as in the payload.
    key_has_payload_names = False

    def __init__(self, name: str, *, is_json: bool, has_types: bool) -> None:
        self.name, self.is_json, self.has_types = name, is_json, has_types

    def configure(self, registry: RegistrySettings, sink: SinkSettings | None) -> None:  # noqa: B027
        """Called once before any record, with no `sink` in a publisher. May raise ConfigError."""

    def prepare(self, settings: OutboxSettings, outbox: str, columns: Mapping[str, Column]) -> None:  # noqa: B027
        """Called once before `encode`. Raises ConfigError if the format cannot write this outbox."""

    def encode(self, payload: bytes | None) -> bytes | None:
        """A row's payload as a record's value. Raises BadEvent to park the row."""
        return payload

    def encode_row(self, row: OutboxRow) -> bytes | None:
        """For a format that needs more than the payload. It may also raise MustWait."""
        return self.encode(row.payload)

    @abstractmethod
    def decode(self, event: WireEvent, key: bytes | None) -> None:
        """Replaces `event.raw`, which is the record's value, with the payload. It may set other fields too.

        Raises BadEvent to park the event. A ValueError parks it as not JSON. It may also raise SchemaNeeded.
        """

    def correction(self, original: bytes | None, payload: bytes) -> bytes:
        """The value that replaces a parked record's, from an operator's `payload`. Raises as `decode` does."""
        if self.is_json:
            jsontext.check_jsonb(payload := payload.removeprefix(codecs.BOM_UTF8))
        return payload

    def encode_headers(
        self, given: RecordHeaders, standard: RecordHeaders, key: bytes | None
    ) -> RecordHeaders:
        """The headers that follow the relay's `standard` five. `given` are the row's own."""
        return given

    def key_encoder(self, column: Column | None) -> Converter | None:
        """A function from an aggregate id to its record's key, or None if they are equal. May raise ConfigError.

        `column` is None if the id comes from the payload.
        """
        return None

    def key_for_topic(self, key: bytes, topic: bytes) -> bytes:
        """Follows `key_encoder`, for keys whose form depends on their topic. Raises as `encode_row` does."""
        return key

    def decode_key(self, key: bytes) -> bytes | None:
        """The aggregate id in a key. Raises ValueError if the key is not in this format."""
        raise ValueError(f"the {self.name} format has no keys of its own")

    def recognises_key(self, key: bytes) -> bool:
        """Whether a key looks as if this format wrote it."""
        return False
