"""The publisher's loop: claim, produce, settle."""

import time
from dataclasses import dataclass, field
from threading import Event

from psycopg.errors import LockNotAvailable, QueryCanceled

from relay.config import Settings
from relay.outbox.courier import Courier, NewTopics
from relay.outbox.delivery.encoder import Row, Stop
from relay.outbox.delivery.routes import Routes
from relay.outbox.store.mapping import LANES
from relay.outbox.store.settlement import SettlementHealth
from relay.outbox.store.table import BACKLOG_LANES, LIGHT_BYTES, Unreadable
from relay.outbox.store.unreadable import read_oldest
from relay.postgres.connection import SESSION, Connection
from relay.postgres.pipeline import Statement

_BUSY_POLL = 0.002
_IDLE_POLL = 0.1
_SPARE_POLL = 0.5
# A batch that takes longer than this is large or stuck, and a spare worker is worth its processor time.
_SLOW_BATCH = 0.02
# How often a batch is put down to learn about its topics. After that, it goes without the ones still unknown.
_LESSONS = 3


@dataclass
class Pace:
    """Shared by a process's workers, so that together they poll no more often than one would."""

    last_work: float = field(default_factory=time.monotonic)
    last_empty_poll: float = 0.0
    first_due: float = 0.0  # when the first worker began its poll, or is to begin its next
    backlog: bool = False

    @property
    def idle(self) -> bool:
        return self.last_empty_poll - self.last_work >= 10 * _IDLE_POLL

    def until_next_poll(self, spare: bool) -> float:
        """A `spare` worker stays out while the first keeps up: halving small batches only doubles their cost."""
        now, wait = time.monotonic(), 0.0
        if self.last_work <= self.last_empty_poll:
            interval = min(max((self.last_empty_poll - self.last_work) / 10, _BUSY_POLL), _IDLE_POLL)
            wait = max(self.last_empty_poll + interval - now, 0.0)
        if not spare:
            self.first_due = now + wait
        elif not self.backlog:
            wait = max(self.first_due + _SLOW_BATCH - now, wait)
        return _SPARE_POLL if wait and spare and self.idle else wait


class Publisher:
    def __init__(
        self,
        number: int,
        settings: Settings,
        routes: Routes,
        pace: Pace,
        stopping: Event,
        health: SettlementHealth | None = None,
    ) -> None:
        self.name, self._spare = f"publisher-{number}", number > 1
        self._snapshot: bytes | None = None
        self._routes, self._pace = routes, pace
        self._courier = Courier(settings, routes, stopping, health)
        self._most_rows = max(min(settings.outbox.batch_size, settings.outbox.batch_bytes // LIGHT_BYTES), 1)
        self._rows = self._most_rows
        self._lanes = LANES
        self._in_doubt = True

    def step(self) -> float:
        """A return ends an outage, so after a failure it follows only a real poll or a settled batch."""
        if not self._in_doubt and (wait := self._pace.until_next_poll(self._spare)):
            return wait
        conn = self._courier.connect()
        if self._in_doubt:
            self._routes.cluster.ping()  # no transaction is opened while Kafka is unreachable
            self._in_doubt, self._snapshot = False, None
        if self._pace.idle and self._nothing_has_committed(conn):
            return self._rest()
        lessons = 0
        while True:
            try:
                return self._publish_batch(conn, last_try=lessons == _LESSONS)
            except NewTopics as new:
                self._courier.learn(new.topics)
                lessons += 1
            except Unreadable as error:
                if self._rows == 1:
                    raise error.cause from None  # from the claim: no row can be blamed
                # Until the row is left out, or is read alone. A timeout is too slow to meet at every size.
                timed_out = isinstance(error.cause, QueryCanceled | LockNotAvailable)
                self._rows = 1 if timed_out else max(self._rows // 4, 1)

    def _publish_batch(self, conn: Connection, last_try: bool) -> float:
        courier = self._courier
        unreadable: list[tuple[Row, Stop]] = []
        self._rows = min(self._rows, courier.health.most_rows)
        alone = self._rows == 1  # read apart from the claim, so that it can be blamed
        outlook = courier.lift.look(conn) if self._lanes == BACKLOG_LANES else None
        with conn.atomic(None):
            lanes, rows, pins = courier.claim(conn, min(self._lanes, self._rows), 0 if alone else self._rows)
            if not lanes:
                return self._rest()
            limit = self._rows // len(lanes)
            if alone:
                rows, unreadable = read_oldest(conn, courier.outbox, lanes[0])
            delivery = courier.deliver(conn, rows, pins=pins, last_try=last_try)
            delivery.stops += unreadable
            courier.settle(conn, delivery)
        self._pace.last_work = time.monotonic()
        self._in_doubt = bool(delivery.unavailable)
        # On a backlog, a few lanes make a full batch and leave the rest to other workers and publishers.
        self._pace.backlog = backlog = len(rows) >= limit > 1
        self._lanes = BACKLOG_LANES if backlog else LANES
        # A link too slow for a batch gets smaller ones.
        too_slow = delivery.unavailable or delivery.out_of_time
        self._rows = max(len(rows) // 4, 1) if too_slow else min(self._rows * 2, self._most_rows)
        courier.report(delivery)
        if outlook and delivery.all_settled and len(delivery.acknowledged) == len(rows):
            courier.lift.raise_floors(conn, outlook, rows)
        return 0

    def _nothing_has_committed(self, conn: Connection) -> bool:
        """Since just before the last poll. No row can become ready unless some transaction ends."""
        before = self._snapshot
        [[(self._snapshot,)]] = conn.pipelined.run(Statement(SESSION["snapshot"]))
        return bool(before == self._snapshot)

    def _rest(self) -> float:
        self._pace.last_empty_poll, self._pace.backlog = time.monotonic(), False
        self._lanes = LANES
        return self._pace.until_next_poll(self._spare)

    def recover(self) -> None:
        self._in_doubt = True
        self._courier.close()

    close = recover
