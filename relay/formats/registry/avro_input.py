"""Checks a JSON value against an Avro schema, and turns it into what fastavro writes. A misfit names its field."""

import base64
import re
import struct
import uuid
from collections.abc import Callable
from datetime import UTC, date, datetime, time
from decimal import Context, Decimal, Inexact, InvalidOperation
from functools import partial
from typing import Any, NamedTuple

from relay.formats import values
from relay.formats.connect_types import Convert
from relay.formats.registry.codec import Misfit
from relay.formats.values import MICROS, MILLIS, NANOS

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_UNITS = {"millis": MILLIS, "micros": MICROS, "nanos": NANOS}
_BITS = {"int": 32, "long": 64}
_NAMED = ("record", "enum", "fixed")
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


class AvroInput:
    """Builds the function for each part of one parsed schema. `named` has its named types."""

    def __init__(self, named: dict[str, Any]) -> None:
        self._named = named
        self._records: dict[str, Convert] = {}

    def conformer(self, schema: Any) -> Convert:
        if isinstance(schema, list):
            return self._union(schema)
        schema = self._resolve(schema)
        kind = schema["type"]
        if kind == "record":
            return self._records.get(schema["name"]) or self._record(schema)
        if kind == "array":
            return partial(_array, self.conformer(schema["items"]))
        if kind == "map":
            return partial(_map, self.conformer(schema["values"]))
        if kind in _BITS:
            return partial(_integer, kind, 2 ** (_BITS[kind] - 1), clock_of(schema))
        if kind in ("bytes", "fixed"):
            return _binary(schema)
        if kind == "enum":
            return partial(_symbol, schema["symbols"])
        if kind in ("float", "double"):
            return partial(_float, kind)
        return {"string": _string, "boolean": _boolean, "null": _null}[kind]

    def _resolve(self, schema: Any) -> dict[str, Any]:
        return schema if isinstance(schema, dict) else self._named.get(schema) or {"type": schema}

    def _record(self, schema: dict[str, Any]) -> Convert:
        fields: dict[str, Convert] = {}
        defaults: dict[str, Any] = {}

        def conform(value: Any) -> dict[str, Any]:
            if type(value) is not dict:
                raise Misfit("it must be an object")
            record = {}
            try:
                for name, member in value.items():
                    record[name] = fields[name](member)
            except KeyError:
                raise Misfit("the schema has no such field", name[:200]) from None
            except Misfit as misfit:
                raise misfit.within(name) from None
            if len(record) < len(fields):
                record = defaults | record
                if missing := [name for name in fields if name not in record]:
                    raise Misfit("it is absent, and has no default", missing[0])
            return record

        self._records[schema["name"]] = conform  # before its fields, which may be of this type
        for field in schema["fields"]:
            name, kind = field["name"], field["type"]
            fields[name], branches = self.conformer(kind), kind if isinstance(kind, list) else [kind]
            if "default" in field or "null" in branches:
                default = field.get("default")
                is_binary = isinstance(default, str) and self._resolve(branches[0])["type"] in (
                    "bytes",
                    "fixed",
                )
                defaults[name] = default.encode("latin-1") if is_binary else default
        return conform

    def _union(self, schema: list[Any]) -> Convert:
        """Takes the first branch that fits. A float comes last, since any number fits it with fewer digits."""
        resolved = sorted(map(self._resolve, schema), key=lambda branch: branch["type"] == "float")
        branches = [
            (branch["name" if branch["type"] in _NAMED else "type"], self.conformer(branch))
            for branch in resolved
            if branch["type"] != "null"
        ]
        takes_null = len(branches) < len(schema)

        def conform(value: Any) -> tuple[str, Any]:
            if value is None and takes_null:
                return "null", None
            misfits = []
            for name, branch in branches:
                try:
                    return name, branch(value)
                except Misfit as misfit:
                    misfits.append(misfit)
            if misfits and (len(misfits) == 1 or any(misfit.path for misfit in misfits)):
                raise max(misfits, key=lambda misfit: len(misfit.path))
            raise Misfit(
                "it must be one of: " + ", ".join(["null"] * takes_null + [name for name, _ in branches])
            )

        return conform


def _array(item: Convert, value: Any) -> list[Any]:
    if type(value) is not list:
        raise Misfit("it must be an array")
    items: list[Any] = []
    try:
        for each in value:
            items.append(item(each))
    except Misfit as misfit:
        raise misfit.within(len(items)) from None
    return items


def _map(item: Convert, value: Any) -> dict[str, Any]:
    if type(value) is not dict:
        raise Misfit("it must be an object")
    entries = {}
    try:
        for name, each in value.items():
            entries[name] = item(each)
    except Misfit as misfit:
        raise misfit.within(name[:200]) from None
    return entries


def _string(value: Any) -> str:
    if type(value) is not str:
        raise Misfit("it must be a string")
    return value


def _boolean(value: Any) -> bool:
    if type(value) is not bool:
        raise Misfit("it must be true or false")
    return value


def _null(value: Any) -> None:
    if value is not None:
        raise Misfit("it must be null")


def _symbol(symbols: list[str], value: Any) -> Any:
    if value not in symbols:
        raise Misfit("it must be one of: " + ", ".join(symbols))
    return value


def _integer(kind: str, bound: int, clock: Clock | None, value: Any) -> int:
    if clock and type(value) is str:
        try:
            value = clock.parse(value)
        except (ValueError, OverflowError):
            raise Misfit(f"it must be a number, or a time such as {clock.example}") from None
    if type(value) not in (int, Decimal) or not -bound <= value < bound or value != int(value):
        raise Misfit(f"it must be a whole number that fits an Avro {kind}")
    return int(value)


def _float(kind: str, value: Any) -> float:
    if value in ("NaN", "Infinity", "-Infinity"):
        return float(value)
    if type(value) in (int, Decimal):
        try:
            struct.pack("<f" if kind == "float" else "<d", number := float(value))
        except OverflowError:
            pass
        else:
            if isinstance(values.double(number), float):
                return number
    raise Misfit(f"it must be a number that fits an Avro {kind}")


def _binary(schema: dict[str, Any]) -> Convert:
    logical, size = schema.get("logicalType"), schema.get("size")
    if logical == "decimal":
        return partial(_decimal, schema["precision"], schema.get("scale", 0), size)
    form = "Base64" + (f" of {size} bytes" if size else "")
    parse: Callable[[str], bytes] = partial(base64.b64decode, validate=True)
    if (logical, size) == ("uuid", 16):
        form, parse = "a UUID", lambda text: uuid.UUID(text).bytes
    elif (logical, size) == ("duration", 12):
        form, parse = "a duration such as P1M2DT3.000S", _duration

    def conform(value: Any) -> bytes:
        try:
            packed = parse(value) if type(value) is str else None
        except ValueError:
            packed = None
        if packed is None or size not in (None, len(packed)):
            raise Misfit(f"it must be {form}")
        return packed

    return conform


def _decimal(precision: int, scale: int, size: int | None, value: Any) -> bytes:
    """Takes a string too, which is how `relay.emit` writes a Decimal. It never rounds."""
    exact = Context(prec=precision, traps=[Inexact, InvalidOperation])
    try:
        if type(value) not in (int, Decimal, str):
            raise ValueError
        unscaled = int(exact.quantize(Decimal(value), Decimal(1).scaleb(-scale)).scaleb(scale, exact))
    except (ArithmeticError, ValueError):
        raise Misfit(
            f"it must be a decimal of up to {precision} digits, {scale} of them after the point"
        ) from None
    return signed_bytes(unscaled, size)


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
