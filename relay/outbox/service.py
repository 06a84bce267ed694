"""The publisher as a whole: its workers, its retrier and its upkeep, and when a drain of them is over."""

from threading import Event

from relay.config import Settings
from relay.kafka.cluster import Cluster
from relay.outbox.delivery import Delivery, Ownership, Routes, TransactionalDelivery
from relay.outbox.drain import DrainCheck
from relay.outbox.owner import Owner
from relay.outbox.pacing import Pace
from relay.outbox.publisher import Publisher
from relay.outbox.retrier import Retrier
from relay.outbox.store import SettlementHealth, StoreLink, worker_count
from relay.outbox.upkeep import StoreUpkeep, TopicWatch, log_opening
from relay.runtime import metrics
from relay.runtime.loop import Loop


class OutboxService:
    """Builds the loops that publish one outbox. Each has a connection of its own, and each sender a producer."""

    def __init__(self, settings: Settings, cluster: Cluster) -> None:
        metrics.start_outbox(settings.outbox.table)
        self.stopping = Event()
        self.linger = settings.outbox.drain_on_stop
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
        self.upkeep = StoreUpkeep(settings, StoreLink(settings, log_opening), routes)
        watch = TopicWatch(routes, lambda: self.upkeep.pins, settings.outbox.table)
        self.loops: list[Loop] = [*self.workers, self.retrier, self.upkeep, watch]
        self.owner = Owner(settings, cluster, ownership) if ownership else None
        self.loops += [self.owner] if self.owner else []
        self._drain = StoreLink(settings)
        self._drain_check = DrainCheck(cluster, self.retrier.has_given_up_for_now)

    def leftovers(self) -> list[str] | None:
        return self._drain_check.leftovers(self._drain.open())
