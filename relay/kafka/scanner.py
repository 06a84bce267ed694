"""Reads ranges of offsets from topics, without joining a group or committing an offset."""

import time
from collections.abc import Generator, Mapping, Sequence
from typing import NamedTuple

from confluent_kafka import Consumer, KafkaError, Message, TopicPartition

from relay.config import Settings
from relay.errors import KafkaUnavailable
from relay.kafka.clients import build_client, explain, headers_of
from relay.kafka.cluster import Partition

Stretches = Mapping[Partition, range]  # the offsets to read in each partition


_SILENCE = 20.0
_REQUIRED = {
    "group.id": "outbox-relay-tools",
    "enable.auto.commit": False,
    "enable.partition.eof": True,
    "auto.offset.reset": "earliest",
    "isolation.level": "read_committed",
    "queued.max.messages.kbytes": 8192,
    "fetch.max.bytes": 8 * 1024 * 1024,
    "fetch.queue.backoff.ms": 10,
    "fetch.wait.max.ms": 50,
}


class ScannedRecord(NamedTuple):
    """A Kafka record as it is in its topic."""

    topic: str
    partition: int
    offset: int
    timestamp: int  # epoch milliseconds
    key: bytes | None
    value: bytes | None
    headers: Sequence[tuple[str, bytes | None]] | None  # None if the client cannot read them


def scan(
    settings: Settings,
    stretches: Stretches,
    *,
    firsts: bool = False,
    aborted: bool = False,
    failed: set[Partition] | None = None,
    patience: float = _SILENCE,
) -> Generator[ScannedRecord, None, None]:
    """Yields the committed records in `stretches`, in order within each partition.

    With `firsts`, yields only the first record of each partition. With `aborted`, it also yields those of aborted
    and open transactions. Raises KafkaUnavailable after `patience` seconds without progress.
    If `failed` is given, a partition that reports an error or stays silent is added to it instead, and so is one
    that ends before its stretch does, as it does at an open transaction.
    """
    unread = {partition: stretch for partition, stretch in stretches.items() if stretch}
    if not unread:
        return
    # One record batch always comes whole, however small the limit.
    small = {"max.partition.fetch.bytes": 1024, "queued.min.messages": 1} if firsts else {}
    isolation = {"isolation.level": "read_uncommitted"} if aborted else {}
    consumer = build_client(Consumer, settings, _REQUIRED | small | isolation)
    try:
        consumer.assign([TopicPartition(*partition, stretch.start) for partition, stretch in unread.items()])
        heard, cause = time.monotonic(), "no answer"
        while unread:
            if time.monotonic() - heard > patience:
                if failed is not None:
                    failed.update(unread)
                    return
                topic, number = next(iter(unread))
                raise KafkaUnavailable(f"Kafka: partition {number} of {topic} cannot be read: {cause}")
            for message in consumer.consume(500, 0.02):
                error, offset = message.error(), message.offset() or 0
                partition = (message.topic() or "", message.partition() or 0)
                if error and error.code() != KafkaError._PARTITION_EOF:
                    cause = explain(error)
                    if failed is not None and partition in unread:
                        del unread[partition]
                        failed.add(partition)
                elif stretch := unread.get(partition):
                    if not error and offset in stretch:
                        yield _read(message, partition, offset)
                    if error and offset < stretch.stop and failed is not None:
                        failed.add(partition)
                    if error or offset + 1 >= stretch.stop or (firsts and offset in stretch):
                        consumer.pause([TopicPartition(*partition)])
                        del unread[partition]
                    heard = time.monotonic()
    finally:
        consumer.close()


def _read(message: Message, partition: Partition, offset: int) -> ScannedRecord:
    try:
        headers = headers_of(message) or ()
    except (UnicodeDecodeError, SystemError):  # a second call's result would crash the interpreter
        headers = None
    return ScannedRecord(*partition, offset, message.timestamp()[1], message.key(), message.value(), headers)  # type: ignore[arg-type]
