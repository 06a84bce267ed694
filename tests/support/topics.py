import functools
import secrets
import time
from typing import NamedTuple

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic, OffsetSpec

from tests.support.waiting import wait_until


class Record(NamedTuple):
    partition: int
    offset: int
    key: bytes | None
    value: bytes | None
    headers: list[tuple[str, bytes | None]]
    timestamp: int

    def header(self, name):
        """The last value under this name as text, or None."""
        value = dict(self.headers).get(name)
        return None if value is None else value.decode()


def unique_name(prefix="test"):
    """For topics, sinks and groups, whose names all tests on a broker share."""
    return f"{prefix}-{secrets.token_hex(5)}"


class Topics:
    """Creates, fills and reads topics on one cluster. `properties` go to every client."""

    def __init__(self, brokers, properties=None):
        self.brokers = brokers
        self.client_properties = {"bootstrap.servers": brokers, **(properties or {})}
        self.admin = AdminClient({"log_level": 4} | self.client_properties)
        self._created = set()

    def create(self, name=None, *, partitions=3, config=None, replicas=-1):
        """Returns the name, once every partition's leader answers."""
        name = name or unique_name()
        config = {key: str(value) for key, value in (config or {}).items()}
        self.admin.create_topics([NewTopic(name, partitions, replicas, config=config)])[name].result(60)
        self._created.add(name)

        def led():
            try:
                return len(self.end_offsets(name)) == partitions
            except KafkaException:
                return False

        wait_until(led, what=f"leaders of {name}")
        return name

    def partitions(self, topic):
        metadata = self.admin.list_topics(topic, timeout=60).topics[topic]
        if metadata.error:
            raise KafkaException(metadata.error)
        return sorted(metadata.partitions)

    def end_offsets(self, topic):
        asked = {TopicPartition(topic, number): OffsetSpec.latest() for number in self.partitions(topic)}
        answers = self.admin.list_offsets(asked, request_timeout=60)
        return {key.partition: answer.result().offset for key, answer in answers.items()}

    def count(self, topic):
        """Offsets used so far: cheap enough to poll."""
        return sum(self.end_offsets(topic).values())

    @functools.cached_property
    def _producer(self):
        return Producer(self.client_properties | {"enable.idempotence": True, "partitioner": "murmur2"})

    def produce(self, topic, records):
        """Each record is a dict of `Producer.produce` arguments. Returns once all are stored."""
        producer = self._producer
        errors = []
        for record in records:
            producer.produce(topic, **record, on_delivery=lambda error, _: error and errors.append(error))
        assert producer.flush(60) == 0
        assert not errors

    def read(self, topic, timeout=60):
        """Every committed record, by partition and then offset."""
        return sorted(self.scan(topic, timeout), key=lambda record: record[:2])

    def scan(self, topic, timeout=60):
        """Yields every committed record, in order within each partition."""
        unfinished = set(self.partitions(topic))
        options = {"enable.partition.eof": True, "enable.auto.commit": False, "fetch.wait.max.ms": 10}
        options |= {"group.id": "reader", "fetch.queue.backoff.ms": 10}
        consumer = Consumer(self.client_properties | options)
        deadline = time.monotonic() + timeout
        try:
            consumer.assign([TopicPartition(topic, number, OFFSET_BEGINNING) for number in unfinished])
            while unfinished:
                assert time.monotonic() < deadline, (
                    f"Partitions {unfinished} of {topic} were not read in time"
                )
                for m in consumer.consume(1000, 0.02):
                    if not m.error():
                        content = m.key(), m.value(), m.headers() or [], m.timestamp()[1]
                        yield Record(m.partition(), m.offset(), *content)
                    elif m.error().code() == KafkaError._PARTITION_EOF:
                        unfinished.discard(m.partition())
                    else:
                        raise KafkaException(m.error())
        finally:
            consumer.close()

    def delete_created(self):
        if self._created:
            for deletion in self.admin.delete_topics(list(self._created)).values():
                deletion.exception(60)  # The test may have deleted it already.
