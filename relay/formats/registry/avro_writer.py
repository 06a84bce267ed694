"""Writes a JSON value as Avro, and names the field that does not fit.

It writes each value as it checks it. Checking first and then calling fastavro's writer took twice as long.
"""

import base64
import math
import re
import struct
import uuid
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, date, datetime, time
from decimal import Context, Decimal, Inexact, InvalidOperation
from functools import cache, partial
from typing import Any, NamedTuple

from relay.formats import values
from relay.formats.connect_types import Convert
from relay.formats.registry.codec import Misfit
from relay.formats.values import MICROS, MILLIS, NANOS

Write = Callable[[Any], bytes]

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_UNITS = {"millis": MILLIS, "micros": MICROS, "nanos": NANOS}
_BITS = {"int": 32, "long": 64}
_NAMED = ("record", "enum", "fixed")
_END_OF_BLOCKS = b"\0"
_FRACTION = re.compile(r"[.,](\d+)")
_DURATION = re.compile(r"P(\d{1,9})M(\d{1,9})DT(\d{1,6})\.(\d{3})S")


class Clock(NamedTuple):
    """A logical type of time, in both directions."""

    decode: Convert
    parse: Callable[[str], int]
    example: str


def kind_of(schema: Any) -> str:
    return "union" if isinstance(schema, list) else schema["type"] if isinstance(schema, dict) else schema


def clock_of(schema: dict[str, Any]) -> Clock | None:
    logical = str(schema.get("logicalType")) if schema["type"] in _BITS else ""
    name, _, unit = logical.rpartition("-")
    if logical == "date":
        return Clock(values.day, lambda text: (date.fromisoformat(text) - _EPOCH.date()).days, "2026-01-31")
    if not (per_second := _UNITS.get(unit)):
        return None
    if name == "time":
        decode = partial(values.time_of_day, per_second=per_second)
        return Clock(decode, partial(_since_midnight, per_second), "09:30:00")
    if name in ("timestamp", "local-timestamp"):
        zone = "Z" if name == "timestamp" else ""
        decode = partial(values.timestamp, per_second=per_second, zone=zone)
        return Clock(decode, partial(_since_1970, per_second, bool(zone)), f"2026-01-31T09:30:00{zone}")
    return None


class AvroWriters:
    """Builds the function for each part of one parsed schema. `named` has its named types."""

    def __init__(self, named: dict[str, Any]) -> None:
        self._named = named
        self._records: dict[str, Write] = {}

    def of(self, schema: Any) -> Write:
        if isinstance(schema, list):
            return self._union(schema)
        schema = self._resolve(schema)
        kind = schema["type"]
        if kind == "record":
            return self._records.get(schema["name"]) or self._record(schema)
        if kind == "array":
            return partial(_array, self.of(schema["items"]))
        if kind == "map":
            return partial(_map, self.of(schema["values"]))
        if kind in _BITS:
            return partial(_integer, kind, 2 ** (_BITS[kind] - 1), clock_of(schema))
        if kind in ("bytes", "fixed"):
            parse = binary_parser(schema)
            return parse if kind == "fixed" else lambda value: _with_length(parse(value))
        if kind == "enum":
            return partial(_symbol, {symbol: _long(n) for n, symbol in enumerate(schema["symbols"])})
        if kind in ("float", "double"):
            return partial(_float, kind)
        return {"string": _string, "boolean": _boolean, "null": _null}[kind]

    def _resolve(self, schema: Any) -> dict[str, Any]:
        return schema if isinstance(schema, dict) else self._named.get(schema) or {"type": schema}

    def _record(self, schema: dict[str, Any]) -> Write:
        writers: dict[str, Write] = {}
        absent = {field["name"]: cache(partial(self._absent, field)) for field in schema["fields"]}

        def write(value: Any) -> bytes:
            if type(value) is not dict:
                raise Misfit("it must be an object")
            if not value.keys() <= writers.keys():
                raise Misfit("the schema has no such field", min(value.keys() - writers.keys())[:200])
            parts = []
            try:
                for name, writer in writers.items():
                    parts.append(writer(value[name]) if name in value else absent[name]())
            except Misfit as misfit:
                raise misfit.within(name) from None
            return b"".join(parts)

        self._records[schema["name"]] = write  # before its fields, which may be of this type
        writers.update({field["name"]: self.of(field["type"]) for field in schema["fields"]})
        return write

    def _absent(self, field: dict[str, Any]) -> bytes:
        kind = field["type"]
        if "default" not in field and not (isinstance(kind, list) and "null" in kind):
            raise Misfit("it is absent, and has no default")
        return self._default(kind, field.get("default"))

    def _default(self, schema: Any, value: Any) -> bytes:
        """In a schema, bytes are a string of Latin-1, and a union's default is of its first branch."""
        if isinstance(schema, list):
            return self.of(schema)(None) if value is None else _long(0) + self._default(schema[0], value)
        schema = self._resolve(schema)
        match schema["type"], value:
            case "bytes", str():
                return _with_length(value.encode("latin-1"))
            case "fixed", str() if len(value) == schema["size"]:
                return bytes(value.encode("latin-1"))
            case "array", _:
                return _array(partial(self._default, schema["items"]), value)
            case "map", _:
                return _map(partial(self._default, schema["values"]), value)
            case "record", dict():
                given = [
                    f | {"default": value[f["name"]]} if f["name"] in value else f for f in schema["fields"]
                ]
                return b"".join(map(self._absent, given))
        return self.of(schema)(value)

    def _union(self, schema: list[Any]) -> Write:
        """Takes the first branch that fits. A float comes last, since any number fits it with fewer digits."""
        resolved = sorted(enumerate(map(self._resolve, schema)), key=lambda each: each[1]["type"] == "float")
        names = [branch["name" if branch["type"] in _NAMED else "type"] for _, branch in resolved]
        null = next((_long(n) for n, branch in resolved if branch["type"] == "null"), None)
        branches = [(_long(n), self.of(branch)) for n, branch in resolved if branch["type"] != "null"]

        def write(value: Any) -> bytes:
            if value is None and null:
                return null
            misfits = []
            for index, branch in branches:
                try:
                    return index + branch(value)
                except Misfit as misfit:
                    misfits.append(misfit)
            if len(misfits) == 1 or any(misfit.path for misfit in misfits):
                raise max(misfits, key=lambda misfit: len(misfit.path))
            raise Misfit("it must be one of: " + ", ".join(names))

        return write


def _long(number: int) -> bytes:
    """Zigzag, and then seven bits to a byte, the lowest first."""
    rest, packed = (number << 1) ^ (number >> 63), bytearray()
    while rest > 0x7F:
        packed.append(rest & 0x7F | 0x80)
        rest >>= 7
    packed.append(rest)
    return bytes(packed)


_SHORT_LENGTHS = [_long(length) for length in range(1024)]


def _with_length(data: bytes) -> bytes:
    return (_SHORT_LENGTHS[length] if (length := len(data)) < 1024 else _long(length)) + data


def _string(value: Any) -> bytes:
    if type(value) is not str:
        raise Misfit("it must be a string")
    return _with_length(value.encode())


def _array(item: Write, value: Any) -> bytes:
    if type(value) is not list:
        raise Misfit("it must be an array")
    items: list[bytes] = []
    try:
        for each in value:
            items.append(item(each))
    except Misfit as misfit:
        raise misfit.within(len(items)) from None
    return _one_block(items)


def _map(item: Write, value: Any) -> bytes:
    if type(value) is not dict:
        raise Misfit("it must be an object")
    entries = []
    try:
        for name, each in value.items():
            entries.append(_string(name) + item(each))
    except Misfit as misfit:
        raise misfit.within(name[:200]) from None
    return _one_block(entries)


def _one_block(items: list[bytes]) -> bytes:
    return b"".join([_long(len(items)), *items, _END_OF_BLOCKS]) if items else _END_OF_BLOCKS


def _boolean(value: Any) -> bytes:
    if type(value) is not bool:
        raise Misfit("it must be true or false")
    return bytes([value])


def _null(value: Any) -> bytes:
    if value is not None:
        raise Misfit("it must be null")
    return b""


def _symbol(indexes: dict[str, bytes], value: Any) -> bytes:
    if type(value) is not str or value not in indexes:
        raise Misfit("it must be one of: " + ", ".join(indexes))
    return indexes[value]


def _integer(kind: str, bound: int, clock: Clock | None, value: Any) -> bytes:
    if type(value) is int and -bound <= value < bound:
        return _long(value)
    if clock and type(value) is str:
        try:
            value = clock.parse(value)
        except (ValueError, OverflowError):
            raise Misfit(f"it must be a number, or a time such as {clock.example}") from None
    if type(value) not in (int, Decimal) or not -bound <= value < bound or value != int(value):
        raise Misfit(f"it must be a whole number that fits an Avro {kind}")
    return _long(int(value))


def _float(kind: str, value: Any) -> bytes:
    is_named = value in ("NaN", "Infinity", "-Infinity")
    with suppress(OverflowError):
        if is_named or (type(value) in (int, float, Decimal) and math.isfinite(value)):
            return struct.pack("<f" if kind == "float" else "<d", float(value))
    raise Misfit(f"it must be a number that fits an Avro {kind}")


def binary_parser(schema: dict[str, Any]) -> Write:
    """For bytes or a fixed. The function gives them without a length."""
    logical, size = schema.get("logicalType"), schema.get("size")
    if logical == "decimal":
        return _decimal(schema["precision"], schema.get("scale", 0), size)
    form = "Base64" + (f" of {size} bytes" if size else "")
    parse: Callable[[str], bytes] = partial(base64.b64decode, validate=True)
    if (logical, size) == ("uuid", 16):
        form, parse = "a UUID", lambda text: uuid.UUID(text).bytes
    elif (logical, size) == ("duration", 12):
        form, parse = "a duration such as P1M2DT3.000S", _duration

    def write(value: Any) -> bytes:
        with suppress(ValueError):
            if type(value) is str and size in (None, len(packed := parse(value))):
                return packed
        raise Misfit(f"it must be {form}")

    return write


def _decimal(precision: int, scale: int, size: int | None) -> Write:
    """Takes a string too, which is how `relay.emit` writes a Decimal. It never rounds."""
    exact, step = Context(prec=precision, traps=[Inexact, InvalidOperation]), Decimal(1).scaleb(-scale)
    form = f"a decimal of up to {precision} digits, {scale} of them after the point"

    def write(value: Any) -> bytes:
        try:
            if type(value) in (Decimal, int, str):
                return signed_bytes(int(exact.scaleb(exact.quantize(Decimal(value), step), scale)), size)
        except (ArithmeticError, ValueError):
            pass
        raise Misfit(f"it must be {form}")

    return write


def signed_bytes(number: int, size: int | None = None) -> bytes:
    """As Java's BigInteger writes it, unless a `size` is given."""
    return number.to_bytes(size or (number + (number < 0)).bit_length() // 8 + 1, signed=True)


def _duration(text: str) -> bytes:
    if not (found := _DURATION.fullmatch(text)):
        raise ValueError
    return struct.pack("<3I", int(found[1]), int(found[2]), int(found[3] + found[4]))


def _since_midnight(per_second: int, text: str) -> int:
    clock = time.fromisoformat(text)
    if clock.utcoffset():
        raise ValueError
    return (3600 * clock.hour + 60 * clock.minute + clock.second) * per_second + _fraction(text, per_second)


def _since_1970(per_second: int, is_instant: bool, text: str) -> int:
    """A time without an offset is UTC."""
    moment = datetime.fromisoformat(text)
    since = (moment if moment.tzinfo and is_instant else moment.replace(tzinfo=UTC)) - _EPOCH
    return (86_400 * since.days + since.seconds) * per_second + _fraction(text, per_second)


def _fraction(text: str, per_second: int) -> int:
    """Digits that are finer than the unit are dropped."""
    found = _FRACTION.search(text)
    return int(found[1][:9].ljust(9, "0")) * per_second // NANOS if found else 0
