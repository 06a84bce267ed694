"""Runs the loops that were written for one outbox on each of many, in turns and on one thread."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from relay.config import Settings
from relay.outbox.store import StoreSource
from relay.outbox.tenants.links import TenantsLink, TenantStore
from relay.outbox.tenants.roster import Roster
from relay.outbox.tenants.tenant import PUBLISHING, Tenant
from relay.outbox.upkeep import StoreUpkeep
from relay.runtime import metrics
from relay.runtime.loop import Loop

_POLL = 0.25
_STEP_TIME = 0.05
# Chores get a tenth of the processor's time, however many outboxes are in use.
REST_FACTOR = 9
_SHORTEST_INTERVAL = 2.0
_DORMANT_INTERVAL = 300.0


class Chore(NamedTuple):
    """Makes one outbox's loop. Unless it `is_constant`, it is seldom run on an outbox that does not change."""

    build: Callable[[Settings, StoreSource], Loop]
    is_constant: bool = False


@dataclass
class _Visit:
    """When one outbox's loop is to run next."""

    tenant: Tenant
    loop: Loop
    is_constant: bool
    due: float = 0.0
    due_if_dormant: float = 0.0

    def is_due(self, now: float) -> bool:
        tenant = self.tenant
        is_wanted = self.is_constant or now >= self.due_if_dormant or tenant.is_active or tenant.failing
        return now >= self.due and bool(is_wanted) and not tenant.is_locked


class Keeper:
    """The loop that tidies, measures, watches and prunes. It needs only the database."""

    name = "outbox-keeper"

    def __init__(self, roster: Roster, link: TenantsLink, chores: list[Chore]) -> None:
        self._roster, self._link, self._chores = roster, link, [Chore(StoreUpkeep), *chores]
        self._visits: dict[Tenant, list[_Visit]] = {}

    def step(self) -> float:
        conn, started, processor = self._link.connect(), time.monotonic(), time.thread_time()
        self._follow_roster()
        unchecked = [t for t in self._roster.tenants if not (t.checked or t.failing or t.is_locked)]
        if unchecked:  # the workers check none while Kafka is down
            with unchecked[-1].containing(PUBLISHING, conn, ends=False):
                unchecked[-1].check(conn)
            return 0
        due = [visit for visits in self._visits.values() for visit in visits if visit.is_due(started)]
        is_first_round = any(not visit.due for visit in due)
        for visit in sorted(due, key=attrgetter("due")):
            self._run(visit)
            if time.monotonic() - started > _STEP_TIME:
                return 0 if is_first_round else REST_FACTOR * (time.thread_time() - processor)
        return max(REST_FACTOR * (time.thread_time() - processor), _POLL)

    def _follow_roster(self) -> None:
        for tenant in [tenant for tenant in self._visits if tenant.is_gone]:
            del self._visits[tenant]
            metrics.forget_outbox(tenant.settings.outbox)
        for tenant in self._roster.tenants:
            if tenant.checked and tenant not in self._visits:
                source = TenantStore(self._link, tenant)
                self._visits[tenant] = [
                    _Visit(tenant, chore.build(tenant.settings, source), chore.is_constant)
                    for chore in self._chores
                ]

    def _run(self, visit: _Visit) -> None:
        tenant, loop, pause = visit.tenant, visit.loop, _SHORTEST_INTERVAL
        try:
            with tenant.containing(loop.name, self._link.connect()):
                pause = loop.step()
        finally:
            now = time.monotonic()
            pause = pause if visit.is_constant or tenant.has_backlog else max(pause, _SHORTEST_INTERVAL)
            visit.due = max(now + pause, tenant.retry_at(loop.name))
            visit.due_if_dormant = now + _DORMANT_INTERVAL * random.uniform(0.5, 1)
        # A backlog ages, and may have rows that gave no sign. A failure may mean that the table has changed.
        if loop.name in tenant.failing or (isinstance(loop, StoreUpkeep) and loop.backlog):
            tenant.stay_active()
            self._roster.wake([tenant])

    def recover(self) -> None:
        self._link.close()

    close = recover
