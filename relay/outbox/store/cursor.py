"""The store for `after_publish = "leave"`: a cursor holds the set of unpublished ids, and the outbox is only read."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

import psycopg

from relay.outbox.batch import Batch, Row, make_row
from relay.outbox.store.base import LIGHT_BYTES, Fragments, Store
from relay.outbox.store.cursor_sql import CURSOR_LANE, HOLDS_LANE, cursor_fragments, require_fit
from relay.outbox.store.gaps import Gaps
from relay.outbox.store.rows import Unreadable, fetch
from relay.postgres.arrays import integers
from relay.postgres.pipeline import Statement
from relay.postgres.rights import ALL, Right, rights_on

SEQUENCE_WENT_BACK = (
    "its sequence has gone back, so new rows have ids that count as published, and publishing has stopped. "
    "To go on, have every row in the table sent"
)
RESTART = ("baseline", "--restart", "--execute")

_STRANDED_INTERVAL = 30.0
_OWN_TABLES = {
    "migrations": "SELECT",
    "outboxes": "SELECT UPDATE",
    "lanes": "SELECT UPDATE",
    "pins": "SELECT INSERT UPDATE",
    "outbox_holds": ALL,
    "cursors": "SELECT UPDATE",
    "cursor_gaps": ALL,
    "held_rows": "SELECT INSERT DELETE",
}


class _CursorState(NamedTuple):
    """The cursor as a claim finds it, under its lock."""

    version: int
    has_released_rows: bool
    writer_has_ended: (
        bool  # so rows may have appeared in gaps that are set aside, and the read did not look there
    )
    went_back: bool


@dataclass
class _Read:
    """The lowest rows of the cursor: a batch to send, and the ids of rows whose aggregates are held."""

    batch: Batch
    held_ids: list[int]
    version: int | None = (
        None  # for a read ahead: the cursor's version that it is true of, once that is known
    )


class CursorStore(Store):
    """Locks the cursor, reads its lowest ids, and subtracts those that Kafka acknowledged or that a hold took."""

    query_file = "outbox/cursor"
    has_cursor = True

    _claimed: tuple[_Read, _CursorState] | None = None  # None during a retry
    _ahead: _Read | None = None
    _most_rows = 0
    _next_stranded_check = 0.0

    @property
    def index_name(self) -> None:
        return None

    def claim(self, most_rows: int, pins_query: Statement) -> Batch | None:
        ahead, self._ahead, self._most_rows = self._ahead, None, most_rows
        asking = Statement(self.queries["state"], make_row=_CursorState._make)
        [(claimed,)], rows, states, pins = self.begin_and_fetch(
            Statement(self.queries["claim"]), self._reading(0 if ahead else most_rows), asking, pins_query
        )
        if not claimed:
            return None
        if ahead and ahead.version != states[0].version:
            ahead, (rows, states) = None, fetch(self.conn, self._reading(most_rows), asking)
        if states[0].went_back:
            self.conn.run(self.queries["stop"])
            return None
        if states[0].writer_has_ended:
            self.gaps.wake()
            ahead, rows = None, []
        read = ahead or self._sort_out(rows)
        read.batch.pins, self._claimed = pins, (read, states[0])
        return read.batch

    def claim_heads(self, lane: int, holds: list[bytes]) -> Batch:
        self._claimed = None
        return super().claim_heads(lane, holds)

    def screen(self, batch: Batch) -> None:
        """Nothing about a row can keep its id from being subtracted."""

    @contextmanager
    def reading_ahead(self, batch: Batch, prepare: Callable[[Batch], None]) -> Iterator[None]:
        """On a backlog, another thread reads the next batch on this connection, which is idle meanwhile."""
        if not (batch.is_full and self._claimed):
            yield
            return
        in_hand = sorted([*map(attrgetter("order"), batch.rows), *self._claimed[0].held_ids])
        future = self._reader.submit(self._read_after, in_hand, prepare)
        try:
            yield
        finally:
            self._ahead = future.result()

    def _read_after(self, in_hand: list[int], prepare: Callable[[Batch], None]) -> _Read | None:
        """A failure must not cost the batch in hand its settlement. The next claim meets it again."""
        try:
            begin = Statement(self.queries["begin_read_ahead"])
            _, rows = fetch(self.conn, begin, self._reading(self._most_rows, in_hand))
            read = self._sort_out(rows)
        except Unreadable:
            self.conn.run(self.queries["undo_read_ahead"])
            return None
        prepare(read.batch)
        return read

    def _reading(self, most_rows: int, skipped: Sequence[int] = ()) -> Statement:
        """A single row comes without its fields, so that a failure to read them can be blamed on it."""
        light_bytes = LIGHT_BYTES if most_rows > 1 else -1
        values = {"rows": most_rows, "light_bytes": light_bytes, "skipped": id_ranges(skipped)}
        return Statement(self.queries["read"], values, make_row)

    def _sort_out(self, rows: list[Row]) -> _Read:
        is_full, held_ids = len(rows) >= self._most_rows > 1, []
        if any(map(attrgetter("may_be_blocked"), rows)):
            held_ids = [row.order for row in rows if row.may_be_blocked]
            rows = [row for row in rows if not row.may_be_blocked]
        if self._most_rows == 1:
            return _Read(self._read_alone([row.address for row in rows]), held_ids)
        return _Read(Batch(self.rows.fill_in_heavy(rows), is_full), held_ids)

    def _record(self, batch: Batch) -> None:
        stops = batch.new_holds()
        if stops:
            self.holds.open(stops, batch.attempts)
        published = list(map(attrgetter("order"), batch.acknowledged))
        if self._claimed is None:
            self.conn.run(self.queries["forget_held_rows"], ids=integers(published))
            return
        read, state = self._claimed
        if held := read.held_ids + [row.order for row, _ in stops]:
            self.conn.run(self.queries["hold_rows"], ids=integers(held))
        if passed := sorted(published + held):
            values = {
                "passed": id_ranges(passed),
                "last": passed[-1],
                "published": len(published),
                "held": bool(held),
            }
            advance = Statement(self.queries["advance"], {**values, "version": state.version})
            [[(version,)]] = self.conn.pipelined.run(advance)
            if self._ahead and batch.all_acknowledged:
                self._ahead.version = version
        # After the rows above have joined their holds, which may be among the released ones.
        if state.has_released_rows:
            self.conn.run(self.queries["take_back_released"], limit=self.settings.outbox.batch_size)

    def committed(self, batch: Batch) -> None:
        self._claimed = None

    def tidy(self) -> bool:
        # A publisher keeps the cursor for as long as it waits for Kafka. The work is then left for the next time.
        with suppress(psycopg.errors.LockNotAvailable):
            with self.conn.atomic(self.begin):
                stopped, went_back = self.conn.run(self.queries["is_stopped"]).fetchone() or (True, True)
                if went_back and not stopped:
                    self._lock(CURSOR_LANE)
                    self.conn.run(self.queries["stop"])
            if went_back:
                return False
            if time.monotonic() >= self._next_stranded_check:
                self._next_stranded_check = time.monotonic() + _STRANDED_INTERVAL
                with self.conn.atomic(self.begin):
                    self.conn.run(self.gaps.queries["forget_discarded"])
                    if self.conn.value(self.queries["has_stranded_rows"]):
                        self.holds.announce_release([])
            self.gaps.sweep()
            return self.gaps.take_out()
        return True

    def lock_lane(self, lane: int) -> None:
        """A held row may be in the cursor or in a hold, so this takes both lanes."""
        self._lock(CURSOR_LANE)
        self._lock(HOLDS_LANE)

    def sequence_went_back(self) -> bool:
        with self.conn.atomic(self.begin):
            return any(went_back for _, went_back in self.conn.run(self.queries["is_stopped"]))

    def published_count(self) -> int | None:
        count: int | None = self.conn.value(self.queries["published_count"])
        return count

    def rights(self) -> Iterator[Right]:
        table = self.mapping.table
        yield from rights_on(self.settings.database.schema_name, _OWN_TABLES)
        yield Right(table.schema, table.name, "SELECT")
        if self.settings.outbox.retention:
            yield Right(table.schema, table.name, "DELETE")
        if self.sequence:
            yield self.sequence.right_to_read

    @cached_property
    def gaps(self) -> Gaps:
        return Gaps(self.conn, self.fragments, self.begin, lambda: self._lock(CURSOR_LANE))

    @cached_property
    def _reader(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(1, thread_name_prefix="read-ahead")

    def _check_setup(self, previous: Store | None) -> None:
        require_fit(self.conn, self.mapping)
        if self.published_count() is None:
            raise self._not_set_up()

    def _settle_nothing(self) -> None:
        self.conn.run(self.queries["check_writable"])
        self.conn.run(self.queries["hold_rows"], ids=integers([]))
        self.conn.run(self.queries["forget_held_rows"], ids=integers([]))

    def _own_fragments(self, shared: Fragments) -> Fragments:
        return cursor_fragments(shared, self.mapping, self.sequence)


def id_ranges(ids: Sequence[int]) -> str:
    """Sorted ids as the text of an int8multirange."""
    if ids and ids[-1] - ids[0] == len(ids) - 1 == len(set(ids)) - 1:
        return f"{{[{ids[0]},{ids[-1]}]}}"
    runs: list[list[int]] = []
    for id in ids:
        if runs and id <= runs[-1][1] + 1:
            runs[-1][1] = id
        else:
            runs.append([id, id])
    return "{" + ",".join(f"[{first},{last}]" for first, last in runs) + "}"
