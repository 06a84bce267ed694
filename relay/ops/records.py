"""Reads a topic's records as events, for `relay trace` and `relay verify`."""

from collections.abc import Generator
from contextlib import closing
from datetime import timedelta

from relay.config import Settings, SinkSettings
from relay.formats import load_format, unwrap_key
from relay.formats.text import as_text
from relay.inbox.consumer.records import Received, RecordReader
from relay.kafka.scanner import Stretches, scan

# The most by which the database's clock and a publisher's are assumed to differ.
CLOCK_SLACK = timedelta(minutes=1)


def scan_events(settings: Settings, stretches: Stretches) -> Generator[Received, None, None]:
    """Yields each record as a sink with the default settings would read it."""
    reader = RecordReader(SinkSettings())
    with closing(scan(settings, stretches)) as records:
        for record in records:
            yield reader.read(*record)


def as_read_by(sink: SinkSettings, record: Received) -> Received:
    """The event as this sink reads it. Its settings may take the id or the aggregate from elsewhere in the record."""
    if not (sink.event_id or sink.aggregate_id) and load_format(sink.format).is_plain:
        return record
    position = (record.topic, record.partition, record.offset, record.timestamp)
    return RecordReader(sink).read(*position, record.key, record.value, record.raw_headers)


def unwrapped_key(record: Received) -> str | None:
    """The aggregate id inside a key that is in one of Kafka Connect's JSON forms. Any other key as it is."""
    return as_text(unwrap_key(record.key))
