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
# Of each lane, in one statement. Unbounded, it would time out on a large held backlog, and so would every poll.
_STEP_ROWS = 1000
_LONGEST_CLIMB, _LONGEST_SWEEP_TURN = 0.5, 0.05
_TOP = 2**63 - 1
_SWEEP_SHARE, _UNFINISHED_SWEEP_SHARE = 0.01, 0.1
_SHORTEST_SWEEP_INTERVAL, _LONGEST_SWEEP_INTERVAL = 5.0, 60.0
_SAMPLE_INTERVAL = 0.25
# Unwatched for longer, the sequence may have gone back and passed its old value again.
_LONGEST_SAMPLE_GAP = 2.0


def _next_positions(reached: list[int], cut_short: list[bool], finished: int) -> list[int]:
    return [id if more else finished for id, more in zip(reached, cut_short, strict=True)]


class FloorSweep:
    """When the read from the bottom next goes on, and how far it has come. It outlives a connection."""

    def __init__(self) -> None:
        self.due = 0.0
        self.positions = [BOTTOM] * LANES
        self._seconds, self._began = 0.0, time.monotonic()

    def advance(self, started: float, reached: list[int], cut_short: list[bool]) -> None:
        took = time.monotonic() - started
        self._seconds += took
        if any(cut_short):
            finished = _TOP
            # One lane's backlog must not hold up the rest.
            if started >= self._began + _LONGEST_SWEEP_INTERVAL:
                finished, self._began = BOTTOM, started
            self.positions = _next_positions(reached, cut_short, finished)
            self.due = started + took / _UNFINISHED_SWEEP_SHARE
            return
        # Not too seldom: a sweep is the first to visit the dead rows that `BacklogFloors` passed since the last.
        interval = min(max(self._seconds / _SWEEP_SHARE, _SHORTEST_SWEEP_INTERVAL), _LONGEST_SWEEP_INTERVAL)
        self.due = self._began = started + interval
        self.positions, self._seconds = [BOTTOM] * LANES, 0.0


class Floors:
    """Finds the floors by reading each lane up to its first ready row. One for each connection."""

    def __init__(self, conn: Connection, queries: Queries, begin: bytes) -> None:
        self._conn, self.queries, self._begin = conn, queries, begin
        self._horizon = Horizon(conn, queries)
        self.sweep = FloorSweep()
        self._behind = True  # some floor is below the horizon

    def may_rise(self) -> bool:
        """Asks at most one cheap question, which is all that an idle relay does between sweeps."""
        return self._behind or time.monotonic() >= self.sweep.due or not self._horizon.is_at_end()

    def raise_floors(self) -> None:
        """Gives a sweep that is due its turn, and then passes held rows for as long as `_LONGEST_CLIMB`."""
        self._horizon.advance()
        started = time.monotonic()
        if started >= self.sweep.due:
            self.sweep.due = started + _LONGEST_SWEEP_INTERVAL  # if it times out, other work gets its turn
            reached, cut_short = self._step(self.sweep.positions)
            while any(cut_short) and time.monotonic() < started + _LONGEST_SWEEP_TURN:
                reached, cut_short = self._step(_next_positions(reached, cut_short, _TOP))
            self.sweep.advance(started, reached, cut_short)
            if not any(cut_short):
                return
        while any(self._step(None)[1]) and time.monotonic() < started + _LONGEST_CLIMB:
            pass

    def _step(self, swept: list[int] | None) -> tuple[list[int], list[bool]]:
        """Returns how far each lane was read, and whether it must be read on from there."""
        conn, horizon, queries = self._conn, self._horizon, self.queries
        with conn.atomic(self._begin):
            [(generation, basis, stored, valid, reached, cut_short)] = conn.run(
                queries["possible_floors"],
                horizon=horizon.id,
                swept=swept and integers(swept),
                rows=_STEP_ROWS,
            )
            current = valid or [BOTTOM] * LANES
            lanes = zip(reached, current, cut_short, strict=True)
            possible = [max(new, old) if more else new for new, old, more in lanes]
            self._behind = min(possible) < horizon.id
            moves = [new - old for new, old in zip(possible, current, strict=True)]
            worthwhile = min(moves) < 0 or max(moves) >= _WORTH_WRITING or (stored and valid is None)
            if worthwhile and basis == horizon.basis:
                values = {"floors": possible, "basis": basis, "generation": generation}
                if not conn.run(queries["store_floors"], **values).rowcount:
                    # Another keeper was faster, so a ready row that is under a floor must be found again.
                    cut_short = [more or move < 0 for more, move in zip(cut_short, moves, strict=True)]
        return reached, cut_short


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
