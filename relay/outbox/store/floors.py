"""Raises each lane's floor, so that polls skip published and held rows that vacuum cannot remove."""

import time
from operator import attrgetter
from typing import NamedTuple

from relay.outbox.batch import Row
from relay.outbox.store.horizon import BOTTOM, Horizon
from relay.outbox.store.mapping import LANES
from relay.postgres.arrays import integers
from relay.postgres.connection import Connection
from relay.postgres.pipeline import Statement
from relay.postgres.queries import Queries

# Each write leaves a dead row, which every poll reads while a snapshot is held open.
_WORTH_WRITING = 256
_SWEEP_SHARE = 0.01
_SHORTEST_SWEEP_INTERVAL, _LONGEST_SWEEP_INTERVAL = 5.0, 60.0
_SAMPLE_INTERVAL = 0.25
# Unwatched for longer, the sequence may have gone back and passed its old value again.
_LONGEST_SAMPLE_GAP = 2.0


class Floors:
    """Finds the floors by reading each lane up to its first ready row. One for each connection."""

    def __init__(self, conn: Connection, queries: Queries, begin: bytes) -> None:
        self._conn, self.queries, self._begin = conn, queries, begin
        self._horizon = Horizon(conn, queries)
        self.next_sweep = 0.0
        self._behind = True  # some lane has a ready row below the horizon

    def may_rise(self) -> bool:
        """Asks at most one cheap question, which is all that an idle relay does between sweeps."""
        return self._behind or time.monotonic() >= self.next_sweep or not self._horizon.is_at_end()

    def raise_floors(self) -> None:
        conn, horizon, queries = self._conn, self._horizon, self.queries
        horizon.advance()
        started = time.monotonic()
        if sweep := started >= self.next_sweep:
            self.next_sweep = started + _LONGEST_SWEEP_INTERVAL  # if it times out, other work gets its turn
        with conn.atomic(self._begin):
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
            # Not too seldom: a sweep is the first to visit the dead rows that `BacklogFloors` passed since the last.
            interval = (time.monotonic() - started) / _SWEEP_SHARE
            self.next_sweep = started + min(max(interval, _SHORTEST_SWEEP_INTERVAL), _LONGEST_SWEEP_INTERVAL)


class FloorState(NamedTuple):
    """How far floors could safely rise, as it was before a batch was read."""

    horizon: int
    basis: str
    generation: int


class BacklogFloors:
    """Lets a worker raise floors over a backlog's batch as soon as it is settled. One for each connection.

    Otherwise the next claim would visit each of the batch's dead rows, and clean a page for every few of them.
    """

    def __init__(self, conn: Connection, queries: Queries, *, enabled: bool) -> None:
        self._conn, self._queries, self._enabled = conn, queries, enabled
        self._horizon = Horizon(conn, queries)
        self._sampled_at = 0.0

    def before_claim(self) -> FloorState | None:
        """None while floors cannot rise."""
        unwatched = time.monotonic() - self._sampled_at
        if self._enabled and unwatched >= _SAMPLE_INTERVAL:
            if unwatched > _LONGEST_SAMPLE_GAP:
                self._horizon = Horizon(self._conn, self._queries)
            self._horizon.advance()
            self._sampled_at = time.monotonic()
        if self._horizon.id == BOTTOM:
            return None
        generation = self._conn.value(self._queries["floor_generation"])
        return FloorState(self._horizon.id, self._horizon.basis, generation)

    def raising(self, state: FloorState, rows: list[Row]) -> Statement:
        """The statement that raises the floors over a batch which was settled whole.

        It goes by the rows as they were read, since a mark may rewrite any column. It stops one short of each
        lane's last row, whose order value may be shared with a row that was not read.
        """
        settled_up_to = dict(map(attrgetter("lane", "order"), rows))
        floors = [
            min(settled_up_to[lane] - 1, state.horizon) if lane in settled_up_to else BOTTOM
            for lane in range(LANES)
        ]
        values = {**state._asdict(), "floors": integers(floors), "least": _WORTH_WRITING}
        return Statement(self._queries["raise_over_batch"], values)
