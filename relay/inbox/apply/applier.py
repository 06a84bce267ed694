"""Applies a batch inside its transaction, and finds a bad event without blaming its neighbours."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus

from relay.config import SinkSettings
from relay.errors import BadEvent
from relay.errors.text import describe
from relay.formats import jsontext
from relay.inbox.apply.blame import Blame, Failure
from relay.inbox.apply.collisions import find_collisions, rename
from relay.inbox.apply.table import Inbox
from relay.inbox.consumer.records import Reader, Received, aggregate_digest
from relay.inbox.handlers.code import Handled, Handler, PythonHandler, SqlHandler
from relay.inbox.handlers.upsert import UpsertHandler
from relay.postgres.arrays import byteas, integers
from relay.postgres.connection import Connection
from relay.postgres.queries import Queries

# After this many bad events in a row, the next ones are expected to be bad too.
_STREAK = 3
_MOST_REHEARSED = 1000


class StartAgain(Exception):
    """The transaction is lost, as when a handler ended it. Nothing was committed, and the next try gets further."""


@dataclass
class Outcome:
    """What became of the first `count` events. Those in `aside` are to be parked, or held if they have no problem."""

    count: int = 0
    applied: list[Received] = field(default_factory=list)
    aside: list[Received] = field(default_factory=list)
    regressions: list[tuple[Received, int]] = field(default_factory=list)
    collisions: list[Received] = field(default_factory=list)
    suspect: Received | None = (
        None  # the event after those, if it needs a witness or a transaction of its own
    )
    filtered: int = 0
    stale: int = 0
    seconds: float = 0.0

    @property
    def duplicates(self) -> int:
        return self.count - len(self.applied) - len(self.aside) - self.filtered


class Applier:
    """Gives a batch's new events to the handler, a chunk at a time, each chunk in a savepoint."""

    def __init__(
        self, settings: SinkSettings, queries: Queries, reader: Reader, handler: Handler | None, blame: Blame
    ) -> None:
        self._blame = blame
        self._in_hand: list[Received] = []
        self._retrying = False
        self.attempt_began = 0.0
        self._settings, self._queries, self._reader, self._handler = settings, queries, reader, handler
        self.inbox = Inbox(queries, stores=handler is None, as_bytes=not reader.format.is_json)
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
            from relay.inbox.handlers.spans import span_of

            self._span = span_of
        self._span_each = settings.spans and (
            isinstance(handler, SqlHandler)
            or (isinstance(handler, PythonHandler) and not handler.takes_batch)
        )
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
        *,
        retrying: bool = False,
    ) -> Outcome:
        """`known` has the ids that are already set aside, and `holds` the open holds. Both are added to."""
        outcome, started, blame = Outcome(), time.monotonic(), self._blame
        events, self._retrying = events[: self._most_events], retrying
        blame.attach_verdicts(events)
        if checked := self._runs_user_code:
            self._check_payloads(self._wanted(events))
        window = blame.chunk_size(events)
        while outcome.count < len(events) and not (outcome.count and out_of_time()):
            chunk = events[outcome.count : outcome.count + window]
            clean, aside = self._sort_out(conn, chunk, known, holds)
            if suspect := blame.first_suspect(clean):
                if len(chunk) > 1:
                    window = chunk.index(suspect) or 1
                    continue
                holds_locks = outcome.applied and blame.failure_of(suspect).is_contention
                if holds_locks or not (retrying or blame.may_try(suspect)):
                    outcome.suspect = suspect
                    break
            try:
                unfinished = self._attempt(conn, clean, outcome, out_of_time)
            except Failure as failure:
                if not checked and failure.is_about_data:
                    checked = True
                    if self._check_payloads(self._wanted(events[outcome.count :])):
                        continue
                culprit = self._judge(conn, clean, failure)
                window = chunk.index(culprit) + 1 if culprit else blame.chunk_size(clean)
                if culprit and culprit.problem and blame.streak >= _STREAK:
                    ahead = events[outcome.count : outcome.count + min(2 * blame.streak, _MOST_REHEARSED)]
                    window = max(window, self._rehearse(conn, ahead, known, holds, out_of_time))
                continue
            except psycopg.errors.OutOfMemory:
                # Each emit holds a lock until the commit, and the server has room for only so many.
                self._most_events = (outcome.count + len(chunk)) // 2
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
            if outcome.count < len(events):
                window = min(window * 2, blame.chunk_size(events)) if clean or not blame.streak else 1
        if outcome.duplicates:
            taken = {*outcome.applied, *outcome.aside}
            done = self._wanted(events[: outcome.count])
            repeated = {event.id for event in done if event not in taken}
            alike = [event for event in done if event.id in repeated]
            outcome.collisions = [e for e in find_collisions(conn, self._queries, alike) if e not in taken]
        outcome.seconds = time.monotonic() - started
        return outcome

    def rename_collisions(self, conn: Connection, events: list[Received]) -> None:
        """Under `on_id_collision = "park"`, before anything else looks at the events' ids."""
        for event in find_collisions(conn, self._queries, self._wanted(events)):
            rename(event)

    def try_as_witness(self, conn: Connection, event: Received) -> bool:
        """Whether the handler takes this event. The caller rolls the transaction back."""
        outcome, self._retrying = Outcome(), False
        self._check_payloads([event])
        try:
            if not event.problem:
                self._attempt(conn, [event], outcome, lambda: False, as_witness=True)
        except Failure as failure:
            # Its real turn decides about it: by then the events before it have been applied.
            self._blame.suspect(event.id, failure, time.monotonic())
            if conn.closed:
                raise failure.cause from None
        return bool(outcome.applied)

    def blame_hang(self, failure: Failure) -> None:
        """From another thread, once it has cut the connection of a handler that does not return."""
        failure.lost_connection = True
        for event in self._in_hand if self._reader.format.is_json else ():
            event.forget_payload()
        self._blame.failed(self._in_hand, failure, is_set_aside=self._retrying)

    def _judge(self, conn: Connection, events: list[Received], failure: Failure) -> Received | None:
        """Returns the event that failed, if that is known. Raises if the transaction did not survive."""
        failure.lost_connection = conn.closed
        culprit = self._blame.failed(events, failure, is_set_aside=self._retrying)
        if conn.closed:
            raise failure.cause
        if conn.pgconn.transaction_status == TransactionStatus.IDLE:
            raise StartAgain
        return culprit

    def _rehearse(
        self,
        conn: Connection,
        events: list[Received],
        known: set[str],
        holds: set[bytes],
        out_of_time: Callable[[], bool],
    ) -> int:
        """Goes through a run of bad events, up to the first that succeeds, and returns how many it passed.

        Nothing is kept, so no dedup record is written, which is most of what a failed attempt costs.
        """
        clean, _ = self._sort_out(conn, events, known, holds)
        seen, failed = self.inbox.seen(conn, clean), set()
        for event in clean:
            if event.id in seen or (hold := self._reader.hold_of(event)) in failed:
                continue
            if out_of_time() or not (self._retrying or self._blame.may_try(event)):
                return events.index(event)
            try:
                with self._savepoint(conn, [event]):
                    if self._handler:
                        self._handle(conn, [event], out_of_time)
                    else:
                        self.inbox.insert(conn, [event])
                    conn.run(self._queries["undo_attempt"])
            except Failure as failure:
                self._judge(conn, [event], failure)
                failed.add(hold)
            else:
                self._blame.streak = 0
                return events.index(event)
        return len(events)

    def is_wanted(self, event: Received) -> bool:
        return bool(self._wanted([event]))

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
        self,
        conn: Connection,
        events: list[Received],
        outcome: Outcome,
        out_of_time: Callable[[], bool],
        *,
        as_witness: bool = False,
    ) -> Received | None:
        """All or nothing, unless time runs out: then it returns the first event that it did not get to."""
        if not events:
            return None
        try:
            with self._savepoint(conn, events):
                with nullcontext() if self._handler else self._span(events):
                    new = self.inbox.insert(conn, events)
                handled = self._handle(conn, new, out_of_time)
                applied, left = new[: handled.done], new[handled.done :]
                if left:
                    self.inbox.remove(conn, left)
                regressions = self._regressions(conn, applied) if self._settings.check_order else []
                conn.run(self._keep)
        except Failure as failure:
            if isinstance(failure.cause, psycopg.errors.OutOfMemory) and outcome.count + len(events) > 1:
                raise failure.cause from None
            raise
        if applied:
            self._blame.succeeded(applied, as_witness=as_witness)
        outcome.applied += applied
        outcome.stale += handled.stale
        outcome.regressions += regressions
        return left[0] if left else None

    @contextmanager
    def _savepoint(self, conn: Connection, events: list[Received]) -> Iterator[None]:
        """The body ends the savepoint. Any error undoes it, and becomes a Failure."""
        conn.run(self._begin)
        self._in_hand, self.attempt_began = events, time.monotonic()
        self._blame.attempting(events)
        try:
            yield
        except (Failure, BadEvent, psycopg.Error) as error:
            self._undo(conn)
            if isinstance(
                error, psycopg.errors.InvalidSavepointSpecification | psycopg.errors.InvalidCursorName
            ):
                error = BadEvent("a handler cannot roll back: the sink ends the batch's transaction")
            raise error if isinstance(error, Failure) else Failure(error) from None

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
            if self._runs_user_code and self._reader.format.is_json:
                for event in events:
                    event.forget_payload()  # the handler may have changed it, and may yet get it again

    def _undo(self, conn: Connection) -> None:
        try:
            if not conn.closed and conn.pgconn.transaction_status != TransactionStatus.IDLE:
                conn.run(self._queries["undo_attempt"])
        except psycopg.errors.InvalidSavepointSpecification:  # the handler began another transaction
            conn.execute("ROLLBACK")
        except psycopg.Error:
            conn.close()

    def _check_payloads(self, events: list[Received]) -> bool:
        """Marks every undecodable event at once, and says whether there was one."""
        found = False
        for event in events:
            try:
                if self._handler:
                    self._handler.check_payload(event)
                elif event.raw is not None and self._reader.format.is_json:
                    jsontext.check_jsonb(event.raw)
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
