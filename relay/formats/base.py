"""What the publisher and the sink ask of a wire format."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from relay.config import OutboxSettings
from relay.event import Event
from relay.postgres.catalog import Column

RecordHeaders = dict[str, bytes | None]
Converter = Callable[[bytes | None], bytes | None]


class Format(ABC):
    """One wire format, in both directions. Only `encode` and `decode` are required, and neither may do I/O."""

    # True if an ordinary record is the same before and after, so that the hot loops may skip the format.
    is_plain = False
    # Who else writes keys in this format, for `relay doctor`.
    key_writer = "another producer"

    def __init__(self, name: str, *, is_json: bool) -> None:
        self.name, self.is_json = name, is_json

    def prepare(self, settings: OutboxSettings, outbox: str, payload: Column | None) -> None:  # noqa: B027
        """Called once before `encode`. Raises ConfigError if the format cannot write this outbox."""

    @abstractmethod
    def encode(self, payload: bytes | None) -> bytes | None:
        """A row's payload as a record's value. Raises BadEvent to park the row."""

    @abstractmethod
    def decode(self, event: Event, key: bytes | None) -> None:
        """Replaces `event.raw`, which is the record's value, with the payload. It may set other fields too.

        Raises BadEvent to park the event. A ValueError parks it as not JSON.
        """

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

    def decode_key(self, key: bytes) -> bytes | None:
        """The aggregate id in a key. Raises ValueError if the key is not in this format."""
        raise ValueError(f"the {self.name} format has no keys of its own")

    def recognises_key(self, key: bytes) -> bool:
        """Whether a key looks as if this format wrote it."""
        return False
