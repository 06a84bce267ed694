"""Turns outbox rows into Kafka records. Nothing here does I/O."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import repeat
from operator import add, attrgetter, length_hint
from typing import Any, NamedTuple, cast

from relay.config import OutboxSettings, limits
from relay.errors import BadEvent
from relay.formats import Converter, RecordHeaders, jsontext, load_format
from relay.kafka.cluster import Partition
from relay.kafka.partitioner import java_hashes
from relay.outbox.batch import NO_ORDER, Row, Stop
from relay.postgres.catalog import Column

# Upper bounds on what a record batch adds: for a record with our five headers, and for any other header.
_RECORD_OVERHEAD = 160
_HEADER_OVERHEAD = 10
# Each row is visited several times, so rows are encoded in parts that stay in the processor's cache.
_ROWS_AT_ONCE = 256


class Record(NamedTuple):
    """A row on its way to the producer."""

    value: bytes | None
    key: bytes | None
    headers: (
        RecordHeaders | None
    )  # None for just the standard ones, which `headers_of` makes when they are sent
    size: int  # at least what it takes in a record batch
    row: Row


# Makes a Record without a Python call, which a backlog would make for every event.
_make_record = partial(tuple.__new__, Record)


def headers_of(records: Iterable[Record]) -> Iterator[RecordHeaders]:
    """Each record's headers. Making the standard ones one at a time lets them reuse the same memory."""
    for record in records:
        row = record.row
        yield record.headers or {
            "id": row.event_id,
            "eventType": row.event_type,
            "aggregateType": row.aggregate_type,
            "sequence": b"%d" % row.order,
            "occurredAt": row.occurred_at,
        }


def key_converter(settings: OutboxSettings, columns: Mapping[str, Column]) -> Converter | None:
    """A function from an aggregate id to its record's key, or None if the two are equal."""
    if "aggregate_id" not in columns:
        return None
    return load_format(settings.key_format).key_encoder(
        None if settings.key_path else columns["aggregate_id"]
    )


class Encoder:
    """Turns rows into records, and sorts them by partition. `columns` are the table's, by our names for them."""

    def __init__(self, settings: OutboxSettings, outbox: str, columns: Mapping[str, Column]) -> None:
        self._header_names = list(settings.header_columns)
        self._convert_key = key_converter(settings, columns)
        self._format = load_format(settings.format)
        self._format.prepare(settings, outbox, columns.get("payload"))
        self._plain = self._format.is_plain and load_format(settings.key_format).is_plain

    def queue_up(
        self, rows: list[Row], partition_counts: Mapping[bytes, int]
    ) -> tuple[dict[Partition, list[Record]], list[tuple[Row, Stop]]]:
        """Each partition's records in outbox order, and the rows that cannot be sent.

        A row that follows one of the latter in its aggregate is in neither.
        """
        queues: dict[bytes, list[list[Record]]] = {
            topic: [[] for _ in range(count)] for topic, count in partition_counts.items()
        }
        refused: dict[object, tuple[Row, Stop]] = {}
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            part = rows[start : start + _ROWS_AT_ONCE]
            usual = _usual_records(part) if self._plain else [None] * len(part)
            is_complete = all(usual) and not refused
            records = cast("list[Record]", usual) if is_complete else self._fill_in(part, usual, refused)
            for record, number in zip(records, _placement_numbers(records), strict=True):
                partitions = queues[record.row.topic]
                partitions[number % len(partitions)].append(record)
        filled = {
            (topic.decode(), number): queue
            for topic, partitions in queues.items()
            for number, queue in enumerate(partitions)
            if queue
        }
        return filled, [*refused.values()]

    def _fill_in(
        self, rows: list[Row], usual: Sequence[Record | None], refused: dict[object, tuple[Row, Stop]]
    ) -> list[Record]:
        """Encodes the rows that have no record yet, and notes in `refused` each aggregate's first that cannot be."""
        records = []
        for row, record in zip(rows, usual, strict=True):
            if not (refused and row.aggregate in refused):
                try:
                    records.append(record or self._encode(row))
                except BadEvent as error:
                    refused[row.aggregate] = row, Stop("parked", str(error))
        return records

    def _encode(self, row: Row) -> Record:
        """Raises BadEvent for a row that cannot be sent."""
        key, event_id, value, own, cells = row.key, row.event_id, row.payload, row.headers, row.header_values
        if row.order == NO_ORDER:
            raise BadEvent("the row has no value in its order column")
        if not event_id:
            raise BadEvent("the row has no event id")
        _within("event id", len(event_id), limits.ID_BYTES)
        _within("key", len(key or b""), limits.ID_BYTES)
        _within("headers column", len(own or b""), 6 * limits.HEADER_BYTES)
        theirs = _parse_headers(own) if own else {}
        theirs |= {name: v for name, v in zip(self._header_names, cells or (), strict=False) if v is not None}
        [ours] = headers_of([Record(value, key, None, 0, row)])
        theirs = self._format.encode_headers(theirs, ours, key)
        headers: RecordHeaders = {name: v for name, v in ours.items() if v is not None}
        headers |= {name: v for name, v in theirs.items() if name not in ours}
        header_bytes = sum(
            len(name.encode()) + len(v or b"") + _HEADER_OVERHEAD for name, v in headers.items()
        )
        _within("header block", header_bytes, limits.HEADER_BYTES)
        if self._convert_key:
            key = self._convert_key(key)
        if len(value or b"") <= limits.EVENT_BYTES:
            value = self._format.encode(value)
        _within("payload", len(value or b""), limits.EVENT_BYTES)
        return Record(
            value, key, headers, len(key or b"") + len(value or b"") + header_bytes + _RECORD_OVERHEAD, row
        )


def _usual_records(rows: list[Row]) -> Sequence[Record | None]:
    """A record for each row that is within every limit and has nothing to add or leave out, and None for the others.

    It works a column at a time, which keeps a backlog's loops out of Python's interpreter.
    """
    column: Any = Row._make(zip(*rows, strict=True))
    names = (column.key, column.event_id, column.event_type, column.aggregate_type)
    name_bytes = sum(
        max(map(length_hint, values)) for values in names
    )  # of the longest; a None has no length
    payload_bytes = list(map(length_hint, column.payload))
    sizes = map(add, payload_bytes, repeat(name_bytes + _RECORD_OVERHEAD))
    records = list(
        map(_make_record, zip(column.payload, column.key, repeat(None), sizes, rows, strict=False))
    )
    if (
        all(map(all, (*names, column.payload, column.occurred_at)))
        and not (any(column.headers) or any(column.header_values) or column.order[-1] == NO_ORDER)
        and name_bytes <= limits.ID_BYTES
        and name_bytes + max(payload_bytes) <= limits.EVENT_BYTES
    ):
        return records
    return [record if _is_usual(record) else None for record in records]


def _placement_numbers(records: list[Record]) -> Iterable[int]:
    """Each record's partition is its number modulo the partition count. Records without a key take turns."""
    keys = list(map(attrgetter("key"), records))
    if None not in keys:
        return java_hashes(keys)
    hashes = java_hashes(key or b"" for key in keys)
    return [
        record.row.order if record.key is None else hashed
        for record, hashed in zip(records, hashes, strict=True)
    ]


def _is_usual(record: Record) -> bool:
    row = record.row
    return (
        not (row.headers or row.header_values or row.order == NO_ORDER)
        and all((row.key, row.event_id, row.event_type, row.aggregate_type, row.payload, row.occurred_at))
        and record.size - len(row.payload or b"") - _RECORD_OVERHEAD <= limits.ID_BYTES
        and record.size <= limits.EVENT_BYTES
    )


def _within(part: str, size: int, limit: int) -> None:
    if size > limit:
        raise BadEvent(f"{limits.excess(part, size, limit)}. Shorten it in the row and retry, or discard it")


def _parse_headers(raw: bytes) -> dict[str, bytes | None]:
    """Strings go as they are, null as a null header, and other values as their JSON text."""
    try:
        parsed = jsontext.SCANNER.decode(raw.decode())
        if parsed is None:
            return {}
        if not isinstance(parsed, dict):
            raise ValueError("it is not an object")
        if b"\0" in "".join(parsed).encode():
            raise ValueError("a name holds a NUL")
        if not all(isinstance(value, str) for value in parsed.values()):
            parsed = {name: jsontext.scalar(text) for name, text in jsontext.members(raw.decode()).items()}
        return {name: None if value is None else value.encode() for name, value in parsed.items()}
    except (ValueError, RecursionError) as error:
        raise BadEvent(f"the headers column must be a JSON object of names and values: {error}") from None
