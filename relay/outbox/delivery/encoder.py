"""Turns outbox rows into Kafka records. Nothing here does I/O."""

from collections.abc import Mapping
from dataclasses import dataclass

from murmurhash2 import murmurhash2

from relay.config import OutboxSettings, Settings, limits
from relay.errors import BadEvent
from relay.errors.text import describe
from relay.formats import Converter, Format, MustWait, RecordHeaders, SchemaNeeded, jsontext, load_format
from relay.kafka.cluster import Partition
from relay.kafka.partitioner import JAVA_MASK, JAVA_SEED
from relay.outbox.batch import NO_ORDER, Row, Stop
from relay.postgres.catalog import Column

# Upper bounds on what a record batch adds: for a record with our five headers, and for any other header.
_RECORD_OVERHEAD = 160
_HEADER_OVERHEAD = 10
_BLANKS = bytes(range(0x21))  # what Java trims, and so what Debezium takes for empty


@dataclass(slots=True)
class Record:
    """A row on its way to the producer."""

    value: bytes | None
    key: bytes | None
    headers: RecordHeaders | None  # None for just the standard ones, which are made when it is sent
    size: int  # at least what it takes in a record batch
    row: Row


def fill_standard_headers(headers: RecordHeaders, row: Row) -> RecordHeaders:
    """Returns `headers`. Filling one dictionary again and again is faster than making one for each record."""
    headers["id"] = row.event_id
    headers["eventType"] = row.event_type
    headers["aggregateType"] = row.aggregate_type
    headers["sequence"] = b"%d" % row.order
    headers["occurredAt"] = row.occurred_at
    return headers


def key_converter(settings: OutboxSettings, columns: Mapping[str, Column]) -> Converter | None:
    """A function from an aggregate id to its record's key, or None if the two are equal."""
    if "aggregate_id" not in columns:
        return None
    return load_format(settings.key_format).key_encoder(
        None if settings.key_path else columns["aggregate_id"]
    )


class Encoder:
    """Turns rows into records, and sorts them by partition. `columns` are the table's, by our names for them."""

    def __init__(self, all_settings: Settings, outbox: str, columns: Mapping[str, Column]) -> None:
        settings = all_settings.outbox
        # For every record. The outboxes of `tables` may share a topic, so each says which it is.
        self.fixed_headers: RecordHeaders = {"outbox": outbox.encode()} if settings.tables else {}
        self._overhead = _RECORD_OVERHEAD + len(self.fixed_headers) * (
            len(f"outbox{outbox}".encode()) + _HEADER_OVERHEAD
        )
        self._header_names = list(settings.header_columns)
        self._convert_key = key_converter(settings, columns)
        self._format, self._key_format = load_format(settings.format), load_format(settings.key_format)
        for each in (self._format, self._key_format):
            each.configure(all_settings.registry, None)
        self._format.prepare(settings, outbox, columns)
        self._empty_is_tombstone = settings.tombstone_on_empty_payload
        self._payload_is_text = "payload" in columns and columns["payload"].type != "bytea"
        self._changes_only_values = (
            self._key_format.is_plain
            and type(self._format).encode_headers is Format.encode_headers
            and not self._empty_is_tombstone
        )
        self.schemas_needed: dict[object, SchemaNeeded] = {}  # for the caller to fetch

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
        is_simple, id_bytes, event_bytes = self._changes_only_values, limits.ID_BYTES, limits.EVENT_BYTES
        encode, overhead = None if self._format.is_plain else self._value_of, self._overhead
        for row in rows:
            # A backlog runs this for every event, and one unpacking costs less than eleven attributes.
            order, _, _, topic, key, event_id, event_type, aggregate_type, time, _, payload, own, cells, _ = (
                row
            )
            if refused and row.aggregate in refused:
                continue
            try:
                if (  # within every limit, with nothing to add or leave out
                    is_simple and key and payload and event_id and event_type and aggregate_type and time
                    and not (own or cells)
                    and order != NO_ORDER
                    and (size := len(key) + len(event_id) + len(event_type) + len(aggregate_type)) <= id_bytes
                    and (size := size + len(payload)) <= event_bytes
                ):  # fmt: skip
                    record = Record(payload, key, None, size + overhead, row)
                    if encode:
                        record.value = value = encode(row)
                        record.size += len(value or b"") - len(payload)
                else:
                    record = self._encode(row)
            except BadEvent as error:
                refused[row.aggregate] = row, Stop("parked", describe(error))
                continue
            except MustWait as error:
                refused[row.aggregate] = row, Stop("waiting", str(error))
                if isinstance(error, SchemaNeeded) and not error.failure:
                    self.schemas_needed[topic, aggregate_type, event_type] = error
                continue
            partitions, key = queues[topic], record.key
            # `java_partition`, without the call. Records without a key take turns.
            number = order if key is None else murmurhash2(key, JAVA_SEED) & JAVA_MASK
            partitions[number % len(partitions)].append(record)
        filled = {
            (topic.decode(), number): queue
            for topic, partitions in queues.items()
            for number, queue in enumerate(partitions)
            if queue
        }
        return filled, [*refused.values()]

    def _encode(self, row: Row) -> Record:
        """Raises BadEvent for a row that cannot be sent."""
        key, event_id, own, cells = row.key, row.event_id, row.headers, row.header_values
        if row.order == NO_ORDER:
            raise BadEvent("the row has no value in its order column")
        if not event_id:
            raise BadEvent("the row has no event id")
        _within("event id", len(event_id), limits.ID_BYTES)
        _within("key", len(key or b""), limits.ID_BYTES)
        _within("headers column", len(own or b""), 6 * limits.HEADER_BYTES)
        theirs = _parse_headers(own) if own else {}
        theirs |= {name: v for name, v in zip(self._header_names, cells or (), strict=False) if v is not None}
        ours = fill_standard_headers(dict(self.fixed_headers), row)
        theirs = self._format.encode_headers(theirs, ours, key)
        headers: RecordHeaders = {name: v for name, v in ours.items() if v is not None}
        headers |= {name: v for name, v in theirs.items() if name not in ours}
        header_bytes = sum(
            len(name.encode()) + len(v or b"") + _HEADER_OVERHEAD for name, v in headers.items()
        )
        _within("header block", header_bytes, limits.HEADER_BYTES)
        if self._convert_key:
            key = self._convert_key(key)
        if key is not None:
            key = self._key_format.key_for_topic(key, row.topic)
        value = self._value_of(row)
        return Record(
            value, key, headers, len(key or b"") + len(value or b"") + header_bytes + _RECORD_OVERHEAD, row
        )

    def _value_of(self, row: Row) -> bytes | None:
        payload = row.payload
        _within("payload", len(payload or b""), limits.EVENT_BYTES)
        if self._empty_is_tombstone and (
            payload is None or (self._payload_is_text and not payload.strip(_BLANKS))
        ):
            return None
        value = self._format.encode_row(row)
        _within("payload", len(value or b""), limits.EVENT_BYTES)
        return value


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
