"""Applies a batch inside its transaction, and narrows a failure down to the one event that caused it."""

import time
from collections.abc import Callable

import psycopg
from psycopg.pq import TransactionStatus

from relay.config import SinkSettings
from relay.inbox.apply.attempts import Attempts
from relay.inbox.apply.blame import AttemptFailure, Blame
from relay.inbox.apply.collisions import find_collisions, rename
from relay.inbox.apply.outcome import BatchOutcome
from relay.inbox.apply.sizing import LockLimit
from relay.inbox.consumer.records import Received, RecordReader
from relay.inbox.handlers.base import Handler
from relay.postgres.connection import Connection
from relay.postgres.queries import Queries

# After this many bad events in a row, the next ones are expected to be bad too.
_STREAK = 3
_MOST_DRY_RUNS = 1000


class StartAgain(Exception):
    """The transaction was lost, as when a handler ended it. Nothing was committed, so the caller begins a new one."""


class Applier:
    """Divides a batch into chunks, attempts each, and tries smaller chunks after a failure."""

    def __init__(
        self,
        settings: SinkSettings,
        queries: Queries,
        reader: RecordReader,
        handler: Handler | None,
        blame: Blame,
    ) -> None:
        self._queries, self._reader, self._blame = queries, reader, blame
        self.attempts = Attempts(settings, queries, reader.format, handler, blame)
        self._types = frozenset(settings.event_types)
        self._lock_limit = LockLimit()
        self._retrying = False

    def apply(
        self,
        conn: Connection,
        events: list[Received],
        known: set[str],
        holds: set[bytes],
        out_of_time: Callable[[], bool],
        *,
        retrying: bool = False,
    ) -> BatchOutcome:
        """Applies events from the start of the list, until it ends, time runs out or a suspect needs a witness.

        `known` has the ids that are already set aside, and `holds` the open holds. Both are added to.
        """
        outcome, started, blame = BatchOutcome(), time.monotonic(), self._blame
        events, self._retrying = events[: self._lock_limit.events], retrying
        blame.attach_verdicts(events)
        if checked := self.attempts.runs_user_code:
            self.attempts.check_payloads(self._wanted(events))
        chunk_size = blame.chunk_size(events)
        while outcome.count < len(events) and not (outcome.count and out_of_time()):
            chunk = events[outcome.count : outcome.count + chunk_size]
            clean, aside = self._classify(conn, chunk, known, holds)
            if suspect := blame.first_suspect(clean):
                if len(chunk) > 1:
                    chunk_size = chunk.index(suspect) or 1
                    continue
                holds_locks = outcome.applied and blame.failure_of(suspect).is_contention
                if holds_locks or not (retrying or blame.may_try(suspect)):
                    outcome.suspect = suspect
                    break
            try:
                unfinished = self.attempts.apply(conn, clean, outcome, out_of_time)
            except AttemptFailure as failure:
                if not checked and failure.is_about_data:
                    checked = True
                    if self.attempts.check_payloads(self._wanted(events[outcome.count :])):
                        continue
                culprit = self._assign_blame(conn, clean, failure)
                chunk_size = chunk.index(culprit) + 1 if culprit else blame.chunk_size(clean)
                if culprit and culprit.problem and blame.streak >= _STREAK:
                    following = events[outcome.count : outcome.count + min(2 * blame.streak, _MOST_DRY_RUNS)]
                    chunk_size = max(chunk_size, self._dry_run(conn, following, known, holds, out_of_time))
                continue
            except psycopg.errors.OutOfMemory:
                self._lock_limit.exceeded(outcome.count + len(chunk))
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
                chunk_size = min(chunk_size * 2, blame.chunk_size(events)) if clean or not blame.streak else 1
        if outcome.duplicates:
            kept = {*outcome.applied, *outcome.aside}
            done = self._wanted(events[: outcome.count])
            repeated = {event.id for event in done if event not in kept}
            alike = [event for event in done if event.id in repeated]
            outcome.collisions = [e for e in find_collisions(conn, self._queries, alike) if e not in kept]
        outcome.seconds = time.monotonic() - started
        return outcome

    def rename_collisions(self, conn: Connection, events: list[Received]) -> None:
        """Gives each colliding event a new id, for `on_id_collision = "park"`. It must precede any use of the ids."""
        for event in find_collisions(conn, self._queries, self._wanted(events)):
            rename(event)

    def try_as_witness(self, conn: Connection, event: Received) -> bool:
        """Whether the handler takes this event. The caller rolls the transaction back."""
        outcome, self._retrying = BatchOutcome(), False
        self.attempts.check_payloads([event])
        try:
            if not event.problem:
                self.attempts.apply(conn, [event], outcome, lambda: False, as_witness=True)
        except AttemptFailure as failure:
            # It is not blamed yet: it may need earlier events, which will have been applied by its own turn.
            self._blame.suspect(event.id, failure, time.monotonic())
            if conn.closed:
                raise failure.cause from None
        return bool(outcome.applied)

    def blame_hang(self, failure: AttemptFailure) -> None:
        """Counts a hang against the current attempt. Another thread calls it, after cutting the handler's
        connection.
        """
        failure.lost_connection = True
        for event in self.attempts.current if self._reader.format.is_json else ():
            event.forget_payload()
        self._blame.failed(self.attempts.current, failure, is_set_aside=self._retrying)

    def _assign_blame(
        self, conn: Connection, events: list[Received], failure: AttemptFailure
    ) -> Received | None:
        """Returns the event that failed, if that is known. Raises if the transaction did not survive."""
        failure.lost_connection = conn.closed
        culprit = self._blame.failed(events, failure, is_set_aside=self._retrying)
        if conn.closed:
            raise failure.cause
        if conn.pgconn.transaction_status == TransactionStatus.IDLE:
            raise StartAgain
        return culprit

    def _dry_run(
        self,
        conn: Connection,
        events: list[Received],
        known: set[str],
        holds: set[bytes],
        out_of_time: Callable[[], bool],
    ) -> int:
        """Tries a run of bad events one by one, and returns how many come before the first that succeeds.

        Each is rolled back and writes no dedup record, which is most of what a failed attempt costs.
        """
        clean, _ = self._classify(conn, events, known, holds)
        seen, failed = self.attempts.inbox.seen(conn, clean), set()
        with self.attempts.dry_runs(conn):
            for event in clean:
                if event.id in seen or (hold := self._reader.hold_of(event)) in failed:
                    continue
                if out_of_time() or not (self._retrying or self._blame.may_try(event)):
                    return events.index(event)
                try:
                    self.attempts.dry_run(conn, event, out_of_time)
                except AttemptFailure as failure:
                    self._assign_blame(conn, [event], failure)
                    failed.add(hold)
                else:
                    self._blame.streak = 0
                    return events.index(event)
        return len(events)

    def is_wanted(self, event: Received) -> bool:
        return bool(self._wanted([event]))

    def _wanted(self, events: list[Received]) -> list[Received]:
        """The events that `event_types` lets through. One too broken to show its type is kept, so that it is parked."""
        if not self._types:
            return events
        return [e for e in events if e.type in self._types or (e.type is None and e.problem)]

    def _classify(
        self, conn: Connection, chunk: list[Received], known: set[str], holds: set[bytes]
    ) -> tuple[list[Received], list[Received]]:
        """The events to apply and the events to set aside. The rest are filtered out or repeats."""
        wanted = self._wanted(chunk)
        if known or len({event.id for event in wanted}) < len(wanted):
            firsts: dict[str, Received] = {}
            wanted = [e for e in wanted if e.id not in known and firsts.setdefault(e.id, e) is e]
        hold_of = self._reader.hold_of
        opening = {hold_of(event) for event in wanted if event.problem}
        maybe_held = (
            [e for e in wanted if hold_of(e) in holds or hold_of(e) in opening] if holds or opening else []
        )
        if not maybe_held:
            return wanted, []
        seen = self.attempts.inbox.seen(conn, maybe_held)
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
