"""The loop that makes one transactional publisher the outbox's owner, and resolves its predecessor's batches."""

import os
import secrets
import socket
import time
from contextlib import closing, suppress
from functools import partial

import psycopg
import structlog

from relay.config import Settings
from relay.errors import KafkaUnavailable, Unavailable
from relay.kafka.cluster import Cluster
from relay.outbox.delivery import Ownership
from relay.outbox.delivery.outcomes import Outcomes
from relay.outbox.delivery.term import Term
from relay.outbox.store import Store, StoreLink
from relay.outbox.store.intents import Intent, OwnerState, unfinished
from relay.runtime import metrics

log = structlog.get_logger()

RESET = ("transactions", "reset")
IS_COPY = (
    "this database is a copy of the one that was set up for Kafka transactions, or was restored or upgraded, "
    "so another publisher may be using its transactional ids"
)

_POLL = 0.1
_RENEWAL_INTERVAL = 1.0
_COPY_CHECK_INTERVAL = 60.0
_REMINDER_INTERVAL = 300.0


class Owner:
    """Stands by while another publisher's lock is there, and takes over when it is gone.

    The lock only decides when to take over. What keeps batches apart is the token, which every intent needs.
    """

    name = "outbox-owner"

    def __init__(self, settings: Settings, cluster: Cluster, ownership: Ownership) -> None:
        self._settings, self._cluster, self._ownership = settings, cluster, ownership
        self._label = settings.outbox.table
        self.link = StoreLink(settings)
        self._token: int | None = None  # the last one that this process drew
        self._term: Term | None = None
        self._next_renewal = self._next_reminder = self._next_copy_check = 0.0
        self._checked_numbers: dict[str, int] = {}
        self._last_seen: OwnerState | None = None

    def step(self) -> float:
        if term := self._ownership.term:
            if time.monotonic() >= self._next_renewal:
                self._next_renewal = time.monotonic() + _RENEWAL_INTERVAL
                term.is_over |= not self.link.open().intents.keep_token(term.token, renewing=True)
            if time.monotonic() >= self._next_copy_check:
                self._next_copy_check = time.monotonic() + _COPY_CHECK_INTERVAL
                self._look_for_a_copy(term)
            return _POLL
        if self._term:
            self.recover()
        store = self.link.open()
        owner = store.intents.owner()
        if owner is None:
            store.check_mode()
            return _POLL
        self._report(store, owner)
        before, self._last_seen = self._last_seen, owner
        # A living owner's lock is missing for an instant at each renewal, so one look is not enough.
        is_vacant = owner.token in (None, self._token) or (not owner.is_alive and owner == before)
        if is_vacant and not owner.stopped:
            self._take_over(store, owner)
        return _POLL

    def _take_over(self, store: Store, old: OwnerState) -> None:
        self._cluster.ping()
        token = secrets.randbits(63)
        store.intents.keep_token(token, renewing=False)
        with closing(StoreLink(self._settings)) as link:  # the lock's connection is in a transaction
            working = link.open()
            publisher = f"{socket.gethostname()}, process {os.getpid()}"
            if working.intents.take_over(old, token, publisher, self._ownership.senders):
                self._token = token
                if why := self._resolve(working, old.identity, token):
                    if working.intents.stop(token, why):
                        self._report_stop(store, why)
                else:
                    inherited = {intent.sender: intent for intent in working.intents.last()}
                    self._term = self._ownership.latest = Term(old.identity, token, inherited)
                    self._next_copy_check = time.monotonic() + _COPY_CHECK_INTERVAL
                    metrics.OWNER.labels(self._label).set(1)
                    log.info("took_over", outbox=store.name, previous=old.publisher)
                    return
        self.link.close()

    def _look_for_a_copy(self, term: Term) -> None:
        """A physical copy's publisher fences this one only while both are on the same transactional ids."""
        numbers = term.finished()
        if numbers == self._checked_numbers:
            return
        with suppress(KafkaUnavailable):
            if foreign := Outcomes(self._settings, self._cluster, term.identity).foreign_batch(term):
                self.recover()
                self.link.open().intents.stop(term.token, _unknown_batch(*foreign))
            self._checked_numbers = numbers

    def _resolve(self, store: Store, identity: str, token: int) -> str | None:
        """Finishes every intent, or says why publishing must stop. No producer is fenced on behalf of a copy."""
        if store.intents.is_copy():
            return IS_COPY
        outcomes, intents = Outcomes(self._settings, self._cluster, identity), store.intents.last()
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

    def _report(self, store: Store, owner: OwnerState) -> None:
        term, self._term = self._term, None
        if term and (term.was_fenced or owner.token != term.token):
            metrics.FENCED.labels(self._label).inc()
            log.warning("fenced", outbox=store.name, owner=owner.publisher)
        if owner.is_alive and not (self._last_seen and self._last_seen.token == owner.token):
            log.info("standing_by", outbox=store.name, owner=owner.publisher)
        self._report_stop(store, owner.stopped)

    def _report_stop(self, store: Store, why: str | None) -> None:
        metrics.TRANSACTIONS_STOPPED.labels(self._label).set(bool(why))
        if not why:
            self._next_reminder = 0.0
        elif time.monotonic() >= self._next_reminder:
            self._next_reminder = time.monotonic() + _REMINDER_INTERVAL
            fix = " ".join(["relay", *RESET])
            log.error("transactions_stopped", outbox=store.name, problem=why, fix=fix)

    def recover(self) -> None:
        self._ownership.end_term()
        self._last_seen = None
        metrics.OWNER.labels(self._label).set(0)
        self.link.close()

    close = recover


def _unknown_batch(last: Intent, number: int) -> str:
    return (
        f"Kafka has a batch {number} of {last.sender} that this database does not know. "
        "Either PostgreSQL has lost commits, or a copy of the database is publishing too"
    )


def _require_token(store: Store, token: int) -> None:
    if not store.intents.has_token(token):
        raise Unavailable("another publisher has taken over")
