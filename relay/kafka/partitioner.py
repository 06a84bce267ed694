"""Places keys in partitions as Kafka's Java client does, so that a key stays where Debezium put it."""

from murmurhash2 import murmurhash2

JAVA_SEED = 0x9747B28C
JAVA_MASK = 0x7FFFFFFF


def java_partition(key: bytes, partitions: int) -> int:
    return int(murmurhash2(key, JAVA_SEED) & JAVA_MASK) % partitions
