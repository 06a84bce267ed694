"""The loop that makes one transactional publisher the outbox's owner."""

import secrets
import time
from contextlib import closing, suppress

from relay.config import Settings
from relay.errors import KafkaUnavailable
from relay.kafka.cluster import Cluster
from relay.outbox.candidacy import Candidacy
from relay.outbox.delivery import Ownership
from relay.outbox.delivery.term import Term
from relay.outbox.store import Store, StoreLink
from relay.outbox.store.intents import OwnerState

RENEWAL_INTERVAL = 1.0
COPY_CHECK_INTERVAL = 60.0
_POLL = 0.1


class Owner:
    """Stands by while another publisher's lock is there, and takes over when it is gone."""

    name = "outbox-owner"

    def __init__(self, settings: Settings, cluster: Cluster, ownership: Ownership) -> None:
        self._settings, self._cluster, self._ownership = settings, cluster, ownership
        self._candidacy = Candidacy(settings, cluster, ownership)
        self.link = StoreLink(settings)
        self._next_renewal = self._next_copy_check = 0.0

    def step(self) -> float:
        if term := self._ownership.term:
            if time.monotonic() >= self._next_renewal:
                self._next_renewal = time.monotonic() + RENEWAL_INTERVAL
                term.is_over |= not self.link.open().intents.keep_token(term.token, renewing=True)
            if time.monotonic() >= self._next_copy_check:
                self._next_copy_check = time.monotonic() + COPY_CHECK_INTERVAL
                self._look_for_a_copy(term)
            return _POLL
        if self._candidacy.has_lost_its_term:
            self.recover()
        store = self.link.open()
        if (owner := store.intents.owner()) is None:
            store.check_mode()
        elif self._candidacy.is_vacant(store.name, owner):
            self._take_over(store, owner)
        return _POLL

    def _take_over(self, store: Store, old: OwnerState) -> None:
        self._cluster.ping()
        token, candidacy = secrets.randbits(63), self._candidacy
        with closing(StoreLink(self._settings)) as link:  # the lock's connection is in a transaction
            working = link.open()
            if working.intents.owner() != old:  # on an overloaded server, a renewal can outlast two looks
                return
            # Only now, since nothing renews the lock until the term begins, and opening can be slow.
            store.intents.keep_token(token, renewing=False)
            if candidacy.store_token(working, old, token) and candidacy.begin_term(working, old, token):
                self._next_copy_check = time.monotonic() + COPY_CHECK_INTERVAL
                return
        self.link.close()

    def _look_for_a_copy(self, term: Term) -> None:
        with suppress(KafkaUnavailable):
            if self._candidacy.has_sent_since_last_check(term) and (
                why := self._candidacy.sign_of_a_copy(term)
            ):
                self.recover()
                self.link.open().intents.stop(term.token, why)

    def recover(self) -> None:
        self._candidacy.resign()
        self.link.close()

    close = recover
