"""A sink's work in the database. It runs on its own thread, so the consumer keeps polling whatever happens here."""

import time
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import accumulate
from operator import attrgetter
from threading import Event

import psycopg
import structlog

from relay import metrics
from relay.arrays import integers, texts
from relay.config import Settings
from relay.database import Connection, Link, opening
from relay.errors import ConfigError, KafkaUnavailable, Unavailable, describe
from relay.inbox.apply import Applier, Outcome, StartAgain
from relay.inbox.handlers import Handler
from relay.inbox.holds import Holds
from relay.inbox.offsets import Offsets, Position
from relay.inbox.records import Reader, Received
from relay.inbox.setup import open_inbox
from relay.inbox.table import sink_queries
from relay.kafka import Cluster, Partition

log = structlog.get_logger()

_LOGGED_EVENTS = 5
# A client needs longer than this to follow a topic that was deleted and created again.
_TOPIC_ID_TRUST = 0.25
_IDLE_TOPIC_ID_TRUST = 2.0


class OffsetsMoved(Exception):
    """The database is not where the sink left it: another member wrote, a commit was in doubt, or it was restored."""


class TopicReplaced(Exception):
    pass


@dataclass
class Batch:
    events: list[Received]
    starts: dict[Partition, Position]  # what the database should hold now
    ends: dict[Partition, int]  # past the last event, and past any transaction marker after it


@dataclass
class Written:
    offsets: dict[Partition, int]
    left: list[Received]
    applied: list[Received]
    committed_at: float = field(default_factory=time.time)


class Writer:
    def __init__(
        self, settings: Settings, sink: str, handler: Handler | None, cluster: Cluster, batch_time: float
    ) -> None:
        self._settings, self._name, self._handler, self._cluster = settings, sink, handler, cluster
        self._sink = settings.sinks[sink]
        self._link = Link(settings.database)
        self._batch_time = batch_time
        timeout = self._sink.handler_timeout
        self._begin = opening(timeout, lock=min(timeout / 2, 5))
        self.reader = Reader(self._sink)
        self.offsets = Offsets(settings, sink, cluster)
        self.sent = Event()  # the database has the batch, and the interpreter is free
        self.hurry = Event()  # ends the batch after the event in hand
        # A batch handler cannot be interrupted, so batches start small and grow while they stay in time.
        self._most_events = 1 if self._sink.python_batch else self._sink.batch_size
        self._fewer_retries: int | None = None  # its own limit, so that a failing retry slows no batch
        self._topics_checked = 0.0
        self._abandoned = False

    def connect(self) -> Connection:
        if not self._link.is_open:
            self._link.close()
            try:
                self._open(self._link.conn)
            except BaseException:
                self._link.close()
                raise
        return self._link.conn

    def _open(self, conn: Connection) -> None:
        self._queries = sink_queries(self._settings, self._name, open_inbox(conn, self._settings))
        self._applier = Applier(self._sink, self._queries, self.reader, self._handler)
        self._applier.inbox.on_send = self.sent.set
        self._holds = Holds(self._queries, self.reader, self._settings.retry)
        with conn.atomic(self._begin):
            try:
                self._applier.inbox.insert(conn, [])
                conn.run(self._queries["advance_offsets"], **_columns({}), offsets="{}")
            except psycopg.ProgrammingError as error:
                raise ConfigError(
                    f"Sink {self._name}: {describe(error)}. `relay doctor` prints the fix."
                ) from None
            if self._handler:
                self._handler.check(conn)
            elif self._sink.model_fields_set <= {"topics"} and conn.value(self._queries["had_handler"]):
                raise ConfigError(
                    f"Sink {self._name} has run with a handler, which would never get the events stored now. "
                    "Start it with the settings that name the handler. To store its events from now on, "
                    f'set sinks.{self._name}.format = "json".'
                )
        conn.deadline = self._sink.handler_timeout

    def close(self) -> None:
        self._link.close()

    def abandon(self) -> None:
        """From another thread: the batch in hand is not to be committed, and the server can stop working on it."""
        self._abandoned = True
        if self._link.is_open:
            with suppress(psycopg.Error):
                self._link.conn.cancel_safe(timeout=1)

    def position(
        self, partitions: Collection[Partition], doubted: Collection[Partition]
    ) -> dict[Partition, Position]:
        return self.offsets.position(self.connect(), partitions, doubted)

    def expect(self, events: list[Received]) -> None:
        """From the thread that fetches, which has time while the database writes the batch before these."""
        if len(events) == self._most_events and not self._sink.event_types:
            self._applier.expect(_within(events, self._sink.batch_bytes))

    def write(self, batch: Batch) -> Written:
        """One transaction: the dedup records, the effects, the parked events and the offsets."""
        conn, events = self.connect(), _within(batch.events[: self._most_events], self._sink.batch_bytes)
        self._check_topics(batch.starts, _TOPIC_ID_TRUST)
        out_of_time = self._timer()
        while True:
            with suppress(StartAgain), conn.atomic(self._begin):
                any_aside = self._lock_offsets(conn, batch.starts)
                known, holds = self._holds.lock(conn, events) if any_aside else (set(), set())
                with self._fewer_after_failure(len(events)):
                    outcome = self._applier.apply(conn, events, known, set(holds), out_of_time)
                parked = self._holds.set_aside(conn, outcome.aside, holds) if outcome.aside else []
                if self._abandoned:
                    raise Unavailable("the sink is stopping")
                committing = time.monotonic()
                left = batch.events[outcome.count :]
                offsets = batch.ends | {
                    (event.topic, event.partition): event.offset for event in reversed(left)
                }
                conn.run(
                    self._queries["advance_offsets"], **_columns(offsets), offsets=integers(offsets.values())
                )
                break
        metrics.COMMIT_TIME.observe(self._name, [time.monotonic() - committing])
        self._report(outcome, parked)
        return Written(offsets, left, outcome.applied)

    def look_after(self, positions: dict[Partition, Position]) -> bool:
        """Retries the holds that are due, and notices a restore. Returns whether any hold was due."""
        conn, out_of_time = self.connect(), self._timer()
        most = self._fewer_retries or self._most_events
        self._fewer_retries = max(most // 4, 1)  # stays only if this try fails
        while True:
            with suppress(StartAgain), conn.atomic(self._begin):
                retried = self._holds.retry(conn, self._applier, most, self._sink.batch_bytes, out_of_time)
                break
        self._fewer_retries = None
        if retried:
            self._report(*retried)
            self.observe_ages(retried[0].applied, time.time())
        stored = self.offsets.stored(conn)
        if any(p not in stored or stored[p][:2] != position[:2] for p, position in positions.items()):
            raise OffsetsMoved
        self._check_topics(positions, _IDLE_TOPIC_ID_TRUST)
        return retried is not None

    def observe_ages(self, applied: list[Received], now: float) -> None:
        """From either thread."""
        times = [at.timestamp() if (at := e.occurred_at) else e.timestamp / 1000 for e in applied]
        metrics.END_TO_END.observe(self._name, [now - at if at < now else 0.0 for at in times])

    @contextmanager
    def _fewer_after_failure(self, tried: int) -> Iterator[None]:
        """A batch's size can be the cause of a timeout or a deadlock, and the same batch would fail for ever."""
        try:
            yield
        except StartAgain:
            raise
        except Exception:
            self._most_events = max(tried // 4, 1)
            raise

    def _timer(self) -> Callable[[], bool]:
        deadline = time.monotonic() + self._batch_time
        return lambda: time.monotonic() > deadline or self.hurry.is_set()

    def _lock_offsets(self, conn: Connection, starts: dict[Partition, Position]) -> bool:
        """Returns whether the sink has any event set aside. Parking moves an offset, so this cannot be stale."""
        rows = conn.run(self._queries["lock_offsets"], **_columns(starts)).fetchall()
        if {row[:2]: row[2:4] for row in rows} != {
            partition: start[:2] for partition, start in starts.items()
        }:
            raise OffsetsMoved
        return bool(rows[0][4])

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

    def _report(self, outcome: Outcome, parked: list[Received]) -> None:
        name = self._name
        if not outcome.count:
            return
        fitting = int(outcome.count * self._batch_time / 2 / max(outcome.seconds, 1e-6))
        ceiling = min(self._most_events * 4, self._sink.batch_size)
        self._most_events = max(
            min(fitting if outcome.seconds > self._batch_time / 4 else ceiling, ceiling), 1
        )
        metrics.APPLIED.labels(name).inc(len(outcome.applied))
        metrics.DUPLICATES.labels(name).inc(outcome.duplicates)
        metrics.FILTERED.labels(name).inc(outcome.filtered)
        metrics.STALE.labels(name).inc(outcome.stale)
        metrics.REGRESSIONS.labels(name).inc(len(outcome.regressions))
        metrics.ERRORS.labels("bad_event").inc(len(parked))
        metrics.HANDLER_TIME.observe(name, [outcome.seconds])
        for event in parked[:_LOGGED_EVENTS]:
            log.warning("parked", sink=name, **_names(event), error=event.problem, in_batch=len(parked))
        for event, highest in outcome.regressions[:_LOGGED_EVENTS]:
            log.warning("regression", sink=name, **_names(event), sequence=event.sequence, applied=highest)


def _within(events: list[Received], most_bytes: int) -> list[Received]:
    """Up to the first event that reaches the limit."""
    return events[: bisect_left(list(accumulate(map(attrgetter("size"), events))), most_bytes) + 1]


def _names(event: Received) -> dict[str, object]:
    aggregate = event.aggregate_id and event.aggregate_id[:200]
    return {"topic": event.topic, "aggregate_id": aggregate, "event_id": event.id[:200]}


def _columns(partitions: Mapping[Partition, object]) -> dict[str, object]:
    return {
        "topics": texts([topic for topic, _ in partitions]),
        "partitions": integers(n for _, n in partitions),
    }
