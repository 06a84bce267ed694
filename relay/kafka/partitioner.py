"""Places keys in partitions as Kafka's Java client does, so that a key stays where Debezium put it."""

from collections.abc import Iterable, Iterator
from itertools import repeat
from operator import and_

from murmurhash2 import murmurhash2

_JAVA_SEED = 0x9747B28C


def java_hashes(keys: Iterable[bytes]) -> Iterator[int]:
    """A key's partition is its hash modulo the partition count."""
    return map(and_, map(murmurhash2, keys, repeat(_JAVA_SEED)), repeat(0x7FFFFFFF))


def java_partition(key: bytes, partitions: int) -> int:
    return next(java_hashes([key])) % partitions
