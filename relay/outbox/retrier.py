"""Tries the oldest event of each hold when its time comes, away from the workers so that they keep their speed."""

import difflib
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from threading import Event

import psycopg
import structlog

from relay.config import Settings
from relay.errors import KafkaUnavailable, Unavailable
from relay.kafka.cluster import Partition
from relay.outbox.batch import Batch
from relay.outbox.delivery import BatchAborted, Delivery, Routes, UnknownTopics
from relay.outbox.publisher import publish_batch
from relay.outbox.store import StoreSource
from relay.outbox.store.holds import WaitingHold
from relay.runtime import metrics
from relay.runtime.loop import LONGEST_BACKOFF, jittered

log = structlog.get_logger()

_IDLE = 0.5
_STEP_TIME = 5.0
_SHORT_PROBE = 1.0
# Longer than an idle poll: probes that time out one after another must not keep a lane to themselves.
_LANE_REST = 0.2
_QUIET_PROBES = 3
_TRIES_IN_A_ROW = 2
_RELEASED_AT_ONCE = 50_000
_ORPHAN_PAGE = 500
_ORPHAN_INTERVAL = 5.0
_FAULTS = (psycopg.Error, Unavailable)


@dataclass
class _Probes:
    """The probes so far of one topic or partition that events wait for."""

    since: float = field(default_factory=time.monotonic)
    attempts: int = 0
    next_probe: float = 0.0
    logged: bool = False
    last_probed: WaitingHold | None = None


class Retrier:
    """The loop that retries parked and locked rows, and probes the topics and partitions that rows wait for."""

    name = "outbox-retries"

    def __init__(
        self, settings: Settings, routes: Routes, link: StoreSource, delivery: Delivery, stopping: Event
    ) -> None:
        self._settings, self._routes, self._stopping = settings, routes, stopping
        self.link, self._delivery = link, delivery
        self._waits: dict[Partition, _Probes] = {}
        self._checked_up_to, self._next_check = b"", 0.0
        self._failed: set[bytes] = set()  # holds whose try raised: each is next tried alone
        self._stands_by = False
        self.has_holds = False  # at its last step

    def has_given_up_for_now(self) -> bool:
        """Whether each destination that events wait for has failed several probes, with Kafka answering.

        A standby makes no probes.
        """
        if self._stands_by:
            return True
        return bool(self._waits) and all(wait.attempts >= _QUIET_PROBES for wait in self._waits.values())

    def step(self) -> float:
        """Probes destinations and retries due holds. A try that fails raises only once the others have run."""
        holds = self.link.open().holds
        self._stands_by = not self._delivery.start_if_owner()
        if self._stands_by:
            self._waits, self.has_holds = {}, False
            metrics.set_outbox(metrics.WAITING, self._settings.outbox, 0)
            return _IDLE
        self.has_holds = bool(self._waits) or holds.exist()
        if not self.has_holds:
            self._routes.reopen_all_but((), self._settings.outbox.table)
            self._failed.clear()
            return _IDLE
        if time.monotonic() >= self._next_check:
            self._next_check = time.monotonic() + _ORPHAN_INTERVAL
            self._checked_up_to = holds.wake_orphans(self._checked_up_to, _ORPHAN_PAGE)
        lanes, waiting = holds.to_try()
        self._routes.reopen_all_but(waiting, self._settings.outbox.table)
        for (topic, partition), wait in self._waits.items():
            if wait.logged and (topic, partition) not in waiting:
                seconds = round(time.monotonic() - wait.since)
                log.info("waiting_over", topic=topic, partition=partition, seconds=seconds)
        self._waits = {destination: self._waits.get(destination) or _Probes() for destination in waiting}
        metrics.set_outbox(metrics.WAITING, self._settings.outbox, len(waiting))

        faults: list[Exception] = []
        until = time.monotonic() + _STEP_TIME
        for destination, wait in sorted(self._waits.items(), key=lambda item: item[1].next_probe):
            if wait.next_probe <= time.monotonic() < until and not self._stopping.is_set():
                with self._noting(faults), self._delivery.probing(destination):
                    self._probe(destination, wait, waiting[destination])
        until = time.monotonic() + _STEP_TIME
        for lane in random.sample(lanes, len(lanes)):
            if time.monotonic() < until and not self._stopping.is_set():
                with self._noting(faults):
                    self._retry_lane(lane)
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

    def _retry_lane(self, lane: int) -> None:
        """Holds whose try raises use no attempt. They go to the back of the queue, and are then tried alone."""
        due = self.link.open().holds.due_in(lane)
        holds = [hold for hold in due if hold not in self._failed] or due[:1]
        try:
            self._try_heads(lane, holds)
        except _FAULTS:
            self._failed.update(holds)
            self.link.open().holds.postpone(holds)
            raise
        self._failed.difference_update(holds)

    def _next_to_probe(self, destination: Partition, last: WaitingHold | None) -> WaitingHold | None:
        """Another lane and hold than last time, in case the trouble was theirs and not the destination's."""
        for after in (last.lane if last else -1, -1):
            found = self.link.open().holds.waiting_for(destination, after)
            if others := [other for other in found if not last or other.hold != last.hold]:
                return random.choice([other for other in others if other.lane == others[0].lane])
        return None

    def _probe(self, destination: Partition, wait: _Probes, first: WaitingHold) -> None:
        """Sends one waiting row. If it gets through, the holds of all the others are released."""
        store, (topic, partition) = self.link.open(), destination
        probed = wait.last_probed = self._next_to_probe(destination, wait.last_probed) or first
        self._delivery.fetch_metadata(store.conn, [topic])
        # A probe blocks its lane, so most are short. A slow cluster gets through on the others.
        timeout = self._settings.outbox.produce_timeout if wait.attempts % 4 == 3 else _SHORT_PROBE
        batch = self._try_heads(probed.lane, [probed.hold], timeout)
        stops = [stop for _, stop in batch.new_holds()] if batch else []
        if batch is None or any(stop.state == "waiting" and stop.partition == partition for stop in stops):
            wait.attempts += 1
            wait.next_probe = time.monotonic() + jittered(wait.attempts, 0.1, LONGEST_BACKOFF)
            # A topic that the broker is creating is there by now.
            if wait.attempts >= _QUIET_PROBES and not wait.logged:
                fix, wait.logged = self._fix_for(topic), True
                metrics.ERRORS.labels("topic").inc()
                log.warning("waiting", topic=topic, partition=partition, error=first.error, fix=fix)
            return
        self._routes.reopen(destination)
        # A part at a time, so that no number of holds outlasts a statement. The next probe goes on.
        store.holds.release_destination(destination, _RELEASED_AT_ONCE)
        wait.attempts = 0

    def _try_heads(self, lane: int, holds: list[bytes], probe_timeout: float | None = None) -> Batch | None:
        """Tries the oldest event of each hold, if it is still due. Returns None unless each got an answer."""
        store = self.link.open()
        claim = partial(store.claim_heads, lane, holds)
        for _ in range(_TRIES_IN_A_ROW):  # what was fetched may be too old by the next probe
            try:
                batch = publish_batch(store, self._delivery, claim, probe_timeout=probe_timeout)
                break
            except UnknownTopics as unknown:
                self._delivery.fetch_metadata(store.conn, unknown.topics)
            except (psycopg.errors.LockNotAvailable, BatchAborted):
                return None
        else:
            if len(holds) > 1:  # together they need more than can be fetched in time
                self._try_heads(lane, holds[:1])
            return None
        assert batch
        if batch.unavailable:
            self._stopping.wait(_LANE_REST)
        if batch.acknowledged and not probe_timeout:
            log.info("released", outbox=store.name, holds=len(batch.acknowledged))
        answered = len(batch.acknowledged) + len(batch.new_holds())
        return batch if answered == len(batch.rows) + len(batch.unreadable) else None

    def _fix_for(self, topic: str) -> str | None:
        if not self._routes.topics[topic].missing:
            return None
        near = difflib.get_close_matches(topic, self._routes.cluster.topic_names(), 1, cutoff=0.8)
        create = f"kafka-topics.sh --bootstrap-server {self._settings.kafka.brokers} --create --topic {topic}"
        return (f"Did you mean {near[0]}? Otherwise create it: " if near else "Create it: ") + create

    def recover(self) -> None:
        self.link.close()
        self._delivery.close()
        for wait in self._waits.values():
            wait.attempts, wait.next_probe = 0, 0.0

    close = recover
