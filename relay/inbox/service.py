"""A sink as a whole: its handler, its workers, and the loops that measure them."""

import time
from threading import Event

from relay.config import Settings
from relay.errors import ConfigError
from relay.formats import load_format
from relay.inbox.apply.holds import count_holds
from relay.inbox.apply.table import sink_queries
from relay.inbox.consumer.member import Member, Reading
from relay.inbox.consumer.offsets import Offsets, is_reset
from relay.inbox.consumer.protocols import group_properties
from relay.inbox.handlers.code import Handler, PythonHandler, SqlHandler
from relay.inbox.handlers.upsert import UpsertHandler
from relay.inbox.sink import Sink
from relay.kafka.cluster import Cluster, Partition, partitions_of
from relay.postgres.connection import Link
from relay.postgres.migrations import schema_of
from relay.runtime import metrics
from relay.runtime.loop import Loop

_LAG_INTERVAL = 2.0
_HOLDS_INTERVAL = 5.0
_STALL = 30.0
_PARTITION_STALL = 300.0
_JOIN_STALL = 360.0
# How long a drain that has nothing else to do gives waiting aggregates: two retries each.
_DRAIN_PATIENCE = 10.0


def build_handler(settings: Settings, sink: str) -> Handler | None:
    own, prefix = settings.sinks[sink], f"sinks.{sink}"
    wire_format = load_format(own.format)
    if own.python:
        return PythonHandler.load(own.python, f"{prefix}.python", settings.directory, takes_batch=False)
    if own.python_batch:
        return PythonHandler.load(
            own.python_batch, f"{prefix}.python_batch", settings.directory, takes_batch=True
        )
    if own.sql:
        return SqlHandler(own.sql, f"{prefix}.sql", as_bytes=not wire_format.is_json)
    if own.upsert:
        return UpsertHandler(own.upsert, f"{prefix}.upsert", schema_of(settings.database), wire_format)
    return None


class _Gauges:
    """Needs neither server, so these keep moving in an outage."""

    def __init__(self, sink: str, workers: list[Sink]) -> None:
        self.name = f"sink-{sink}-gauges"
        self._sink, self._workers = sink, workers
        self._last = time.monotonic()

    def step(self) -> float:
        readings = [r for w in self._workers if (member := w.member) for r in list(member.readings.values())]
        now, before = time.monotonic(), self._last
        self._last = now
        if not readings:
            metrics.UNASSIGNED.labels(self._sink).inc(now - before)
        oldest = [event.timestamp / 1000 for worker in self._workers if (event := worker.oldest_event())]
        age = max((time.time() - at for at in oldest if at > 0), default=0)
        metrics.RECORD_AGE.labels(self._sink).set(max(age, 0))
        metrics.ASSIGNED.labels(self._sink).set(len(readings))
        metrics.GAPS.labels(self._sink).set(sum(bool(reading.gap) for reading in readings))
        return 0.25

    def recover(self) -> None:
        pass

    close = recover


class _LagWatch:
    """Asks the brokers for the ends, because the client's own idea of them freezes while it is paused."""

    def __init__(self, sink: str, workers: list[Sink], cluster: Cluster) -> None:
        self.name = f"sink-{sink}-lag"
        self._sink, self._workers, self._cluster = sink, workers, cluster
        self._reported: set[Partition] = set()
        self._behind: dict[tuple[Reading, int], float] = {}  # since when it has been behind, at that offset
        self._reachable_since = time.monotonic()

    def step(self) -> float:
        members = [(worker, member) for worker in self._workers if (member := worker.member)]
        ours = {p: r for _, member in members for p, r in member.readings.copy().items() if r.position}
        for topic, number in self._reported - ours.keys():
            metrics.LAG.remove(self._sink, topic, str(number))
        self._reported &= ours.keys()
        topics = self._cluster.describe(topic for topic, _ in ours)
        led = [(t, n) for t, n in ours if n < topics[t].partitions and n not in topics[t].leaderless]
        ends = self._cluster.end_offsets(led)
        for (topic, number), end in ends.items():
            if position := ours[topic, number].position:
                metrics.LAG.labels(self._sink, topic, str(number)).set(max(end - position.offset, 0))
                self._reported.add((topic, number))
        self._find_stalls(members, ends)
        return _LAG_INTERVAL

    def _find_stalls(self, members: list[tuple[Sink, Member]], ends: dict[Partition, int]) -> None:
        """A quiet client is stalled only from when it had something to read."""
        now, before, self._behind = time.monotonic(), self._behind, {}
        for worker, member in members:
            behind = {
                (reading, reading.fetched): before.get((reading, reading.fetched), now)
                for partition, reading in member.readings.copy().items()
                if reading.position and not member.paused and ends.get(partition, 0) > reading.fetched
            }
            self._behind |= behind
            waited = now - min(behind.values(), default=now)
            quiet = now - max(member.last_progress, self._reachable_since)
            never_joined = not member.has_joined and quiet > _JOIN_STALL
            if min(waited, quiet) > _STALL or waited > _PARTITION_STALL or never_joined:
                worker.stalled = True

    def recover(self) -> None:
        self._reachable_since, self._behind = time.monotonic(), {}

    close = recover


class _HoldWatch:
    def __init__(self, settings: Settings, sink: str, workers: list[Sink], offsets: Offsets) -> None:
        self.name = f"sink-{sink}-holds"
        self._offsets = offsets
        self._sink, self._workers = sink, workers
        self._link, self._queries = Link(settings.database), sink_queries(settings, sink)

    def step(self) -> float:
        if not any(worker.member for worker in self._workers):
            return 0.2  # a worker says what is wrong with the database
        holds = count_holds(self._link.conn, self._queries)
        metrics.set_holds("sink", self._sink, holds.parked, holds.held, holds.oldest_age)
        metrics.SINK_WAITING.labels(self._sink).set(holds.waiting)
        self._offsets.measure_jumps(self._link.conn)  # another member may have honoured one
        return _HOLDS_INTERVAL

    def recover(self) -> None:
        self._link.close()

    close = recover


class SinkService:
    linger = 0.0

    def __init__(
        self, settings: Settings, sink: str, cluster: Cluster, handler: Handler | None = None
    ) -> None:
        """`handler` takes the place of the one in the settings."""
        own = settings.sinks[sink]
        if not own.topics:
            raise ConfigError(f"Sink {sink} has no topics. Give --topic, or set sinks.{sink}.topics.")
        group_properties(settings, sink, 1)
        metrics.start_sink(sink)
        self.stopping = Event()
        self._settings, self._sink, self._cluster = settings, sink, cluster
        self._link = Link(settings.database)
        self._drain_deadline: float | None = None
        self._workers = [
            Sink(settings, sink, number, handler or build_handler(settings, sink), cluster)
            for number in range(1, own.workers + 1)
        ]
        self.loops: list[Loop] = [
            *self._workers,
            _Gauges(sink, self._workers),
            _LagWatch(sink, self._workers, cluster),
            _HoldWatch(settings, sink, self._workers, Offsets(settings, sink, cluster)),
        ]

    def leftovers(self) -> list[str] | None:
        """Goes by the stored offsets, so it also waits for partitions that other members read."""
        if not all(worker.member for worker in self._workers):
            return None
        if not self._link.is_open:
            self._link.close()
        settings, sink, cluster = self._settings, self._sink, self._cluster
        topics = cluster.describe(settings.sinks[sink].topics)
        notes = [f"sink {sink}: {info.error}" for info in topics.values() if info.error]
        ends = cluster.end_offsets(partitions_of(topics))
        stored = Offsets(settings, sink, cluster).stored(self._link.conn)
        for partition, end in ends.items():
            position = stored.get(partition)
            if position is None or position.topic_id != topics[partition[0]].id:
                return None
            if position.gap:
                notes.append(f"sink {sink}: partition {partition[1]} of {partition[0]}: {position.gap}")
            elif position.offset < end or (
                position.offset > end
                and position.offset > cluster.end_offsets([partition], committed=False)[partition]
            ):
                return None
        # A reset by Kafka's tools is stored before it is committed as ours, so look at the offsets again.
        group = cluster.group_offsets(settings.group_of(sink), ends)
        unheeded = any(
            committed.offset != stored[p].offset and is_reset(settings, sink, committed)
            for p, committed in group.items()
        )
        holds = count_holds(self._link.conn, sink_queries(settings, sink))
        if unheeded or holds.due or stored != Offsets(settings, sink, cluster).stored(self._link.conn):
            return None
        if holds.waiting:
            self._drain_deadline = self._drain_deadline or time.monotonic() + _DRAIN_PATIENCE
            if time.monotonic() < self._drain_deadline:
                return None
            notes.append(f"sink {sink}: {holds.waiting} aggregate(s) wait for something that is unavailable")
        if holds.parked:
            notes.append(f"sink {sink}: {holds.parked} parked and {holds.held} held event(s)")
        return notes
