"""Keeps a cursor's gaps few, so that polls stay cheap however many ids were rolled back.

A gap is *open* while polls read it. It is *set aside* while only long transactions can still fill it, and read
again as soon as one of them ends. It is *retired* once no transaction that drew its ids is left. An application
may still insert an id that it drew earlier, so retired gaps are swept for a day before they are forgotten.
"""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise
from typing import NamedTuple

import structlog

from relay.errors import ConfigError
from relay.outbox.store import horizon
from relay.outbox.store.base import Fragments
from relay.postgres.connection import Connection
from relay.postgres.queries import Queries, fragment

log = structlog.get_logger()

SWEPT_FOR = 24 * 3600
# Gaps of each age up to the next are swept every quarter of that age, so a late row waits in proportion to its delay.
_AGES = (0, 16, 64, 256, 1024, 4096, 16384, SWEPT_FOR, 1000 * 365 * 86400)
_SWEEP_PAGE = 200
_WOKEN_AT_ONCE = 1000
_TAKEN_OUT_AT_ONCE = 100_000
# Fewer gaps than this cost a poll less than setting them aside would.
_WORTH_SETTING_ASIDE = 32


class _Sighting(NamedTuple):
    """The highest id that the cursor had passed, and the transactions that were using the sequence just afterwards."""

    highest: int
    holders: frozenset[str]
    at: float


@dataclass
class _Sweep:
    """The sweep of the retired gaps of one span of ages."""

    youngest: int
    oldest: int
    due: float = 0.0
    after: tuple[int, datetime | None] = (0, None)  # where a sweep that takes several pages has got to


class Gaps:
    """One connection's. `lock_cursor` waits for the cursor's lock."""

    def __init__(
        self, conn: Connection, parts: Fragments, begin: bytes, lock_cursor: Callable[[], None]
    ) -> None:
        self._conn, self._begin, self._lock_cursor = conn, begin, lock_cursor
        for name in ("is_empty", "filled", "put_back"):
            parts = parts | {name: fragment("outbox/gaps", name, **parts)}
        self.queries = Queries("outbox/gaps", **parts)
        self._sightings: deque[_Sighting] = deque(maxlen=64)
        self._sweeps = [_Sweep(*ages) for ages in pairwise(_AGES)]

    def take_out(self) -> bool:
        """Retires or sets aside the open gaps that are old enough. Returns whether any gap was open.

        It reads the highest id, then who holds the sequence, then the rows. So whoever drew a lower id either
        still holds the sequence in the second read, or has ended and is visible to the third.
        """
        conn = self._conn
        with conn.atomic(self._begin):
            highest, in_order = conn.run(self.queries["extent"]).fetchone() or (None, True)
        if not in_order:
            raise ConfigError(
                "The outbox's sequence no longer has CACHE 1 and INCREMENT 1.", fix="Set them back."
            )
        if highest is None or (self._sightings and highest < self._sightings[-1].highest):
            self._sightings.clear()
        if highest is None:
            return False
        holders = conn.run(self.queries["sequence_holders"]).fetchall()
        self._sightings.append(
            _Sighting(highest, frozenset(name for name, _, _ in holders), time.monotonic())
        )
        if settled := self._newest_settled(holders):
            up_to, writers = settled
            least = _WORTH_SETTING_ASIDE if writers else 1
            with conn.atomic(self._begin):
                if conn.value(self.queries["count_empty"], up_to=up_to, limit=least) == least:
                    self._lock_cursor()
                    values = {
                        "up_to": up_to,
                        "limit": _TAKEN_OUT_AT_ONCE,
                        "writers": f"{{{','.join(writers)}}}",
                    }
                    conn.run(self.queries["take_out"], **values)
        return True

    def _newest_settled(self, holders: list[tuple[str, bool, str | None]]) -> tuple[int, list[str]] | None:
        """An id below which only known transactions can still commit rows, and those transactions' ids.

        Preparing renames a transaction, so a prepared one may be any earlier holder.
        """
        now = time.monotonic()
        for sighting in reversed(self._sightings):
            left = [xid for name, is_prepared, xid in holders if is_prepared or name in sighting.holders]
            if now - sighting.at >= horizon.TRAIL and all(left):
                return sighting.highest, list(filter(None, left))
        return None

    def wake(self) -> None:
        """Under the cursor's lock: opens the set-aside gaps that an ended writer has filled."""
        self._conn.run(self.queries["wake"], limit=_WOKEN_AT_ONCE)
        self._conn.run(self.queries["list_writers"])

    def sweep(self) -> None:
        """Opens the retired gaps that have a row after all. It reads one page of each span of ages that is due."""
        for sweep in self._sweeps:
            if time.monotonic() >= sweep.due:
                self._sweep_page(sweep)

    def _sweep_page(self, sweep: _Sweep) -> None:
        conn, (after_id, after_time) = self._conn, sweep.after
        where = {
            "youngest": sweep.youngest,
            "oldest": sweep.oldest,
            "after_id": after_id,
            "after_time": after_time,
        }
        with conn.atomic(self._begin):
            page = conn.run(self.queries["sweep"], **where, limit=_SWEEP_PAGE).fetchall()
            if filled := [id for id, _, is_filled in page if is_filled]:
                self._lock_cursor()
                conn.run(self.queries["reopen"], gaps=filled)
                log.warning("late_rows", fix="draw each id in the transaction that inserts its row")
            if page and sweep.youngest >= SWEPT_FOR:
                conn.run(self.queries["forget"], gaps=[id for id, _, _ in page])
        if len(page) == _SWEEP_PAGE:
            sweep.after = page[-1][:2]
        else:
            sweep.after, sweep.due = (0, None), time.monotonic() + max(sweep.youngest / 4, 2)
