"""Kafka Connect's JSON converter: values and keys byte for byte as Debezium writes them."""

import base64
import json
import re

from relay.config import OutboxSettings
from relay.errors import BadEvent, ConfigError
from relay.event import Event
from relay.formats import cloudevents
from relay.formats.base import Converter, Format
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
_ESCAPED = re.compile("[\0-\x1f\U00010000-\U0010ffff]")
_SHORT_ESCAPES = {"\b": "\\b", "\t": "\\t", "\n": "\\n", "\f": "\\f", "\r": "\\r"}


class Connect(Format):
    """The JSON converter with schemas off. It decodes records with a schema too."""

    key_writer = "Kafka Connect's JSON converter"
    _with_schema = False

    def prepare(self, settings: OutboxSettings, outbox: str, payload: Column | None) -> None:
        self._convert = _converter("outbox.format", self.name, payload, with_schema=self._with_schema)

    def encode(self, payload: bytes | None) -> bytes | None:
        return self._convert(payload)

    def decode(self, event: Event, key: bytes | None) -> None:
        event.aggregate_id = as_text(_unwrap_key(key))
        event.raw = _unwrap(event.raw)
        cloudevents.decode_binary(event, as_bytes=False)

    def key_encoder(self, column: Column | None) -> Converter:
        return _converter("outbox.key_format", self.name, column, with_schema=self._with_schema)

    def decode_key(self, key: bytes) -> bytes | None:
        if not key.startswith((b'"', b'{"schema"')):
            raise ValueError("the JSON converter did not write this key")
        return _unwrap(key)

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


def _unwrap(raw: bytes | None) -> bytes | None:
    """The content of a value that the JSON converter wrote. Debezium writes a JSON payload as a string."""
    if raw is None:
        return None
    text = raw.decode().strip()
    if not text.startswith('"'):
        envelope = members(text)
        if envelope.keys() == {"schema", "payload"} and _is_schema(envelope["schema"]):
            text = envelope["payload"]
    content = scalar(text)
    return None if content is None else content.encode()


def _is_schema(text: str) -> bool:
    """Whether this is a Connect schema, and not a payload's own member that happens to be called "schema"."""
    return text == "null" or {"type", "optional"} <= members(text).keys()


def _unwrap_key(key: bytes | None) -> bytes | None:
    """Also accepts a bare key: connectors often use the string converter for keys."""
    try:
        return _unwrap(key) if key and key.startswith((b'"', b"{")) else key
    except (ValueError, RecursionError):
        return key
