"""The loops that measure a sink: its gauges, its lag and its holds."""

import time

from relay.config import Settings
from relay.inbox.apply.holds import count_holds
from relay.inbox.apply.table import sink_queries
from relay.inbox.consumer.member import Assignment, Member
from relay.inbox.consumer.offsets import Offsets
from relay.inbox.sink import Sink
from relay.kafka.cluster import Cluster, Partition
from relay.postgres.connection import Link
from relay.runtime import metrics

_LAG_INTERVAL = 2.0
_HOLDS_INTERVAL = 5.0
_STALL = 30.0
_PARTITION_STALL = 300.0
_JOIN_STALL = 360.0


class WorkerGauges:
    """Sets the gauges that come from the workers' memory. It needs neither server, so it works in an outage."""

    def __init__(self, sink: str, workers: list[Sink]) -> None:
        self.name = f"sink-{sink}-gauges"
        self._sink, self._workers = sink, workers
        self._last = time.monotonic()

    def step(self) -> float:
        assignments = [
            a for w in self._workers if (member := w.member) for a in list(member.assignments.values())
        ]
        now, before = time.monotonic(), self._last
        self._last = now
        if not assignments:
            metrics.UNASSIGNED.labels(self._sink).inc(now - before)
        oldest = [event.timestamp / 1000 for worker in self._workers if (event := worker.oldest_event())]
        age = max((time.time() - at for at in oldest if at > 0), default=0)
        metrics.RECORD_AGE.labels(self._sink).set(max(age, 0))
        metrics.ASSIGNED.labels(self._sink).set(len(assignments))
        metrics.GAPS.labels(self._sink).set(sum(bool(assignment.gap) for assignment in assignments))
        return 0.25

    def recover(self) -> None:
        pass

    close = recover


class LagMonitor:
    """Measures each partition's lag, and finds stalled consumers.

    It asks the brokers for the end offsets, because the client does not update its own while it is paused.
    """

    def __init__(self, sink: str, workers: list[Sink], cluster: Cluster) -> None:
        self.name = f"sink-{sink}-lag"
        self._sink, self._workers, self._cluster = sink, workers, cluster
        self._reported: set[Partition] = set()
        self._behind: dict[tuple[Assignment, int], float] = {}  # when it was first seen behind at that offset
        self._reachable_since = time.monotonic()

    def step(self) -> float:
        members = [(worker, member) for worker in self._workers if (member := worker.member)]
        ours = {p: a for _, member in members for p, a in member.assignments.copy().items() if a.position}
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
        """Marks each worker whose consumer has delivered nothing for too long although records were waiting."""
        now, before, self._behind = time.monotonic(), self._behind, {}
        for worker, member in members:
            behind = {
                (assignment, assignment.fetched): before.get((assignment, assignment.fetched), now)
                for partition, assignment in member.assignments.copy().items()
                if assignment.position
                and not (member.paused or assignment.awaited_schema)
                and ends.get(partition, 0) > assignment.fetched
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


class HoldMonitor:
    """Sets the gauges of parked, held, waiting, queued and skipped events, from the database."""

    def __init__(self, settings: Settings, sink: str, workers: list[Sink], offsets: Offsets) -> None:
        self.name = f"sink-{sink}-holds"
        self._offsets = offsets
        self._sink, self._workers = sink, workers
        self._link, self._queries = Link(settings.database), sink_queries(settings, sink)

    def step(self) -> float:
        if not any(worker.member for worker in self._workers):
            return 0.2  # no worker has connected yet, and they report why
        holds = count_holds(self._link.conn, self._queries)
        metrics.set_holds("sink", self._sink, holds.parked, holds.held, holds.oldest_age)
        metrics.SINK_WAITING.labels(self._sink).set(holds.waiting)
        metrics.QUEUED_CALLS.labels(self._sink).set(holds.queued)
        metrics.QUEUED_CALL_AGE.labels(self._sink).set(holds.queued_age)
        self._offsets.measure_jumps(self._link.conn)  # another member may have honoured one
        return _HOLDS_INTERVAL

    def recover(self) -> None:
        self._link.close()

    close = recover
