"""Waits until a sink has caught up with its topics.

Under traffic a sink is never exactly at the end. So a lap notes the end offsets, and lasts until every event below
them has taken effect. After a long lap much has come in meanwhile, so laps are repeated until one is short.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import psycopg
from psycopg.types.json import Jsonb

from relay.errors import RelayError, Unavailable
from relay.errors.text import describe
from relay.inbox.apply.holds import count_holds
from relay.inbox.apply.table import sink_queries
from relay.inbox.consumer.retired import retired_sinks
from relay.kafka.cluster import Cluster, Partition
from relay.ops.database import RelayDatabase
from relay.ops.offsets import PartitionOffsets, SinkOffsets, by_topic
from relay.postgres.queries import Queries

_POLL = 0.5
_NOTE_INTERVAL = 5.0
# How long a due retry of a parked event is waited for. It counts anew whenever one succeeds.
_RETRY_PATIENCE = 5.0


@dataclass
class Progress:
    """How far a sink is from the ends of a lap. The fields are keys of `relay wait --json`."""

    unread: int = 0  # offsets
    unapplied: int = 0  # events that were read, and are parked, held, waiting or queued
    waiting_for: str | None = None
    problems: list[str] = field(default_factory=list)  # what waiting cannot fix

    @property
    def caught_up(self) -> bool:
        return not (self.waiting_for or self.problems)


class CatchUp:
    """Watches one sink's stored offsets and holds. It changes nothing."""

    def __init__(self, db: RelayDatabase, cluster: Cluster, sink: str) -> None:
        self._db, self._cluster, self._sink = db, cluster, sink
        self._ends: dict[Partition, int] | None = None
        self._topic_ids: dict[str, str] = {}
        self._lap_began = 0.0
        self._parked, self._retries_until = 0, 0.0

    def wait(self, timeout: float, max_age: float, note: Callable[[str], None]) -> Progress:
        """Returns when the sink has caught up, has a problem, or the time is over. It waits out servers' outages."""
        deadline, next_note = time.monotonic() + timeout, time.monotonic() + 1
        while True:
            first_look = self._ends is None
            try:
                progress = self._look(deadline)
            except (Unavailable, psycopg.OperationalError) as error:
                self._db.close()
                progress = Progress(waiting_for=f"an answer ({describe(error)})")
            if progress.caught_up and not first_look and time.monotonic() - self._lap_began > max_age:
                self._ends = None
                continue
            if progress.problems or progress.caught_up or time.monotonic() >= deadline:
                return progress
            if time.monotonic() >= next_note:
                next_note = time.monotonic() + _NOTE_INTERVAL
                note(f"Waiting for {progress.waiting_for}.")
            time.sleep(_POLL)

    def _look(self, deadline: float) -> Progress:
        db, sink = self._db, self._sink
        if sink in retired_sinks(db.conn, db.settings):
            raise RelayError(f"Sink {sink} was retired.")
        offsets = SinkOffsets(db.conn, db.settings, self._cluster, sink)
        if not (entries := offsets.entries()):
            raise RelayError(
                f"Sink {sink} has no offsets and no topics.", fix="Check its name, or give its settings."
            )
        parts, problems = offsets.read_partitions(offsets.topics())
        if not (parts or problems):
            problems.append(f"no topic matches {', '.join(entries)}")
        ends = self._ends_of_lap(parts)
        behind = {
            p.key: unread for p in parts if p.key in ends and (unread := _unread(p, ends[p.key])) is not None
        }
        # After the offsets: an event that they have passed is either applied or set aside by now.
        with db.bounded() as conn:
            query = Queries("ops/catch_up", schema=db.schema)["set_aside"]
            unapplied = conn.value(query, sink=sink, ends=Jsonb(by_topic(ends)))
            holds = count_holds(conn, sink_queries(db.settings, sink))

        for part in parts:
            where = f"partition {part.partition} of {part.topic}"
            if part.gap:
                problems.append(f"{where} is stopped: {part.gap}")
            if part.skipped:
                problems.append(f"{part.skipped:,} record(s) were skipped in {where}")
        if holds.parked < self._parked or not self._parked:
            self._retries_until = min(time.monotonic() + _RETRY_PATIENCE, deadline)
        self._parked = holds.parked
        if holds.parked and not (holds.due and time.monotonic() < self._retries_until):
            command = db.command("parked", "list", "--sink", sink)
            problems.append(f"{holds.parked:,} parked event(s) hold {holds.held:,} more. See: {command}")
        progress = Progress(sum(behind.values()), unapplied, problems=problems)
        if progress.unread:
            progress.waiting_for = f"{progress.unread:,} record(s) to be read"
        elif behind:
            progress.waiting_for = f"the sink to start on {len(behind):,} partition(s)"
        elif holds.parked:
            progress.waiting_for = f"{holds.parked:,} parked event(s) to be retried"
        elif unapplied:
            progress.waiting_for = f"{unapplied:,} queued, waiting or held event(s) to take effect"
        return progress

    def _ends_of_lap(self, parts: list[PartitionOffsets]) -> dict[Partition, int]:
        """The ends include open transactions, which hide the committed records that follow them."""
        ids = {part.topic: part.topic_id for part in parts}
        if self._ends is None or any(self._topic_ids.get(topic, id) != id for topic, id in ids.items()):
            self._ends = self._cluster.end_offsets([part.key for part in parts], committed=False)
            self._topic_ids, self._lap_began = ids, time.monotonic()
        return self._ends


def _unread(part: PartitionOffsets, end: int) -> int | None:
    """The offsets that are left below `end`, or None if the sink has passed it and no reset will take it back."""
    if part.stored is not None and part.stored == part.next and part.stored >= end:
        return None
    return max(end - max(part.next or 0, part.earliest), 0)
