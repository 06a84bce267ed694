"""Builds a sink: its handler, its workers, and the loops that measure them."""

import time
from contextlib import suppress
from threading import Event

from relay.config import Settings
from relay.config.patterns import patterns_in
from relay.errors import ConfigError, Unavailable
from relay.formats import load_format
from relay.inbox.apply.holds import count_holds
from relay.inbox.apply.table import sink_queries
from relay.inbox.consumer.offsets import Offsets, is_reset
from relay.inbox.consumer.protocols import group_properties
from relay.inbox.discovery import TopicDiscovery
from relay.inbox.handlers.base import Handler
from relay.inbox.handlers.python import PythonHandler
from relay.inbox.handlers.sql import SqlHandler
from relay.inbox.handlers.upsert import UpsertHandler
from relay.inbox.monitors import HoldMonitor, LagMonitor, WorkerGauges
from relay.inbox.outbound.dispatcher import Dispatcher
from relay.inbox.sink import Sink
from relay.kafka.cluster import Cluster, partitions_of
from relay.kafka.subscriptions import describe_matching
from relay.postgres.connection import Link
from relay.postgres.migrations import schema_of
from relay.runtime import metrics
from relay.runtime.loop import Loop

# How long an otherwise finished drain waits for aggregates in an outage: enough for two retries each.
_DRAIN_TIMEOUT = 10.0


def build_handler(settings: Settings, sink: str) -> Handler | None:
    """The handler that the settings name, or None for a sink that only stores its events, or calls out later."""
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
        return UpsertHandler(
            own.upsert,
            f"{prefix}.upsert",
            schema_of(settings.database),
            wire_format,
            key_is_aggregate=not own.aggregate_id,
        )
    return None


class SinkService:
    """All the loops of one sink, as the supervisor runs them."""

    linger = 0.0

    def __init__(
        self, settings: Settings, sink: str, cluster: Cluster, handler: Handler | None = None
    ) -> None:
        """`handler` takes the place of the one in the settings."""
        own = settings.sinks[sink]
        if not own.topics:
            raise ConfigError(f"Sink {sink} has no topics.", fix=f"Give --topic, or set sinks.{sink}.topics.")
        group_properties(settings, sink, 1)
        metrics.start_sink(sink)
        self.stopping = Event()
        self._settings, self._sink, self._cluster = settings, sink, cluster
        self._link = Link(settings.database)
        self._drain_deadline: float | None = None
        dispatchers = [Dispatcher(settings, sink, self.stopping)] if own.calls_out else []
        stored = dispatchers[0].wake if dispatchers else Event()
        at_start = None
        if patterns_in(own.topics) and own.start != "earliest":
            # Asked before the process says that it is ready, and without waiting for the database: a topic that is
            # created from then on must count as new.
            with suppress(Unavailable):
                at_start = describe_matching(cluster, own.topics)
        self._workers = [
            Sink(
                settings,
                sink,
                number,
                handler or build_handler(settings, sink),
                cluster,
                stored.set,
                at_start,
            )
            for number in range(1, own.workers + 1)
        ]
        self.loops: list[Loop] = [
            *self._workers,
            *dispatchers,
            WorkerGauges(sink, self._workers),
            LagMonitor(sink, self._workers, cluster),
            HoldMonitor(settings, sink, self._workers, Offsets(settings, sink, cluster)),
        ]
        if patterns_in(own.topics):
            self.loops.append(TopicDiscovery(settings, sink, self._workers, cluster))

    def leftovers(self) -> list[str] | None:
        """For `--drain`: None while work remains, and then a note for each thing that could not be done.

        It goes by the stored offsets, so it also waits for partitions that other members read.
        """
        if not all(worker.member for worker in self._workers):
            return None
        if not self._link.is_open:
            self._link.close()
        settings, sink, cluster = self._settings, self._sink, self._cluster
        read_before = [topic for topic, _ in Offsets(settings, sink, cluster).stored(self._link.conn)]
        topics = describe_matching(cluster, settings.sinks[sink].topics, read_before)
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
        reset_pending = any(
            committed.offset != stored[p].offset and is_reset(settings, sink, committed)
            for p, committed in group.items()
        )
        holds = count_holds(self._link.conn, sink_queries(settings, sink))
        if holds.due or not holds.waiting:
            self._drain_deadline = None
        if reset_pending or holds.due or stored != Offsets(settings, sink, cluster).stored(self._link.conn):
            return None
        if holds.waiting:
            self._drain_deadline = self._drain_deadline or time.monotonic() + _DRAIN_TIMEOUT
            if time.monotonic() < self._drain_deadline:
                return None
            notes.append(f"sink {sink}: {holds.waiting} aggregate(s) wait for something that is unavailable")
        if holds.parked:
            notes.append(f"sink {sink}: {holds.parked} parked and {holds.held} held event(s)")
        return notes
