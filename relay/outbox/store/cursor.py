"""The store for `after_publish = "leave"`: a cursor holds the set of unpublished ids, and the outbox is only read."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from operator import attrgetter
from typing import NamedTuple

import psycopg

from relay.errors import ConfigError
from relay.outbox.batch import Address, Batch, Row, make_row
from relay.outbox.store.base import LIGHT_BYTES, Fragments, Store
from relay.outbox.store.cursor_sql import CURSOR_LANE, HOLDS_LANE, cursor_fragments, require_fit
from relay.outbox.store.gaps import Gaps
from relay.outbox.store.horizon import BOTTOM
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
    "cursors": "SELECT UPDATE",
    "cursor_gaps": ALL,
    "held_rows": "SELECT INSERT DELETE",
}


class _CursorState(NamedTuple):
    """The cursor as a claim finds it, under its lock."""

    version: int
    has_released_rows: bool
    writer_has_ended: bool  # it may have filled a gap that is set aside, where the read did not look
    went_back: bool


@dataclass
class _Read:
    """The lowest rows of the cursor: a batch to send, and the ids of rows whose aggregates are held."""

    batch: Batch
    held_ids: list[int]
    version: int | None = None  # for a read ahead: the cursor's version at which it may be used

    @cached_property
    def ids(self) -> list[range]:
        ids = list(map(attrgetter("order"), self.batch.rows))
        return id_ranges(sorted(ids + self.held_ids) if self.held_ids else ids)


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
        if read.held_ids:  # before anything is read ahead, which must find these rows behind their holds
            self.conn.run(self.queries["hold_rows"], ids=integers(read.held_ids))
        read.batch.pins, self._claimed = pins, (read, states[0])
        return read.batch

    def claim_heads(self, lane: int, holds: list[bytes]) -> Batch:
        self._claimed = None
        return super().claim_heads(lane, [] if self.sequence_went_back() else holds)

    def screen(self, batch: Batch) -> None:
        """Nothing about a row can keep its id from being subtracted."""

    @contextmanager
    def reading_ahead(
        self, batch: Batch, prepare: Callable[[Batch], None]
    ) -> Iterator[Callable[[], None] | None]:
        """On a backlog, the server reads the next batch on this connection, which would be idle meanwhile."""
        if not (batch.is_full and self._claimed and self.reads_ahead):
            yield None
            return
        begin = Statement(self.queries["begin_read_ahead"])
        answer = self.conn.pipelined.start(begin, self._reading(self._most_rows, self._claimed[0].ids))

        @cache
        def take_in() -> None:
            """Runs once. Raising would cost this batch its settlement, so an error is left to the next claim."""
            try:
                self._ahead = self._sort_out(answer()[1])
            except (psycopg.Error, Unreadable):
                if not self.conn.closed:
                    self.conn.run(self.queries["undo_read_ahead"])
            else:
                prepare(self._ahead.batch)

        try:
            yield take_in
        finally:
            take_in()

    def put_aside(self) -> None:
        self._ahead = self._claimed = None

    def _reading(self, most_rows: int, skipped: Sequence[range] = ()) -> Statement:
        """A single row comes without its fields, so that a failure to read them can be blamed on it."""
        light_bytes = LIGHT_BYTES if most_rows > 1 else -1
        values = {"rows": most_rows, "light_bytes": light_bytes, "skipped": _multirange(skipped)}
        return Statement(self.queries["read"], values, make_row)

    def _sort_out(self, rows: list[Row]) -> _Read:
        batch = Batch(rows, is_full=len(rows) >= self._most_rows > 1)
        if None not in batch.topics:  # no row is held or heavy
            return _Read(batch, [])
        held_ids = [row.order for row in rows if row.may_be_blocked]
        rows = [row for row in rows if not row.may_be_blocked]
        if self._most_rows == 1:
            return _Read(self._read_alone([row.address for row in rows]), held_ids)
        return _Read(Batch(self.rows.fill_in_heavy(rows), batch.is_full), held_ids)

    def _record(self, batch: Batch) -> None:
        stops = batch.new_holds()
        if stops:
            self.holds.open(stops, batch.attempts)
        if self._claimed is None:
            ids = {row.order for row in batch.acknowledged}
            batch.all_settled = self.conn.run(
                self.queries["forget_held_rows"], ids=integers(ids)
            ).rowcount == len(ids)
            return
        read, state = self._claimed
        if stopped := [row.order for row, _ in stops]:
            self.conn.run(self.queries["hold_rows"], ids=integers(stopped))
        held = read.held_ids + stopped
        is_whole = batch.all_acknowledged and not stops
        passed = read.ids if is_whole else id_ranges(sorted([row.order for row in batch.acknowledged] + held))
        if passed:
            # The check of the sequence goes by a published row, since an operator may yet change a held one.
            last = batch.acknowledged[-1].order if batch.acknowledged else BOTTOM
            values = {"passed": _multirange(passed), "last": last, "held": bool(held)}
            values |= {"published": len(batch.acknowledged), "version": state.version}
            [[(version,)]] = self.conn.pipelined.run(Statement(self.queries["advance"], values))
            if self._ahead and is_whole:
                self._ahead.version = version
        # After the rows above have joined their holds, which may be among the released ones.
        if state.has_released_rows:
            self.conn.run(self.queries["take_back_released"], limit=self.settings.outbox.batch_size)

    def _record_published(self, rows: list[Address]) -> None:
        if ids := [row.order for row in rows]:
            self.conn.run(self.queries["forget_held_rows"], ids=integers(ids))
            values = {
                "passed": _multirange(id_ranges(ids)),
                "last": ids[-1],
                "held": False,
                "published": len(ids),
            }
            self.conn.run(self.queries["advance"], **values, version=self.conn.value(self.queries["version"]))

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

    def refuse_if_stopped(self) -> None:
        """For commands that would take the new rows for published ones."""
        if self.sequence_went_back():
            raise ConfigError(f"In {self.name}, {SEQUENCE_WENT_BACK}:", fix=f"relay {' '.join(RESTART)}")

    def published_count(self) -> int | None:
        count: int | None = self.conn.value(self.queries["published_count"])
        return count

    def rights(self) -> Iterator[Right]:
        table = self.mapping.table
        yield from super().rights()
        yield from rights_on(self.settings.database.schema_name, _OWN_TABLES)
        yield Right(table.schema, table.name, "SELECT")
        if self.settings.outbox.retention:
            yield Right(table.schema, table.name, "DELETE")
        if self.sequence:
            yield self.sequence.right_to_read

    @cached_property
    def gaps(self) -> Gaps:
        return Gaps(self.conn, self.fragments, self.begin, lambda: self._lock(CURSOR_LANE))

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


def id_ranges(ids: list[int]) -> list[range]:
    """Sorted ids as runs without a gap."""
    if ids and ids[-1] - ids[0] + 1 == len(ids) and ids == list(whole := range(ids[0], ids[-1] + 1)):
        return [whole]
    runs: list[list[int]] = []
    for id in ids:
        if runs and id <= runs[-1][1]:
            runs[-1][1] = id + 1
        else:
            runs.append([id, id + 1])
    return [range(*run) for run in runs]


def _multirange(ranges: Sequence[range]) -> str:
    return "{" + ",".join(f"[{ids.start},{ids.stop})" for ids in ranges) + "}"
