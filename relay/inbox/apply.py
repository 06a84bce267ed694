"""Applies a batch inside its transaction, and finds a bad event without blaming its neighbours."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus

from relay.arrays import byteas, integers
from relay.config import SinkSettings
from relay.database import Connection
from relay.errors import BadEvent, describe
from relay.inbox import formats
from relay.inbox.handlers import Handled, Handler, HandlerFailed, blames_event
from relay.inbox.records import Reader, Received, aggregate_digest
from relay.inbox.table import Inbox
from relay.inbox.upsert import UpsertHandler
from relay.queries import Queries


class StartAgain(Exception):
    """A handler ended the transaction. Nothing was committed, and the next try comes closer to the cause."""


@dataclass
class Outcome:
    """What became of the first `count` events. Those in `aside` are to be parked, or held if they have no problem."""

    count: int = 0
    applied: list[Received] = field(default_factory=list)
    aside: list[Received] = field(default_factory=list)
    regressions: list[tuple[Received, int]] = field(default_factory=list)
    filtered: int = 0
    stale: int = 0
    seconds: float = 0.0

    @property
    def duplicates(self) -> int:
        return self.count - len(self.applied) - len(self.aside) - self.filtered


class Applier:
    def __init__(
        self, settings: SinkSettings, queries: Queries, reader: Reader, handler: Handler | None
    ) -> None:
        self._settings, self._queries, self._reader, self._handler = settings, queries, reader, handler
        self.inbox = Inbox(queries, stores=handler is None, as_bytes=settings.format == "bytes")
        self._types = frozenset(settings.event_types)
        # Otherwise PostgreSQL parses each payload, and Python looks at them only once it has refused one.
        self._runs_user_code = not (handler is None or isinstance(handler, UpsertHandler))
        steps = (["begin_attempt", "guard"], ["check_deferred", "unguard", "keep_attempt"])
        begin, keep = steps if handler else (["begin_attempt"], ["keep_attempt"])
        self._begin, self._keep = (b";".join(queries[name] for name in names) for names in (begin, keep))
        self._first_window: int | None = None

    def apply(
        self,
        conn: Connection,
        events: list[Received],
        known: set[str],
        holds: set[bytes],
        out_of_time: Callable[[], bool],
    ) -> Outcome:
        """`known` has the ids that are already set aside, and `holds` the open holds. Both are added to."""
        outcome, started = Outcome(), time.monotonic()
        if checked := self._runs_user_code:
            self._check_payloads(events)
        window = self._first_window or len(events)
        while outcome.count < len(events) and not (outcome.count and out_of_time()):
            chunk = events[outcome.count : outcome.count + window]
            clean, aside = self._sort_out(conn, chunk, known, holds)
            try:
                unfinished = self._attempt(conn, clean, outcome, out_of_time)
            except BadEvent as error:
                if not checked:
                    checked = True
                    if self._check_payloads(events[outcome.count :]):
                        continue
                window = self._narrow(conn, chunk, clean, error)
                continue
            if unfinished:
                chunk = chunk[: chunk.index(unfinished)]
                aside = [event for event in aside if event in chunk]
            outcome.count += len(chunk)
            outcome.filtered += sum(event.type not in self._types for event in chunk) if self._types else 0
            outcome.aside += aside
            known.update(event.id for event in aside)
            holds.update(map(self._reader.hold_of, aside))
            window *= 2
        self._first_window = None
        outcome.seconds = time.monotonic() - started
        return outcome

    def _narrow(self, conn: Connection, chunk: list[Received], clean: list[Received], error: BadEvent) -> int:
        """Blames an event if it can, and returns how many to try next."""
        culprit = clean[0] if len(clean) == 1 else error.culprit if isinstance(error, HandlerFailed) else None
        if culprit:
            culprit.problem = describe(error)
        window = chunk.index(culprit) + 1 if culprit else max(len(chunk) // 2, 1)
        if conn.pgconn.transaction_status == TransactionStatus.IDLE:
            self._first_window = None if culprit else window
            raise StartAgain
        return window

    def _sort_out(
        self, conn: Connection, chunk: list[Received], known: set[str], holds: set[bytes]
    ) -> tuple[list[Received], list[Received]]:
        """The events to apply and the events to set aside. The rest are filtered out or repeats."""
        wanted = [event for event in chunk if event.type in self._types] if self._types else chunk
        if known or len({event.id for event in wanted}) < len(wanted):
            firsts: dict[str, Received] = {}
            wanted = [e for e in wanted if e.id not in known and firsts.setdefault(e.id, e) is e]
        hold_of = self._reader.hold_of
        if not any(event.problem or (holds and hold_of(event) in holds) for event in wanted):
            return wanted, []
        seen = self.inbox.seen(conn, wanted)
        clean, aside, opened = [], [], set()
        for event in wanted:
            if event.id in seen:
                continue
            if event.problem or hold_of(event) in holds or hold_of(event) in opened:
                aside.append(event)
                opened.add(hold_of(event))
            else:
                clean.append(event)
        return clean, aside

    def _attempt(
        self, conn: Connection, events: list[Received], outcome: Outcome, out_of_time: Callable[[], bool]
    ) -> Received | None:
        """All or nothing, unless time runs out: then it returns the first event that it did not get to."""
        if not events:
            return None
        conn.run(self._begin)
        try:
            new = self.inbox.insert(conn, events)
            handled = (
                self._handler.apply(conn, new, out_of_time) if self._handler and new else Handled(len(new))
            )
            applied, left = new[: handled.done], new[handled.done :]
            if left:
                self.inbox.remove(conn, left)
            regressions = self._regressions(conn, applied) if self._settings.check_order else []
            conn.run(self._keep)
        except (BadEvent, psycopg.Error) as error:
            escaped = isinstance(
                error, psycopg.errors.InvalidSavepointSpecification | psycopg.errors.InvalidCursorName
            )
            if not isinstance(error, BadEvent) and not blames_event(error):
                raise
            self._undo(conn, events)
            if escaped:
                raise BadEvent("a handler cannot roll back: the sink ends the batch's transaction") from None
            raise error if isinstance(error, BadEvent) else BadEvent(describe(error)) from None
        outcome.applied += applied
        outcome.stale += handled.stale
        outcome.regressions += regressions
        return left[0] if left else None

    def _undo(self, conn: Connection, events: list[Received]) -> None:
        if conn.pgconn.transaction_status != TransactionStatus.IDLE:
            try:
                conn.run(self._queries["undo_attempt"])
            except psycopg.errors.InvalidSavepointSpecification:  # the handler began another transaction
                conn.execute("ROLLBACK")
        if self._runs_user_code and self._settings.format != "bytes":
            for event in events:
                event.forget_payload()  # the handler may have changed it

    def _check_payloads(self, events: list[Received]) -> bool:
        """Marks every undecodable event at once, and says whether there was one."""
        found = False
        for event in events:
            try:
                if self._handler:
                    self._handler.check_payload(event)
                elif event.raw is not None and self._settings.format != "bytes":
                    formats.check_jsonb(event.raw)
            except BadEvent as error:
                found = found or not event.problem
                event.problem = event.problem or describe(error)
        return found

    def _regressions(self, conn: Connection, events: list[Received]) -> list[tuple[Received, int]]:
        """The events whose sequence is below one already applied, each with that one."""
        ordered = [
            (e, key, n) for e in events if (key := aggregate_digest(e)) and (n := e.sequence) is not None
        ]
        tops: dict[bytes, int] = {}
        for _, key, sequence in ordered:
            tops[key] = max(sequence, tops.get(key, sequence))
        query = self._queries["advance_sequences"]
        highest: dict[bytes, Any] = dict(
            conn.run(query, aggregates=byteas(list(tops)), sequences=integers(tops.values()))
        )
        found = []
        for event, key, sequence in ordered:
            if highest[key] is not None and sequence < highest[key]:
                found.append((event, highest[key]))
            else:
                highest[key] = sequence
        return found
