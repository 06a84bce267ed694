"""The logical types of Kafka Connect and of Debezium's PostgreSQL connector, and the JSON converter's schemas."""

import base64
import json
import re
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

import msgspec

from relay.formats import values
from relay.formats.values import MICROS, MILLIS, NANOS, Logical

Convert = Callable[[Any], Any]

# A column without a length has 2**31 - 1 in its schema.
_LONGEST_BITS = 2**20
_SIGNED_YEAR = re.compile(r"([+-]\d{4,9}|0000)(-.+)")
# How Debezium sends infinity and -infinity: as a count this large or larger, and as dates that PostgreSQL lacks.
_INFINITE_COUNT = 9_223_372_036_825_200_000
_POSTGRES_DAYS = range(-2_440_588, 2_145_042_906)
_OVERFLOWED_INFINITY = -2_147_472_692  # from its older versions
_WRONG_SHAPE = (TypeError, ValueError, LookupError, AttributeError, ArithmeticError)


def _date(days: int) -> Logical:
    if _POSTGRES_DAYS.start <= days < _POSTGRES_DAYS.stop:
        return values.day(days)
    return values.infinity(days > 0 or days == _OVERFLOWED_INFINITY, days)


def _timestamp(count: int, per_second: int) -> Logical:
    if abs(count) >= _INFINITE_COUNT:
        return values.infinity(count > 0, count)
    return values.timestamp(count, per_second)


def _iso_time(text: str) -> Logical | str:
    found = _SIGNED_YEAR.fullmatch(text)
    return values.on_calendar(int(found[1]), found[2]) if found else text


def _json(text: str) -> Logical | str:
    try:
        return Logical(msgspec.json.decode(text, type=msgspec.Raw), text=text)
    except ValueError:
        return text


def _bits(packed: bytes, length: int) -> Logical:
    text = f"{int.from_bytes(packed, 'little'):b}".zfill(length if length <= _LONGEST_BITS else 0)
    return Logical(text, other=text)


def _point(point: dict[str, Any]) -> Logical:
    x, y = (values.text_of(point[axis]) for axis in "xy")
    return Logical(point, other=f"({x},{y})")


def _geometry(shape: dict[str, Any]) -> Logical:
    system = f"SRID={shape['srid']};" if shape.get("srid") else ""
    return Logical(shape, other=system + shape["wkb"].hex())


def _sparse_vector(vector: dict[str, Any]) -> Logical:
    pairs = (pair.values() if isinstance(pair, dict) else pair for pair in vector["vector"])
    cells = ",".join(":".join(str(values.text_of(part)) for part in pair) for pair in pairs)
    return Logical(vector, other=f"{{{cells}}}/{vector['dimensions']}")


_UNITS = {"": MILLIS, "Micro": MICROS, "Nano": NANOS}
# The rest need nothing: Uuid, Enum, Xml, Ltree, Tsvector, Interval, ZonedTime, IsoTime, Year and the dense vectors.
_LOGICAL_TYPES: dict[str, Convert] = {
    "org.apache.kafka.connect.data.Date": _date,
    "org.apache.kafka.connect.data.Time": partial(values.time_of_day, per_second=MILLIS),
    "org.apache.kafka.connect.data.Timestamp": partial(_timestamp, per_second=MILLIS),
    "io.debezium.time.Date": _date,
    **{
        f"io.debezium.time.{prefix}{name}": partial(convert, per_second=per_second)
        for name, convert in (
            ("Time", values.time_of_day),
            ("Timestamp", _timestamp),
            ("Duration", values.duration),
        )
        for prefix, per_second in _UNITS.items()
    },
    "io.debezium.time.ZonedTimestamp": _iso_time,
    "io.debezium.time.IsoTimestamp": _iso_time,
    "io.debezium.time.IsoDate": lambda text: _iso_time(text.removesuffix("Z")),
    "io.debezium.data.Json": _json,
    "io.debezium.data.VariableScaleDecimal": lambda number: values.decimal(number["value"], number["scale"]),
    "io.debezium.data.geometry.Point": _point,
    "io.debezium.data.geometry.Geometry": _geometry,
    "io.debezium.data.geometry.Geography": _geometry,
    "io.debezium.data.SparseVector": _sparse_vector,
    "io.debezium.data.SparseDoubleVector": _sparse_vector,
}


def logical_type(name: str | None, parameters: Mapping[str, str]) -> Convert | None:
    """The function from a value of the base type to its decoded form. None if the base type will do."""
    if name == "org.apache.kafka.connect.data.Decimal":
        return partial(values.decimal, scale=int(parameters.get("scale", 0)))
    if name == "io.debezium.data.Bits":
        return partial(_bits, length=int(parameters.get("length", 0)))
    return _LOGICAL_TYPES.get(name or "")


@lru_cache(maxsize=256)
def decoder_of(schema: str | bytes) -> Convert | None:
    """For a schema as the JSON converter writes it. None if it has no bytes and no logical type."""
    return _decoder(json.loads(schema))


def _decoder(schema: Any) -> Convert | None:
    try:
        base, logical = (
            _base_decoder(schema),
            logical_type(schema.get("name"), schema.get("parameters") or {}),
        )
    except _WRONG_SHAPE:  # not a schema as Connect writes them
        return None
    steps = [step for step in (base, logical) if step]

    def decode(wire: Any) -> Any:
        """A value that is not of its base type, such as a decimal sent as a number, is already as it should be."""
        value = wire
        try:
            for step in steps if wire is not None else ():
                value = step(value)
        except _WRONG_SHAPE:
            return wire
        return value

    return decode if steps else None


def _base_decoder(schema: dict[str, Any]) -> Convert | None:
    match schema["type"]:
        case "bytes":
            return lambda text: base64.b64decode(text.encode(), validate=True)
        case "struct":
            fields = {field["field"]: found for field in schema["fields"] if (found := _decoder(field))}
            return partial(_decode_struct, fields) if fields else None
        case "array" if item := _decoder(schema["items"]):
            return lambda items: list(map(item, items)) if isinstance(items, list) else items
        case "map":
            key, value = _decoder(schema["keys"]), _decoder(schema["values"])
            return partial(_decode_map, key or _same, value or _same) if key or value else None
    return None


def _decode_struct(fields: dict[str, Convert], struct: dict[str, Any]) -> dict[str, Any]:
    return struct | {name: decode(struct[name]) for name, decode in fields.items() if name in struct}


def _decode_map(key: Convert, value: Convert, entries: Any) -> Any:
    """The converter writes a map whose keys are not strings as a list of pairs."""
    if isinstance(entries, dict):
        return {name: value(each) for name, each in entries.items()}
    return [[key(name), value(each)] for name, each in entries]


def _same(value: Any) -> Any:
    return value
