"""A sink's work in the database. It runs on its own thread, so the consumer keeps polling whatever happens here."""

import time
from bisect import bisect_left
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate
from operator import attrgetter
from threading import Event

import psycopg
import structlog

from relay.config import Settings
from relay.errors import KafkaUnavailable, Unavailable
from relay.inbox.apply.applier import Outcome
from relay.inbox.apply.blame import Failure, names_of
from relay.inbox.apply.report import observe_ages
from relay.inbox.apply.transactions import Batch, OffsetsMoved, Transactions, Undecided
from relay.inbox.consumer.offsets import Offsets, Position
from relay.inbox.consumer.records import Received
from relay.inbox.handlers import hangs
from relay.inbox.handlers.code import Handler
from relay.kafka.cluster import Cluster, Partition
from relay.postgres.connection import Connection, Link

log = structlog.get_logger()

# A client needs longer than this to follow a topic that was deleted and created again.
_TOPIC_ID_TRUST = 0.25
_IDLE_TOPIC_ID_TRUST = 2.0


class TopicReplaced(Exception):
    """The topic of this name is not the one that the sink's offsets belong to."""


@dataclass
class Written:
    """A committed batch. The events that are `left` come again in the next."""

    offsets: dict[Partition, int]
    left: list[Received]
    applied: list[Received]
    committed_at: float = field(default_factory=time.time)


class Writer:
    """One worker's connection and batch size. Its methods run on the writer's thread, unless they say otherwise."""

    def __init__(
        self, settings: Settings, sink: str, handler: Handler | None, cluster: Cluster, batch_time: float
    ) -> None:
        self._settings, self._name, self._cluster = settings, sink, cluster
        self._sink = settings.sinks[sink]
        self._link = Link(settings.database)
        self._conn: Connection | None = None  # for other threads, which must not connect
        self._batch_time = batch_time
        self._transactions = Transactions(settings, sink, handler, cluster)
        self.reader = self._transactions.reader
        self.offsets = Offsets(settings, sink, cluster)
        self.sent = Event()  # the database has the batch, and the interpreter is free
        self.hurry = Event()  # ends the batch after the event in hand
        # A batch handler cannot be interrupted, so batches start small and grow while they stay in time.
        self._most_events = 1 if self._sink.python_batch else self._sink.batch_size
        self._fewer_retries: int | None = None  # its own limit, so that a failing retry slows no batch
        self._topics_checked = 0.0

    def connect(self) -> Connection:
        if not self._link.is_open:
            self._link.close()
            try:
                self._transactions.prepare(self._link.conn)
            except BaseException:
                self._link.close()
                raise
            self._transactions.applier.inbox.on_send = self.sent.set
            self._conn = self._link.conn
            self._conn.deadline = self._sink.handler_timeout
        return self._link.conn

    def close(self) -> None:
        self._link.close()

    def abandon(self) -> None:
        """From another thread: the batch in hand is not to be committed, and the server can stop working on it."""
        self._transactions.abandoned = True
        if self._conn and not self._conn.closed:
            with suppress(psycopg.Error):
                self._conn.cancel_safe(timeout=1)

    def last_progress(self) -> float:
        """From another thread: when the work last moved. A call that would be interrupted if it hung is moving."""
        if self._conn and hangs.can_interrupt(self._conn):
            return time.monotonic()
        return self._transactions.applier.attempt_began

    def interrupt_hung_handler(self) -> Exception | None:
        """From another thread. If it returns an error, the writer's thread is lost and another must take over."""
        hang = self._conn and hangs.interrupt_if_hung(self._conn, self._sink.handler_timeout)
        if not hang:
            return None
        self._link, self._conn = Link(self._settings.database), None
        error = Unavailable(hang.description)
        self._transactions.applier.blame_hang(Failure(error, hang.culprit, hang.description))
        names = names_of(hang.culprit) if hang.culprit else {}
        log.error("handler_hung", sink=self._name, **names, error=hang.description)
        return error

    def position(
        self, partitions: Collection[Partition], doubted: Collection[Partition]
    ) -> dict[Partition, Position]:
        self._transactions.look_for_crashes(self.connect())
        return self.offsets.position(self.connect(), partitions, doubted)

    def expect(self, events: list[Received]) -> None:
        """From the thread that fetches, which has time while the database writes the batch before these."""
        if len(events) == self._most_events and not self._sink.event_types:
            self._transactions.applier.expect(events[: self._fitting(events)])

    def write(self, batch: Batch) -> Written:
        """Commits as much of the batch as fits in one transaction."""
        conn, most = self.connect(), self._fitting(batch.events)
        self._check_topics(batch.starts, _TOPIC_ID_TRUST)
        try:
            outcome = self._transactions.write(conn, batch, most, self._timer())
        except (OffsetsMoved, Undecided):
            raise
        except Exception:
            # A batch's size can be the cause of a timeout or a deadlock, and the same batch would fail for ever.
            self._most_events = max(most // 4, 1)
            raise
        self._resize(outcome)
        return Written(batch.offsets_after(outcome.count), batch.events[outcome.count :], outcome.applied)

    def look_after(self, positions: dict[Partition, Position]) -> Outcome | None:
        """Retries the holds that are due, and notices a restore. Returns None if no hold was due."""
        conn, most = self.connect(), self._fewer_retries or self._most_events
        self._fewer_retries = max(most // 4, 1)  # stays only if this try fails
        outcome = self._transactions.retry(conn, most, self._timer())
        self._fewer_retries = None
        if outcome and outcome.applied:
            self._resize(outcome)
            observe_ages(self._name, outcome.applied, time.time())
        stored = self.offsets.stored(conn)
        if any(p not in stored or stored[p][:2] != position[:2] for p, position in positions.items()):
            raise OffsetsMoved
        self._check_topics(positions, _IDLE_TOPIC_ID_TRUST)
        return outcome

    def _fitting(self, events: list[Received]) -> int:
        """How many of these one transaction takes: up to the first that reaches the limit in bytes."""
        sizes = list(accumulate(map(attrgetter("size"), events[: self._most_events])))
        return min(bisect_left(sizes, self._sink.batch_bytes) + 1, len(sizes))

    def _timer(self) -> Callable[[], bool]:
        deadline = time.monotonic() + self._batch_time
        return lambda: time.monotonic() > deadline or self.hurry.is_set()

    def _check_topics(self, positions: dict[Partition, Position], trust: float) -> None:
        """Records fetched from a new topic at the old one's offsets would overtake the ones before them."""
        started = time.monotonic()
        if started - self._topics_checked < trust:
            return
        topics = self._cluster.describe(self._sink.topics)
        self.offsets.awaited_topics |= {name for name, info in topics.items() if info.missing}
        for (topic, _), position in positions.items():
            if topics[topic].error and not topics[topic].missing:
                raise KafkaUnavailable(f"Kafka: {topics[topic].error}")
            if topics[topic].id != position.topic_id:
                raise TopicReplaced(topic)
        self._topics_checked = started

    def _resize(self, outcome: Outcome) -> None:
        """Aims at half of `batch_time`, and grows at most fourfold."""
        if not outcome.count:
            return
        fitting = int(outcome.count * self._batch_time / 2 / max(outcome.seconds, 1e-6))
        ceiling = min(self._most_events * 4, self._sink.batch_size)
        self._most_events = max(
            min(fitting if outcome.seconds > self._batch_time / 4 else ceiling, ceiling), 1
        )
