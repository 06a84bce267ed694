"""Kafka Connect's JSON converter: values and keys byte for byte as Debezium writes them."""

import base64
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal

from relay.config import OutboxSettings, RegistrySettings, SinkSettings
from relay.errors import BadEvent, ConfigError
from relay.formats import cloudevents, values
from relay.formats.base import Converter, Format, RecordHeaders, WireEvent
from relay.formats.connect_types import decoder_of
from relay.formats.jsontext import members, scalar
from relay.formats.text import as_text
from relay.postgres.catalog import Column

# PostgreSQL's type: Connect's type, and Debezium's name for it.
_SCHEMAS = {
    "text": ("string", None),
    "character varying": ("string", None),
    "uuid": ("string", "io.debezium.data.Uuid"),
    "json": ("string", "io.debezium.data.Json"),
    "jsonb": ("string", "io.debezium.data.Json"),
    "smallint": ("int16", None),
    "integer": ("int32", None),
    "bigint": ("int64", None),
    "bytea": ("bytes", None),
}
# Without a schema, nothing else tells bytes from a string.
_ENCODING = "content-transfer-encoding"
_ESCAPED = re.compile("[\0-\x1f\U00010000-\U0010ffff]")
_SHORT_ESCAPES = {"\b": "\\b", "\t": "\\t", "\n": "\\n", "\f": "\\f", "\r": "\\r"}


class Connect(Format):
    """The JSON converter with schemas off. It decodes records with a schema too."""

    key_writer = "Kafka Connect's JSON converter"
    _with_schema = False
    _decodes_types = _keeps_types = False

    def configure(self, registry: RegistrySettings, sink: SinkSettings | None) -> None:
        self._decodes_types, self._keeps_types = bool(sink and sink.decode_types), bool(sink and sink.upsert)

    def prepare(self, settings: OutboxSettings, outbox: str, columns: Mapping[str, Column]) -> None:
        payload = columns.get("payload")
        self._convert = _converter("outbox.format", self.name, payload, with_schema=self._with_schema)
        self._says_base64 = bool(payload and payload.type == "bytea" and not self._with_schema)

    def encode(self, payload: bytes | None) -> bytes | None:
        return self._convert(payload)

    def encode_headers(
        self, given: RecordHeaders, standard: RecordHeaders, key: bytes | None
    ) -> RecordHeaders:
        return {**given, _ENCODING: b"base64"} if self._says_base64 else given

    def decode(self, event: WireEvent, key: bytes | None) -> None:
        self._read_key(event, key)
        if event.raw is not None:
            self._read_value(event, *_split(event.raw))
        if not event.as_json:
            cloudevents.decode_binary(event, as_bytes=False)

    def _read_key(self, event: WireEvent, key: bytes | None) -> None:
        """A bare key stays as it is: connectors often use the string converter for keys."""
        if key and (key.startswith((b'"', b"{")) or key == b"null"):
            with suppress(ValueError, RecursionError):
                schema, text = _split(key)
                event.aggregate_id = as_text(_content(text))
                decode = decoder_of(schema) if schema and self._keeps_types else None
                if decode or (self._keeps_types and text.startswith("{")):
                    event.typed_key = decode(values.loads(text)) if decode else values.loads(text)

    def _read_value(self, event: WireEvent, schema: str | None, text: str) -> None:
        event.raw = _content(text)
        if event.raw is None:
            return
        if schema is None:
            if text.startswith('"') and (data := _bytes_in(event.raw, event.headers)) is not None:
                values.set_payload(event, data, keep_types=True)
            return
        is_string = text.startswith('"')
        if (self._decodes_types or self._keeps_types or is_string) and (decode := decoder_of(schema)):
            if is_string and "bytes" not in schema:
                return  # JSON in a string, as Debezium writes an outbox's payload
            value = decode(values.loads(text))
            if self._decodes_types or isinstance(value, bytes | Decimal):
                values.set_payload(event, value, keep_types=self._keeps_types)
            elif self._keeps_types:
                event.typed = value

    def key_encoder(self, column: Column | None) -> Converter:
        return _converter("outbox.key_format", self.name, column, with_schema=self._with_schema)

    def decode_key(self, key: bytes) -> bytes | None:
        if not key.startswith((b'"', b'{"schema"')):
            raise ValueError("the JSON converter did not write this key")
        return _content(_split(key)[1])

    def recognises_key(self, key: bytes) -> bool:
        return key[:1] == key[-1:] == b'"'


class ConnectWithSchema(Connect):
    """The JSON converter with schemas on: each value is wrapped in {"schema": ..., "payload": ...}."""

    _with_schema = True

    def key_encoder(self, column: Column | None) -> Converter:
        if column and column.has_default:
            raise ConfigError(
                f'outbox.key_format = "{self.name}" cannot match Debezium on column {column.name!r}: its default '
                "is a part of each key there, so aggregates would change partition.",
                fix="Drop the default first, which moves them once, while no consumer lags.",
            )
        return super().key_encoder(column)

    def recognises_key(self, key: bytes) -> bool:
        return key.startswith(b'{"schema":')


def _converter(setting: str, form: str, column: Column | None, *, with_schema: bool) -> Converter:
    """A function that writes the column's values. Without a column, a value is text that may be null."""
    column = column or Column("", "text")
    if column.type not in _SCHEMAS:
        raise ConfigError(
            f'{setting} = "{form}" cannot write column {column.name!r}, which is of type {column.type}.',
            fix=f"It writes: {', '.join(_SCHEMAS)}.",
        )
    kind, name = _SCHEMAS[column.type]
    write = {"string": _string, "bytes": _base64}.get(kind, bytes)
    schema = {"type": kind, "optional": column.nullable, **({"name": name, "version": 1} if name else {})}
    envelope = b'{"schema":%s,"payload":%%s}' % json.dumps(schema, separators=(",", ":")).encode()
    template = envelope if with_schema else b"%s"
    return lambda value: template % (b"null" if value is None else write(value))


def _string(value: bytes) -> bytes:
    try:
        text = value.decode()
    except UnicodeDecodeError:
        raise BadEvent("the row holds text that is not UTF-8, which JSON cannot carry") from None
    return b'"%s"' % _ESCAPED.sub(_escape, text.replace("\\", "\\\\").replace('"', '\\"')).encode()


def _escape(match: re.Match[str]) -> str:
    """Unlike Python's json, Jackson writes upper-case hex, and escapes what needs two UTF-16 units."""
    return _SHORT_ESCAPES.get(match[0]) or "".join(
        f"\\u{unit}" for unit in match[0].encode("utf-16-be").hex(" ", 2).upper().split()
    )


def _base64(value: bytes) -> bytes:
    return b'"%s"' % base64.b64encode(value)


def _split(raw: bytes) -> tuple[str | None, str]:
    """The text of the schema, if there is one, and of the value that the JSON converter wrote."""
    text = raw.decode().strip()
    if not text.startswith('"'):
        envelope = members(text)
        if envelope.keys() == {"schema", "payload"} and _is_schema(envelope["schema"]):
            return None if envelope["schema"] == "null" else envelope["schema"], envelope["payload"]
    return None, text


def _content(text: str) -> bytes | None:
    """Debezium writes a JSON payload as a string."""
    content = scalar(text)
    return None if content is None else content.encode()


def _bytes_in(content: bytes, headers: Mapping[str, str | None]) -> bytes | None:
    """The bytes in a string that has no schema: if a header says so, or if it is the Base64 of a JSON document."""
    with suppress(ValueError, RecursionError):
        data = base64.b64decode(content, validate=True)
        if headers.get(_ENCODING) == "base64" or (
            content[:1] in b"eW" and isinstance(json.loads(data), dict | list)
        ):
            return data
    return None


def _is_schema(text: str) -> bool:
    """Whether this is a Connect schema, and not a payload's own member that happens to be called "schema"."""
    return text == "null" or {"type", "optional"} <= members(text).keys()
