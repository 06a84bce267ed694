"""Applies a batch inside its transaction, and finds a bad event without blaming its neighbours."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus

from relay.arrays import byteas, integers
from relay.config import SinkSettings
from relay.database import Connection
from relay.errors import BadEvent, describe
from relay.inbox import formats
from relay.inbox.handlers import Handled, Handler, HandlerFailed, PythonHandler, SqlHandler, blames_event
from relay.inbox.records import Reader, Received, aggregate_digest
from relay.inbox.table import Inbox
from relay.inbox.upsert import UpsertHandler
from relay.queries import Queries


class StartAgain(Exception):
    """The transaction is lost, as when a handler ended it. Nothing was committed, and the next try gets further."""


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
        guard, unguard = (["guard"], ["unguard"]) if self._runs_user_code else ([], [])
        steps = (
            ["begin_attempt", *guard],
            [*(["check_deferred"] if handler else []), *unguard, "keep_attempt"],
        )
        self._begin, self._keep = (b";".join(queries[name] for name in names) for names in steps)
        self._span: Callable[[list[Received]], AbstractContextManager[None]] = lambda _: nullcontext()
        if settings.spans:
            from relay.inbox.spans import span_of

            self._span = span_of
        self._span_each = settings.spans and (
            isinstance(handler, SqlHandler)
            or (isinstance(handler, PythonHandler) and not handler.takes_batch)
        )
        # What a transaction that had to start again has learned. Events may be read anew, so it goes by id.
        self._problems: dict[str, str] = {}
        self._stop_after: int | None = None
        self._most_events: int | None = None  # once a transaction has run out of locks

    def expect(self, events: list[Received]) -> None:
        """From another thread: these are likely to be the next batch."""
        self.inbox.packing.expect(events)
        if isinstance(self._handler, UpsertHandler):
            self._handler.expect(events)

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
        events = events[: self._stop_after or self._most_events]
        for event in events if self._problems else ():
            event.problem = event.problem or self._problems.get(event.id)
        if checked := self._runs_user_code:
            self._check_payloads(self._wanted(events))
        window = len(events)
        while outcome.count < len(events) and not (outcome.count and out_of_time()):
            chunk = events[outcome.count : outcome.count + window]
            clean, aside = self._sort_out(conn, chunk, known, holds)
            try:
                unfinished = self._attempt(conn, clean, outcome, out_of_time)
            except BadEvent as error:
                if not checked:
                    checked = True
                    if self._check_payloads(self._wanted(events[outcome.count :])):
                        continue
                window = self._narrow(conn, outcome.count, chunk, clean, error)
                continue
            except psycopg.errors.OutOfMemory:
                # Each emit holds a lock until the commit, and the server has room for only so many.
                if (tried := outcome.count + len(chunk)) == 1:
                    raise
                self._most_events, self._stop_after = tried // 2, None
                raise StartAgain from None
            if unfinished:
                chunk = chunk[: chunk.index(unfinished)]
                reached = set(chunk)
                aside = [event for event in aside if event in reached]
            outcome.count += len(chunk)
            outcome.filtered += len(chunk) - len(self._wanted(chunk))
            outcome.aside += aside
            known.update(event.id for event in aside)
            holds.update(map(self._reader.hold_of, aside))
            window = min(window * 2, len(events))
        self._problems, self._stop_after = {}, None
        outcome.seconds = time.monotonic() - started
        return outcome

    def _narrow(
        self, conn: Connection, done: int, chunk: list[Received], clean: list[Received], error: BadEvent
    ) -> int:
        """Blames an event if it can, and returns how many to try next."""
        culprit = clean[0] if len(clean) == 1 else error.culprit if isinstance(error, HandlerFailed) else None
        if culprit:
            culprit.problem = self._problems[culprit.id] = describe(error)
        window = chunk.index(culprit) + 1 if culprit else max(len(chunk) // 2, 1)
        if conn.pgconn.transaction_status == TransactionStatus.IDLE:
            if not culprit:
                self._stop_after = done + window
            raise StartAgain
        return window

    def _wanted(self, events: list[Received]) -> list[Received]:
        """A record that could not be read far enough to find its type is parked, not passed over."""
        if not self._types:
            return events
        return [e for e in events if e.type in self._types or (e.type is None and e.problem)]

    def _sort_out(
        self, conn: Connection, chunk: list[Received], known: set[str], holds: set[bytes]
    ) -> tuple[list[Received], list[Received]]:
        """The events to apply and the events to set aside. The rest are filtered out or repeats."""
        wanted = self._wanted(chunk)
        if known or len({event.id for event in wanted}) < len(wanted):
            firsts: dict[str, Received] = {}
            wanted = [e for e in wanted if e.id not in known and firsts.setdefault(e.id, e) is e]
        hold_of = self._reader.hold_of
        opening = {hold_of(event) for event in wanted if event.problem}
        doubtful = (
            [e for e in wanted if hold_of(e) in holds or hold_of(e) in opening] if holds or opening else []
        )
        if not doubtful:
            return wanted, []
        seen = self.inbox.seen(conn, doubtful)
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
            with nullcontext() if self._handler else self._span(events):
                new = self.inbox.insert(conn, events)
            handled = self._handle(conn, new, out_of_time)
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
            self._undo(conn)
            if escaped:
                raise BadEvent("a handler cannot roll back: the sink ends the batch's transaction") from None
            raise error if isinstance(error, BadEvent) else BadEvent(describe(error)) from None
        outcome.applied += applied
        outcome.stale += handled.stale
        outcome.regressions += regressions
        return left[0] if left else None

    def _handle(self, conn: Connection, events: list[Received], out_of_time: Callable[[], bool]) -> Handled:
        if not (self._handler and events):
            return Handled(len(events))
        try:
            if not self._span_each:
                with self._span(events):
                    return self._handler.apply(conn, events, out_of_time)
            for done, event in enumerate(events):
                if done and out_of_time():
                    return Handled(done)
                with self._span([event]):
                    self._handler.apply(conn, [event], out_of_time)
            return Handled(len(events))
        finally:
            if self._runs_user_code and self._settings.format != "bytes":
                for event in events:
                    event.forget_payload()  # the handler may have changed it, and may yet get it again

    def _undo(self, conn: Connection) -> None:
        if conn.pgconn.transaction_status != TransactionStatus.IDLE:
            try:
                conn.run(self._queries["undo_attempt"])
            except psycopg.errors.InvalidSavepointSpecification:  # the handler began another transaction
                conn.execute("ROLLBACK")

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
