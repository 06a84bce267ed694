"""The calls that a sink has yet to make. They are its holds: one for each aggregate, with its events in order."""

import time
import uuid
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from psycopg import sql

from relay.config import Settings
from relay.errors import BadEvent, RegistryUnavailable
from relay.errors.text import describe
from relay.inbox.apply.blame import PROCESS_DIED
from relay.inbox.apply.outcome import BatchOutcome
from relay.inbox.apply.regressions import find_regressions
from relay.inbox.apply.stored import RELEASED, Hold, HoldState, StoredEvent, remove_events, restore
from relay.inbox.apply.table import Inbox, sink_queries
from relay.inbox.consumer.records import Received, RecordReader
from relay.inbox.handlers.python import require_json
from relay.inbox.outbound.endpoint import CallFailure, CallFault
from relay.inbox.setup import open_inbox
from relay.postgres.arrays import byteas, integers, texts
from relay.postgres.connection import Connection
from relay.postgres.migrations import schema_of
from relay.postgres.queries import Queries, compose, fragment

LEASE = 10.0
_FILE = "inbox/call_queue"
_NO_BUDGET = 2**62


@dataclass(eq=False)
class Call:
    """A leased hold's oldest event, on its way through one call. Times are on the monotonic clock."""

    digest: bytes
    hold: Hold
    stored: StoredEvent
    failures: int  # earlier ones, while other calls succeeded
    failed_at: float | None
    alone: bool  # it may have crashed a process, so no other call runs beside it
    is_repeat: bool = False  # its correction gave it the id of an event that is done
    began: float = 0.0
    ended: float = 0.0
    failure: CallFailure | None = None
    state: HoldState | None = None  # what becomes of its hold, once a failure has been judged

    @property
    def event(self) -> Received:
        return self.stored.event


class Claim(NamedTuple):
    """A leased hold and its oldest event, as the database returned them."""

    digest: bytes
    hold: Hold
    failures: int
    failed_at: float | None
    alone: bool
    row: Any


class CallQueue:
    """One process's statements on the queue. It outlives its connections: call `prepare` first on each."""

    def __init__(self, settings: Settings, sink: str, *, may_crash: bool) -> None:
        self._settings, self._sink, self._own = settings, sink, settings.sinks[sink]
        self._reader, self._may_crash = RecordReader(self._own, settings.registry), may_crash
        self._lease = {"caller": uuid.uuid4(), "lease": LEASE}
        names = {"schema": schema_of(settings.database), "sink": sql.Literal(sink)}
        self._queries = Queries(_FILE, **names)
        self._claims = {
            (retries, newest): Queries(
                _FILE,
                **names,
                which=fragment(_FILE, "stopped" if retries else "queued"),
                direction=compose("DESC" if newest else "ASC"),
            )["claim"]
            for retries in (False, True)
            for newest in (False, True)
        }

    def prepare(self, conn: Connection) -> Connection:
        self._shared = sink_queries(self._settings, self._sink, open_inbox(conn, self._settings))
        self._inbox = Inbox(self._shared, self._reader.format, stores=False)
        if conn.is_direct():
            conn.prepare_threshold = 2
        return conn

    def claim(
        self,
        conn: Connection,
        most: int,
        own: list[bytes],
        *,
        retries: bool,
        newest: bool,
        may_take_over: bool,
    ) -> list[Claim]:
        """Leases up to `most` holds: queued ones, or with `retries` those that failed. It leaves out its `own`."""
        options = {"died": PROCESS_DIED, "may_crash": self._may_crash, "may_take_over": may_take_over}
        query, now = self._claims[retries, newest], time.monotonic()
        leased = conn.run(query, **self._lease, **options, limit=most, own=byteas(own)).fetchall()
        if not leased:
            return []
        digests = [digest for digest, *_ in leased]
        bounds = {"holds": byteas(digests), "limits": integers(1 for _ in digests), "budget": _NO_BUDGET}
        rows = {row[2]: row for row in conn.run(self._shared["oldest_events"], **bounds)}
        if empty := [digest for digest in digests if digest not in rows]:
            conn.run(self._queries["give_back"], **self._lease, holds=byteas(empty), keeps_count=0)
            self._close_if_empty(conn, empty)
        return [
            Claim(digest, Hold(*hold), failures, None if age is None else now - age, alone, rows[digest])
            for digest, *hold, failures, age, alone in leased
            if digest in rows
        ]

    def read(self, claim: Claim) -> Call:
        """The call for a claim, already failed if its event cannot be read. It may fetch a schema."""
        failure = None
        try:
            stored = restore(self._reader.fetch_and_read, claim.row, claim.hold)
            self._check(stored.event)
        except RegistryUnavailable as error:
            stored = StoredEvent(Received(claim.row[1], topic=claim.row[3]), claim.row[0])
            failure = CallFailure(CallFault.UNAVAILABLE, describe(error))
        except BadEvent as error:
            failure = CallFailure(CallFault.BAD_EVENT, describe(error))
        return Call(
            claim.digest, claim.hold, stored, claim.failures, claim.failed_at, claim.alone, failure=failure
        )

    def _check(self, event: Received) -> None:
        if event.problem:
            raise BadEvent(event.problem)
        require_json(event)

    def is_done(self, conn: Connection, event: Received) -> bool:
        return bool(self._inbox.seen(conn, [event]))

    def count_call(self, conn: Connection, call: Call) -> bool:
        """Records that a call is about to be made alone. Returns False if its lease has been lost."""
        counted = conn.run(
            self._queries["count_call"], **self._lease, hold=call.digest, deaths=call.hold.deaths
        )
        return counted.rowcount > 0

    def renew(self, conn: Connection, own: list[bytes]) -> bool:
        """Returns whether it renewed all of these leases."""
        return conn.run(self._queries["renew"], **self._lease, holds=byteas(own)).rowcount == len(own)

    def give_back(self, conn: Connection, calls: Collection[Call]) -> None:
        holds = byteas([call.digest for call in calls])
        conn.run(self._queries["give_back"], **self._lease, holds=holds, keeps_count=1)

    def settle(self, conn: Connection, ended: list[Call]) -> tuple[list[Call], BatchOutcome]:
        """Records how calls ended, and returns those that it did. It may be repeated after a commit in doubt.

        A success is recorded even if the lease was lost, since that can only prevent a repeat.
        """
        wanted = byteas([call.digest for call in ended])
        busy = {digest for (digest,) in conn.run(self._queries["lock"], holds=wanted)}
        calls = [call for call in ended if call.digest not in busy]
        outcome, done = BatchOutcome(len(calls)), [call for call in calls if not call.failure]
        outcome.aside = [call.event for call in calls if call.failure]
        if done:
            outcome.applied = self._inbox.insert(conn, list({c.event.id: c.event for c in done}.values()))
            remove_events(conn, self._shared, [call.stored for call in done])
            if self._own.check_order:
                outcome.regressions = find_regressions(conn, self._shared, outcome.applied)
        states = [call.state or RELEASED for call in calls]
        released = conn.run(
            self._queries["settle"],
            **self._lease,
            holds=byteas([call.digest for call in calls]),
            ids=integers(call.stored.row_id for call in calls),
            errors=texts([state.error for state in states]),
            tracebacks=texts([state.traceback for state in states]),
            attempts=integers(state.attempts for state in states),
            failures=integers(call.failures for call in calls),
            delays=[state.delay for state in states],
            accepting=byteas([call.digest for call in calls if call.stored.accepts_collision]),
        )
        if empty := [digest for (digest,) in released if digest]:
            self._close_if_empty(conn, empty)
        return calls, outcome

    def _close_if_empty(self, conn: Connection, digests: list[bytes]) -> None:
        """Two statements, so that the second sees the events of a batch that committed just before the lock."""
        locked = [digest for (digest,) in conn.run(self._queries["lock_to_close"], holds=byteas(digests))]
        conn.run(self._shared["close_empty_holds"], holds=byteas(locked))

    def unpark(self, conn: Connection, digests: list[bytes]) -> None:
        conn.run(self._queries["unpark"], holds=byteas(digests))

    def has_anything_to_call(self, conn: Connection) -> bool:
        return bool(conn.value(self._queries["anything_to_call"]))
