"""What a row looks like in Kafka. Nothing here does I/O."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Literal, NamedTuple
from urllib.parse import quote

from murmurhash2 import murmurhash2

from relay.config import OutboxSettings, limits
from relay.errors import BadEvent, ConfigError
from relay.formats import jsontext
from relay.formats.connect import Converter, converter
from relay.postgres.catalog import Column

Headers = dict[str, bytes | None]
Partition = tuple[str, int]

# Plain tuples, because a backlog makes a hundred thousand of each in a second.
Row = tuple[
    int,  # 0 the order value
    bytes,  # 1 ctid, with its partition if the table has them
    bool,  # 2 another transaction may have locked it
    bytes,  # 3 topic
    bytes | None,  # 4 key
    bytes | None,  # 5 event id
    bytes | None,  # 6 event type
    bytes | None,  # 7 aggregate type
    bytes | None,  # 8 creation time, RFC 3339
    float | None,  # 9 creation time, epoch seconds
    bytes | None,  # 10 payload
    bytes | None,  # 11 headers, as JSON
    list[bytes | None] | None,  # 12 the values of the header columns
    int | None,  # 13 the lane, if a claim read the row
]
# Value, key, headers, size and row. Without headers it has `own_headers`, which are cheaper to make when sent.
Record = tuple[bytes | None, bytes | None, Headers | None, int, Row]

WHOLE_TOPIC = -1

_JAVA_SEED = 0x9747B28C
_NO_ORDER = 2**63 - 1
# Upper bounds on what a record batch adds: for a record with our five headers, and for any other header.
_RECORD_OVERHEAD = 160
_HEADER_OVERHEAD = 10


class Stop(NamedTuple):
    """Why a row stays in the outbox and holds its aggregate's later rows."""

    state: Literal["parked", "locked", "waiting"]
    error: str
    partition: int = WHOLE_TOPIC


def aggregate_of(row: Row) -> tuple[bytes, bytes | int]:
    """As the `hold` expression has it: an event without a key stands alone."""
    return row[3], row[0] if row[4] is None else row[4]


def own_headers(row: Row) -> Headers:
    return {
        "id": row[5],
        "eventType": row[6],
        "aggregateType": row[7],
        "sequence": b"%d" % row[0],
        "occurredAt": row[8],
    }


def java_partition(key: bytes, partitions: int) -> int:
    return (murmurhash2(key, _JAVA_SEED) & 0x7FFFFFFF) % partitions


def key_converter(settings: OutboxSettings, columns: Mapping[str, Column]) -> Converter | None:
    """From an aggregate id to its record's key. None if the two are the same."""
    if "aggregate_id" not in columns:
        return None
    column = None if settings.key_path else columns["aggregate_id"]
    if settings.key_format == "connect-schema" and column and column.has_default:
        raise ConfigError(
            f'outbox.key_format = "connect-schema" cannot match Debezium on column {column.name!r}: its default '
            "is a part of each key there, so aggregates would change partition. Drop the default first, which "
            "moves them once, while no consumer lags."
        )
    return converter("outbox.key_format", settings.key_format, column)


class Encoder:
    """`columns` are the table's, by our names for them."""

    def __init__(self, settings: OutboxSettings, outbox: str, columns: Mapping[str, Column]) -> None:
        self._header_names = list(settings.header_columns)
        source = settings.source or f"/{quote(outbox)}"
        self._source = source.encode() if settings.format == "cloudevents" else None
        self._convert_key = key_converter(settings, columns)
        self._convert_value = converter("outbox.format", settings.format, columns.get("payload"))
        self._plain = settings.format == settings.key_format == "plain"

    def queue_up(
        self, rows: list[Row], partition_counts: Mapping[bytes, int]
    ) -> tuple[dict[Partition, list[Record]], list[tuple[Row, Stop]]]:
        """Each partition's records in outbox order, and the rows that cannot be sent.

        A row that follows one of the latter in its aggregate is in neither.
        """
        queues: dict[tuple[bytes, int], list[Record]] = defaultdict(list)
        refused: dict[tuple[bytes, bytes | int], tuple[Row, Stop]] = {}
        plain, id_bytes, event_bytes = self._plain, limits.ID_BYTES, limits.EVENT_BYTES
        for row in rows:
            order, _, _, topic, key, event_id, event_type, aggregate_type, time, _, value, own, cells, _ = row
            if refused and aggregate_of(row) in refused:
                continue
            if (  # within every limit, with nothing to add or leave out
                plain and key and value and event_id and event_type and aggregate_type and time
                and not (own or cells)
                and order != _NO_ORDER
                and (size := len(key) + len(event_id) + len(event_type) + len(aggregate_type)) <= id_bytes
                and (size := size + len(value)) <= event_bytes
            ):  # fmt: skip
                headers, size = None, size + _RECORD_OVERHEAD
            else:
                try:
                    value, key, headers, size = self._complete(row)
                except BadEvent as error:
                    refused[aggregate_of(row)] = row, Stop("parked", str(error))
                    continue
            count = partition_counts[topic]
            partition = order % count if key is None else java_partition(key, count)
            queues[topic, partition].append((value, key, headers, size, row))
        return {(topic.decode(), number): queue for (topic, number), queue in queues.items()}, [
            *refused.values()
        ]

    def _complete(self, row: Row) -> tuple[bytes | None, bytes | None, Headers, int]:
        order, _, _, _, key, event_id, _, _, _, _, value, own, cells, _ = row
        if order == _NO_ORDER:
            raise BadEvent("the row has no value in its order column")
        if not event_id:
            raise BadEvent("the row has no event id")
        _within("event id", len(event_id), limits.ID_BYTES)
        _within("key", len(key or b""), limits.ID_BYTES)
        _within("headers column", len(own or b""), 6 * limits.HEADER_BYTES)
        theirs = _parse_headers(own) if own else {}
        theirs |= {name: v for name, v in zip(self._header_names, cells or (), strict=False) if v is not None}
        if self._source:
            theirs = {"content-type": b"application/json", **theirs, **self._cloudevents_headers(row)}
        ours = own_headers(row)
        headers: Headers = {name: v for name, v in ours.items() if v is not None}
        headers |= {name: v for name, v in theirs.items() if name not in ours}
        header_bytes = sum(
            len(name.encode()) + len(v or b"") + _HEADER_OVERHEAD for name, v in headers.items()
        )
        _within("header block", header_bytes, limits.HEADER_BYTES)
        if self._convert_key:
            key = self._convert_key(key)
        if self._convert_value and len(value or b"") <= limits.EVENT_BYTES:
            value = self._convert_value(value)
        _within("payload", len(value or b""), limits.EVENT_BYTES)
        return value, key, headers, len(key or b"") + len(value or b"") + header_bytes + _RECORD_OVERHEAD

    def _cloudevents_headers(self, row: Row) -> dict[str, bytes | None]:
        attributes = {
            "specversion": b"1.0",
            "id": row[5],
            "source": self._source,
            "type": row[6] or b"event",
            "subject": row[4] and row[4].decode(errors="backslashreplace").encode(),
            "time": row[8],
        }
        return {f"ce_{name}": value for name, value in attributes.items() if value}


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
