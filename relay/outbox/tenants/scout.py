"""The loop that finds the outboxes, and tells the workers which of them to poll."""

import time

import structlog

from relay.config import Settings
from relay.errors import Refusal
from relay.outbox.delivery.routes import Pin, Routes
from relay.outbox.store.activity import Activity
from relay.outbox.store.tables import find_outboxes
from relay.outbox.tenants.links import CommonLink
from relay.outbox.tenants.roster import Roster
from relay.outbox.tenants.tenant import PUBLISHING, Tenant
from relay.runtime import metrics

log = structlog.get_logger()

_SURVEY_INTERVAL = 5.0
_BUSY_LOOK, _IDLE_LOOK = 0.025, 0.1
_BUSY_FOR = 1.0
# For an outbox whose sequence does not show its new rows, while the database has any commits.
_BLIND_POLL = 0.25


class Scout:
    """Needs only the database, and waits for no lock of an outbox."""

    name = "outbox-tables"

    def __init__(self, settings: Settings, roster: Roster, routes: Routes, link: CommonLink) -> None:
        self._settings, self._roster, self._routes, self._link = settings, roster, routes, link
        self._activity: Activity | None = None
        self._writes: dict[Tenant, int] = {}
        self._watched: set[int] = set()  # the sequences of the last look
        self._at_start: list[Tenant] = []
        self._next_survey = self._last_sign = 0.0
        self.pins: dict[str, Pin] = {}

    def step(self) -> float:
        with self._link.borrow() as conn:
            if self._activity is None or self._activity.conn is not conn:
                self._activity, self._next_survey = Activity(conn, self._settings), 0.0
            if time.monotonic() >= self._next_survey:
                self._survey(self._activity)
                self._next_survey = time.monotonic() + _SURVEY_INTERVAL
            if not self._activity.is_unchanged():
                self._look(self._activity)
        self._refuse_if_none_can_start()
        return _BUSY_LOOK if time.monotonic() - self._last_sign < _BUSY_FOR else _IDLE_LOOK

    def _survey(self, activity: Activity) -> None:
        roster, label, is_first = self._roster, self._settings.outbox.label, not self._roster.has_looked
        tables, had_any = find_outboxes(activity.conn, self._settings), bool(roster.tenants)
        roster.update(tables)
        if is_first:
            self._at_start = roster.tenants
        if not tables and (is_first or had_any):
            log.warning("no_outboxes", tables=label, fix="create a matching schema, and run `relay migrate`")
        before, self._writes = self._writes, {}
        for tenant, found in zip(roster.tenants, activity.survey(tables), strict=True):
            self._writes[tenant] = found.writes
            tenant.has_holds |= found.has_holds
            if found.writes != before.get(tenant, found.writes):
                tenant.stay_active()
                roster.wake([tenant])
        self.pins = self._routes.pins(activity.conn) if self._routes.pinned else {}
        self._routes.reopen_all_but((), label)
        metrics.TABLES.labels(label).set(len(tables))
        metrics.FAILING_TABLES.labels(label).set(sum(bool(tenant.failing) for tenant in roster.tenants))

    def _look(self, activity: Activity) -> None:
        tenants = self._roster.tenants
        watched = {tenant: tenant.sequence for tenant in tenants if tenant.sequence}
        signs = activity.look(set(watched.values()), [tenant.table.oid for tenant in tenants])
        woken = []
        for tenant in tenants:
            sequence = watched.get(tenant, 0)
            tenant.note_lock(tenant.table.oid in signs.locked or sequence in signs.locked)
            if sequence in signs.written or tenant.name in signs.released:
                woken.append(tenant)
                if sequence in self._watched:  # at its first look, every sequence seems to have moved
                    tenant.stay_active()
                    self._last_sign = time.monotonic()
        self._watched = set(watched.values())
        self._roster.wake(woken)
        self._roster.wake((t for t in tenants if t.checked and t not in watched), _BLIND_POLL)

    def _refuse_if_none_can_start(self) -> None:
        """Settings that fit none of the outboxes end the daemon, as they would with one."""
        if any(tenant.checked or tenant.is_gone for tenant in self._at_start):
            self._at_start = []
        failures = [tenant.failing.get(PUBLISHING) for tenant in self._at_start]
        if failures and failures[0] and all(each and each.kind == "configuration" for each in failures):
            raise Refusal(f"No outbox can be published. {self._at_start[0].name}: {failures[0].error}")

    def recover(self) -> None:
        self._link.close()

    close = recover
