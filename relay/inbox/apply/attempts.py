"""One attempt: some events, given to the handler inside a savepoint."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus

from relay.config import SinkSettings
from relay.errors import BadEvent
from relay.errors.text import describe
from relay.formats import Format, jsontext
from relay.inbox.apply.blame import AttemptFailure, Blame
from relay.inbox.apply.outcome import BatchOutcome
from relay.inbox.apply.overlap import Prepacker
from relay.inbox.apply.regressions import find_regressions
from relay.inbox.apply.table import Inbox
from relay.inbox.consumer.records import Received
from relay.inbox.handlers.base import Handled, Handler
from relay.inbox.handlers.python import PythonHandler
from relay.inbox.handlers.sql import SqlHandler
from relay.inbox.handlers.upsert import UpsertHandler
from relay.postgres.connection import Connection
from relay.postgres.queries import Queries


class Attempts:
    """Records events in the inbox and calls the handler. An attempt that fails is undone, and raises AttemptFailure."""

    def __init__(
        self,
        settings: SinkSettings,
        queries: Queries,
        wire_format: Format,
        handler: Handler | None,
        blame: Blame,
    ) -> None:
        self._blame = blame
        self.current: list[Received] = []  # the events of the latest attempt
        self._in_dry_runs = self._has_begun = False
        self.began = 0.0  # on the monotonic clock
        self._settings, self._queries, self._format, self._handler = settings, queries, wire_format, handler
        self.inbox = Inbox(queries, wire_format, stores=handler is None)
        # Without user code, PostgreSQL parses each payload, and Python checks them only after it has refused one.
        self.runs_user_code = not (handler is None or isinstance(handler, UpsertHandler))
        guard, unguard = (["guard"], ["unguard"]) if self.runs_user_code else ([], [])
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

    def prepackers(self) -> list[Prepacker[Any]]:
        """One for each statement that takes a whole batch. The handler must have been checked."""
        upsert = [self._handler.prepacker] if isinstance(self._handler, UpsertHandler) else []
        return [self.inbox.prepacker, *upsert]

    def apply(
        self,
        conn: Connection,
        events: list[Received],
        outcome: BatchOutcome,
        out_of_time: Callable[[], bool],
        *,
        as_witness: bool = False,
    ) -> Received | None:
        """Applies all the events or none. If time runs out, it keeps those done and returns the first that is not."""
        if not events:
            return None
        try:
            with self._savepoint(conn, events):
                with nullcontext() if self._handler else self._span(events):
                    new = self.inbox.insert(conn, events)
                before = conn.idle_since
                handled = self._handle(conn, new, out_of_time)
                used_database = not self.runs_user_code or conn.idle_since != before
                applied, left = new[: handled.done], new[handled.done :]
                if left:
                    self.inbox.remove(conn, left)
                regressions = (
                    find_regressions(conn, self._queries, applied) if self._settings.check_order else []
                )
                conn.run(self._keep)
        except AttemptFailure as failure:
            if isinstance(failure.cause, psycopg.errors.OutOfMemory) and outcome.count + len(events) > 1:
                raise failure.cause from None
            raise
        if applied:
            self._blame.succeeded(applied, used_database=used_database, as_witness=as_witness)
        outcome.applied += applied
        outcome.stale += handled.stale
        outcome.regressions += regressions
        return left[0] if left else None

    @contextmanager
    def dry_runs(self, conn: Connection) -> Iterator[None]:
        """In the body, undoing a failed attempt also begins the next, which saves a round trip for each bad event."""
        self._in_dry_runs = True
        try:
            yield
        finally:
            self._in_dry_runs = False
            if self._has_begun:
                self._undo(conn)

    def dry_run(self, conn: Connection, event: Received, out_of_time: Callable[[], bool]) -> None:
        """Tries one event and rolls it back. With a handler, no dedup record is written."""
        with self._savepoint(conn, [event]):
            if self._handler:
                self._handle(conn, [event], out_of_time)
            else:
                self.inbox.insert(conn, [event])
            conn.run(self._queries["undo_attempt"])

    @contextmanager
    def _savepoint(self, conn: Connection, events: list[Received]) -> Iterator[None]:
        """Opens a savepoint, which the body must end. An error rolls it back, and becomes an AttemptFailure."""
        if not self._has_begun:
            conn.run(self._begin)
        self._has_begun = False
        self.current, self.began = events, time.monotonic()
        self._blame.attempting(events)
        try:
            yield
        except (AttemptFailure, BadEvent, psycopg.Error) as error:
            self._undo(conn)
            if isinstance(
                error, psycopg.errors.InvalidSavepointSpecification | psycopg.errors.InvalidCursorName
            ):
                error = BadEvent("a handler cannot roll back: the sink ends the batch's transaction")
            raise error if isinstance(error, AttemptFailure) else AttemptFailure(error) from None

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
            if self.runs_user_code and self._format.is_json:
                for event in events:
                    event.forget_payload()  # the handler may have changed it, and may yet get it again

    def _undo(self, conn: Connection) -> None:
        self._has_begun, undo = False, self._queries["undo_attempt"]
        try:
            if not conn.closed and conn.pgconn.transaction_status != TransactionStatus.IDLE:
                conn.run(undo + b";" + self._begin if self._in_dry_runs else undo)
                self._has_begun = self._in_dry_runs
        except psycopg.errors.InvalidSavepointSpecification:  # the handler began another transaction
            conn.execute("ROLLBACK")
        except psycopg.Error:
            conn.close()

    def check_payloads(self, events: list[Received]) -> bool:
        """Gives a `problem` to each event whose payload is unusable. Returns whether it found a new one."""
        found = False
        for event in events:
            try:
                if self._handler:
                    self._handler.check_payload(event)
                elif event.raw is not None and self._format.is_json and not event.as_json:
                    jsontext.check_jsonb(event.raw)
            except BadEvent as error:
                found = found or not event.problem
                event.problem = event.problem or describe(error)
        return found
