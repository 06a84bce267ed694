"""A sink's work in the database. It runs on its own thread, so the consumer keeps polling whatever happens here."""

import time
from collections.abc import Callable, Collection
from contextlib import suppress
from threading import Event

import psycopg
import structlog

from relay.config import Settings
from relay.config.patterns import names_in
from relay.errors import KafkaUnavailable, Unavailable
from relay.formats import SchemaNeeded
from relay.inbox.apply.blame import AttemptFailure, names_of
from relay.inbox.apply.outcome import BatchOutcome
from relay.inbox.apply.overlap import Overlap
from relay.inbox.apply.report import observe_ages
from relay.inbox.apply.sizing import BatchLimit
from relay.inbox.apply.transactions import OffsetsMoved, Transactions, Undecided
from relay.inbox.batch import FetchedBatch, Written
from relay.inbox.consumer.offsets import Offsets, SinkPosition
from relay.inbox.handlers import hangs
from relay.inbox.handlers.base import Handler
from relay.kafka.cluster import Cluster, Partition, TopicInfo
from relay.kafka.subscriptions import describe_matching
from relay.postgres.connection import Connection
from relay.postgres.link import CheckedLink

log = structlog.get_logger()

# How long a check of the topics' ids stays valid. A client takes longer to follow a topic that is created again.
_TOPIC_ID_MAX_AGE = 0.25
_IDLE_TOPIC_ID_MAX_AGE = 2.0


class TopicReplaced(Exception):
    """The topic of this name is not the one that the sink's offsets belong to."""


class TopicsGone(Exception):
    """Topics that matched a pattern are deleted or forbidden. Nothing was written."""

    def __init__(self, topics: Collection[str]) -> None:
        self.topics = topics


class Writer:
    """One worker's connection, and the jobs that use it. Methods run on the writer's thread, unless they say
    otherwise.
    """

    def __init__(
        self, settings: Settings, sink: str, handler: Handler | None, cluster: Cluster, batch_time: float
    ) -> None:
        self._settings, self._name, self._cluster = settings, sink, cluster
        self._sink = settings.sinks[sink]
        self._link = CheckedLink(settings.database, self._prepare)
        self._conn: Connection | None = None  # for other threads, which must not connect
        self._batch_time = batch_time
        self._transactions = Transactions(settings, sink, handler, cluster)
        self.reader = self._transactions.reader
        self.offsets = Offsets(settings, sink, cluster)
        self.end_early = Event()  # set from another thread: the batch is to commit after the current event
        self._limit = BatchLimit(self._sink, batch_time)
        self.overlap = Overlap(self._sink, self._limit)
        self._topics_checked = 0.0

    def connect(self) -> Connection:
        """Raises ConfigError if the sink cannot work on this database."""
        return self._link.open()

    def before_joining(self, topics_at_start: dict[str, TopicInfo] | None) -> None:
        """Raises ConfigError or Refusal if the sink must not join its group."""

        def first_topics() -> dict[str, TopicInfo]:
            if topics_at_start is None:
                return describe_matching(self._cluster, self._sink.topics)
            return topics_at_start

        self.offsets.before_joining(self.connect(), first_topics)

    def _prepare(self, conn: Connection) -> Connection:
        self._transactions.prepare(conn)
        attempts = self._transactions.applier.attempts
        attempts.inbox.on_send = self.overlap.statement_sent
        self.overlap.use(attempts.prepackers())
        conn.deadline, self._conn = self._sink.handler_timeout, conn
        return conn

    def close(self) -> None:
        self._link.close()

    def abandon(self) -> None:
        """Stops the current batch from committing, and cancels its statement. Called from another thread."""
        self._transactions.abandoned = True
        if self._conn and not self._conn.closed:
            with suppress(psycopg.Error):
                self._conn.cancel_safe(timeout=1)

    def last_progress(self) -> float:
        """When the latest attempt began, or now if a hang would be interrupted anyway. Called from another thread."""
        if self._conn and hangs.can_interrupt(self._conn):
            return time.monotonic()
        return self._transactions.applier.attempts.began

    def interrupt_hung_handler(self) -> Exception | None:
        """Interrupts a handler that has hung, and returns its error. Called from another thread.

        After an error the writer's thread is lost, and the caller must start another.
        """
        hang = self._conn and hangs.interrupt_if_hung(self._conn, self._sink.handler_timeout)
        if not hang:
            return None
        self._link, self._conn = CheckedLink(self._settings.database, self._prepare), None
        error = Unavailable(hang.description)
        self._transactions.applier.blame_hang(AttemptFailure(error, hang.culprit, hang.description))
        names = names_of(hang.culprit) if hang.culprit else {}
        log.error("handler_hung", sink=self._name, **names, error=hang.description)
        return error

    def position(
        self, partitions: Collection[Partition], out_of_range: Collection[Partition]
    ) -> dict[Partition, SinkPosition]:
        """Decides and stores where each of these partitions starts."""
        self._transactions.look_for_crashes(self.connect())
        while True:
            try:
                return self.offsets.position(self.connect(), partitions, out_of_range)
            except SchemaNeeded as schema:  # for an event that is set aside
                schema.fetch()

    def write(self, batch: FetchedBatch) -> Written:
        """Commits as much of the batch as fits in one transaction."""
        conn, most = self.connect(), self._limit.fitting(batch.events)
        self._check_topics(batch.starts, _TOPIC_ID_MAX_AGE)
        try:
            outcome = self._transactions.write(conn, batch, most, self._timer())
        except (OffsetsMoved, Undecided):
            raise
        except Exception:
            self._limit.failed(most)
            raise
        self._limit.committed(outcome)
        return Written(batch.offsets_after(outcome.count), batch.events[outcome.count :], outcome.applied)

    def retry_holds(self, positions: dict[Partition, SinkPosition]) -> BatchOutcome | None:
        """Retries the holds that are due, and returns None if none was.

        It also checks the stored offsets and the topics' ids, so that an idle sink notices a restore or a new
        topic.
        """
        conn = self.connect()
        outcome = self._transactions.retry(conn, self._limit.begin_retries(), self._timer())
        self._limit.retries_committed(outcome)
        if outcome and outcome.applied:
            observe_ages(self._name, outcome.applied, time.time())
        stored = self.offsets.stored(conn)
        if any(p not in stored or stored[p][:2] != position[:2] for p, position in positions.items()):
            raise OffsetsMoved
        self._check_topics(positions, _IDLE_TOPIC_ID_MAX_AGE)
        return outcome

    def _timer(self) -> Callable[[], bool]:
        deadline = time.monotonic() + self._batch_time
        return lambda: time.monotonic() > deadline or self.end_early.is_set()

    def _check_topics(self, positions: dict[Partition, SinkPosition], max_age: float) -> None:
        """Raises TopicReplaced if a topic was created again: reading it at the old offsets would skip records."""
        started = time.monotonic()
        if started - self._topics_checked < max_age:
            return
        topics = self._cluster.describe([*names_in(self._sink.topics), *(topic for topic, _ in positions)])
        if gone := {name for name, info in topics.items() if self.offsets.has_gone(name, info)}:
            raise TopicsGone(gone)
        self.offsets.awaited_topics |= {name for name, info in topics.items() if info.missing}
        for (topic, _), position in positions.items():
            if topics[topic].error and not topics[topic].missing:
                raise KafkaUnavailable(f"Kafka: {topics[topic].error}")
            if topics[topic].id != position.topic_id:
                raise TopicReplaced(topic)
        self._topics_checked = started
