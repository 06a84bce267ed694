"""The publisher's step, for whichever outbox is next."""

import sys

from relay.errors import Unavailable
from relay.outbox.delivery import BatchAborted, Routes
from relay.outbox.publisher import publish_next
from relay.outbox.tenants.links import TenantsLink
from relay.outbox.tenants.roster import Roster
from relay.outbox.tenants.senders import TenantSender
from relay.outbox.tenants.tenant import PUBLISHING, Tenant

EXPRESS = "express"
_EXPRESS_ROWS = 500
# For rows that are ready, but whose lanes or cursor somebody else has.
_CONTENDED_POLL = 0.05
_AFTER_OUTAGE = 0.5


class TenantWorker:
    """One worker's loop. The one that is called express takes only small batches."""

    def __init__(
        self, name: str, roster: Roster, routes: Routes, link: TenantsLink, sender: TenantSender
    ) -> None:
        self.name, self._is_express = f"publisher-{name}", name == EXPRESS
        self._roster, self._cluster, self._link, self._sender = roster, routes.cluster, link, sender
        self._recovering = True

    def step(self) -> float:
        """Publishes one batch. After a failure it returns only once both servers have answered."""
        conn = self._link.connect()
        if self._recovering:
            self._ping()
        if (tenant := self._roster.take(is_express=self._is_express)) is None:
            return 0
        # If the outbox itself causes outages, as by ending sessions, this keeps it from the express worker.
        wait: float | None = _AFTER_OUTAGE
        has_backlog = True
        try:
            with tenant.containing(PUBLISHING, conn):
                tenant.check(conn)
                wait, has_backlog = self._take_turn(tenant)
        finally:
            self._roster.give_back(tenant, wait, has_backlog=has_backlog, is_express=self._is_express)
        return 0

    def _take_turn(self, tenant: Tenant) -> tuple[float | None, bool]:
        """Returns the time until the outbox's next poll, if it needs one, and whether it has a backlog."""
        store = self._link.store(tenant)
        store.reads_ahead = (
            not self._is_express and tenant.has_backlog and self._roster.is_only_backlog(tenant)
        )
        with self._sender.serving(tenant, store) as delivery:
            if not delivery.start_if_owner():
                return None, False  # a takeover wakes it
            try:
                most_rows = _EXPRESS_ROWS if self._is_express else sys.maxsize
                batch = publish_next(store, delivery, tenant.size, most_rows)
            except BatchAborted:
                tenant.size.narrow(to_one=False)
                return _CONTENDED_POLL, tenant.has_backlog
        if batch is None:
            return (_CONTENDED_POLL, tenant.has_backlog) if store.has_ready_rows() else (None, False)
        tenant.size.follow(batch)
        tenant.stay_active()
        tenant.has_holds |= bool(batch.stops)
        self._recovering = bool(batch.unavailable)
        if (batch.is_full and tenant.has_backlog) or store.has_ready_rows():
            return 0, batch.is_full
        return None, False

    def _ping(self) -> None:
        """An owner that cannot reach Kafka makes way for a standby that can."""
        try:
            self._cluster.ping()
        except Unavailable:
            for tenant in self._roster.tenants:
                tenant.ownership.end_term()
            raise
        self._recovering = False

    def recover(self) -> None:
        self._recovering = True
        self._link.close()
        self._sender.delivery.close()

    close = recover
