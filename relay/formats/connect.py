"""A column's value, byte for byte as Debezium and Kafka Connect's JSON converter write it."""

import base64
import json
import re
from collections.abc import Callable

from relay.errors import BadEvent, ConfigError
from relay.postgres.catalog import Column

Converter = Callable[[bytes | None], bytes | None]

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


def converter(setting: str, form: str, column: Column | None) -> Converter | None:
    """None unless `form` is one of Connect's. Without a column, the value is text that may be null."""
    if not form.startswith("connect"):
        return None
    column = column or Column("", "text")
    if column.type not in _SCHEMAS:
        raise ConfigError(
            f'{setting} = "{form}" cannot write column {column.name!r}, which is of type {column.type}. '
            f"It writes: {', '.join(_SCHEMAS)}."
        )
    kind, name = _SCHEMAS[column.type]
    write = {"string": _string, "bytes": _base64}.get(kind, bytes)
    schema = {"type": kind, "optional": column.nullable, **({"name": name, "version": 1} if name else {})}
    envelope = b'{"schema":%s,"payload":%%s}' % json.dumps(schema, separators=(",", ":")).encode()
    template = envelope if form == "connect-schema" else b"%s"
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
