"""The publisher as a whole: its workers, its retrier and its upkeep, and when a drain of them is over."""

import time
from datetime import datetime
from threading import Event

from relay.config import Settings
from relay.kafka.cluster import Cluster
from relay.outbox.delivery import Delivery, Ownership, Routes, TransactionalDelivery
from relay.outbox.owner import RESET, Owner
from relay.outbox.pacing import Pace
from relay.outbox.publisher import Publisher
from relay.outbox.retrier import Retrier
from relay.outbox.store import RESTART, SEQUENCE_WENT_BACK, SettlementHealth, StoreLink, worker_count
from relay.outbox.upkeep import StoreUpkeep, TopicWatch
from relay.runtime import metrics
from relay.runtime.loop import Loop

# How long a drain waits for a topic that may be being created, or for a row's lock.
_DRAIN_PATIENCE = 5.0


class OutboxService:
    """Builds the loops that publish one outbox. Each has a connection of its own, and each sender a producer."""

    def __init__(self, settings: Settings, cluster: Cluster) -> None:
        metrics.start_outbox(settings.outbox.table)
        self.stopping = Event()
        self.linger = settings.outbox.drain_on_stop
        self._cluster = cluster
        self.routes = routes = Routes(settings, cluster)
        self.health, pace = SettlementHealth(settings), Pace()

        ownership = Ownership() if settings.outbox.transactional else None

        def sender(name: str) -> tuple[StoreLink, Delivery]:
            delivery = (
                TransactionalDelivery(settings, routes, self.stopping, ownership, name)
                if ownership
                else Delivery(settings, routes, self.stopping)
            )
            return StoreLink(settings, delivery.prepare, self.health), delivery

        numbers = range(1, worker_count(settings) + 1)
        self.workers = [
            Publisher(number, settings.outbox, *sender(f"worker-{number}"), pace) for number in numbers
        ]
        self.retrier = Retrier(settings, routes, *sender("retrier"), self.stopping)
        self.upkeep = StoreUpkeep(settings, routes)
        watch = TopicWatch(routes, self.upkeep, settings.outbox.table)
        self.loops: list[Loop] = [*self.workers, self.retrier, self.upkeep, watch]
        self.owner = Owner(settings, cluster, ownership) if ownership else None
        self.loops += [self.owner] if self.owner else []
        self._drain = StoreLink(settings)
        self._drain_began: datetime | None = None
        self._unchanged_holds: object = None
        self._unchanged_since = 0.0

    def leftovers(self) -> list[str] | None:
        store = self._drain.open()
        store.check_mode()
        if store.sequence_went_back():
            return [f"{store.name}: {SEQUENCE_WENT_BACK}: relay {' '.join(RESTART)}"]
        if self.owner and (owner := store.intents.owner()) and owner.stopped:
            return [f"{store.name}: {owner.stopped}: relay {' '.join(RESET)}"]
        # Among many parked events some retry is always due, so only those due at the start are waited for.
        self._drain_began = self._drain_began or store.now()
        holds = store.holds_once_drained(self._drain_began)
        if holds is None:
            return None
        if any(count.state != "parked" for count in holds):
            try:
                self._cluster.ping()  # an outage is waited out
            except Exception:
                self._unchanged_holds = None
                raise
            if self._unchanged_holds != holds:
                self._unchanged_holds, self._unchanged_since = holds, time.monotonic()
            if time.monotonic() - self._unchanged_since < _DRAIN_PATIENCE:
                return None
        if any(count.state == "waiting" for count in holds) and not self.retrier.has_given_up_for_now():
            return None
        return [
            f"{store.name}: {count} {state} aggregate(s), such as: {error}" for state, count, error in holds
        ]
