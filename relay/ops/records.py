"""Reads a topic's records as events, for `relay trace` and `relay verify`."""

from collections.abc import Generator
from contextlib import closing
from datetime import timedelta

from relay.config import RegistrySettings, Settings, SinkSettings
from relay.formats import load_format, unwrap_key
from relay.formats.framing import is_framed
from relay.formats.text import as_text
from relay.inbox.consumer.records import Received, RecordReader
from relay.kafka.scanner import Stretches, scan

# The most by which the database's clock and a publisher's are assumed to differ.
CLOCK_SLACK = timedelta(minutes=1)

_BY_REGISTRY = SinkSettings(format="registry")
_MOST_READERS = 256

# By the identity of the settings, which cannot be hashed. Each entry keeps its settings, so their ids stay theirs.
_readers: dict[tuple[int, int, bool], tuple[RecordReader, SinkSettings, RegistrySettings]] = {}


def scan_events(settings: Settings, stretches: Stretches) -> Generator[Received, None, None]:
    """Yields each record as a sink with the default settings would read it."""
    reader = RecordReader(SinkSettings())
    with closing(scan(settings, stretches)) as records:
        for record in records:
            yield reader.read(*record)


def as_read_by(sink: SinkSettings, registry: RegistrySettings, record: Received) -> Received:
    """The event as this sink reads it. Its settings may take the id or the aggregate from elsewhere in the record."""
    if not (sink.event_id or sink.aggregate_id) and load_format(sink.format).is_plain:
        return record
    return _read(_reader(sink, registry), record)


def unwrapped_key(record: Received, registry: RegistrySettings) -> str | None:
    """The aggregate id inside a key that Kafka Connect or a registry's serializer wrote. Any other key as it is."""
    if registry.url and record.key and is_framed(record.key):
        return as_read_by(_BY_REGISTRY, registry, Received("", key=record.key)).aggregate_id
    return as_text(unwrap_key(record.key))


def decoded_payload(sink: SinkSettings | None, registry: RegistrySettings, record: Received) -> str | None:
    """A record's payload as JSON, if its value is in another form. Raises RegistryUnavailable."""
    if sink is None or load_format(sink.format).is_plain:
        if not (registry.url and record.value and is_framed(record.value)):
            return None
        sink = _BY_REGISTRY
    event = _read(_reader(sink, registry, finds_ids=False), record)
    return None if event.problem or event.raw == record.value else as_text(event.as_json or event.raw)


def _reader(sink: SinkSettings, registry: RegistrySettings, *, finds_ids: bool = True) -> RecordReader:
    key = (id(sink), id(registry), finds_ids)
    if key not in _readers:
        if len(_readers) >= _MOST_READERS:
            _readers.clear()
        own = sink if finds_ids else sink.model_copy(update={"event_id": None, "aggregate_id": None})
        _readers[key] = RecordReader(own, registry), sink, registry
    return _readers[key][0]


def _read(reader: RecordReader, record: Received) -> Received:
    position = (record.topic, record.partition, record.offset, record.timestamp)
    return reader.fetch_and_read(*position, record.key, record.value, record.raw_headers)
