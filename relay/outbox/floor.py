"""Raises each lane's floor, so that polls skip published and held rows that vacuum cannot remove."""

import time
from collections import deque
from typing import NamedTuple

from relay.database import Connection
from relay.outbox.mapping import LANES
from relay.outbox.table import BOTTOM, Outbox

# An id drawn in one transaction and inserted in the next holds no lock. This is its time to arrive.
TRAIL = 3.0
# Each write leaves a dead row, which every poll reads while a snapshot is held open.
_WORTH_WRITING = 256
_SWEEP_INTERVAL = 5.0
_SWEEP_SHARE = 0.01


class _Sample(NamedTuple):
    last_value: int
    holders: frozenset[str]
    taken_at: float


class Floors:
    """Lives as long as its connection: after a failover the sequence may have gone back."""

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._basis = ""
        self._samples: deque[_Sample] = deque(maxlen=64)
        self._horizon = BOTTOM
        self._next_sweep = 0.0
        self._behind = True  # some lane has a ready row below the horizon

    def may_rise(self, conn: Connection) -> bool:
        """One cheap question, which is all that an idle relay asks between sweeps."""
        if self._behind or time.monotonic() >= self._next_sweep:
            return True
        return conn.run(self._outbox.queries["sequence_state"]).fetchone() not in (
            (self._horizon, self._basis),
            (None, self._basis),
        )

    def raise_floors(self, conn: Connection) -> None:
        self._advance_horizon(conn)
        started = time.monotonic()
        sweep = started >= self._next_sweep
        queries = self._outbox.queries
        with conn.atomic(self._outbox.begin):
            [(generation, basis, stored, valid, possible)] = conn.run(
                queries["possible_floors"], horizon=self._horizon, sweep=sweep
            )
            self._behind = min(possible) < self._horizon
            current = valid or [BOTTOM] * LANES
            moves = [new - old for new, old in zip(possible, current, strict=True)]
            worthwhile = min(moves) < 0 or max(moves) >= _WORTH_WRITING or (stored and valid is None)
            if worthwhile and basis == self._basis:
                conn.run(queries["store_floors"], floors=possible, basis=basis, generation=generation)
        if sweep:
            self._next_sweep = started + max(_SWEEP_INTERVAL, (time.monotonic() - started) / _SWEEP_SHARE)

    def _advance_horizon(self, conn: Connection) -> None:
        """The horizon is an id at or below which no transaction can still commit a row.

        The order of the reads is the proof: whoever drew an id up to the value read first still holds the
        sequence in the second read, or has ended and is visible to the read of the rows that follows.
        """
        queries = self._outbox.queries
        last_value, basis = conn.run(queries["sequence_state"]).fetchone() or (None, "")
        locks = conn.run(queries["sequence_holders"]).fetchall()
        newest = self._samples[-1].last_value if self._samples else self._horizon
        if basis != self._basis or last_value is None or last_value < newest:
            self._basis, self._horizon = basis, BOTTOM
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
            self._horizon = self._samples.popleft().last_value
