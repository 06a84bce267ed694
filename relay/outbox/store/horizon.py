"""Works out up to which id every transaction that drew one has ended, so that no row can still appear there."""

import time
from collections import deque
from typing import NamedTuple

from relay.postgres.connection import Connection
from relay.postgres.queries import Queries

BOTTOM = -(2**63)
# An id drawn in one transaction and inserted in the next holds no lock. This is its time to arrive.
TRAIL = 3.0


class _SequenceSample(NamedTuple):
    """The sequence's value at one moment, and the transactions that were using it just afterwards."""

    last_value: int
    holders: frozenset[str]
    taken_at: float


class Horizon:
    """`id` is an id at or below which no transaction can still commit a row.

    It lives as long as its connection: after a failover the sequence may have gone back. `basis` changes whenever
    that could have happened.
    """

    def __init__(self, conn: Connection, queries: Queries) -> None:
        self.id, self.basis = BOTTOM, ""
        self._conn, self._queries = conn, queries
        self._samples: deque[_SequenceSample] = deque(maxlen=64)

    def is_at_end(self) -> bool:
        """Whether no id has been drawn beyond it."""
        state = self._conn.run(self._queries["sequence_state"]).fetchone()
        return state in ((self.id, self.basis), (None, self.basis))

    def advance(self) -> None:
        """Reads the sequence, and then who holds it. The caller must read the rows after that.

        So whoever drew an id up to the value read either still holds the sequence in the second read, or has
        ended and is visible to the read of the rows.
        """
        last_value, basis = self._conn.run(self._queries["sequence_state"]).fetchone() or (None, "")
        locks = self._conn.run(self._queries["sequence_holders"]).fetchall()
        newest = self._samples[-1].last_value if self._samples else self.id
        if basis != self.basis or last_value is None or last_value < newest:
            self.id, self.basis = BOTTOM, basis
            self._samples.clear()
        if last_value is None:
            return
        now, holders = time.monotonic(), frozenset(holder for holder, _ in locks)
        self._samples.append(_SequenceSample(last_value, holders, now))
        if any(prepared for _, prepared in locks):
            return  # preparing renames a transaction, so this may be any earlier holder
        while (
            self._samples
            and now - self._samples[0].taken_at >= TRAIL
            and not self._samples[0].holders & holders
        ):
            self.id = self._samples.popleft().last_value
