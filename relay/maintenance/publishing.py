"""Puts a publisher together with the services that run beside it."""

from functools import partial

from relay.config import Settings
from relay.kafka.cluster import Cluster
from relay.maintenance.retention import tenant_pruning
from relay.maintenance.scheduled import ScheduledService
from relay.maintenance.watch import UnseenRowsLoop, WatchService
from relay.outbox.service import OutboxService
from relay.outbox.tenants.keeper import Chore
from relay.outbox.tenants.service import TenantsService
from relay.runtime.loop import Service


def publishing_services(settings: Settings, cluster: Cluster, *, drain: bool) -> list[Service]:
    if not settings.outbox.is_many:
        return [
            OutboxService(settings, cluster),
            WatchService(settings, drain=drain),
            ScheduledService(settings),
        ]
    chores = [Chore(partial(UnseenRowsLoop, drain=drain))]
    if kept := settings.outbox.retention:
        chores.append(Chore(partial(tenant_pruning, retention=kept), is_constant=True))
    tenants = TenantsService(settings, cluster, chores, lambda own, link: UnseenRowsLoop(own, link).look())
    return [tenants, ScheduledService(settings, tenants.outboxes)]
