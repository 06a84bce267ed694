"""Deletes rows that are past their retention, one small transaction at a time."""

import time
from datetime import datetime, timedelta
from typing import NamedTuple

from psycopg import sql

from relay.inbox.consumer.offsets import is_reset
from relay.kafka.cluster import Cluster, Partition, partitions_of
from relay.maintenance.database import KnownSink, LazyDatabase, OffsetRow
from relay.outbox.store import Store
from relay.outbox.store.deletes import count_own
from relay.outbox.store.history import History
from relay.outbox.store.partitions import Partitions
from relay.postgres.catalog import Table, require_table
from relay.postgres.connection import opening
from relay.postgres.queries import Queries, compose, fragment

# Half a megabyte: a few thousand rows at most.
PAGES = 64
KEYS_AT_ONCE = 1000

_LONGEST_RETENTION = 1000 * 365 * 86400
_FRESH_ENDS = 2.0
_STALE_ENDS = 30.0


class SinkBehind(Exception):
    """A sink has unread records, which could repeat any event id, so none of its dedup records may be deleted."""


class Extent(NamedTuple):
    """A table's pages, divided into ranges that are each pruned in one transaction."""

    ranges: range  # the first page of each
    identity: object  # changes when rows have moved between pages


class SweepResult(NamedTuple):
    """The rows deleted from one range of pages, and when to visit it again."""

    rows: int
    next_due: float | None  # seconds until another row of these pages is due


class Pruner:
    """Deletes a table's finished rows that are older than `retention`, a range of pages at a time."""

    def __init__(
        self,
        db: LazyDatabase,
        name: str,
        table: Table,
        retention: float,
        finished: sql.Composable,
        age: sql.Composable,
        **more: sql.Composable,
    ) -> None:
        self.name, self.retention, self._db = name, min(retention, _LONGEST_RETENTION), db
        parts = {
            "table": table.identifier,
            "table_name": sql.Literal(str(table)),
            "finished": finished,
            "age": age,
        }
        self._queries = Queries("maintenance/prune", schema=db.schema, **parts, **more)
        self._begin = opening(db.settings.database.timeout, lock=2, index_plans=True)

    def extent(self) -> Extent:
        with self._db.bounded() as conn:
            [(pages, partitions, identity)] = conn.run(self._queries["extent"])
        return Extent(range(0, pages, max(PAGES // partitions, 1)), identity)

    def sweep(self, first: int, pages: int, *, dry_run: bool = False) -> SweepResult:
        """Deletes the expired rows in a range of pages.

        Raises LockNotAvailable if another transaction has locked one, and SinkBehind if their sink has unread
        records.
        """
        conn = self._db.conn
        cutoff = self._now() - timedelta(seconds=self.retention)
        where = {"first": f"({first},0)", "end": f"({first + pages},0)", "cutoff": cutoff}
        with conn.atomic(self._begin):
            [(due, next_due)] = conn.run(self._queries["survey"], **where)
            return SweepResult(self._delete(where) if due and not dry_run else due, next_due)

    def _now(self) -> datetime:
        now: datetime = self._db.conn.value(self._db.queries["now"])
        return now

    def _delete(self, where: dict[str, object]) -> int:
        return self._db.conn.run(self._queries["delete"], **where).rowcount


class OutboxPruner(Pruner):
    """Deletes an outbox's published rows, and counts them so that they are not reported as foreign deletes.

    If the outbox can drop whole partitions instead, the table counts as one range of pages.
    """

    def __init__(self, db: LazyDatabase, outbox: Store, retention: float) -> None:
        self._outbox, self._partitions = outbox.name, Partitions.of(outbox)
        super().__init__(
            db, f"outbox {outbox.name}", outbox.mapping.table, retention, *History(outbox).expiry()
        )

    def extent(self) -> Extent:
        return Extent(range(1), "partitions") if self._partitions else super().extent()

    def sweep(self, first: int, pages: int, *, dry_run: bool = False) -> SweepResult:
        if self._partitions is None:
            return super().sweep(first, pages, dry_run=dry_run)
        cutoff = self._now() - timedelta(seconds=self.retention)
        return SweepResult(self._partitions.drop_expired(cutoff, dry_run=dry_run), 0)

    def _delete(self, where: dict[str, object]) -> int:
        rows = super()._delete(where)
        count_own(self._db.conn, self._db.settings, self._outbox, rows)
        return rows


def saga_pruner(db: LazyDatabase, retention: float) -> Pruner:
    """A pruner of finished sagas. Their timelines are deleted by the foreign key, which needs no further right."""
    name = sql.Identifier(db.settings.database.schema_name, "saga_instance").as_string()
    table = require_table(db.conn, name, "sagas.retention", "Run `relay migrate`.")
    return Pruner(
        db, "sagas", table, retention, compose("o.finished_at IS NOT NULL"), compose("o.finished_at")
    )


class _EndOffsets(NamedTuple):
    """The end offsets of a sink's partitions, and when they were read."""

    offsets: dict[Partition, tuple[str, int]]  # the topic's id, and the end
    database_time: datetime
    read_at: float


class SinkPruner(Pruner):
    """Deletes a sink's old dedup records, as long as the sink is caught up.

    A busy sink is never exactly at the end. So this reads the end offsets, waits until the sink has passed them,
    and measures ages from the moment of that read.
    """

    def __init__(self, db: LazyDatabase, sink: str, retention: float, cluster: Cluster) -> None:
        name = sql.Literal(sink)
        finished, age = (
            fragment("maintenance/prune", "processed", sink=name),
            compose("o.received_at::timestamptz"),
        )
        super().__init__(db, f"sink {sink}", db.inbox, retention, finished, age, sink=name)
        self._sink, self._cluster = sink, cluster
        self._ends: _EndOffsets | None = None
        self._ends_last = _STALE_ENDS

    def _now(self) -> datetime:
        if self._ends is None or time.monotonic() - self._ends.read_at > self._ends_last:
            self._ends = self._read_ends()
        self._ends_last = _STALE_ENDS
        self._require_caught_up(self._known().offsets)
        self._ends_last = _FRESH_ENDS
        return self._ends.database_time

    def _known(self) -> KnownSink:
        if sink := self._db.sinks().get(self._sink):
            return sink
        raise SinkBehind("it was retired")

    def _read_ends(self) -> _EndOffsets:
        now, sink = super()._now(), self._known()
        topics = sink.describe_topics(self._cluster)
        if errors := [info.error for info in topics.values() if info.error and not info.missing]:
            raise SinkBehind(errors[0])
        ends = self._cluster.end_offsets(partitions_of(topics))
        for partition, committed in self._cluster.group_offsets(sink.group, ends).items():
            if is_reset(self._db.settings, self._sink, committed) and committed.offset < ends.get(
                partition, 0
            ):
                raise SinkBehind(f"its group was set back to offset {committed.offset} of {partition[0]}")
        return _EndOffsets({p: (topics[p[0]].id, end) for p, end in ends.items()}, now, time.monotonic())

    def _require_caught_up(self, stored: dict[Partition, OffsetRow]) -> None:
        assert self._ends
        for (topic, number), (topic_id, end) in self._ends.offsets.items():
            at = stored.get((topic, number))
            if at and at.gap:
                raise SinkBehind(f"partition {number} of {topic} is stopped: {at.gap}")
            if (unread := end - (at.offset if at and at.topic_id == topic_id else 0)) > 0:
                raise SinkBehind(f"it has not read {unread:,} record(s) in partition {number} of {topic}")

    def _delete(self, where: dict[str, object]) -> int:
        conn = self._db.conn
        # Checked again under the lock on the offsets, because a reset may have moved them back.
        rows = conn.run(self._queries["lock_offsets"])
        self._require_caught_up({(topic, number): OffsetRow(*rest) for topic, number, *rest in rows})
        return int(conn.value(self._queries["forget"], **where))


class IdempotencyKeyPruner:
    """Deletes expired idempotency keys. Each key has its own expiry time."""

    name = "idempotency keys"

    def __init__(self, db: LazyDatabase) -> None:
        self._db, self._queries = db, Queries("maintenance/prune", schema=db.schema)

    def allowed(self) -> bool:
        """Whether the role may delete keys. One that only runs a publisher or a sink need not have that right."""
        table = sql.Identifier(self._db.settings.database.schema_name, "idempotency_keys").as_string()
        return bool(self._db.conn.value(self._queries["may_expire_keys"], table=table))

    def count(self) -> int:
        with self._db.bounded() as conn:
            return int(conn.value(self._queries["expired_keys"]))

    def expire(self) -> int:
        with self._db.bounded() as conn:
            return conn.run(self._queries["expire_keys"], limit=KEYS_AT_ONCE).rowcount
