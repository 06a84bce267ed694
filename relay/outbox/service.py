"""The publisher as a whole: its workers, and the loops that look after its floors, topics and metrics."""

import time
from dataclasses import dataclass
from datetime import datetime
from threading import Event

import structlog

from relay.config import Settings
from relay.kafka.cluster import Cluster
from relay.outbox.delivery.routes import Routes
from relay.outbox.publisher import Pace, Publisher
from relay.outbox.retrier import Retrier
from relay.outbox.store.floors import Floors
from relay.outbox.store.settlement import SettlementHealth
from relay.outbox.store.table import Outbox, OutboxLink
from relay.postgres.arrays import integers
from relay.postgres.connection import Connection
from relay.runtime import metrics
from relay.runtime.loop import Loop

log = structlog.get_logger()

_MEASURE_INTERVAL = 5.0
_FLOOR_INTERVAL = 0.5
_TOPIC_INTERVAL = 2.0
_HELD_SAMPLE = 20_000
# How long a drain waits for a topic that may be being created, or for a row's lock.
_DRAIN_PATIENCE = 5.0


@dataclass(frozen=True)
class Backlog:
    events: int
    oldest_age: float
    parked: int
    held: int
    parked_age: float


def measure(conn: Connection, outbox: Outbox) -> Backlog:
    """Reads a bounded number of rows, whatever the history or the backlog."""
    with conn.atomic(outbox.begin):
        [(events, oldest_age)] = conn.run(outbox.queries["backlog"])
        [(parked, parked_age, lanes)] = conn.run(outbox.queries["parked"])
        held = parked and conn.value(
            outbox.queries["held"], lanes=integers(lanes), limit=_HELD_SAMPLE // len(lanes)
        )
    return Backlog(events, oldest_age, parked, held, parked_age)


class _Keeper(OutboxLink):
    """Needs only the database, so the backlog is still measured while Kafka is down."""

    name = "outbox-keeper"
    pins: dict[str, tuple[str, int, bool]]

    def __init__(self, settings: Settings, routes: Routes) -> None:
        super().__init__(settings)
        self._routes = routes
        self._next_measure = 0.0
        self._floors: Floors | None = None
        self.pins = {}

    def opened(self) -> None:
        self._floors = Floors(self.outbox, self._floors.next_sweep if self._floors else 0.0)
        log.info("publishing", outbox=self.outbox.name, floor=self.outbox.has_floor)

    def step(self) -> float:
        conn, name = self.connect(), self._settings.outbox.table
        assert self._floors
        rising = self.outbox.has_floor and self._floors.may_rise(conn)
        if rising:
            self._floors.raise_floors(conn)
        if time.monotonic() >= self._next_measure:
            started = time.monotonic()
            backlog = measure(conn, self.outbox)
            self._next_measure = started + max(_MEASURE_INTERVAL, min(20 * (time.monotonic() - started), 30))
            metrics.BACKLOG.labels(name).set(backlog.events)
            metrics.OLDEST_AGE.labels(name).set(backlog.oldest_age)
            metrics.set_holds("outbox", name, backlog.parked, backlog.held, backlog.parked_age)
            self.pins = dict(self._routes.pins(conn)) if self._routes.pinned else {}
        return _FLOOR_INTERVAL if rising else 2 * _FLOOR_INTERVAL


class _TopicWatch:
    """Notices topics that grow, lose a leader, or are deleted and created again."""

    name = "outbox-topics"

    def __init__(self, routes: Routes, keeper: _Keeper, label: str) -> None:
        self._routes, self._keeper, self._label = routes, keeper, label
        self._grown: set[tuple[str, int, int]] = set()

    def step(self) -> float:
        started, pins = time.monotonic(), self._keeper.pins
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


class OutboxService:
    def __init__(self, settings: Settings, cluster: Cluster) -> None:
        metrics.start_outbox(settings.outbox.table)
        self.stopping = Event()
        self.linger = settings.outbox.drain_on_stop
        self._cluster = cluster
        self._pace = Pace()
        self._drain = OutboxLink(settings)
        routes = Routes(settings, cluster)
        keeper = _Keeper(settings, routes)
        health = SettlementHealth(settings)
        workers = [
            Publisher(number, settings, routes, self._pace, self.stopping, health)
            for number in range(1, settings.outbox.workers + 1)
        ]
        self._retrier = Retrier(settings, routes, self.stopping, health)
        watch = _TopicWatch(routes, keeper, settings.outbox.table)
        self.loops: list[Loop] = [*workers, self._retrier, keeper, watch]
        self._stuck: tuple[object, float] = (None, 0.0)
        self._drain_began: datetime | None = None

    def leftovers(self) -> list[str] | None:
        conn = self._drain.connect()
        outbox = self._drain.outbox
        with conn.atomic(outbox.begin):
            # Among many parked events some retry is always due, so only those due at the start are waited for.
            self._drain_began = began = self._drain_began or conn.value(outbox.queries["now"])
            if conn.value(outbox.queries["has_work"], began=began):
                return None
            # The holds are read on both sides, or a row that moves between the two states could be missed.
            holds = conn.run(outbox.queries["hold_counts"]).fetchall()
            if (
                conn.value(outbox.queries["outstanding"], began=began)
                or holds != conn.run(outbox.queries["hold_counts"]).fetchall()
            ):
                return None
        if any(state != "parked" for state, _, _ in holds):
            try:
                self._cluster.ping()  # an outage is waited out
            except Exception:
                self._stuck = (None, 0.0)
                raise
            if self._stuck[0] != holds:
                self._stuck = holds, time.monotonic()
            if time.monotonic() - self._stuck[1] < _DRAIN_PATIENCE:
                return None
        if any(state == "waiting" for state, _, _ in holds) and not self._retrier.has_given_up_for_now():
            return None
        return [
            f"{outbox.name}: {count} {state} aggregate(s), such as: {error}" for state, count, error in holds
        ]
