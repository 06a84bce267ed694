"""The loop that makes a transactional publisher the owner of each of its outboxes."""

import secrets
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple

from relay.config import Settings
from relay.errors import KafkaUnavailable, Unavailable
from relay.kafka.cluster import Cluster
from relay.outbox.candidacy import Candidacy
from relay.outbox.delivery.outcomes import read_numbers
from relay.outbox.owner import COPY_CHECK_INTERVAL, RENEWAL_INTERVAL, Owner
from relay.outbox.store import Store
from relay.outbox.store.intents import OwnerState
from relay.outbox.store.owners import OwnerRows
from relay.outbox.tenants.links import CommonLink, TenantsLink
from relay.outbox.tenants.roster import Roster
from relay.outbox.tenants.tenant import Tenant
from relay.postgres.connection import Link
from relay.runtime import metrics

_POLL = 0.25
_AT_ONCE = 100


class _Bid(NamedTuple):
    """A takeover that is under way."""

    tenant: Tenant
    old: OwnerState
    token: int


class TenantOwners:
    """Each outbox has its own owner and token. One connection has the locks on all of this process's tokens."""

    name = Owner.name

    def __init__(self, settings: Settings, cluster: Cluster, roster: Roster, common: CommonLink) -> None:
        self._settings, self._cluster, self._roster, self._common = settings, cluster, roster, common
        self._locks, self._rows = Link(settings.database), OwnerRows(settings)
        self._candidacies: dict[Tenant, Candidacy] = {}
        self._bids: list[_Bid] = []
        self._next_renewal, self._next_copy_check = 0.0, time.monotonic() + COPY_CHECK_INTERVAL

    def step(self) -> float:
        self._follow_roster()
        self._renew()
        if time.monotonic() >= self._next_copy_check:
            self._next_copy_check = time.monotonic() + COPY_CHECK_INTERVAL
            with suppress(KafkaUnavailable):
                self._look_for_copies()
        self._bids = self._vacancies()
        if not self._bids:
            return _POLL
        try:
            self._take_over()
        finally:
            self._bids, self._next_renewal = [], 0.0
        return 0

    def _follow_roster(self) -> None:
        for tenant, candidacy in list(self._candidacies.items()):
            if candidacy.has_lost_its_term:
                candidacy.resign()
                self._next_renewal = 0.0
            if tenant.is_gone:
                del self._candidacies[tenant]
                metrics.forget_outbox(tenant.settings.outbox)
        for tenant in self._roster.tenants:
            if tenant.checked and tenant not in self._candidacies:
                self._candidacies[tenant] = Candidacy(tenant.settings, self._cluster, tenant.ownership)

    def _renew(self) -> None:
        if time.monotonic() < self._next_renewal:
            return
        terms = [term for tenant in self._candidacies if (term := tenant.ownership.term)]
        valid: set[int] = set()
        try:
            tokens = {term.token for term in terms} | {bid.token for bid in self._bids}
            valid = self._rows.keep_tokens(self._locks.conn, tokens)
        except BaseException:
            self._locks.close()
            raise
        finally:
            for term in terms:
                term.is_over |= term.token not in valid
        self._next_renewal = time.monotonic() + RENEWAL_INTERVAL

    def _vacancies(self) -> list[_Bid]:
        now = time.monotonic()
        wanted = [t for t in self._candidacies if not t.ownership.term and t.retry_at(self.name) <= now]
        if not wanted:
            return []
        with self._common.borrow() as conn:
            owners = self._rows.read(conn, [tenant.name for tenant in wanted])
        bids = []
        for tenant in wanted:
            if (owner := owners.get(tenant.name)) and self._candidacies[tenant].is_vacant(tenant.name, owner):
                bids.append(_Bid(tenant, owner, secrets.randbits(63)))
            elif owner is None or owner.is_alive or owner.stopped:
                tenant.failing.pop(self.name, None)
        return bids[:_AT_ONCE]

    def _take_over(self) -> None:
        """Stores every token, then asks Kafka about all of the outboxes at once, and then resolves each."""
        self._cluster.ping()
        with closing(TenantsLink(self._settings)) as link:  # the locks' connection is in a transaction
            # Before the bids' locks are taken: connecting can be slow, and a renewal can outlast two looks.
            owners = self._rows.read(link.connect(), [bid.tenant.name for bid in self._bids])
            self._bids = [bid for bid in self._bids if owners.get(bid.tenant.name) == bid.old]
            self._next_renewal, won, senders = 0.0, [], []
            for bid in self._bids:
                with self._working_on(bid.tenant, link, ends=False) as store:
                    if self._candidacies[bid.tenant].store_token(store, bid.old, bid.token):
                        senders += [(bid.old.identity, intent.sender) for intent in store.intents.last()]
                        won.append(bid)
            numbers = read_numbers(self._cluster, senders) if won else {}
            for tenant, old, token in won:
                with self._working_on(tenant, link) as store:
                    self._candidacies[tenant].begin_term(store, old, token, numbers)
                    tenant.has_holds |= store.holds.exist()
                self._roster.wake([tenant])

    @contextmanager
    def _working_on(self, tenant: Tenant, link: TenantsLink, *, ends: bool = True) -> Iterator[Store]:
        """Kafka may be unable to say what became of one outbox's batch, and yet work for the others."""
        self._renew()
        with tenant.containing(self.name, link.connect(), ends=ends):
            try:
                yield link.store(tenant)
            except KafkaUnavailable as error:
                self._cluster.ping()
                raise Unavailable(str(error)) from None

    def _look_for_copies(self) -> None:
        terms = {
            tenant: term
            for tenant, candidacy in self._candidacies.items()
            if (term := tenant.ownership.term) and candidacy.has_sent_since_last_check(term)
        }
        senders = [(term.identity, sender) for term in terms.values() for sender in term.inherited]
        numbers = read_numbers(self._cluster, senders) if senders else {}
        for tenant, term in terms.items():
            if why := self._candidacies[tenant].sign_of_a_copy(term, numbers):
                term.is_over = True
                with closing(TenantsLink(self._settings)) as link:
                    link.store(tenant).intents.stop(term.token, why)

    def recover(self) -> None:
        """Terms outlast a failed takeover. If their locks are lost, the renewal ends them."""

    def close(self) -> None:
        for candidacy in self._candidacies.values():
            candidacy.resign()
        self._locks.close()
