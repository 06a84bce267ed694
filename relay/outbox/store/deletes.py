"""Notices outbox rows that were deleted before they were sent, as an application written for Debezium does.

Such a row is never visible, so the only trace is in the table's statistics. They are compared with a checkpoint in
`outboxes`. A loss shows twice: as deletes that were not ours, and as inserts that were neither sent nor left
pending. Both must be there, so a job that deletes published rows is no loss, and neither is a rollback.
docs/tools.md gives the limits.
"""

import json
import time
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from psycopg import sql

from relay.config import Settings
from relay.outbox.store.base import Store
from relay.postgres import audit
from relay.postgres.connection import Connection
from relay.postgres.migrations import schema_of
from relay.postgres.queries import Queries, fragment

CLEAR = ("status", "--clear-deletes")

# A backend that is in use reports its statistics once a second.
_REPORTING_DELAY = 1.5
_LONGEST_DELAY = 60.0
# From this size on the backlog may be an estimate, which is taken to be right to this share.
_EXACT_BACKLOG = 500
_BACKLOG_ERROR = 0.05


class Counters(NamedTuple):
    """The statistics of one table or partition. All but `live` also count work that was rolled back."""

    inserted: int = 0
    updated: int = 0
    deleted: int = 0
    live: int = 0
    vacuums: int = 0  # and analyzes: each replaces `live` with an estimate


@dataclass(frozen=True)
class Sample:
    """The counters at one moment. The default is the moment when the table was created."""

    partitions: dict[str, list[int]] = field(default_factory=dict)  # Counters, by oid
    reads: dict[str, int] = field(default_factory=dict)  # by the oid of each lane index
    own_deletes: int = 0
    audit_rows: int = 0  # each discard writes one
    reset_at: float | None = None
    at: float = 0
    pending: int = 0
    # Of a checkpoint: inserts whose marks were not reported yet or, below zero, marks whose inserts were not.
    balance: int = 0
    balance_since: float = 0
    published: int | None = None  # the count of an outbox with a cursor

    def aged(self, now: float) -> "Sample":
        """A balance that outlasts every delay has another cause, such as an application's own updates."""
        return replace(self, balance=0) if now - self.balance_since > _LONGEST_DELAY else self

    @property
    def writes(self) -> dict[str, list[int]]:
        return {oid: counters[:3] for oid, counters in self.partitions.items() if any(counters[:3])}


class Span(NamedTuple):
    """What happened between two samples."""

    deleted: int  # less those that retention, baseline and discard account for
    unsent: int  # rows that were inserted, and were neither sent nor left pending
    sent: int
    own_unreported: int = 0  # deletes of ours that the statistics have yet to show
    hides_rollbacks: bool = False  # a vacuum has made them look like unsent rows

    @property
    def lost(self) -> int:
        """Rollbacks cannot always be told from unsent rows, so a few among many deletes prove nothing."""
        if 2 * self.unsent < self.deleted and self.unsent <= self.sent:
            return 0
        return max(min(self.deleted, self.unsent), 0)


def between(old: Sample, new: Sample, after_publish: str) -> Span:
    """An empty span if the two cannot be compared."""
    pairs = [(Counters(*old.partitions.get(oid, ())), Counters(*now)) for oid, now in new.partitions.items()]
    if any(now[n] < then[n] for then, now in pairs for n in range(3)):
        if any(0 < then.inserted <= now.inserted for then, now in pairs):
            return Span(0, 0, 0)
        # All were reset, by hand or by a crash, and so count from zero.
        return between(Sample(own_deletes=old.own_deletes, published=old.published), new, after_publish)
    if old.at and old.reset_at != new.reset_at:
        return Span(0, 0, 0)
    committed = updated = deleted = 0
    for then, now in pairs:
        change = Counters(*(after - before for before, after in zip(then, now, strict=True)))
        committed += change.inserted if change.vacuums else min(change.inserted, change.live + change.deleted)
        updated += change.updated
        deleted += change.deleted
    own = new.own_deletes - old.own_deletes
    own_unreported = max(own - deleted, 0)
    deleted -= own + max(new.audit_rows - old.audit_rows, 0)
    if old.partitions and (old.published is None) != (new.published is None):
        return Span(0, 0, 0)  # the outbox was switched to or from a cursor
    sent = updated if new.published is None else max(new.published - (old.published or 0), 0)
    if after_publish == "delete":
        # A publisher reads each row through the lane index before it deletes it, and reports both together.
        if (old.partitions and not old.reads) or any(new.reads.get(i, -1) < n for i, n in old.reads.items()):
            return Span(0, 0, 0)
        sent = sum(new.reads.values()) - sum(old.reads.values())
        deleted -= sent
    unsent = committed - sent - (new.pending - old.pending) + min(old.balance, sent)
    return Span(
        deleted, unsent, sent, own_unreported, any(then.vacuums != now.vacuums for then, now in pairs)
    )


class Deletes:
    """One outbox's count of rows that seem lost. A method may block for the statistics' reporting delay."""

    def __init__(self, outbox: Store) -> None:
        settings = outbox.settings
        self._conn, self._outbox, self._settings = outbox.conn, outbox, settings
        self._keeps_rows = outbox.keeps_published_rows
        audit_table = sql.Identifier(settings.database.schema_name, "audit").as_string()
        self._queries = Queries(
            "outbox/watch",
            schema=schema_of(settings.database),
            outbox=sql.Literal(outbox.name),
            audit=sql.Literal(audit_table),
            leaves=fragment("outbox/watch", "leaves", oid=sql.Literal(outbox.mapping.table.oid)),
        )
        self._previous: Sample | None = None

    def count(self) -> int:
        """What publishers have recorded, and what has happened since. Writes nothing."""
        recorded, stored = self._stored()
        return recorded + self._judge(Sample(**stored or {}), self._sample())[0]

    def record(self) -> int:
        """Like `count`, and moves the checkpoint if the table has been written to."""
        recorded, stored = self._stored()
        old, now, previous = Sample(**stored or {}), self._sample(), self._previous
        self._previous = now
        if now.writes == old.writes:
            return recorded
        if previous and previous.writes == old.writes:
            # Nothing was written up to the last look, so the reads until then sent nothing.
            old = replace(old.aged(previous.at), reads=previous.reads, reset_at=previous.reset_at)
        lost, new, span = self._judge(old, now)
        still_deleting = previous is None or self._between(previous, now).deleted > 0
        if span.lost and not lost and (still_deleting or new.pending >= _EXACT_BACKLOG):
            return recorded  # in doubt: wait for the rows to add up, or for the backlog to go
        with self._conn.atomic(self._outbox.begin):
            self._conn.run(
                self._queries["advance"],
                lost=lost,
                old=stored and json.dumps(stored),
                new=json.dumps(asdict(self._checkpoint(old, new, span, lost))),
            )
        return self._stored()[0]

    def clear(self) -> None:
        """Forgets what has been counted, and leaves an audit row."""
        rows, now = self.count(), self._with_pending(self._sample())
        with self._conn.atomic(self._outbox.begin):
            self._conn.run(self._queries["clear"], new=json.dumps(asdict(now)))
            database, name = self._settings.database, self._outbox.name
            audit.record(self._conn, database, "clear deletes", name, None, {"rows": rows})

    def _judge(self, old: Sample, first: Sample) -> tuple[int, Sample, Span]:
        """The rows that are lost beyond doubt, the sample that they were counted up to, and its span."""
        # Counting the backlog reads it, which under "delete" would pass for sending it. So there it comes last.
        counted = self._with_pending(first) if self._keeps_rows else first
        span = self._between(old, counted)
        if (span.lost if self._keeps_rows else span.deleted) <= 0:
            return 0, counted if self._keeps_rows else self._with_pending(first), span
        # Sends that are not reported yet look like unsent rows, about as many as are reported during the delay.
        time.sleep(_REPORTING_DELAY)
        second = self._with_pending(self._sample())
        later = self._between(old, second)
        estimated = sum(n for n in (old.pending, second.pending) if n >= _EXACT_BACKLOG)
        doubt = later.sent - span.sent + estimated * _BACKLOG_ERROR
        return later.lost if later.unsent > doubt else 0, second, later

    def _checkpoint(self, old: Sample, new: Sample, span: Span, lost: int) -> Sample:
        """Carries over what one backend has reported and another has yet to."""
        balance = span.unsent - lost if self._keeps_rows else 0
        if balance > 0 and span.hides_rollbacks:
            balance = 0
        since = old.balance_since if balance * old.balance > 0 else new.at
        own = new.own_deletes - span.own_unreported
        return replace(new, own_deletes=own, balance=balance, balance_since=since).aged(new.at)

    def _between(self, old: Sample, new: Sample) -> Span:
        return between(old, new, self._settings.outbox.after_publish)

    def _stored(self) -> tuple[int, dict[str, Any] | None]:
        [(recorded, checkpoint)] = self._conn.run(self._queries["stored"])
        return recorded, checkpoint

    def _sample(self) -> Sample:
        """Reads come first: a checkpoint must not have a batch's reads without its deletes."""
        reads: dict[str, int] = dict(self._conn.run(self._queries["reads"]))
        partitions: dict[str, list[int]] = dict(self._conn.run(self._queries["partitions"]))
        [ledger] = self._conn.run(self._queries["ledger"])
        return Sample(partitions, reads, *ledger)

    def _with_pending(self, sample: Sample) -> Sample:
        with self._conn.atomic(self._outbox.begin):
            pending = self._conn.value(self._outbox.queries["backlog"])
            return replace(sample, pending=pending, published=self._outbox.published_count())


def count_own(conn: Connection, settings: Settings, outbox: str, rows: int) -> None:
    """Call it last in the transaction that deleted the rows."""
    if rows:
        conn.run(
            Queries("outbox/watch", schema=schema_of(settings.database))["count_own"],
            outbox=outbox,
            rows=rows,
        )


def explain(rows: int) -> str:
    return (
        f"about {rows:,} row(s) were deleted by others before the relay could send them, going by the table's "
        "statistics. An application written for Debezium deletes each row in the transaction that inserts it. "
        "Make it keep its rows, have it write the lost events again, and then clear this warning"
    )
