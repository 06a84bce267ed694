"""Tries the oldest event of each hold when its time comes, away from the workers so that they keep their speed."""

import difflib
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from threading import Event

import psycopg
import structlog

from relay.config import Settings
from relay.errors import KafkaUnavailable, Unavailable
from relay.outbox.courier import Courier, NewTopics
from relay.outbox.delivery.encoder import Partition
from relay.outbox.delivery.rounds import Delivery
from relay.outbox.delivery.routes import Routes
from relay.outbox.store.settlement import SettlementHealth
from relay.outbox.store.unreadable import read_heads
from relay.postgres.connection import Connection
from relay.runtime import metrics
from relay.runtime.loop import LONGEST_BACKOFF, jittered

log = structlog.get_logger()

_IDLE = 0.5
_STEP_TIME = 5.0
_SHORT_PROBE = 1.0
# Longer than an idle poll: probes that time out one after another must not keep a lane to themselves.
_LANE_REST = 0.2
_QUIET_PROBES = 3
_RELEASED_AT_ONCE = 50_000
_ORPHAN_PAGE = 500
_ORPHAN_INTERVAL = 5.0
_FAULTS = (psycopg.Error, Unavailable)


@dataclass
class _Wait:
    since: float = field(default_factory=time.monotonic)
    attempts: int = 0
    next_probe: float = 0.0
    logged: bool = False
    last_probed: tuple[int, bytes] = (-1, b"")  # a lane and a hold


class Retrier:
    name = "outbox-retries"

    def __init__(
        self, settings: Settings, routes: Routes, stopping: Event, health: SettlementHealth | None = None
    ) -> None:
        self._settings, self._routes, self._stopping = settings, routes, stopping
        self._courier = Courier(settings, routes, stopping, health)
        self._waits: dict[Partition, _Wait] = {}
        self._checked_up_to, self._next_check = b"", 0.0
        self._failed: set[bytes] = set()  # holds whose try raised: each is next tried alone

    def has_given_up_for_now(self) -> bool:
        """Whether each destination that events wait for has failed several probes, with Kafka answering."""
        return bool(self._waits) and all(wait.attempts >= _QUIET_PROBES for wait in self._waits.values())

    def step(self) -> float:
        """Probes destinations and retries due holds. A try that fails raises only once the others have run."""
        conn = self._courier.connect()
        outbox = self._courier.outbox
        if not (self._waits or conn.value(outbox.queries["any_hold"])):
            self._routes.reopen_all_but(())
            self._failed.clear()
            return _IDLE
        self._wake_orphans(conn)
        with conn.atomic(outbox.begin):
            lanes = [lane for (lane,) in conn.run(outbox.queries["due_lanes"])]
            waiting = {(topic, part): rest for topic, part, *rest in conn.run(outbox.queries["destinations"])}
        self._routes.reopen_all_but(waiting)
        for (topic, partition), wait in self._waits.items():
            if wait.logged and (topic, partition) not in waiting:
                seconds = round(time.monotonic() - wait.since)
                log.info("waiting_over", topic=topic, partition=partition, seconds=seconds)
        self._waits = {destination: self._waits.get(destination) or _Wait() for destination in waiting}
        metrics.WAITING.labels(self._settings.outbox.table).set(len(waiting))

        faults: list[Exception] = []
        until = time.monotonic() + _STEP_TIME
        for destination, wait in sorted(self._waits.items(), key=lambda item: item[1].next_probe):
            if wait.next_probe <= time.monotonic() < until and not self._stopping.is_set():
                with self._noting(faults):
                    self._probe(self._courier.connect(), destination, wait, *waiting[destination])
        until = time.monotonic() + _STEP_TIME
        for lane in random.sample(lanes, len(lanes)):
            if time.monotonic() < until and not self._stopping.is_set():
                with self._noting(faults):
                    self._retry_lane(self._courier.connect(), lane)
        if faults:
            raise faults[0]
        return 0.1 if lanes or any(wait.attempts < 5 for wait in self._waits.values()) else _IDLE

    @contextmanager
    def _noting(self, faults: list[Exception]) -> Iterator[None]:
        """Lets the step go on after a fault, as long as the server concerned still answers."""
        try:
            yield
        except _FAULTS as fault:
            if isinstance(fault, KafkaUnavailable):
                self._routes.cluster.ping()
            faults.append(fault)

    def _retry_lane(self, conn: Connection, lane: int) -> None:
        """Holds whose try raises use no attempt. They go to the back of the queue, and are then tried alone."""
        outbox = self._courier.outbox
        with conn.atomic(outbox.begin):
            due = [hold for (hold,) in conn.run(outbox.queries["due_holds"], lane=lane)]
        holds = [hold for hold in due if hold not in self._failed] or due[:1]
        try:
            self._try_heads(conn, lane, holds)
        except _FAULTS:
            self._failed.update(holds)
            conn = self._courier.connect()
            with conn.atomic(outbox.begin):
                conn.run(outbox.queries["postpone"], holds=holds)
            raise
        self._failed.difference_update(holds)

    def _next_to_probe(
        self, conn: Connection, destination: Partition, wait: _Wait
    ) -> tuple[int, bytes] | None:
        """Another lane and hold than last time, in case the trouble was theirs and not the destination's."""
        outbox, (topic, partition) = self._courier.outbox, destination
        query = outbox.queries["waiting_holds"]
        with conn.atomic(outbox.begin):
            for after in (wait.last_probed[0], -1):
                found = conn.run(query, topic=topic, partition=partition, after=after).fetchall()
                if others := [row for row in found if row != wait.last_probed]:
                    return random.choice([row for row in others if row[0] == others[0][0]])
        return None

    def _wake_orphans(self, conn: Connection) -> None:
        if time.monotonic() < self._next_check:
            return
        self._next_check, outbox = time.monotonic() + _ORPHAN_INTERVAL, self._courier.outbox
        with suppress(psycopg.errors.LockNotAvailable), conn.atomic(outbox.begin):
            last = conn.value(outbox.queries["wake_orphans"], after=self._checked_up_to, limit=_ORPHAN_PAGE)
            self._checked_up_to = last or b""

    def _probe(
        self, conn: Connection, destination: Partition, wait: _Wait, lane: int, hold: bytes, why: str
    ) -> None:
        topic, partition = destination
        lane, hold = wait.last_probed = self._next_to_probe(conn, destination, wait) or (lane, hold)
        self._courier.learn([topic])
        # A probe blocks its lane, so most are short. A slow cluster gets through on the others.
        timeout = 0 if wait.attempts % 4 == 3 else _SHORT_PROBE
        delivery = self._try_heads(conn, lane, [hold], timeout, probing=True)
        stops = [stop for _, stop in delivery.stops] if delivery else []
        if delivery is None or any(stop.state == "waiting" and stop.partition == partition for stop in stops):
            wait.attempts += 1
            wait.next_probe = time.monotonic() + jittered(wait.attempts, 0.1, LONGEST_BACKOFF)
            # A topic that the broker is creating is there by now.
            if wait.attempts >= _QUIET_PROBES and not wait.logged:
                fix, wait.logged = self._fix_for(topic), True
                metrics.ERRORS.labels("topic").inc()
                log.warning("waiting", topic=topic, partition=partition, error=why, fix=fix)
            return
        self._routes.reopen(destination)
        self._release(conn, topic, partition)
        wait.attempts = 0

    def _release(self, conn: Connection, topic: str, partition: int) -> None:
        """A part at a time, so that no number of holds outlasts a statement. The next probe goes on."""
        outbox = self._courier.outbox
        with conn.atomic(outbox.begin):
            query = outbox.queries["release_destination"]
            released = conn.run(query, topic=topic, partition=partition, limit=_RELEASED_AT_ONCE)
            outbox.reset_floors(conn, [lane for (lane,) in released])

    def _try_heads(
        self, conn: Connection, lane: int, holds: list[bytes], timeout: float = 0, probing: bool = False
    ) -> Delivery | None:
        """Tries the oldest event of each hold, if it is still due. Returns None if nothing could be tried."""
        courier, outbox = self._courier, self._courier.outbox
        try:
            with conn.atomic(outbox.begin):
                conn.run(outbox.queries["lock_lane"], lane=lane)
                heads = conn.run(outbox.queries["heads"], holds=holds).fetchall()
                present = {(order, ctid.encode()): (h, tries) for h, tries, order, ctid in heads if ctid}
                attempts = {order: tries for (order, _), (_, tries) in present.items()}
                rows, unreadable = read_heads(conn, outbox, sorted(present), attempts)
                delivery = courier.deliver(conn, rows, timeout=timeout, probing=probing, attempts=attempts)
                delivery.stops += unreadable
                courier.settle(conn, delivery, attempts)
                gone = [h for h, _, _, ctid in heads if not ctid]
                outbox.release(conn, gone + [present[row[:2]][0] for row in delivery.acknowledged])
        except NewTopics as new:
            courier.learn(new.topics)
            return None
        except psycopg.errors.LockNotAvailable:
            return None
        courier.report(delivery)
        if delivery.unavailable:
            self._stopping.wait(_LANE_REST)
        if not probing and delivery.acknowledged:
            log.info("released", outbox=outbox.name, holds=len(delivery.acknowledged))
        answered = len(delivery.acknowledged) + len(delivery.stops)
        return delivery if answered == len(rows) + len(unreadable) else None

    def _fix_for(self, topic: str) -> str | None:
        if not self._routes.topics[topic].missing:
            return None
        near = difflib.get_close_matches(topic, self._routes.cluster.topic_names(), 1, cutoff=0.8)
        create = f"kafka-topics.sh --bootstrap-server {self._settings.kafka.brokers} --create --topic {topic}"
        return (f"Did you mean {near[0]}? Otherwise create it: " if near else "Create it: ") + create

    def recover(self) -> None:
        self._courier.close()
        for wait in self._waits.values():
            wait.attempts, wait.next_probe = 0, 0.0

    close = recover
