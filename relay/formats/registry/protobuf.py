"""Protobuf messages as JSON, with the field names of the .proto file. 64-bit integers are numbers."""

import base64
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import date
from decimal import Decimal
from io import BytesIO
from typing import Any

from fastavro import schemaless_reader, schemaless_writer
from google.protobuf import json_format, message_factory
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.descriptor_pb2 import DescriptorProto
from google.protobuf.message import Error

from relay.formats import values
from relay.formats.registry.avro_writer import signed_bytes
from relay.formats.registry.codec import Codec, Misfit, SchemaText, parse_payload
from relay.formats.registry.protobuf_files import load_files

_FIELD_IN_ERROR = re.compile(r'Failed to parse (\w+) field|has no field named "(\w+)"')
_BASE64 = re.compile(r"[A-Za-z0-9+/_-]*={0,2}")
_WRAPPERS = "google/protobuf/wrappers.proto"
_DEEPEST = 100


class ProtobufCodec(Codec):
    """One .proto file. A record names its message by the path of indexes that leads to it."""

    def __init__(self, schema: SchemaText) -> None:
        super().__init__(schema)
        self._pool, file = load_files(schema)
        self._messages = {
            path: message_factory.GetMessageClass(self._pool.FindMessageTypeByName(name))
            for path, name in _paths(file.message_type, file.package, ())
        }
        self._paths: dict[bytes | None, tuple[int, ...]] = {}
        for path in sorted(self._messages, key=len):
            descriptor = self._messages[path].DESCRIPTOR
            for name in (descriptor.full_name, descriptor.name):
                self._paths.setdefault(name.encode(), path)
        self._indexes = {path: _write_indexes(path) for path in self._messages}
        if self._messages and len(fields := self._messages[0,].DESCRIPTOR.fields) == 1:
            self.only_field = fields[0].name

    def decode(self, body: bytes) -> Any:
        stream = BytesIO(body)
        return self._message(self._message_class(stream).FromString(stream.read()))

    def encode(self, payload: bytes, message: bytes | None) -> bytes:
        path = self._paths.get(message, (0,))
        if path not in self._messages:
            raise Misfit("the schema has no message")
        filled, value = self._messages[path](), parse_payload(payload)
        if not isinstance(value, dict):
            raise Misfit("it must be an object")
        try:
            json_format.ParseDict(_for_parser(value, filled.DESCRIPTOR), filled, descriptor_pool=self._pool)
            return self._indexes[path] + filled.SerializeToString(deterministic=True)
        except (Error, json_format.Error, ValueError, TypeError, ArithmeticError, RecursionError) as error:
            fields = map("".join, _FIELD_IN_ERROR.findall(str(error)))
            raise Misfit(f"'{str(error).splitlines()[0][:500]}'", *fields) from None

    def message_in(self, body: bytes) -> bytes | None:
        return bytes(self._message_class(BytesIO(body)).DESCRIPTOR.full_name.encode())

    def _message_class(self, stream: BytesIO) -> Any:
        """The indexes are zigzag varints, like Avro's longs: their count comes first, and a lone 0 means [0]."""
        try:
            count: Any = schemaless_reader(stream, "long", None)
            path: Any = tuple(schemaless_reader(stream, "long", None) for _ in range(min(count, _DEEPEST)))
            return self._messages[path or (0,)]
        except (EOFError, LookupError, TypeError, OverflowError):
            raise Misfit("it names none of the schema's messages") from None

    def _message(self, message: Any) -> Any:
        descriptor = message.DESCRIPTOR
        if decode := _DECODERS.get(descriptor.full_name):
            return decode(message)
        if descriptor.file.name == _WRAPPERS:
            return self._single(descriptor.fields[0], message.value)
        if descriptor.file.package == "google.protobuf":
            return json_format.MessageToDict(
                message, preserving_proto_field_name=True, descriptor_pool=self._pool
            )
        return {
            field.name: self._field(field, getattr(message, field.name))
            for field in descriptor.fields
            if not field.has_presence or message.HasField(field.name)
        }

    def _field(self, field: Any, value: Any) -> Any:
        if entry := _map_value(field.message_type):
            return {values.text_of(key): self._single(entry, value[key]) for key in value}
        return (
            [self._single(field, each) for each in value] if field.is_repeated else self._single(field, value)
        )

    def _single(self, field: Any, value: Any) -> Any:
        if field.message_type:
            return self._message(value)
        if field.enum_type:
            known = field.enum_type.values_by_number.get(value)
            return known.name if known else value
        if field.type == FieldDescriptor.TYPE_FLOAT:
            return values.single(value)
        return values.double(value) if field.type == FieldDescriptor.TYPE_DOUBLE else value


def _paths(
    messages: Sequence[DescriptorProto], scope: str, above: tuple[int, ...]
) -> Iterator[tuple[tuple[int, ...], str]]:
    """Each message's indexes and full name."""
    for index, message in enumerate(messages):
        path, name = (*above, index), f"{scope}.{message.name}".lstrip(".")
        yield path, name
        yield from _paths(message.nested_type, name, path)


def _write_indexes(path: tuple[int, ...]) -> bytes:
    stream = BytesIO()
    for number in (0,) if path == (0,) else (len(path), *path):
        schemaless_writer(stream, "long", number)
    return stream.getvalue()


def _map_value(descriptor: Descriptor | None) -> Any:
    """The field for a map's values, if this is a map's entry type."""
    return descriptor.fields_by_name["value"] if descriptor and descriptor.GetOptions().map_entry else None


def _for_parser(value: Any, descriptor: Any, *, is_bytes: bool = False) -> Any:
    """Rewrites decimals and dates as their messages, and other fractions as floats.

    It checks Base64, since the parser would skip whatever else is in it.
    """
    if isinstance(value, list):
        return [_for_parser(each, descriptor, is_bytes=is_bytes) for each in value]
    if isinstance(value, dict):
        return {name: _member_for_parser(name, each, descriptor) for name, each in value.items()}
    if is_bytes and isinstance(value, str) and not _BASE64.fullmatch(value):
        raise Misfit("it must be Base64")
    if value is not None and descriptor and descriptor.file.package != "google.protobuf":
        # The parser would take a string for an object whose members are its letters.
        with suppress(KeyError, ValueError, TypeError, ArithmeticError):
            return _ENCODERS[descriptor.full_name](value)
        raise Misfit(f"it must be a {descriptor.full_name}")
    return float(value) if isinstance(value, Decimal) else value


def _member_for_parser(name: str, value: Any, descriptor: Any) -> Any:
    fields = descriptor.fields if descriptor else ()
    field = _map_value(descriptor) or next(
        (each for each in fields if name in (each.name, each.json_name)), None
    )
    if not field:
        return _for_parser(value, None)
    inner = field.message_type
    is_bytes = (
        inner.full_name == "google.protobuf.BytesValue" if inner else field.type == FieldDescriptor.TYPE_BYTES
    )
    try:
        return _for_parser(value, inner, is_bytes=is_bytes)
    except Misfit as misfit:
        raise misfit.within(name[:200]) from None


def _from_decimal(value: Any) -> dict[str, object]:
    sign, digits, exponent = Decimal(value).as_tuple()
    unscaled = int("".join(map(str, digits))) * (-1 if sign else 1)
    return {
        "value": base64.b64encode(signed_bytes(unscaled)).decode(),
        "precision": len(digits),
        "scale": -int(exponent),
    }


def _from_date(value: Any) -> dict[str, object]:
    day = date.fromisoformat(value)
    return {"year": day.year, "month": day.month, "day": day.day}


def _date(message: Any) -> Any:
    parts = {"year": message.year, "month": message.month, "day": message.day}
    return "{year:04}-{month:02}-{day:02}".format(**parts) if all(parts.values()) else parts


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "google.protobuf.Timestamp": lambda m: (
        values.timestamp(m.seconds * values.NANOS + m.nanos, values.NANOS).json
    ),
    "google.type.Date": _date,
    "confluent.type.Decimal": lambda m: values.decimal(m.value, m.scale),
}
_ENCODERS = {"google.type.Date": _from_date, "confluent.type.Decimal": _from_decimal}
