"""Gives each outbox that has holds a turn with its retrier."""

import time
from threading import Event

from relay.outbox.delivery import Routes
from relay.outbox.retrier import Retrier
from relay.outbox.tenants.keeper import REST_FACTOR
from relay.outbox.tenants.links import TenantsLink, TenantStore
from relay.outbox.tenants.roster import Roster
from relay.outbox.tenants.senders import TenantSender
from relay.outbox.tenants.tenant import Tenant
from relay.runtime import metrics

_POLL = 0.1


class TenantRetries:
    """The loop of retries and probes. It has a connection and a producer only while some outbox has holds."""

    name = Retrier.name

    def __init__(
        self, roster: Roster, routes: Routes, link: TenantsLink, sender: TenantSender, stopping: Event
    ) -> None:
        self._roster, self._routes, self._stopping = roster, routes, stopping
        self._link, self._sender = link, sender
        self._retriers: dict[Tenant, Retrier] = {}
        self._due: dict[Tenant, float] = {}

    def has_given_up_for_now(self, tenant: Tenant) -> bool:
        if tenant.settings.outbox.transactional and not tenant.ownership.term:
            return True
        return bool((retrier := self._retriers.get(tenant)) and retrier.has_given_up_for_now())

    def step(self) -> float:
        for tenant in [t for t in self._retriers if t.is_gone or not t.has_holds]:
            del self._retriers[tenant], self._due[tenant]
            self._routes.reopen_all_but((), tenant.settings.outbox.table)
            metrics.set_outbox(metrics.WAITING, tenant.settings.outbox, 0)
        for tenant in self._roster.tenants:
            may_send = tenant.checked and (tenant.ownership.term or not tenant.settings.outbox.transactional)
            if tenant.has_holds and may_send and tenant not in self._retriers:
                source, self._due[tenant] = TenantStore(self._link, tenant), 0.0
                self._retriers[tenant] = Retrier(
                    tenant.settings, self._routes, source, self._sender.delivery, self._stopping
                )
        if not self._retriers:
            self.close()
            return 5 * _POLL
        self._link.connect()
        first = min((t for t in self._due if not t.is_locked), key=self._due.__getitem__, default=None)
        if first is None or self._due[first] > time.monotonic():
            return _POLL
        processor = time.thread_time()
        self._take_turn(first, self._retriers[first])
        return min(REST_FACTOR * (time.thread_time() - processor), _POLL)

    def _take_turn(self, tenant: Tenant, retrier: Retrier) -> None:
        """A hold that is opened just as the retrier finds none is noticed by the next survey."""
        pause = 1.0
        try:
            with (
                tenant.containing(self.name, self._link.connect()),
                self._sender.serving(tenant, self._link.store(tenant)),
            ):
                pause = retrier.step()
                tenant.has_holds = retrier.has_holds
        finally:
            self._due[tenant] = max(time.monotonic() + pause, tenant.retry_at(self.name))

    def recover(self) -> None:
        for retrier in self._retriers.values():
            retrier.recover()
        self.close()

    def close(self) -> None:
        self._link.close()
        self._sender.delivery.close()
