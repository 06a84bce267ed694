"""Array parameters for whole batches, at a fraction of the cost of adapting a list element by element."""

import struct
from collections.abc import Iterable, Sequence
from itertools import chain

from psycopg.adapt import Dumper
from psycopg.pq import Format

TEXT_OID, BYTEA_OID = 25, 17

_HEADER = struct.Struct("!5i").pack  # dimensions, has nulls, element type, length, lower bound
_LENGTH = struct.Struct("!i").pack
_NULL = _LENGTH(-1)


class Packed:
    """An array in PostgreSQL's binary form. The query casts it to its type."""

    def __init__(self, values: Sequence[bytes | None], element: int) -> None:
        try:
            body = b"".join(chain.from_iterable(zip(map(_LENGTH, map(len, values)), values, strict=True)))  # type: ignore[arg-type]
        except TypeError:
            body = b"".join([_NULL if value is None else _LENGTH(len(value)) + value for value in values])
        self.data = _HEADER(1, 1, element, len(values), 1) + body


class PackedDumper(Dumper):
    """Lets psycopg send a `Packed` array as it is."""

    format = Format.BINARY

    def dump(self, obj: Packed) -> bytes:
        return obj.data


def texts(values: Sequence[str | None]) -> Packed:
    return Packed([None if value is None else value.encode() for value in values], TEXT_OID)


def encoded_texts(values: Sequence[bytes | None]) -> Packed:
    return Packed(values, TEXT_OID)


def byteas(values: Sequence[bytes | None]) -> Packed:
    return Packed(values, BYTEA_OID)


def integers(values: Iterable[int]) -> str:
    return "{" + ",".join(map(str, values)) + "}"
