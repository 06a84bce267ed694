"""What a process knows about one of its many outboxes, and how that one's failures are kept from the others."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from threading import Lock

import psycopg
import structlog

from relay.config import Settings
from relay.errors import EXIT_ATTENTION, KafkaUnavailable, RelayError, Unavailable
from relay.errors.text import describe
from relay.outbox.delivery import Ownership
from relay.outbox.delivery.encoder import Encoder
from relay.outbox.pacing import BatchSize
from relay.outbox.store import SettlementHealth, Store, open_store
from relay.outbox.store.activity import require_unlocked
from relay.outbox.store.tables import OutboxTable
from relay.outbox.upkeep import log_opening
from relay.postgres.connection import Connection
from relay.runtime import metrics
from relay.runtime.loop import LONGEST_BACKOFF, jittered, kind_of

log = structlog.get_logger()

PUBLISHING = "publisher"
LOCK = "lock"
# After a change, upkeep goes on for long enough to measure its result and to see it in the table's statistics.
_ACTIVE_FOR = 15.0
_REMINDER_INTERVAL = 300.0
_LOCK_PATIENCE = 2.0


@dataclass
class Failing:
    """One kind of work's current run of failures on one outbox."""

    error: str = ""
    kind: str = ""
    needs_operator: bool = False  # by the work's own account, so a drain does not wait for it
    attempts: int = 0
    since: float = field(default_factory=time.monotonic)
    retry_at: float = 0.0
    next_reminder: float = 0.0


class Tenant:
    """One table of `outbox.tables`. The threads share it; `Roster` guards what the workers' turns depend on."""

    def __init__(self, table: OutboxTable, shared: Settings, senders: list[str]) -> None:
        self.table, self.name, self.settings = table, table.name, table.settings(shared)
        self.health, self.size = SettlementHealth(self.settings), BatchSize(shared.outbox)
        self.ownership = Ownership()
        self.ownership.senders = senders
        self.checked: Store | None = None  # the model for each thread's own store
        self.sequence: int | None = None  # if each new row moves it
        self.failing: dict[str, Failing] = {}
        self.is_gone = self.is_locked = self.has_holds = self.has_backlog = False
        self.workers = 0
        self._active_until = self._locked_since = 0.0
        self._needs_check, self._checking = True, Lock()

    @property
    def is_active(self) -> bool:
        return time.monotonic() < self._active_until

    def stay_active(self) -> None:
        self._active_until = time.monotonic() + _ACTIVE_FOR

    def retry_at(self, work: str) -> float:
        return failing.retry_at if (failing := self.failing.get(work)) else 0.0

    def note_lock(self, is_locked: bool) -> None:
        """No work is tried on a locked outbox, so none fails. A lock that lasts is reported as a failure itself."""
        now = time.monotonic()
        self.is_locked, self._locked_since = is_locked, self._locked_since if self.is_locked else now
        if not is_locked:
            self._recovered(LOCK)
        elif now >= max(self._locked_since + _LOCK_PATIENCE, self.retry_at(LOCK)):
            why = "another transaction has locked the table or its sequence, or waits to, as a migration does"
            self.failed(LOCK, Unavailable(why))

    def check(self, conn: Connection) -> None:
        """Makes a starting publisher's checks, at first and after publishing has failed."""
        with self._checking:
            if not self._needs_check:
                return
            require_unlocked(conn, self.settings, self.table)
            store = open_store(conn, self.settings, self.checked)
            store.start_publishing(self.health)
            Encoder(self.settings, store.name, store.mapping.columns)
            if self.checked is None:
                log_opening(store)
            self.sequence = store.sequence.oid if store.sequence and store.sequence.carries_floor else None
            self.checked, self._needs_check = store, False

    @contextmanager
    def containing(self, work: str, conn: Connection, *, ends: bool = True) -> Iterator[None]:
        """Records the body's failure as this outbox's, unless it is a server's: then it is the loop's outage.

        Without `ends`, the body is only a part of the work, and its success does not end a run of failures.
        """
        try:
            yield
        except Exception as error:
            is_lost = conn.closed and isinstance(error, psycopg.Error)
            if is_lost or isinstance(error, KafkaUnavailable | psycopg.errors.ReadOnlySqlTransaction):
                raise
            if conn.pgconn.transaction_status or conn.pgconn.pipeline_status:
                conn.close()
            self.failed(work, error)
        else:
            if ends:
                self._recovered(work)

    def _recovered(self, work: str) -> None:
        if failing := self.failing.pop(work, None):
            seconds = round(time.monotonic() - failing.since, 1)
            log.info("outbox_failing_over", outbox=self.name, work=work, seconds=seconds)

    def failed(self, work: str, error: Exception) -> None:
        self._needs_check |= work == PUBLISHING
        failing, now = self.failing.get(work) or Failing(), time.monotonic()
        failing.error, failing.kind, failing.attempts = describe(error), kind_of(error), failing.attempts + 1
        failing.needs_operator = isinstance(error, RelayError) and error.exit_code == EXIT_ATTENTION
        failing.retry_at = now + jittered(failing.attempts, 0.1, LONGEST_BACKOFF)
        self.failing[work] = failing
        metrics.ERRORS.labels(failing.kind).inc()
        if now >= failing.next_reminder:
            failing.next_reminder = now + _REMINDER_INTERVAL
            trace = error if failing.kind == "internal" else None
            log.error("outbox_failing", outbox=self.name, work=work, error=failing.error, exc_info=trace)
