"""The publisher of many outboxes as a whole, and when a drain of them is over."""

import time
from collections.abc import Callable
from functools import partial
from threading import Event, Lock

from relay.config import Settings
from relay.kafka.cluster import Cluster
from relay.outbox.delivery import Routes
from relay.outbox.drain import DRAIN_PATIENCE, DrainCheck
from relay.outbox.store import StoreSource
from relay.outbox.store.activity import require_unlocked
from relay.outbox.tenants.keeper import Chore, Keeper
from relay.outbox.tenants.links import CommonLink, TenantsLink, TenantStore
from relay.outbox.tenants.owners import TenantOwners
from relay.outbox.tenants.retries import TenantRetries
from relay.outbox.tenants.roster import Roster
from relay.outbox.tenants.scout import Scout
from relay.outbox.tenants.senders import TenantSender
from relay.outbox.tenants.tenant import LOCK, PUBLISHING, Tenant
from relay.outbox.tenants.worker import EXPRESS, TenantWorker
from relay.outbox.upkeep import TopicWatch
from relay.runtime import metrics
from relay.runtime.loop import Loop

_DRAINING = "drain"
# The work without which a drain cannot finish.
_NEEDED = (PUBLISHING, LOCK, TenantOwners.name, TenantRetries.name, _DRAINING)


class TenantsService:
    """Builds the loops. `chores` run for each outbox, and `inspect` says what else is wrong with a drained one."""

    def __init__(
        self,
        settings: Settings,
        cluster: Cluster,
        chores: list[Chore],
        inspect: Callable[[Settings, StoreSource], list[str]],
    ) -> None:
        metrics.start_outbox(settings.outbox.label)
        self.stopping, self.linger = Event(), settings.outbox.drain_on_stop
        self._cluster, self._inspect = cluster, inspect
        workers = [*map(str, range(1, settings.outbox.workers + 1)), EXPRESS]
        self.roster = roster = Roster(settings, [*(f"worker-{name}" for name in workers), "retrier"])
        routes, common = Routes(settings, cluster), CommonLink(settings)

        def sending(name: str) -> tuple[TenantsLink, TenantSender]:
            return TenantsLink(settings), TenantSender(settings, routes, self.stopping, name, common)

        scout = Scout(settings, roster, routes, common)
        self._retries = TenantRetries(roster, routes, *sending("retrier"), self.stopping)
        self.loops: list[Loop] = [
            scout,
            *(TenantWorker(name, roster, routes, *sending(f"worker-{name}")) for name in workers),
            self._retries,
            Keeper(roster, TenantsLink(settings), chores),
            TopicWatch(routes, lambda: scout.pins, settings.outbox.label),
            *([TenantOwners(settings, cluster, roster, common)] if settings.outbox.transactional else []),
        ]
        self._link, self._lock = TenantsLink(settings), Lock()
        self._checks: dict[Tenant, DrainCheck] = {}
        self._last_busy: Tenant | None = None

    def outboxes(self) -> dict[str, str]:
        """The name of each outbox that can be written to, and its label in metrics."""
        return {t.name: t.settings.outbox.label for t in self.roster.tenants if t.checked and not t.is_locked}

    def leftovers(self) -> list[str] | None:
        """An outbox that keeps failing is a leftover, so that it does not keep the drain from ending."""
        if not self.roster.has_looked:
            return None
        found, tenants, is_over = [], self.roster.tenants, True
        with self._lock:
            for tenant in sorted(tenants, key=lambda tenant: tenant is not self._last_busy):
                if (own := self._leftovers_of(tenant)) is not None:
                    found += own
                    continue
                is_over = False
                self.roster.wake([tenant])
                # Holds and failures are each given some seconds, which must pass for all outboxes together.
                if not (tenant.failing or (tenant.has_holds and not tenant.has_backlog)):
                    self._last_busy = tenant
                    break
        return found if is_over and {*tenants} >= {*self.roster.tenants} else None

    def _leftovers_of(self, tenant: Tenant) -> list[str] | None:
        found = None
        if tenant.checked and time.monotonic() >= tenant.retry_at(_DRAINING):
            if tenant not in self._checks:
                has_given_up = partial(self._retries.has_given_up_for_now, tenant)
                self._checks[tenant] = DrainCheck(self._cluster, has_given_up)
            with tenant.containing(_DRAINING, self._link.connect()):
                store = self._link.store(tenant)
                require_unlocked(store.conn, tenant.settings, tenant.table)
                if (found := self._checks[tenant].leftovers(store)) is None:
                    tenant.stay_active()
                else:
                    found = found + self._inspect(tenant.settings, TenantStore(self._link, tenant))
        if found is not None and _DRAINING not in tenant.failing:
            return found
        # A failure that needs the operator names its fix, so it comes before those that it causes.
        for work, failing in sorted(tenant.failing.copy().items(), key=lambda f: not f[1].needs_operator):
            has_lasted = time.monotonic() - failing.since > DRAIN_PATIENCE
            if failing.needs_operator or (has_lasted and work in _NEEDED):
                return [f"{tenant.name}: {failing.error}"]
        return None
