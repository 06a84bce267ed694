"""Places keys in partitions as Kafka's Java client does, so that a key stays where Debezium put it."""

from murmurhash2 import murmurhash2

_JAVA_SEED = 0x9747B28C


def java_partition(key: bytes, partitions: int) -> int:
    return (murmurhash2(key, _JAVA_SEED) & 0x7FFFFFFF) % partitions
