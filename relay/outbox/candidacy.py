"""One publisher's way to own one transactional outbox: stand by, take over, resolve the predecessor's batches."""

import os
import shlex
import socket
import time
from functools import partial

import psycopg
import structlog

from relay.config import Settings
from relay.errors import Unavailable
from relay.kafka.cluster import Cluster
from relay.outbox.delivery import Ownership
from relay.outbox.delivery.outcomes import GroupOffsets, Outcomes
from relay.outbox.delivery.term import Term
from relay.outbox.store import Store
from relay.outbox.store.intents import Intent, OwnerState, unfinished
from relay.outbox.store.tables import words_for
from relay.runtime import metrics

log = structlog.get_logger()

RESET = ("transactions", "reset")
IS_COPY = (
    "this database is a copy of the one that was set up for Kafka transactions, or was restored or upgraded, "
    "so another publisher may be using its transactional ids"
)

_REMINDER_INTERVAL = 300.0


class Candidacy:
    """The steps of a takeover. The caller draws the token, and keeps the lock on it that tells others it lives.

    The lock only decides when to take over. What keeps batches apart is the token, which every intent needs.
    """

    def __init__(self, settings: Settings, cluster: Cluster, ownership: Ownership) -> None:
        self._settings, self._cluster, self._ownership = settings, cluster, ownership
        self._label = settings.outbox.label
        self._token: int | None = None  # the last one that this process stored
        self._term: Term | None = None  # until its end has been reported
        self._next_reminder = 0.0
        self._checked_numbers: dict[str, int] = {}
        self._last_seen: OwnerState | None = None

    @property
    def has_lost_its_term(self) -> bool:
        return bool(self._term and self._term.is_over)

    def is_vacant(self, outbox: str, owner: OwnerState) -> bool:
        """Reports what has changed since the last look, and says whether to take over."""
        self._report(outbox, owner)
        before, self._last_seen = self._last_seen, owner
        # A living owner's lock is missing for an instant at each renewal, so one look is not enough.
        is_vacant = owner.token in (None, self._token) or (not owner.is_alive and owner == before)
        return is_vacant and not owner.stopped

    def store_token(self, store: Store, old: OwnerState, token: int) -> bool:
        """Returns False if another publisher was faster."""
        publisher = f"{socket.gethostname()}, process {os.getpid()}"
        if is_stored := store.intents.take_over(old, token, publisher, self._ownership.senders):
            self._token = token
        return is_stored

    def begin_term(
        self, store: Store, old: OwnerState, token: int, numbers: GroupOffsets | None = None
    ) -> bool:
        """Follows `store_token`. Returns False if publishing must stop instead."""
        if why := self._resolve(store, old.identity, token, numbers):
            if store.intents.stop(token, why):
                self._report_stop(store.name, why)
            return False
        inherited = {intent.sender: intent for intent in store.intents.last()}
        self._term = self._ownership.latest = Term(old.identity, token, inherited)
        metrics.set_outbox(metrics.OWNER, self._settings.outbox, 1)
        log.info("took_over", outbox=store.name, previous=old.publisher)
        return True

    def has_sent_since_last_check(self, term: Term) -> bool:
        return term.finished() != self._checked_numbers

    def sign_of_a_copy(self, term: Term, numbers: GroupOffsets | None = None) -> str | None:
        """A physical copy's publisher fences this one only while both are on the same transactional ids."""
        finished = term.finished()
        foreign = Outcomes(self._settings, self._cluster, term.identity, numbers).foreign_batch(term)
        self._checked_numbers = finished
        return _unknown_batch(*foreign) if foreign else None

    def resign(self) -> None:
        self._ownership.end_term()
        self._last_seen = None
        metrics.set_outbox(metrics.OWNER, self._settings.outbox, 0)

    def _resolve(self, store: Store, identity: str, token: int, numbers: GroupOffsets | None) -> str | None:
        """Finishes every intent, or says why publishing must stop. No producer is fenced on behalf of a copy."""
        if store.intents.is_copy():
            return IS_COPY
        outcomes, intents = Outcomes(self._settings, self._cluster, identity, numbers), store.intents.last()
        if unknown := outcomes.unknown_batch(intents):
            return _unknown_batch(*unknown)
        for intent in unfinished(intents):
            outcomes.end_transaction(intent, partial(_require_token, store, token))
            committed = intent.state == "committed" or outcomes.was_committed(intent)
            if committed is None:
                return (
                    f"Kafka no longer has the number or the records of batch {intent.number} of {intent.sender}, "
                    f"so it cannot say whether those {len(intent.ids):,} event(s) were published"
                )
            self._finish(store, intent, committed)
        return None

    def _finish(self, store: Store, intent: Intent, committed: bool) -> None:
        if committed:
            try:
                metrics.PUBLISHED.labels(self._label).inc(store.settle_committed(intent))
            except psycopg.errors.LockNotAvailable:
                raise Unavailable(
                    f"batch {intent.number} of {intent.sender} is in Kafka, but another transaction has locked one of "
                    f"its rows (ids {min(intent.ids)} to {max(intent.ids)}) or a lane. Publishing waits for it"
                ) from None
        else:
            store.intents.finish(intent, "aborted")
            metrics.ABORTS.labels(self._label).inc()
        batch = {"sender": intent.sender, "number": intent.number, "events": len(intent.ids)}
        log.info("batch_resolved", outbox=store.name, **batch, committed=committed)

    def _report(self, outbox: str, owner: OwnerState) -> None:
        term, self._term = self._term, None
        if term and (term.was_fenced or owner.token != term.token):
            metrics.FENCED.labels(self._label).inc()
            log.warning("fenced", outbox=outbox, owner=owner.publisher)
        if owner.is_alive and not (self._last_seen and self._last_seen.token == owner.token):
            log.info("standing_by", outbox=outbox, owner=owner.publisher)
        self._report_stop(outbox, owner.stopped)

    def _report_stop(self, outbox: str, why: str | None) -> None:
        if why or self._next_reminder:
            metrics.set_outbox(metrics.TRANSACTIONS_STOPPED, self._settings.outbox, bool(why))
        if not why:
            self._next_reminder = 0.0
        elif time.monotonic() >= self._next_reminder:
            self._next_reminder = time.monotonic() + _REMINDER_INTERVAL
            fix = shlex.join(["relay", *words_for(self._settings, outbox, RESET)])
            log.error("transactions_stopped", outbox=outbox, problem=why, fix=fix)


def _unknown_batch(last: Intent, number: int) -> str:
    return (
        f"Kafka has a batch {number} of {last.sender} that this database does not know. "
        "Either PostgreSQL has lost commits, or a copy of the database is publishing too"
    )


def _require_token(store: Store, token: int) -> None:
    if not store.intents.has_token(token):
        raise Unavailable("another publisher has taken over")
