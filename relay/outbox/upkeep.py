"""The publisher's two loops that send nothing: one tidies and measures the store, and one watches the topics."""

import time
from collections.abc import Callable

import structlog

from relay.config import Settings
from relay.outbox.delivery.routes import Pin, Routes
from relay.outbox.store import RESTART, SEQUENCE_WENT_BACK, Store, StoreSource
from relay.outbox.store.tables import command_for
from relay.runtime import metrics

log = structlog.get_logger()

_MEASURE_INTERVAL = 5.0
_TIDY_INTERVAL = 0.5
_TOPIC_INTERVAL = 2.0
_PER_TOPIC = 0.05
_REMINDER_INTERVAL = 300.0


def log_opening(store: Store) -> None:
    log.info("publishing", outbox=store.name, floor=store.has_floor)


class StoreUpkeep:
    """Tidies the store and sets its gauges. It needs only the database, so it goes on while Kafka is down."""

    name = "outbox-keeper"

    def __init__(self, settings: Settings, link: StoreSource, routes: Routes | None = None) -> None:
        """With `routes`, it also reads the pins."""
        self.link, self._routes, self._outbox = link, routes, settings.outbox
        self._next_measure = 0.0
        self._next_reminder = 0.0
        self.pins: dict[str, Pin] = {}
        self.backlog = 0

    def step(self) -> float:
        store = self.link.open()
        was_busy = store.tidy()
        if time.monotonic() >= self._next_measure:
            started = time.monotonic()
            store.check_mode()
            self._report_stop(store)
            backlog = store.backlog()
            self._next_measure = started + max(_MEASURE_INTERVAL, min(20 * (time.monotonic() - started), 30))
            self.backlog = backlog.events
            for gauge, value in (
                (metrics.BACKLOG, backlog.events),
                (metrics.OLDEST_AGE, backlog.oldest_age),
                (metrics.PARKED, backlog.parked),
                (metrics.HELD, backlog.held),
                (metrics.PARKED_AGE, backlog.parked_age),
            ):
                metrics.set_outbox(gauge, self._outbox, value)
            self.pins = self._routes.pins(store.conn) if self._routes and self._routes.pinned else {}
        return _TIDY_INTERVAL if was_busy else 2 * _TIDY_INTERVAL

    def _report_stop(self, store: Store) -> None:
        stopped = store.sequence_went_back()
        metrics.set_outbox(metrics.SEQUENCE_WENT_BACK, self._outbox, stopped)
        if not stopped:
            self._next_reminder = 0.0
        elif time.monotonic() >= self._next_reminder:
            self._next_reminder = time.monotonic() + _REMINDER_INTERVAL
            fix = command_for(store, RESTART)
            log.error("sequence_went_back", outbox=store.name, problem=SEQUENCE_WENT_BACK, fix=fix)

    def recover(self) -> None:
        self.link.close()

    close = recover


class TopicWatch:
    """Notices topics that grow, lose a leader, or are deleted and created again."""

    name = "outbox-topics"

    def __init__(self, routes: Routes, pins: Callable[[], dict[str, Pin]], label: str) -> None:
        self._routes, self._pins, self._label = routes, pins, label
        self._grown: set[tuple[str, int, int]] = set()

    def step(self) -> float:
        started, pins = time.monotonic(), self._pins()
        # A topic that nothing was sent to stays unknown, so that its first event asks the broker to create it.
        used = self._routes.refresh(list(self._routes.topics))
        topics = self._routes.cluster.describe(pins.keys() - used.keys()) | used
        grown = {
            (topic, pinned, topics[topic].partitions)
            for topic, (topic_id, pinned, _) in pins.items()
            if topics[topic].id == topic_id and topics[topic].partitions > pinned
        }
        for topic, pinned, partitions in grown - self._grown:
            fix = f"relay topic repartition {topic}"
            log.warning("pin_mismatch", topic=topic, pinned=pinned, partitions=partitions, fix=fix)
        if grown or self._grown:
            metrics.PIN_MISMATCH.labels(self._label).set(len(grown))
        self._grown = grown
        return min(max(_TOPIC_INTERVAL, 20 * (time.monotonic() - started), len(topics) * _PER_TOPIC), 10.0)

    def recover(self) -> None:
        pass

    close = recover
