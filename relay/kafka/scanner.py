"""Reads stretches of topics without joining a group or committing an offset."""

import time
from collections.abc import Collection, Generator, Mapping
from datetime import datetime, timedelta

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition
from confluent_kafka.admin import AdminClient, ConfigResource, OffsetSpec, ResourceType

from relay.config import Settings, SinkSettings
from relay.errors import KafkaUnavailable
from relay.formats import load_format, unwrap_key
from relay.formats.text import as_text
from relay.inbox.consumer.records import Received, RecordReader
from relay.kafka.clients import build_client, explain, headers_of
from relay.kafka.cluster import Cluster, Partition

Stretches = Mapping[Partition, range]

# How far apart the clocks of the database and of a publisher are taken to be, at most.
CLOCK_SLACK = timedelta(minutes=1)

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
_PLAIN = RecordReader(SinkSettings())


def offsets_at(cluster: Cluster, ends: Mapping[Partition, int], moment: datetime) -> dict[Partition, int]:
    """Each partition's first record from that moment on, or its end."""
    found = cluster.offsets(ends, OffsetSpec.for_timestamp(max(int(moment.timestamp() * 1000), 0)))
    return {p: end if found[p] < 0 else min(found[p], end) for p, end in ends.items()}


def scan(
    settings: Settings, stretches: Stretches, *, firsts: bool = False
) -> Generator[Received, None, None]:
    """In order within each partition. With `firsts`, only one record of each."""
    unread = {partition: stretch for partition, stretch in stretches.items() if stretch}
    if not unread:
        return
    # One record batch always comes whole, however small the limit.
    small = {"max.partition.fetch.bytes": 1024, "queued.min.messages": 1} if firsts else {}
    consumer = build_client(Consumer, settings, _REQUIRED | small)
    try:
        consumer.assign([TopicPartition(*partition, stretch.start) for partition, stretch in unread.items()])
        heard, cause = time.monotonic(), "no answer"
        while unread:
            if time.monotonic() - heard > _SILENCE:
                topic, number = next(iter(unread))
                raise KafkaUnavailable(f"Kafka: partition {number} of {topic} cannot be read: {cause}")
            for message in consumer.consume(500, 0.02):
                error, offset = message.error(), message.offset() or 0
                partition = (message.topic() or "", message.partition() or 0)
                if error and error.code() != KafkaError._PARTITION_EOF:
                    cause = explain(error)
                elif stretch := unread.get(partition):
                    if not error and offset in stretch:
                        yield _read(message, partition, offset)
                    if error or offset + 1 >= stretch.stop or (firsts and offset in stretch):
                        consumer.pause([TopicPartition(*partition)])
                        del unread[partition]
                    heard = time.monotonic()
    finally:
        consumer.close()


def _read(message: Message, partition: Partition, offset: int) -> Received:
    try:
        headers = headers_of(message) or ()
    except (UnicodeDecodeError, SystemError):  # a second call's result would crash the interpreter
        headers = None
    return _PLAIN.read(*partition, offset, message.timestamp()[1], message.key(), message.value(), headers)  # type: ignore[arg-type]


def as_read_by(sink: SinkSettings, record: Received) -> Received:
    """A sink's settings may take the id or the aggregate from elsewhere in the record."""
    if not (sink.event_id or sink.aggregate_id) and load_format(sink.format).is_plain:
        return record
    position = (record.topic, record.partition, record.offset, record.timestamp)
    return RecordReader(sink).read(*position, record.key, record.value, record.raw_headers)


def unwrapped_key(record: Received) -> str | None:
    """The aggregate id inside a key that is in one of Kafka Connect's JSON forms. Any other key as it is."""
    return as_text(unwrap_key(record.key))


def compacted(cluster: Cluster, topics: Collection[str]) -> set[str]:
    """A topic whose settings may not be read is taken to keep its records."""

    def request(admin: AdminClient) -> set[str]:
        asked = [ConfigResource(ResourceType.TOPIC, topic) for topic in topics]
        found = set()
        for resource, future in admin.describe_configs(asked, request_timeout=cluster.timeout).items():
            try:
                if "compact" in cluster.answer(future)["cleanup.policy"].value:
                    found.add(resource.name)
            except KafkaException as error:
                if error.args[0].code() < 0:  # the client's own codes: no broker answered
                    raise
        return found

    return cluster.ask(request) if topics else set()


def members_of(cluster: Cluster, group: str) -> int:
    return int(cluster.ask_coordinator("describe", groups=[group])[group]["members"])
