"""Raises each lane's floor, so that polls skip published and held rows that vacuum cannot remove."""

import time
from collections import deque
from operator import itemgetter
from typing import NamedTuple

from relay.outbox.delivery.encoder import Row
from relay.outbox.store.mapping import LANES
from relay.outbox.store.table import BOTTOM, Outbox
from relay.postgres.arrays import integers
from relay.postgres.connection import Connection
from relay.postgres.pipeline import Statement

# An id drawn in one transaction and inserted in the next holds no lock. This is its time to arrive.
TRAIL = 3.0
# Each write leaves a dead row, which every poll reads while a snapshot is held open.
_WORTH_WRITING = 256
_SWEEP_SHARE = 0.01
_SHORTEST_SWEEP_INTERVAL, _LONGEST_SWEEP_INTERVAL = 5.0, 60.0
_SAMPLE_INTERVAL = 0.25
# Unwatched for longer, the sequence may have gone back and passed its old value again.
_LONGEST_SAMPLE_GAP = 2.0


class _Sample(NamedTuple):
    last_value: int
    holders: frozenset[str]
    taken_at: float


class _Horizon:
    """An id at or below which no transaction can still commit a row.

    It lives as long as its connection: after a failover the sequence may have gone back.
    """

    def __init__(self, outbox: Outbox) -> None:
        self.id, self.basis = BOTTOM, ""
        self._queries = outbox.queries
        self._samples: deque[_Sample] = deque(maxlen=64)

    def advance(self, conn: Connection) -> None:
        """The order of the reads is the proof.

        Whoever drew an id up to the value read first still holds the sequence in the second read, or has ended
        and is visible to the read of the rows that follows.
        """
        last_value, basis = conn.run(self._queries["sequence_state"]).fetchone() or (None, "")
        locks = conn.run(self._queries["sequence_holders"]).fetchall()
        newest = self._samples[-1].last_value if self._samples else self.id
        if basis != self.basis or last_value is None or last_value < newest:
            self.id, self.basis = BOTTOM, basis
            self._samples.clear()
        if last_value is None:
            return
        now, holders = time.monotonic(), frozenset(holder for holder, _ in locks)
        self._samples.append(_Sample(last_value, holders, now))
        if any(prepared for _, prepared in locks):
            return  # preparing renames a transaction, so this may be any earlier holder
        while (
            self._samples
            and now - self._samples[0].taken_at >= TRAIL
            and not self._samples[0].holders & holders
        ):
            self.id = self._samples.popleft().last_value


class Floors:
    """Finds the floors by reading each lane up to its first ready row. One for each connection."""

    def __init__(self, outbox: Outbox, next_sweep: float = 0.0) -> None:
        self._outbox, self._horizon = outbox, _Horizon(outbox)
        self.next_sweep = next_sweep
        self._behind = True  # some lane has a ready row below the horizon

    def may_rise(self, conn: Connection) -> bool:
        """One cheap question, which is all that an idle relay asks between sweeps."""
        if self._behind or time.monotonic() >= self.next_sweep:
            return True
        return conn.run(self._outbox.queries["sequence_state"]).fetchone() not in (
            (self._horizon.id, self._horizon.basis),
            (None, self._horizon.basis),
        )

    def raise_floors(self, conn: Connection) -> None:
        horizon, queries = self._horizon, self._outbox.queries
        horizon.advance(conn)
        started = time.monotonic()
        if sweep := started >= self.next_sweep:
            self.next_sweep = started + _LONGEST_SWEEP_INTERVAL  # if it times out, other work gets its turn
        with conn.atomic(self._outbox.begin):
            [(generation, basis, stored, valid, possible)] = conn.run(
                queries["possible_floors"], horizon=horizon.id, sweep=sweep
            )
            self._behind = min(possible) < horizon.id
            current = valid or [BOTTOM] * LANES
            moves = [new - old for new, old in zip(possible, current, strict=True)]
            worthwhile = min(moves) < 0 or max(moves) >= _WORTH_WRITING or (stored and valid is None)
            if worthwhile and basis == horizon.basis:
                conn.run(queries["store_floors"], floors=possible, basis=basis, generation=generation)
        if sweep:
            # Not too seldom: a sweep is the first to visit the dead rows that a `Lift` has passed since the last.
            interval = (time.monotonic() - started) / _SWEEP_SHARE
            self.next_sweep = started + min(max(interval, _SHORTEST_SWEEP_INTERVAL), _LONGEST_SWEEP_INTERVAL)


class Outlook(NamedTuple):
    """From before a batch was read."""

    horizon: int
    basis: str
    generation: int


class Lift:
    """Raises floors over a backlog's batch as soon as it is settled. One for each connection.

    Otherwise the next claim would visit each of its dead rows, and clean a page for every few of them.
    """

    def __init__(self, outbox: Outbox) -> None:
        self._outbox, self._horizon = outbox, _Horizon(outbox)
        self._sampled_at = 0.0

    def look(self, conn: Connection) -> Outlook | None:
        gap = time.monotonic() - self._sampled_at
        if self._outbox.has_floor and gap >= _SAMPLE_INTERVAL:
            if gap > _LONGEST_SAMPLE_GAP:
                self._horizon = _Horizon(self._outbox)
            self._horizon.advance(conn)
            self._sampled_at = time.monotonic()
        if self._horizon.id == BOTTOM:
            return None
        generation = conn.value(self._outbox.queries["floor_generation"])
        return Outlook(self._horizon.id, self._horizon.basis, generation)

    def raise_floors(self, conn: Connection, outlook: Outlook, rows: list[Row]) -> None:
        """Only for a batch that was settled whole, in order and as it was read: a mark may rewrite any column.

        An order value may be shared with a row that was not read.
        """
        settled_up_to = dict(map(itemgetter(13, 0), rows))
        floors = [
            min(settled_up_to[lane] - 1, outlook.horizon) if lane in settled_up_to else BOTTOM
            for lane in range(LANES)
        ]
        values = {**outlook._asdict(), "floors": integers(floors), "least": _WORTH_WRITING}
        self._outbox.commit_alone(conn, Statement(self._outbox.queries["lift_floors"], values))
