"""The outboxes that a process serves, and whose turn it is."""

import time
from collections.abc import Collection, Iterable
from threading import Condition

import structlog

from relay.config import Settings
from relay.outbox.store import worker_count
from relay.outbox.store.tables import OutboxTable
from relay.outbox.tenants.tenant import PUBLISHING, Tenant
from relay.runtime import metrics

log = structlog.get_logger()

_LONGEST_WAIT = 0.5


class Roster:
    """Gives the workers one batch at a time, from the outbox that has waited longest.

    The express worker never gets one that has a backlog or is failing, so it is soon free for a quiet one.
    """

    def __init__(self, settings: Settings, senders: list[str]) -> None:
        self._settings, self._senders, self._most_workers = settings, senders, worker_count(settings)
        self._changed = Condition()
        self._due: dict[Tenant, float] = {}
        self.tenants: list[Tenant] = []  # replaced whole, so any thread may go through it
        self.has_looked = False

    def update(self, tables: Collection[OutboxTable]) -> None:
        """A table that was dropped and created again has another oid, and so is another tenant."""
        known = {tenant.table: tenant for tenant in self.tenants}
        self.tenants = [known.get(t) or Tenant(t, self._settings, self._senders) for t in tables]
        self.has_looked = True
        for table in known.keys() - set(tables):
            with self._changed:
                known[table].is_gone = True
                self._due.pop(known[table], None)
            known[table].ownership.end_term()
            metrics.forget_outbox(known[table].settings.outbox)
            log.info("outbox_gone", outbox=table.name)
        self.wake(tenant for tenant in self.tenants if tenant.table not in known)

    def wake(self, tenants: Iterable[Tenant], delay: float = 0.0) -> None:
        """Has these polled, also if a worker is polling one now."""
        if woken := list(tenants):
            with self._changed:
                for tenant in woken:
                    self._set_due(tenant, time.monotonic() + delay)
                self._changed.notify_all()

    def take(self, *, is_express: bool) -> Tenant | None:
        """Waits briefly for an outbox to be due. The worker must give it back."""
        with self._changed:
            first = self._next_for(is_express)
            if (wait := self._due[first] - time.monotonic() if first else _LONGEST_WAIT) > 0:
                self._changed.wait(min(wait, _LONGEST_WAIT))
                first = self._next_for(is_express)
            if first is None or self._due[first] > time.monotonic():
                return None
            del self._due[first]
            first.workers += 1
            if first.has_backlog and first.workers < self._most_workers:
                self._set_due(first, time.monotonic())
                self._changed.notify_all()
            return first

    def give_back(self, tenant: Tenant, wait: float | None, *, has_backlog: bool, is_express: bool) -> None:
        """`wait` is the time until its next poll, or None if only a sign of work is to cause one."""
        with self._changed:
            tenant.workers, tenant.has_backlog = tenant.workers - 1, has_backlog
            if PUBLISHING in tenant.failing:
                self._due.pop(tenant, None)
                self._set_due(tenant, 0)
            elif wait is not None:
                self._set_due(tenant, time.monotonic() + wait)
            # Otherwise this worker takes it again, and so can use the batch that it has read ahead.
            if tenant in self._due and (is_express or not has_backlog):
                self._changed.notify_all()

    def is_only_backlog(self, tenant: Tenant) -> bool:
        with self._changed:
            return not any(other.has_backlog for other in self._due if other is not tenant)

    def _set_due(self, tenant: Tenant, at: float) -> None:
        if not tenant.is_gone:
            self._due[tenant] = max(min(self._due.get(tenant, at), at), tenant.retry_at(PUBLISHING))

    def _next_for(self, is_express: bool) -> Tenant | None:
        def may_take(tenant: Tenant) -> bool:
            is_failing = PUBLISHING in tenant.failing
            if tenant.is_locked or (is_express and (tenant.has_backlog or is_failing)):
                return False
            return tenant.workers < (self._most_workers if tenant.has_backlog and not is_failing else 1)

        return min(filter(may_take, self._due), key=self._due.__getitem__, default=None)
