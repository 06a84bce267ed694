"""A sink's membership of its consumer group, and the records that it has fetched but not yet written."""

import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import structlog
from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition

from relay.config import Settings
from relay.config.patterns import patterns_in
from relay.errors import KafkaUnavailable, RegistryUnavailable
from relay.formats import SchemaNeeded
from relay.inbox.batch import FetchedBatch, Written
from relay.inbox.consumer.offsets import MARK, SinkPosition, reset_command
from relay.inbox.consumer.protocols import fatal_error, group_properties
from relay.inbox.consumer.records import Received, RecordReader
from relay.kafka.clients import build_client, explain, files_stamp, headers_of
from relay.kafka.cluster import Partition
from relay.runtime import metrics

log = structlog.get_logger()

_FETCH_COUNT = 500
_LEAVE_TIMEOUT = 5.0
_ADMISSION_TIME = 3.0
_REPOSITION_DELAY = 1.0
# How long the buffer may stay full before the partitions are paused, so that polling can go on.
_FULL_BEFORE_PAUSE = 1.0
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
class Assignment:
    """The state of one assigned partition. Until it has a position it is paused, and its records are dropped."""

    position: SinkPosition | None = None
    fetched: int = 0  # the next offset to read
    committed: int = -1  # to the group; -1 if that is not known
    out_of_range: bool = False  # Kafka said that it does not have the offset
    gap: str | None = None
    position_after: float = 0.0  # when to look its position up again, on the monotonic clock
    awaited_schema: SchemaNeeded | None = None  # the record at `fetched` needs it, and the registry is down


class Member:
    """One worker's Kafka consumer, with its partitions' positions and a buffer of fetched events.

    Only the polling thread changes it. Its callbacks never raise, because the client would then drop records that
    its position has already passed.

    The client is only given absolute offsets that the database holds, and may not reset one. So it moves forward
    only by reading, and a race between a seek, a pause and a rebalance can only repeat records.
    """

    def __init__(
        self,
        settings: Settings,
        sink: str,
        worker: int,
        reader: RecordReader,
        before_revoke: Callable[[], None],
    ) -> None:
        self.assignments: dict[Partition, Assignment] = {}
        self.buffer: list[Received] = []
        self.buffer_bytes = 0
        self.last_progress = time.monotonic()
        self.has_joined = False
        self.paused = False
        self._limits = settings.sinks[sink]
        self._sink, self._reader, self._before_revoke = sink, reader, before_revoke
        self._log = log.bind(sink=sink, worker=worker)
        self._properties = group_properties(settings, sink, worker)
        strategy = str(self._properties.get("partition.assignment.strategy", "cooperative"))
        self._incremental = "cooperative" in strategy
        self._failure: Exception | None = None
        self._logged_errors: set[int] = set()
        self._topic_ids: dict[str, str] = {}
        self._rebalancing_since: float | None = time.monotonic()
        self._settings, self._stamp = settings, files_stamp(settings)
        callbacks = {"on_commit": self._on_commit, "error_cb": self._on_error}
        self._consumer = build_client(
            Consumer, settings, {**_REQUIRED, **self._properties, **callbacks}, _DEFAULTS
        )
        self.topics: list[str] = []
        if not patterns_in(entries := settings.sinks[sink].topics):
            self.subscribe(entries)
        self._had_room = time.monotonic()

    def subscribe(self, topics: list[str]) -> None:
        """Replaces the subscription, if it differs. Without topics the member leaves its group."""
        if topics == self.topics:
            return
        try:
            if topics:
                self._consumer.subscribe(
                    topics, on_assign=self._on_assign, on_revoke=self._on_revoke, on_lost=self._on_lost
                )
            else:
                self._consumer.unsubscribe()
        except KafkaException as error:
            raise self._fatal(error.args[0]) from None
        if not self.topics:  # the time without a topic was neither a stall nor a rebalance
            self.last_progress = self._rebalancing_since = time.monotonic()
        self.topics = topics

    def await_admission(self) -> None:
        """Polls briefly for the group's answer, where it may refuse an instance id that is still in use.

        Otherwise the step that joins would count as the end of that outage.
        """
        own, deadline = self._properties, time.monotonic() + _ADMISSION_TIME
        if self.topics and own.get("group.protocol") == "consumer" and "group.instance.id" in own:
            while not self.has_joined and time.monotonic() < deadline:
                self.fetch(0.1, 1)

    def poll(self, wait: float, surplus: float) -> bool:
        """Fills the buffer up to one batch, less a `surplus` that is still to return. Returns whether records came.

        It calls the client at least once a second, so the sink stays in its group however long the writer takes.
        """
        self._resume_where_schemas_came()
        now, fill = time.monotonic(), self._fill() + surplus
        if fill < 1:
            self._had_room = now
        if self.paused and fill < 0.5:
            self.set_paused(False)
        elif not self.paused and now - self._had_room > _FULL_BEFORE_PAUSE:
            self.set_paused(True)
        if fill >= 1 and not self.paused:
            time.sleep(wait)
            return False
        return self.fetch(wait, self._limits.batch_size - len(self.buffer))

    def _resume_where_schemas_came(self) -> None:
        """Such a partition starts again from its stored offset, once its earlier events are written."""
        for partition, assignment in self.assignments.items():
            schema, position = assignment.awaited_schema, assignment.position
            if schema and position and position.offset == assignment.fetched:
                with suppress(RegistryUnavailable):
                    schema.fetch()
                    self.unposition([partition])

    def _fill(self) -> float:
        """The buffer's size, in batches."""
        return max(len(self.buffer) / self._limits.batch_size, self.buffer_bytes / self._limits.batch_bytes)

    def fetch(self, wait: float, room: int) -> bool:
        """Adds records to the buffer, waiting for the first one only. Returns whether anything came."""
        most = min(max(room, 1), _FETCH_COUNT)
        try:
            messages = self._consumer.consume(1, wait) if wait else self._consumer.consume(most, 0)
            self._buffer_messages(messages)
            if wait and messages and most > 1:
                self._buffer_messages(self._consumer.consume(most - 1, 0))
        except KafkaException as error:
            self._failure = self._failure or self._fatal(error.args[0])
        if self._failure:
            raise self._failure
        return bool(messages)

    def _buffer_messages(self, messages: list[Message]) -> None:
        read, assignments, size = self._reader.read, self.assignments, 0
        for message in messages:
            if error := message.error():
                self._on_partition_event(message, error)
                continue
            topic, partition, offset = message.topic() or "", message.partition() or 0, message.offset() or 0
            assignment = assignments.get((topic, partition))
            if (
                not (assignment and assignment.position)
                or assignment.awaited_schema
                or offset < assignment.fetched
            ):
                continue
            try:
                headers = headers_of(message) or ()
            except (UnicodeDecodeError, SystemError):  # never ask again: that crashes the interpreter
                headers = None
            record: Any = (
                topic,
                partition,
                offset,
                message.timestamp()[1],
                message.key(),
                message.value(),
                headers,
            )
            try:
                event = read(*record)
            except SchemaNeeded:
                if not (fetched := self._fetch_and_read(assignment, record)):
                    continue
                event = fetched
            self.buffer.append(event)
            assignment.fetched = offset + 1
            size += event.size
        self.buffer_bytes += size
        if size:
            self.last_progress = time.monotonic()

    def _fetch_and_read(self, assignment: Assignment, record: Any) -> Received | None:
        """Pauses the record's partition if its schema cannot be fetched. The other partitions go on."""
        while True:
            try:
                return self._reader.read(*record)
            except SchemaNeeded as schema:
                try:
                    schema.fetch()
                except RegistryUnavailable:
                    assignment.awaited_schema = schema
                    self._consumer.pause(_listed([record[:2]]))
                    return None

    def _on_partition_event(self, message: Message, error: KafkaError) -> None:
        partition = message.topic() or "", -1 if (number := message.partition()) is None else number
        assignment = self.assignments.get(partition)
        if error.code() == KafkaError._PARTITION_EOF:
            if assignment and assignment.position and not assignment.awaited_schema:
                assignment.fetched = max(assignment.fetched, message.offset() or 0)
                self.last_progress = time.monotonic()
            return
        self._on_error(error)
        if assignment:  # the client may have stopped, or stepped over something that it could not read
            self.unposition([partition])
            assignment.out_of_range |= error.code() == KafkaError._AUTO_OFFSET_RESET
            assignment.position_after = 0 if assignment.out_of_range else time.monotonic() + _REPOSITION_DELAY

    def positions(self) -> dict[Partition, SinkPosition]:
        """The offsets that the database should hold, for the partitions that have one."""
        return {p: a.position for p, a in self.assignments.items() if a.position}

    def unwritten(self) -> dict[Partition, SinkPosition]:
        """The positions of the partitions that have been read past their stored offset."""
        return {
            p: a.position for p, a in self.assignments.items() if a.position and a.fetched > a.position.offset
        }

    def due_for_position(self) -> dict[Partition, Assignment]:
        """The partitions whose stored offset should be looked up now."""
        now = time.monotonic()
        return {p: a for p, a in self.assignments.items() if a.position is None and a.position_after <= now}

    def awaits_position(self) -> bool:
        """Whether any partition has no position yet, other than those stopped at a gap."""
        return any(a.position is None and not a.gap for a in self.assignments.values())

    def defer_positioning(self, asked: Mapping[Partition, Assignment], until: float) -> None:
        for assignment in asked.values():
            assignment.position_after = until

    def start(
        self, asked: Mapping[Partition, Assignment], positions: Mapping[Partition, SinkPosition]
    ) -> None:
        """Starts each partition at its position, unless it was revoked after it was asked about.

        One that was given no position is about to be revoked, because its topic is gone.
        """
        for partition, assignment in asked.items():
            if partition not in positions:
                assignment.position_after = time.monotonic() + _REPOSITION_DELAY
            elif self.assignments.get(partition) is assignment:
                self.start_at(partition, positions[partition])
        self.commit()  # at once, so that an operator's reset is honoured only once

    def start_at(self, partition: Partition, position: SinkPosition) -> None:
        """Seeks to the position and resumes the partition. At a gap, it logs the fix and stays paused."""
        assignment = self.assignments[partition]
        if self._topic_ids.setdefault(partition[0], position.topic_id) != position.topic_id:
            raise KafkaUnavailable(f"topic {partition[0]} was deleted and created again")
        if position.gap:
            if not assignment.gap:
                topic, number = partition
                fix = f"stop the sink, then: {reset_command(self._sink, partition)}"
                self._log.error("retention_gap", topic=topic, partition=number, gap=position.gap, fix=fix)
            assignment.gap, assignment.position_after = position.gap, time.monotonic() + 5 * _REPOSITION_DELAY
            return
        if assignment.out_of_range:  # the client has stopped the partition for good, and refuses a seek
            raise KafkaUnavailable(
                f"Kafka: the consumer lost its place in {partition[0]}, and is built again"
            )
        try:
            self._consumer.seek(TopicPartition(*partition, position.offset))
        except KafkaException:  # the client has not started the partition yet
            assignment.position_after = time.monotonic() + 0.1
            return
        assignment.position, assignment.fetched, assignment.committed = position, position.offset, -1
        assignment.gap, self.last_progress = None, time.monotonic()
        if not self.paused:
            self._consumer.resume([TopicPartition(*partition)])

    def unposition(self, partitions: Iterable[Partition]) -> None:
        """Pauses these partitions and drops their buffered events, until their stored offsets are read again."""
        dropped = set(partitions)
        for partition in dropped:
            self.assignments[partition].position = self.assignments[partition].awaited_schema = None
        self._consumer.pause(_listed(dropped))
        self._drop(dropped)

    def set_paused(self, paused: bool) -> None:
        """Pauses or resumes every positioned partition. The client resumes after the last record that it delivered."""
        self.paused, self.last_progress = paused, time.monotonic()
        positioned = _listed(p for p, a in self.assignments.items() if a.position and not a.awaited_schema)
        (self._consumer.pause if paused else self._consumer.resume)(positioned)

    def take_batch(self) -> FetchedBatch:
        """Empties the buffer into a batch. Either `batch_written` or `batch_failed` follows."""
        starts, fill = self.unwritten(), self._fill()
        batch = FetchedBatch(self.buffer, starts, {p: self.assignments[p].fetched for p in starts})
        if fill >= 1:
            batch.surplus = fill - 1
            batch.unfetched = {p: a.fetched for p, a in self.assignments.items() if a.position}
        self.buffer, self.buffer_bytes = [], 0
        return batch

    def batch_written(self, batch: FetchedBatch, written: Written) -> None:
        """Advances the positions, and returns the events that were left over to the buffer."""
        for partition in self._return_to_buffer(batch, written.left):
            self.assignments[partition].position = batch.starts[partition]._replace(
                offset=written.offsets[partition]
            )

    def batch_failed(self, batch: FetchedBatch) -> None:
        self._return_to_buffer(batch, batch.events)

    def _return_to_buffer(self, batch: FetchedBatch, events: list[Received]) -> set[Partition]:
        """Leaves out partitions that were revoked or lost their position during the write. Returns the others."""
        ours = {
            p
            for p, start in batch.starts.items()
            if p in self.assignments and self.assignments[p].position is start
        }
        self._prepend([event for event in events if (event.topic, event.partition) in ours])
        return ours

    def _prepend(self, events: list[Received]) -> None:
        self.buffer[:0] = events
        self.buffer_bytes += sum(event.size for event in events)

    def _drop(self, partitions: set[Partition]) -> None:
        kept = [event for event in self.buffer if (event.topic, event.partition) not in partitions]
        self.buffer, self.buffer_bytes = [], 0
        self._prepend(kept)

    def commit(self, *, wait: bool = False) -> None:
        """Commits the stored offsets to the group, for Kafka's tools. A failure is harmless: the database's offsets
        win.
        """
        if self._logged_errors and files_stamp(self._settings) != self._stamp:
            replaced = KafkaUnavailable("Kafka: a credentials file was replaced, and is read again")
            self._failure = self._failure or replaced
        due = {
            p: a
            for p, a in self.assignments.items()
            if a.position and (wait or a.position.offset != a.committed)
        }
        offsets = [TopicPartition(*p, a.position.offset, MARK) for p, a in due.items() if a.position]
        for offset in offsets:
            due[offset.topic, offset.partition].committed = offset.offset
        try:
            if offsets:
                answer = self._consumer.commit(offsets=offsets, asynchronous=not wait)  # type: ignore[call-overload]
                self._on_commit(None, answer or [])
        except KafkaException as error:
            self._on_commit(error.args[0], offsets)

    def leave(self, *, commit: bool) -> None:
        """Leaves the group. It gives up after a few seconds, since with Kafka down the client would wait a whole
        session.
        """

        def close() -> None:
            with suppress(KafkaException, RuntimeError, SystemError):
                if commit:
                    self.commit(wait=True)
                    failed = any(a.position and a.committed < 0 for a in self.assignments.values())
                    self._log.info("offsets_not_committed" if failed else "offsets_committed")
                self.assignments.clear()
                self._consumer.close()

        self._before_revoke = lambda: None
        closer = threading.Thread(target=close, daemon=True)
        closer.start()
        closer.join(min(_LEAVE_TIMEOUT, self._settings.daemon.grace / 3))
        self._log.info("left_group" if not closer.is_alive() else "left_group_unconfirmed")

    def _on_commit(self, error: KafkaError | None, partitions: list[TopicPartition]) -> None:
        for partition in partitions:
            if (error or partition.error) and (
                assignment := self.assignments.get((partition.topic, partition.partition))
            ):
                assignment.committed = -1

    def _on_error(self, error: KafkaError) -> None:
        if error.fatal() or error.code() == KafkaError._FATAL:
            self._failure = self._failure or self._fatal(error)
        elif error.code() not in self._logged_errors and error.code() != KafkaError._AUTO_OFFSET_RESET:
            self._logged_errors.add(error.code())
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
        self.assignments.update({(p.topic, p.partition): Assignment() for p in assigned})
        self.has_joined, self.last_progress = True, time.monotonic()
        metrics.REBALANCES.labels(self._sink).inc()
        if self._rebalancing_since is not None:
            metrics.REBALANCE_TIME.observe(self._sink, [time.monotonic() - self._rebalancing_since])
        self._rebalancing_since = None
        self._log.info("assigned", partitions=_named(assigned), total=len(self.assignments))

    def _on_revoke(self, consumer: Consumer, revoked: list[TopicPartition]) -> None:
        try:
            self._before_revoke()
            self.commit(wait=True)
        except Exception as error:
            self._failure = error
        self._unassign(revoked, "revoked")

    def _on_lost(self, consumer: Consumer, lost: list[TopicPartition]) -> None:
        self._unassign(lost, "lost")

    def _unassign(self, given: list[TopicPartition], how: str) -> None:
        partitions = {(p.topic, p.partition) for p in given}
        for partition in partitions:
            if assignment := self.assignments.pop(partition, None):
                assignment.position = None
        self._drop(partitions)
        # Under the consumer protocol, no assignment need follow.
        if "group.protocol" not in self._properties or not self.assignments:
            self._rebalancing_since = self._rebalancing_since or time.monotonic()
        self._log.info(how, partitions=_named(given), total=len(self.assignments))


def _listed(partitions: Iterable[Partition]) -> list[TopicPartition]:
    return [TopicPartition(*partition) for partition in partitions]


def _named(partitions: list[TopicPartition]) -> list[str]:
    return [f"{p.topic}:{p.partition}" for p in partitions]
