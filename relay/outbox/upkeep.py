"""The publisher's two loops that send nothing: one tidies and measures the store, and one watches the topics."""

import time

import structlog

from relay.config import Settings
from relay.outbox.delivery.routes import Pin, Routes
from relay.outbox.store import RESTART, SEQUENCE_WENT_BACK, Store, StoreLink
from relay.runtime import metrics

log = structlog.get_logger()

_MEASURE_INTERVAL = 5.0
_TIDY_INTERVAL = 0.5
_TOPIC_INTERVAL = 2.0
_REMINDER_INTERVAL = 300.0


class StoreUpkeep:
    """Tidies the store and sets its gauges. It needs only the database, so it goes on while Kafka is down."""

    name = "outbox-keeper"

    def __init__(self, settings: Settings, routes: Routes) -> None:
        self.link = StoreLink(settings, self._log_opening)
        self._routes, self._label = routes, settings.outbox.table
        self._next_measure = 0.0
        self._next_reminder = 0.0
        self.pins: dict[str, Pin] = {}

    @staticmethod
    def _log_opening(store: Store) -> None:
        log.info("publishing", outbox=store.name, floor=store.has_floor)

    def step(self) -> float:
        store = self.link.open()
        was_busy = store.tidy()
        if time.monotonic() >= self._next_measure:
            started = time.monotonic()
            store.check_mode()
            self._report_stop(store)
            backlog = store.backlog()
            self._next_measure = started + max(_MEASURE_INTERVAL, min(20 * (time.monotonic() - started), 30))
            metrics.BACKLOG.labels(self._label).set(backlog.events)
            metrics.OLDEST_AGE.labels(self._label).set(backlog.oldest_age)
            metrics.set_holds("outbox", self._label, backlog.parked, backlog.held, backlog.parked_age)
            self.pins = self._routes.pins(store.conn) if self._routes.pinned else {}
        return _TIDY_INTERVAL if was_busy else 2 * _TIDY_INTERVAL

    def _report_stop(self, store: Store) -> None:
        stopped = store.sequence_went_back()
        metrics.SEQUENCE_WENT_BACK.labels(self._label).set(stopped)
        if not stopped:
            self._next_reminder = 0.0
        elif time.monotonic() >= self._next_reminder:
            self._next_reminder = time.monotonic() + _REMINDER_INTERVAL
            fix = " ".join(["relay", *RESTART])
            log.error("sequence_went_back", outbox=store.name, problem=SEQUENCE_WENT_BACK, fix=fix)

    def recover(self) -> None:
        self.link.close()

    close = recover


class TopicWatch:
    """Notices topics that grow, lose a leader, or are deleted and created again."""

    name = "outbox-topics"

    def __init__(self, routes: Routes, upkeep: StoreUpkeep, label: str) -> None:
        self._routes, self._upkeep, self._label = routes, upkeep, label
        self._grown: set[tuple[str, int, int]] = set()

    def step(self) -> float:
        started, pins = time.monotonic(), self._upkeep.pins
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
        return min(max(_TOPIC_INTERVAL, 20 * (time.monotonic() - started)), 10.0)

    def recover(self) -> None:
        pass

    close = recover
