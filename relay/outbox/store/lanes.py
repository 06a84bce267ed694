"""The store for `after_publish = "mark"` and `"delete"`: the rows say what is unpublished, and lanes share them out."""

import time
import zlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from operator import attrgetter

from psycopg import sql

from relay.errors import ConfigError
from relay.outbox.batch import Address, Batch, Row, Stop, make_row
from relay.outbox.store.base import Fragments, Store
from relay.outbox.store.floors import BacklogFloors, Floors, FloorState
from relay.outbox.store.mapping import LANES
from relay.outbox.store.rehearsal import LostConnections, Rehearsal
from relay.outbox.store.rows import address_columns
from relay.outbox.store.settlement import Settlement, Unsettled
from relay.postgres.catalog import index_is_valid
from relay.postgres.migrations import index_name
from relay.postgres.pipeline import Statement
from relay.postgres.queries import compose, fragment
from relay.postgres.rights import Right

# On a backlog, a few lanes make a full batch and leave the rest to other workers and publishers.
BACKLOG_LANES = 4


class LaneStore(Store):
    """Claims lanes, reads their oldest pending rows, and marks or deletes the ones that Kafka acknowledged."""

    query_file = "outbox/lanes"

    _on_backlog = False
    _floor_state: FloorState | None = None  # from before the batch in hand was read

    @property
    def keeps_published_rows(self) -> bool:
        return self.settings.outbox.after_publish == "mark"

    @property
    def has_floor(self) -> bool:
        return bool(self.settings.outbox.floor and self.sequence and self.sequence.carries_floor)

    @property
    def stores_publication_time(self) -> bool:
        return self.mapping.marker.published_at(self.mapping.created_at) is not None

    @property
    def index_name(self) -> str:
        return index_name("lanes", self.mapping.table.name, self.mapping.index_definition)

    def claim(self, most_rows: int, pins_query: Statement) -> Batch | None:
        most_rows = min(most_rows, self.health.most_rows)
        most_lanes = min(BACKLOG_LANES if self._on_backlog else LANES, most_rows)
        self._floor_state = self.backlog_floors.before_claim() if self._on_backlog else None
        [(lanes,)], rows, pins = self.begin_and_fetch(
            Statement(self.queries["claim"], {"lanes": most_lanes}),
            Statement(self.queries["read"], {"rows": most_rows if most_rows > 1 else 0}, make_row),
            pins_query,
        )
        if not lanes:
            self._on_backlog = False
            return None
        if most_rows == 1:
            return self._read_alone(self.rows.addresses(self.queries["oldest"], lane=lanes[0]))
        rows = self.rows.fill_in_heavy(sorted(rows, key=attrgetter("order")))
        return Batch(rows, is_full=len(rows) >= most_rows // len(lanes) > 1, pins=pins)

    def screen(self, batch: Batch) -> None:
        locked = Stop("locked", "another transaction has locked the row")
        batch.stop([(row, locked) for row in self.locked(batch.sendable)])
        if batch.sendable and (batch.attempts or self.health.in_doubt):
            rehearsal = Rehearsal(self.settlement, self.rows, self.health, self._losses, batch.attempts)
            batch.sendable, unsettled = rehearsal.screen(batch.sendable)
            batch.stops += unsettled

    def locked(self, rows: Sequence[Row]) -> list[Row]:
        """The rows that could be sent but not settled, because another transaction has locked them."""
        doubtful = [row for row in rows if row.may_be_blocked]
        if not doubtful:
            return []
        # Rolled back at once: the application must not wait for Kafka on a lock of ours.
        with self.conn.transaction(force_rollback=True):
            free: set[Address] = set(
                self.rows.addresses(self.queries["unlocked"], **address_columns(doubtful))
            )
        return [row for row in doubtful if row.address not in free]

    def _record(self, batch: Batch) -> None:
        try:
            if batch.acknowledged:
                started = time.monotonic()
                batch.all_settled = self.settlement.settle(batch.acknowledged)
                self.health.settled(len(batch.acknowledged), time.monotonic() - started)
            if stops := batch.new_holds():
                self.holds.open(stops, batch.attempts)
        except Exception:
            self.health.failed()  # only the batches that follow pay for rehearsals
            raise

    def _record_published(self, rows: list[Address]) -> None:
        if not self.settlement.settle(rows):
            raise Unsettled(f"a row of {self.name} changed while it was being settled")

    def committed(self, batch: Batch) -> None:
        self._on_backlog = batch.is_full
        is_whole = batch.rows and batch.all_acknowledged and batch.all_settled
        if self._floor_state and is_whole and batch.rows[0].lane is not None:
            self.commit_alone(self.backlog_floors.raising(self._floor_state, batch.rows))

    def tidy(self) -> bool:
        may_rise = self.has_floor and self.floors.may_rise()
        if may_rise:
            self.floors.raise_floors()
        return may_rise

    def rights(self) -> Iterator[Right]:
        mapping, table, deletes = self.mapping, self.mapping.table, not self.keeps_published_rows
        yield from super().rights()
        yield Right(table.schema, table.name, "SELECT")
        for column in [mapping.columns["id"]] if deletes else mapping.marker.published:
            yield Right(table.schema, table.name, "UPDATE", column.name)
        if deletes or self.settings.outbox.retention:
            yield Right(table.schema, table.name, "DELETE")
        if self.settings.outbox.floor and self.sequence:
            yield self.sequence.right_to_read

    @cached_property
    def settlement(self) -> Settlement:
        return Settlement(self.conn, self.queries, self.name, self.settings.outbox.after_publish)

    @cached_property
    def floors(self) -> Floors:
        return Floors(self.conn, self.queries_of("outbox/floors"), self.begin)

    @cached_property
    def backlog_floors(self) -> BacklogFloors:
        return BacklogFloors(self.conn, self.floors.queries, enabled=self.has_floor)

    @cached_property
    def _losses(self) -> LostConnections:
        return LostConnections()

    def _check_setup(self, previous: Store | None) -> None:
        """On a later connection, a row without an order value is not history: it is one bad event, to be parked."""
        conn, mapping = self.conn, self.mapping
        indexed = index_is_valid(conn, mapping.table.schema, self.index_name)
        if not (indexed and conn.value(self.queries["is_registered"])):
            raise self._not_set_up()
        if previous:
            self._continue_from(previous)
            return
        with conn.atomic(self.begin):
            unordered = conn.value(self.queries["has_unordered_rows"])
        if unordered:
            column = mapping.columns["id"].name
            raise ConfigError(
                f"Unpublished rows have no {column}.",
                fix="If they were sent before, run `relay baseline`. Otherwise number them:",
                sql=mapping.numbering(column),
            )

    def _continue_from(self, previous: Store | None) -> None:
        if isinstance(previous, LaneStore):
            self._losses, self._on_backlog = previous._losses, previous._on_backlog
            self.floors.sweep = previous.floors.sweep

    def _settle_nothing(self) -> None:
        self.settlement.settle([])

    def _own_fragments(self, shared: Fragments) -> Fragments:
        mapping, marker, file = self.mapping, self.mapping.marker, self.query_file
        layout = sql.Composed([mapping.hold, mapping.index_definition]).as_bytes()
        kind = "partitioned" if mapping.table.partitioned else "plain"
        parts = shared | {
            "address": fragment(file, f"{kind}_address"),
            "addresses": compose("text[]" if mapping.table.partitioned else "tid[]"),
            "address_type": compose("text" if mapping.table.partitioned else "tid"),
            "is_at": fragment(file, f"{kind}_is_at"),
            "order": mapping.order,
            "lane": mapping.lane,
            "pending": mapping.pending,
            "published": marker.is_published(),
            "is_discarded": compose("false"),  # such a row is deleted
            "finished": marker.is_published(),
            "published_at": marker.published_at(mapping.created_at) or sql.SQL("NULL::timestamptz"),
            "mark": marker.mark(),
            "unmark": marker.unmark(),
            "lock_strength": compose("NO KEY UPDATE" if self.keeps_published_rows else "UPDATE"),
            "fingerprint": sql.Literal(zlib.crc32(layout)),
            "last_lane": sql.Literal(LANES - 1),
        }
        parts["bottom"] = fragment("outbox/floors", "bottom")
        parts["basis"] = fragment("outbox/floors", "basis", **parts)
        parts["floors"] = fragment(
            "outbox/floors", "stored_floors" if self.has_floor else "no_floors", **parts
        )
        parts["is_among"] = fragment(file, f"{kind}_is_among", **parts)
        for name in ("is_wanted", "backlog_rows", "rows_of_lane", "has_no_hold", "unheld", "ready"):
            parts[name] = fragment(file, name, **parts)
        return parts
