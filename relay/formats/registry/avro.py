"""Avro, read by fastavro. Its own logical types are replaced, since they end in the year 9999 and lack Debezium's."""

import json
import struct
import uuid
from functools import partial
from io import BytesIO
from typing import Any

from fastavro import parse_schema, schemaless_reader
from fastavro._read_py import schemaless_reader as python_reader
from fastavro.read import LOGICAL_READERS

from relay.formats import values
from relay.formats.connect_types import Convert, logical_type
from relay.formats.registry.avro_writer import AvroWriters, binary_parser, clock_of, kind_of
from relay.formats.registry.codec import Codec, Misfit, SchemaText, parse_payload

# The logical type under which fastavro calls the function in the schema's member of the same name.
_OURS = "outbox-relay"
_FLOATS = {"float": values.single, "double": values.double}
_HAVE_LOGICAL_TYPES = ("int", "long", "float", "double", "bytes", "string", "fixed", "record")

for _kind in _HAVE_LOGICAL_TYPES:
    LOGICAL_READERS[f"{_kind}-{_OURS}"] = lambda data, schema, _: schema[_OURS](data)  # type: ignore[index]


class AvroCodec(Codec):
    """Reads a record with the schema that wrote it, so any version can follow any other."""

    def __init__(self, schema: SchemaText) -> None:
        super().__init__(schema)
        parsed, named = _parse(schema)
        root = parsed["fields"][0]["type"]
        self.is_bytes = kind_of(root) == "bytes" and not _decoder(root)
        self._write = binary_parser({}) if self.is_bytes else AvroWriters(named).of(root)
        if kind_of(root) == "record" and len(root["fields"]) == 1:
            self.only_field = root["fields"][0]["name"]
        # The compiled reader has no limit of depth, so one deep record would overflow the process's stack.
        self._read: Any = python_reader if _is_recursive(root, named, set(), set()) else schemaless_reader
        self._for_reading, named = _parse(schema)
        _use_our_logical_types(self._for_reading, named)

    def decode(self, body: bytes) -> Any:
        if self.is_bytes:
            return body
        stream = BytesIO(body)
        wrapper = self._read(stream, self._for_reading, None)
        if left := len(body) - stream.tell():
            raise Misfit(f"{left:,} byte(s) follow its end")
        return wrapper["value"]

    def encode(self, payload: bytes, message: bytes | None) -> bytes:
        return self._write(parse_payload(payload))


def _parse(schema: SchemaText) -> tuple[Any, dict[str, Any]]:
    """The schema inside a record, which adds no byte: only a record keeps the types that it refers to."""
    named: dict[str, Any] = {}
    for text in schema.references.values():
        parse_schema(json.loads(text), named, _ignore_default_error=True)
    wrapper = {"type": "record", "name": "OutboxRelayValue", "fields": [{"name": "value"}]}
    wrapper["fields"][0]["type"] = json.loads(schema.text)  # type: ignore[index]
    # Java has long accepted a default that is not of its field's type, and reading needs none.
    return parse_schema(wrapper, named, _ignore_default_error=True), named


def _is_recursive(schema: Any, named: dict[str, Any], above: set[str], seen: set[str]) -> bool:
    """Whether a record can hold itself. `above` are the records around `schema`."""
    if isinstance(schema, list):
        return any(_is_recursive(branch, named, above, seen) for branch in schema)
    schema = schema if isinstance(schema, dict) else named.get(schema, {})
    if "fields" not in schema:
        return _is_recursive(
            [schema[part] for part in {"items", "values"} & schema.keys()], named, above, seen
        )
    if (name := schema["name"]) in seen:
        return name in above
    seen.add(name)
    return _is_recursive([field["type"] for field in schema["fields"]], named, above | {name}, seen)


def _use_our_logical_types(root: Any, named: dict[str, Any]) -> None:
    """Changes a parsed schema in place."""
    done: set[int] = set()

    def visit(schema: Any) -> Any:
        if isinstance(schema, list):
            return list(map(visit, schema))
        if isinstance(schema, str) and schema in _FLOATS:
            schema = {"type": schema}
        if isinstance(schema, dict) and id(schema) not in done:
            done.add(id(schema))
            decode = _decoder(schema)
            schema.pop("logicalType", None)
            if decode:
                schema |= {"logicalType": _OURS, _OURS: decode}
            for field in schema["fields"] if schema["type"] == "record" else ():
                field["type"] = visit(field["type"])
            for part in {"items", "values"} & schema.keys():
                schema[part] = visit(schema[part])
        return schema

    for schema in (root, *named.values()):
        visit(schema)


def _decoder(schema: Any) -> Convert | None:
    if not isinstance(schema, dict):
        return None
    kind, logical = schema["type"], schema.get("logicalType")
    if kind in _FLOATS:
        return _FLOATS[kind]
    if clock := clock_of(schema):
        return clock.decode
    if logical == "decimal" and kind in ("bytes", "fixed"):
        return partial(values.decimal, scale=schema.get("scale", 0))
    if (logical, schema.get("size")) == ("uuid", 16):
        return lambda packed: str(uuid.UUID(bytes=packed))
    if (logical, schema.get("size")) == ("duration", 12):
        return _duration
    return logical_type(schema.get("connect.name"), schema.get("connect.parameters") or {})


def _duration(packed: bytes) -> str:
    months, days, millis = struct.unpack("<3I", packed)
    return f"P{months}M{days}DT{millis // 1000}.{millis % 1000:03}S"
