"""An outbox's holds: one row for each aggregate and topic whose events must stay in the outbox for now."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

import psycopg

from relay.config import RetrySettings
from relay.kafka.cluster import Partition
from relay.outbox.batch import Address, Row, Stop
from relay.outbox.store.rows import address_columns
from relay.postgres.arrays import integers
from relay.postgres.connection import Connection
from relay.postgres.queries import Queries
from relay.runtime.loop import retry_delay

_LOCKED_RETRY = 0.5


class Head(NamedTuple):
    """The hold that a row is the oldest of, and how often the row has failed."""

    hold: bytes
    attempts: int


class WaitingHold(NamedTuple):
    """A hold that waits for its topic or partition."""

    lane: int
    hold: bytes
    error: str


class HoldCount(NamedTuple):
    """How many holds are in one state, and one of their errors."""

    state: str
    holds: int
    error: str


class Holds:
    """The methods up to `counts` work in the caller's transaction. Each later one is a transaction of its own."""

    def __init__(self, conn: Connection, queries: Queries, begin: bytes, retry: RetrySettings) -> None:
        self._conn, self.queries, self._begin, self._retry = conn, queries, begin, retry

    def open(self, stops: list[tuple[Row, Stop]], attempts: Mapping[int, int]) -> None:
        """Opens or updates a hold for each row. `attempts` has the failures so far of rows that were retried."""
        counts = [attempts.get(row.order, 0) + 1 if stop.state == "parked" else 0 for row, stop in stops]
        self._conn.run(
            self.queries["hold"],
            **address_columns([row for row, _ in stops]),
            states=[stop.state for _, stop in stops],
            partitions=[stop.partition for _, stop in stops],
            errors=[stop.error for _, stop in stops],
            attempts=counts,
            delays=[self._delay(stop, count) for count, (_, stop) in zip(counts, stops, strict=True)],
        )

    def _delay(self, stop: Stop, attempts: int) -> float | None:
        """Seconds until a timed retry. A waiting hold has none: a probe releases it."""
        if stop.state == "parked":
            return retry_delay(attempts, self._retry)
        return _LOCKED_RETRY if stop.state == "locked" else None

    def heads(self, holds: list[bytes]) -> tuple[dict[Address, Head], list[bytes]]:
        """The oldest row of each hold that is still due, and the holds whose row is gone."""
        found = self._conn.run(self.queries["heads"], holds=holds).fetchall()
        present = [row for row in found if row[2] is not None]
        heads = {Address(order, ctid.encode()): Head(hold, tries) for hold, tries, order, ctid in present}
        return heads, [hold for hold, _, order, _ in found if order is None]

    def release(self, holds: list[bytes]) -> None:
        if holds:
            self.announce_release({lane for (lane,) in self._conn.run(self.queries["release"], holds=holds)})

    def announce_release(self, lanes: Collection[int]) -> None:
        """Tells publishers that rows which they have passed over are ready again."""
        self._conn.run(self.queries["announce_release"], lanes=integers(lanes))

    def parked(self) -> tuple[int, float, list[int]]:
        """How many events are parked, the age of the oldest hold among them, and their lanes."""
        [(count, age, lanes)] = self._conn.run(self.queries["parked"])
        return count, age, lanes

    def any_due_at(self, moment: datetime) -> bool:
        """Whether a parked event's retry was due by then, and has not been made."""
        return bool(self._conn.value(self.queries["any_due_at"], moment=moment))

    def counts(self) -> list[HoldCount]:
        return [HoldCount(*row) for row in self._conn.run(self.queries["hold_counts"])]

    def exist(self) -> bool:
        return bool(self._conn.value(self.queries["any_hold"]))

    def to_try(self) -> tuple[list[int], dict[Partition, WaitingHold]]:
        """The lanes that have a retry due, and one hold for each topic or partition that events wait for."""
        with self._conn.atomic(self._begin):
            lanes = [lane for (lane,) in self._conn.run(self.queries["due_lanes"])]
            destinations = self._conn.run(self.queries["destinations"])
            return lanes, {(topic, number): WaitingHold(*rest) for topic, number, *rest in destinations}

    def due_in(self, lane: int) -> list[bytes]:
        with self._conn.atomic(self._begin):
            return [hold for (hold,) in self._conn.run(self.queries["due_holds"], lane=lane)]

    def postpone(self, holds: list[bytes]) -> None:
        with self._conn.atomic(self._begin):
            self._conn.run(self.queries["postpone"], holds=holds)

    def waiting_for(self, destination: Partition, after_lane: int) -> list[WaitingHold]:
        """Some of the holds that wait for this destination, in the order of their lanes."""
        with self._conn.atomic(self._begin):
            where = {"topic": destination[0], "partition": destination[1], "after": after_lane}
            return [WaitingHold(*row) for row in self._conn.run(self.queries["waiting_holds"], **where)]

    def release_destination(self, destination: Partition, most: int) -> None:
        with self._conn.atomic(self._begin):
            where = {"topic": destination[0], "partition": destination[1], "limit": most}
            released = self._conn.run(self.queries["release_destination"], **where)
            self.announce_release([lane for (lane,) in released])

    def wake_orphans(self, after: bytes, most: int) -> bytes:
        """Makes one page of parked holds due if their rows have gone. Returns where the next page starts."""
        with suppress(psycopg.errors.LockNotAvailable), self._conn.atomic(self._begin):
            after = self._conn.value(self.queries["wake_orphans"], after=after, limit=most) or b""
        return after
