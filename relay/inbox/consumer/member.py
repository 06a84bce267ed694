"""A sink's membership of its consumer group, and the records that it has fetched but not yet written."""

import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

import structlog
from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition

from relay.config import Settings
from relay.errors import KafkaUnavailable
from relay.inbox.consumer.offsets import MARK, Position, reset_command
from relay.inbox.consumer.protocols import fatal_error, group_properties
from relay.inbox.consumer.records import Reader, Received
from relay.kafka.clients import build_client, explain, files_stamp, headers_of
from relay.kafka.cluster import Partition
from relay.runtime import metrics

log = structlog.get_logger()

_FETCH_COUNT = 500
_LEAVE_TIMEOUT = 5.0
_DOUBT_PAUSE = 1.0
_DEFAULTS = {
    "fetch.wait.max.ms": 100,
    "fetch.queue.backoff.ms": 10,
    "fetch.max.bytes": 4 * 1024 * 1024,
    "queued.max.messages.kbytes": 16 * 1024,
    "queued.min.messages": 20_000,
    "topic.metadata.refresh.interval.ms": 5000,
}
_REQUIRED = {
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "auto.offset.reset": "error",
    "isolation.level": "read_committed",
    "enable.partition.eof": True,
}


@dataclass(eq=False)
class Reading:
    """One assignment of one partition. Until it has a position it is paused, and its records are dropped."""

    position: Position | None = None
    fetched: int = 0
    committed: int = -1
    doubted: bool = False
    gap: str | None = None
    position_after: float = 0.0


class Member:
    """Used by one thread. Its callbacks never raise: that would drop records after the position has moved.

    The client is only ever given absolute offsets that the database holds, and may not reset one. So it moves
    forward only by reading, and a race between a seek, a pause and a rebalance can only repeat records.
    """

    def __init__(
        self, settings: Settings, sink: str, worker: int, reader: Reader, before_revoke: Callable[[], None]
    ) -> None:
        self.readings: dict[Partition, Reading] = {}
        self.buffer: list[Received] = []
        self.buffer_bytes = 0
        self.last_progress = time.monotonic()
        self.has_joined = False
        self.paused = False
        self._sink, self._reader, self._before_revoke = sink, reader, before_revoke
        self._log = log.bind(sink=sink, worker=worker)
        self._properties = group_properties(settings, sink, worker)
        strategy = str(self._properties.get("partition.assignment.strategy", "cooperative"))
        self._incremental = "cooperative" in strategy
        self._failure: Exception | None = None
        self._complaints: set[int] = set()
        self._topic_ids: dict[str, str] = {}
        self._rebalancing_since: float | None = time.monotonic()
        self._settings, self._stamp = settings, files_stamp(settings)
        callbacks = {"on_commit": self._on_commit, "error_cb": self._on_error}
        self._consumer = build_client(
            Consumer, settings, {**_REQUIRED, **self._properties, **callbacks}, _DEFAULTS
        )
        topics = settings.sinks[sink].topics
        self._consumer.subscribe(
            topics, on_assign=self._on_assign, on_revoke=self._on_revoke, on_lost=self._on_lost
        )

    def fetch(self, wait: float, room: int) -> bool:
        """Waits for the first record only, and takes what else is there. Returns whether anything came."""
        most = min(max(room, 1), _FETCH_COUNT)
        try:
            messages = self._consumer.consume(1, wait) if wait else self._consumer.consume(most, 0)
            self._take(messages)
            if wait and messages and most > 1:
                self._take(self._consumer.consume(most - 1, 0))
        except KafkaException as error:
            self._failure = self._failure or self._fatal(error.args[0])
        if self._failure:
            raise self._failure
        return bool(messages)

    def _take(self, messages: list[Message]) -> None:
        read, readings, size = self._reader.read, self.readings, 0
        for message in messages:
            if error := message.error():
                self._notice(message, error)
                continue
            topic, partition, offset = message.topic() or "", message.partition() or 0, message.offset() or 0
            reading = readings.get((topic, partition))
            if reading is None or reading.position is None or offset < reading.fetched:
                continue
            try:
                headers = headers_of(message) or ()
            except (UnicodeDecodeError, SystemError):  # a second call's result would crash the interpreter
                headers = None
            key, value = message.key(), message.value()
            event = read(topic, partition, offset, message.timestamp()[1], key, value, headers)  # type: ignore[arg-type]
            self.buffer.append(event)
            reading.fetched = offset + 1
            size += event.size
        self.buffer_bytes += size
        if size:
            self.last_progress = time.monotonic()

    def _notice(self, message: Message, error: KafkaError) -> None:
        partition = message.topic() or "", -1 if (number := message.partition()) is None else number
        reading = self.readings.get(partition)
        if error.code() == KafkaError._PARTITION_EOF:
            if reading and reading.position:
                reading.fetched = max(reading.fetched, message.offset() or 0)
                self.last_progress = time.monotonic()
            return
        self._on_error(error)
        if reading:  # the client may have stopped, or stepped over something that it could not read
            self.unposition([partition])
            reading.doubted |= error.code() == KafkaError._AUTO_OFFSET_RESET
            reading.position_after = 0 if reading.doubted else time.monotonic() + _DOUBT_PAUSE

    def start_at(self, partition: Partition, position: Position) -> None:
        reading = self.readings[partition]
        if self._topic_ids.setdefault(partition[0], position.topic_id) != position.topic_id:
            raise KafkaUnavailable(f"topic {partition[0]} was deleted and created again")
        if position.gap:
            if not reading.gap:
                topic, number = partition
                fix = f"stop the sink, then: {reset_command(self._sink, partition)}"
                self._log.error("retention_gap", topic=topic, partition=number, gap=position.gap, fix=fix)
            reading.gap, reading.position_after = position.gap, time.monotonic() + 5 * _DOUBT_PAUSE
            return
        if reading.doubted:  # the client has stopped the partition for good, and refuses a seek
            raise KafkaUnavailable(
                f"Kafka: the consumer lost its place in {partition[0]}, and is built again"
            )
        try:
            self._consumer.seek(TopicPartition(*partition, position.offset))
        except KafkaException:  # the client has not started the partition yet
            reading.position_after = time.monotonic() + 0.1
            return
        reading.position, reading.fetched, reading.committed = position, position.offset, -1
        reading.gap, self.last_progress = None, time.monotonic()
        if not self.paused:
            self._consumer.resume([TopicPartition(*partition)])

    def unposition(self, partitions: Iterable[Partition]) -> None:
        dropped = set(partitions)
        for partition in dropped:
            self.readings[partition].position = None
        self._consumer.pause(_listed(dropped))
        self._drop(dropped)

    def set_paused(self, paused: bool) -> None:
        """A pause drops what the client has prefetched. It goes on after the last record that it gave us."""
        self.paused, self.last_progress = paused, time.monotonic()
        positioned = _listed(partition for partition, reading in self.readings.items() if reading.position)
        (self._consumer.pause if paused else self._consumer.resume)(positioned)

    def put_back(self, events: list[Received]) -> None:
        self.buffer[:0] = events
        self.buffer_bytes += sum(event.size for event in events)

    def _drop(self, partitions: set[Partition]) -> None:
        kept = [event for event in self.buffer if (event.topic, event.partition) not in partitions]
        self.buffer, self.buffer_bytes = [], 0
        self.put_back(kept)

    def commit(self, *, wait: bool = False) -> None:
        """For Kafka's tools and dashboards. A failure costs nothing, since the database's offsets win."""
        if self._complaints and files_stamp(self._settings) != self._stamp:
            replaced = KafkaUnavailable("Kafka: a credentials file was replaced, and is read again")
            self._failure = self._failure or replaced
        due = {
            p: r
            for p, r in self.readings.items()
            if r.position and (wait or r.position.offset != r.committed)
        }
        offsets = [TopicPartition(*p, r.position.offset, MARK) for p, r in due.items() if r.position]
        for offset in offsets:
            due[offset.topic, offset.partition].committed = offset.offset
        try:
            if offsets:
                answer = self._consumer.commit(offsets=offsets, asynchronous=not wait)  # type: ignore[call-overload]
                self._on_commit(None, answer or [])
        except KafkaException as error:
            self._on_commit(error.args[0], offsets)

    def leave(self, *, commit: bool) -> None:
        """Gives up after a few seconds: with Kafka down, the client would wait out its session."""

        def close() -> None:
            with suppress(KafkaException, RuntimeError, SystemError):
                if commit:
                    self.commit(wait=True)
                    failed = any(r.position and r.committed < 0 for r in self.readings.values())
                    self._log.info("offsets_not_committed" if failed else "offsets_committed")
                self.readings.clear()
                self._consumer.close()

        self._before_revoke = lambda: None
        closer = threading.Thread(target=close, daemon=True)
        closer.start()
        closer.join(min(_LEAVE_TIMEOUT, self._settings.daemon.grace / 3))
        self._log.info("left_group" if not closer.is_alive() else "left_group_unconfirmed")

    def _on_commit(self, error: KafkaError | None, partitions: list[TopicPartition]) -> None:
        for partition in partitions:
            if (error or partition.error) and (
                reading := self.readings.get((partition.topic, partition.partition))
            ):
                reading.committed = -1

    def _on_error(self, error: KafkaError) -> None:
        if error.fatal() or error.code() == KafkaError._FATAL:
            self._failure = self._failure or self._fatal(error)
        elif error.code() not in self._complaints and error.code() != KafkaError._AUTO_OFFSET_RESET:
            self._complaints.add(error.code())
            self._log.warning("kafka_error", error=explain(error))

    def _fatal(self, error: KafkaError) -> Exception:
        return fatal_error(error, self._sink, self._properties.get("group.instance.id"))

    def _on_assign(self, consumer: Consumer, assigned: list[TopicPartition]) -> None:
        try:
            # Offset 0 stands in until the stored one is known. It must not be a logical offset, such as the
            # end: if the answer to that lookup comes after our seek, the client asks again and jumps there.
            start = [TopicPartition(p.topic, p.partition, 0) for p in assigned]
            for partition in start:  # makes the partition known to the client, which can then pause it
                consumer.get_watermark_offsets(partition, cached=True)
            consumer.pause(start)
            (consumer.incremental_assign if self._incremental else consumer.assign)(start)
        except Exception as error:
            self._failure = KafkaUnavailable(f"Kafka: {error}")
        self.readings.update({(p.topic, p.partition): Reading() for p in assigned})
        self.has_joined, self.last_progress = True, time.monotonic()
        metrics.REBALANCES.labels(self._sink).inc()
        if self._rebalancing_since is not None:
            metrics.REBALANCE_TIME.observe(self._sink, [time.monotonic() - self._rebalancing_since])
        self._rebalancing_since = None
        self._log.info("assigned", partitions=_named(assigned), total=len(self.readings))

    def _on_revoke(self, consumer: Consumer, revoked: list[TopicPartition]) -> None:
        try:
            self._before_revoke()
            self.commit(wait=True)
        except Exception as error:
            self._failure = error
        self._give_up(revoked, "revoked")

    def _on_lost(self, consumer: Consumer, lost: list[TopicPartition]) -> None:
        self._give_up(lost, "lost")

    def _give_up(self, given: list[TopicPartition], how: str) -> None:
        partitions = {(p.topic, p.partition) for p in given}
        for partition in partitions:
            if reading := self.readings.pop(partition, None):
                reading.position = None
        self._drop(partitions)
        # Under the consumer protocol, no assignment need follow.
        if "group.protocol" not in self._properties or not self.readings:
            self._rebalancing_since = self._rebalancing_since or time.monotonic()
        self._log.info(how, partitions=_named(given), total=len(self.readings))


def _listed(partitions: Iterable[Partition]) -> list[TopicPartition]:
    return [TopicPartition(*partition) for partition in partitions]


def _named(partitions: list[TopicPartition]) -> list[str]:
    return [f"{p.topic}:{p.partition}" for p in partitions]
