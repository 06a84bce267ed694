"""Moves set-aside events to the right holds after a sink's settings change.

A hold is named by a digest of the aggregate id, so a later event finds it only if both ids were read with the same
settings. Whenever a member is assigned partitions, it computes the holds of their set-aside events again, and moves
the events or refuses to run. Each event is checked once for each change of settings, and once after it was set
aside, since an older release may have done that without recording its settings.
"""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import structlog
from psycopg import sql
from psycopg.types.json import Jsonb

from relay.config import Settings
from relay.config.formats import FORMATS, SINK_FORMATS
from relay.config.patterns import selects
from relay.errors import ConfigError, Refusal
from relay.inbox.consumer.records import Received, RecordReader, aggregate_digest, lone_digest
from relay.kafka.cluster import Partition, partition_columns
from relay.postgres.arrays import byteas, integers, texts
from relay.postgres.connection import Connection
from relay.postgres.migrations import schema_of
from relay.postgres.queries import Queries

log = structlog.get_logger()

_PAGE_BYTES = 8 * 1024 * 1024
_ROW_BYTES = 2048  # allowed for a row's headers and ids


class _Checked(NamedTuple):
    """How far a partition was checked: its events up to the row id `to` are in the holds that `settings` give."""

    settings: dict[str, Any] | None = None
    to: int = 0


class _SetAside(NamedTuple):
    """A row of sink_events."""

    id: int
    event_id: str
    hold: bytes
    aggregate_id: str | None
    topic: str
    partition: int
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    header_names: list[bytes] | None
    header_values: list[bytes | None] | None

    def read_by(self, reader: RecordReader) -> Received:
        names, values = self.header_names, self.header_values
        headers = (
            None if names == [] else list(zip(map(bytes.decode, names or ()), values or (), strict=True))
        )
        return reader.read(
            self.topic, self.partition, self.offset, self.timestamp, self.key, self.value, headers
        )


class _Move(NamedTuple):
    """An event that belongs in another hold."""

    id: int
    partition: Partition
    old: bytes
    new: bytes
    aggregate_id: str | None


class Regrouper:
    """Checks and moves some partitions' held events. Used once, in the positioning transaction, with offsets locked."""

    def __init__(self, settings: Settings, sink: str) -> None:
        self._sink, self._own = sink, settings.sinks[sink]
        self._settings = self._own.model_dump(include={"format", "aggregate_id", "hold"})
        self._readers: dict[str, RecordReader] = {}
        for name in SINK_FORMATS:
            with suppress(ConfigError):  # a format that these settings cannot use
                self._readers[name] = RecordReader(
                    self._own.model_copy(update={"format": name}), settings.registry
                )
        self._queries = Queries("inbox/regroup", schema=schema_of(settings.database), sink=sql.Literal(sink))
        self._checked: dict[Partition, _Checked] = {}

    def run(self, conn: Connection, partitions: Collection[Partition]) -> None:
        """Moves the events that need it. Raises Refusal if a later event could overtake a hold, or SchemaNeeded."""
        self._checked = {(t, n): _Checked(*rest) for t, n, *rest in conn.run(self._queries["checked"])}
        looked_at = set(partitions)
        if any(self._checked[p].settings != self._settings for p in partitions):
            # After a repartition, an aggregate's hold may be in another member's partition: refuse for those too.
            looked_at |= {p for p in self._checked if selects(self._own.topics, p[0])}
        moves = self._moves(conn, self._unchecked(conn, looked_at))
        if holds := {move.old for move in moves if move.partition in partitions}:
            conn.run(self._queries["lock_holds"])
            # Whole holds, whatever their partitions: an event that left its hold alone would pass the ones before it.
            events = conn.run(self._queries["events_in_holds"], holds=byteas(list(holds))).fetchall()
            moves = self._moves(conn, events)
            self._move(conn, moves)
            conn.run(self._queries["set_unchecked"], **partition_columns({move.partition for move in moves}))
            log.info("holds_regrouped", sink=self._sink, events=len(moves))
        conn.run(
            self._queries["set_checked"], settings=Jsonb(self._settings), **partition_columns(partitions)
        )

    def _unchecked(self, conn: Connection, partitions: Collection[Partition]) -> list[tuple[int, int]]:
        """The row ids and sizes of the events that were not yet checked under these settings."""
        after = [c.to if (c := self._checked[p]).settings == self._settings else 0 for p in partitions]
        bounds = {**partition_columns(partitions), "after": integers(after), "lowest": min(after, default=0)}
        return conn.run(self._queries["events_after"], **bounds).fetchall()

    def _rows(self, conn: Connection, events: list[tuple[int, int]]) -> Iterator[_SetAside]:
        """Reads the events a page at a time, since an incident can set aside more than fits in memory."""
        with_value = bool(self._own.aggregate_id)
        totals = accumulate(_ROW_BYTES + size * with_value for _, size in events)
        for _, page in groupby(zip(events, totals, strict=True), lambda pair: pair[1] // _PAGE_BYTES):
            ids = integers(id for (id, _), _ in page)
            yield from map(
                _SetAside._make, conn.run(self._queries["records"], ids=ids, with_value=with_value)
            )

    def _moves(self, conn: Connection, events: list[tuple[int, int]]) -> list[_Move]:
        moves = []
        for row in self._rows(conn, events):
            event = row.read_by(self._readers[self._own.format])
            if (hold := self._hold_of(row, event)) != row.hold:
                moves.append(_Move(row.id, (row.topic, row.partition), row.hold, hold, event.aggregate_id))
        return moves

    def _hold_of(self, row: _SetAside, event: Received) -> bytes:
        shared = aggregate_digest(event) if self._own.hold else None
        if row.aggregate_id is None or row.hold in (lone_digest(row.event_id), lone_digest(event.id)):
            return shared or row.hold  # it held nothing back
        if not self._own.hold:
            return lone_digest(row.event_id)
        source, before = self._own.aggregate_id, self._checked.get((row.topic, row.partition), _Checked())
        # A record without the aggregate_id field falls back to its key, but the aggregate's next may have the field.
        reader = self._readers[self._own.format]
        lacks_source = bool(source) and row._replace(key=None).read_by(reader).aggregate_id is None
        if before.settings and before.settings["aggregate_id"] != source:
            if shared != row.hold or lacks_source:
                raise self._refusal(row, f"to {_shown(before.settings['aggregate_id'])}")
        elif shared != row.hold and row.id > before.to and not self._any_format_gives_hold(row):
            # Its settings were not recorded, but no format explains its hold, so aggregate_id has changed.
            raise self._refusal(row, "to what it was")
        return row.hold if lacks_source or shared is None else shared

    def _any_format_gives_hold(self, row: _SetAside) -> bool:
        """A format that cannot decode the record falls back to its key, which shows nothing unless it was in use."""
        recorded = self._checked.get((row.topic, row.partition), _Checked()).settings or {}
        for name, reader in self._readers.items():
            if FORMATS[name].may_use_registry and name not in (recorded.get("format"), self._own.format):
                continue
            event = row.read_by(reader)
            # An earlier release held an undecodable record under its key, even if a header named its aggregate.
            if aggregate_digest(event) == row.hold or (
                event.problem and self._is_named_by_header(name, event)
            ):
                return True
        return False

    def _is_named_by_header(self, format_name: str, event: Received) -> bool:
        kind, _, header = (self._own.aggregate_id or "").partition(".")
        return format_name == self._own.format and kind == "header" and bool(event.headers.get(header))

    def _refusal(self, row: _SetAside, back: str) -> Refusal:
        setting = f"sinks.{self._sink}.aggregate_id"
        return Refusal(
            f"{setting} has changed to {_shown(self._own.aggregate_id)} while event {row.event_id[:200]!a} is parked "
            f"or held, so later events could overtake it.",
            fix=f"Set it back {back}, retry or discard the events that "
            f"`relay parked list --sink {self._sink}` shows, and then change it.",
        )

    def _move(self, conn: Connection, moves: list[_Move]) -> None:
        """Moves the events. A hold's row describes its oldest event, so it follows that event if it stays the
        oldest.
        """
        holds = byteas(list({hold for move in moves for hold in (move.old, move.new)}))
        before: dict[int, bytes] = dict(conn.run(self._queries["heads"], holds=holds).fetchall())
        conn.run(
            self._queries["move_events"],
            ids=integers(move.id for move in moves),
            holds=byteas([move.new for move in moves]),
            aggregate_ids=texts([move.aggregate_id for move in moves]),
        )
        after: dict[int, bytes] = dict(conn.run(self._queries["heads"], holds=holds).fetchall())
        conn.run(self._queries["close_holds"], holds=_holds(before, before.keys() - after.keys()))
        renamed = [head for head, hold in after.items() if before.get(head, hold) != hold]
        # In two steps, because a hold's new name may be another's old one.
        interim = byteas([b"\0" + after[head] for head in renamed])
        conn.run(self._queries["rename_holds"], old=_holds(before, renamed), new=interim)
        conn.run(self._queries["rename_holds"], old=interim, new=_holds(after, renamed))
        conn.run(self._queries["release_holds"], holds=_holds(after, after.keys() - before.keys()))


def _holds(by_head: dict[int, bytes], heads: Iterable[int]) -> object:
    return byteas([by_head[head] for head in heads])


def _shown(source: str | None) -> str:
    return ascii(source) if source else "unset (the record's key)"
