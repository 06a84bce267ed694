"""An outbox table, checked and ready to be claimed, read and settled."""

import zlib
from collections.abc import Collection, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import psycopg
from psycopg import sql

from relay.config import Settings
from relay.errors import ConfigError, Unavailable
from relay.errors.text import describe
from relay.outbox.delivery.encoder import Row, Stop
from relay.outbox.store.mapping import LANES, Mapping
from relay.outbox.store.setup import map_outbox
from relay.postgres.arrays import integers
from relay.postgres.catalog import index_is_valid
from relay.postgres.connection import Connection, Link, opening
from relay.postgres.migrations import index_name, require_migrated, schema_of
from relay.postgres.pipeline import Statement
from relay.postgres.queries import Queries, commas, compose, fragment
from relay.runtime.loop import retry_delay

BOTTOM = -(2**63)
BACKLOG_LANES = 4

# A row up to this size is read at once. A batch of them is bounded in bytes by its count alone.
LIGHT_BYTES = 2048
_BACKLOG_SAMPLE = 500
_LOCKED_RETRY = 0.5


Address = tuple[int, bytes]  # a row's order value and ctid


class Unreadable(Unavailable):
    """The server refused a read. One row may be the cause, such as one with text that has no form in UTF-8."""

    def __init__(self, cause: psycopg.Error) -> None:
        super().__init__(describe(cause))
        self.cause = cause


class Unsettled(Unavailable):
    """A trigger or a policy left a row unpublished, without an error."""


class Claim(NamedTuple):
    lanes: list[int]
    rows: list[Row]
    answers: list[list[Any]]


class Outbox:
    def __init__(self, conn: Connection, settings: Settings, mapping: Mapping) -> None:
        self.mapping, self.name, self._settings = mapping, mapping.name, settings
        self.batch_bytes = settings.outbox.batch_bytes
        self.sequence = mapping.find_sequence(conn)
        self.has_floor = bool(settings.outbox.floor and self.sequence and self.sequence.carries_floor)
        self.fragments = self._fragments()
        self.queries = Queries("outbox/lanes", **self.fragments)
        # The server must outwait a batch's rounds, which take at most one and a half produce timeouts.
        idle = 2 * settings.outbox.produce_timeout + 5
        begin = opening(settings.database.timeout, idle=idle, lock=1, index_plans=True)
        self.begin = begin + b";" + self.queries["relaxed_commit"]
        self._opening = [Statement(query) for query in self.begin.split(b";")]

    @classmethod
    def open(cls, conn: Connection, settings: Settings, *, again: bool = False) -> "Outbox":
        """Raises ConfigError unless the table can be read as the settings describe it.

        When it is opened `again`, a row without an order value is no history but one bad event, to be parked.
        """
        require_migrated(conn, settings.database)
        outbox = cls(conn, settings, map_outbox(conn, settings))
        mapping, table = outbox.mapping, outbox.mapping.table
        try:
            conn.run(outbox.queries["check_mapping"])
            indexed = index_is_valid(
                conn, table.schema, index_name("lanes", table.name, mapping.index_definition)
            )
            if not (indexed and conn.value(outbox.queries["is_registered"])):
                raise ConfigError(f"{table} is not set up for these settings. Run `relay migrate` with them.")
            with conn.atomic(outbox.begin):
                unordered = not again and conn.value(outbox.queries["has_unordered_rows"])
        except (psycopg.ProgrammingError, psycopg.DataError) as error:
            raise _unusable(outbox, error) from None
        if unordered:
            column = mapping.columns["id"].name
            raise ConfigError(
                f"Unpublished rows have no {column}. If they were sent before, run `relay baseline`. "
                f"Otherwise number them:\n\n{mapping.numbering(column)}\n"
            )
        return outbox

    def check_writable(self, conn: Connection) -> None:
        """Before producing: a mark that cannot be written would repeat its events on every try."""
        try:
            with conn.atomic(self.begin):
                self.settle(conn, [])
                conn.run(self.queries["lock_lane"], lane=-1)
                self.hold(conn, [], {}, even_if_none=True)
        except (psycopg.ProgrammingError, psycopg.DataError) as error:
            raise _unusable(self, error) from None

    def claim(self, conn: Connection, most_lanes: int, most_rows: int, *more: Statement) -> Claim:
        """Begins the transaction, locks lanes, reads their oldest rows and runs `more`, in one round trip."""
        answers = _fetch(
            conn,
            *self._opening,
            Statement(self.queries["claim"], {"lanes": most_lanes}),
            Statement(self.queries["read"], {"rows": most_rows}),
            *more,
        )
        [(lanes,)], rows, *others = answers[len(self._opening) :]
        return Claim(lanes, self._fill_in(conn, rows), others)

    def _fill_in(self, conn: Connection, rows: list[Row]) -> list[Row]:
        """The rows in order and whole, with nothing left out before the last."""
        rows.sort(key=itemgetter(0))
        heavy = [row for row in rows if row[3] is None]
        if not heavy:
            return rows
        budget = self._settings.outbox.batch_bytes - sum(len(row[10] or b"") for row in rows)
        filled = iter(self.read_whole(conn, heavy, budget))
        for place, row in enumerate(rows):
            if row[3] is None:
                whole = next(filled, None)
                if whole is None:
                    return rows[:place]
                rows[place] = (*whole[:13], row[13])
        return rows

    def read_whole(self, conn: Connection, rows: list[Any], budget: int) -> list[Row]:
        """Takes (order value, ctid) pairs. Stops at the budget, or at a row that has changed since."""
        parameters = {**_addresses(rows), "budget": max(budget, 1)}
        [found] = _fetch(conn, Statement(self.queries["read_heavy"], parameters))
        changed = next((place for place, row in enumerate(found) if row[0] is None), len(found))
        return found[:changed]

    def renders(self, conn: Connection, row: Address) -> bool:
        """Reads a row, published or not. Returns whether it is still there, or raises Unreadable."""
        return bool(_fetch(conn, Statement(self.queries["render"], _addresses([row])))[0])

    def locked(self, conn: Connection, rows: list[Row]) -> list[Row]:
        """The rows that could be produced but not marked, because another transaction has them."""
        contended = [row for row in rows if row[2]]
        if not contended:
            return []
        # Rolled back at once: the application must not wait for Kafka on a lock of ours.
        with conn.transaction(force_rollback=True):
            free = {
                (ctid.encode(), id)
                for ctid, id in conn.run(self.queries["unlocked"], **_addresses(contended))
            }
        return [row for row in contended if (row[1], row[0]) not in free]

    def settle(self, conn: Connection, rows: Sequence[Row | Address]) -> bool:
        """A row that the application has changed since it was read stays pending, and is sent again.

        Returns whether every row was settled. Raises Unsettled if one that has not changed was left.
        """
        addresses = _addresses(rows)
        query = self.queries[self._settings.outbox.after_publish]
        [[(settled, kept)]] = conn.pipelined.run(Statement(query, addresses))
        if settled < len(rows) and (kept or conn.value(self.queries["untouched"], **addresses)):
            raise Unsettled(f"a row of {self.name} stayed unpublished. Does a trigger or policy keep it so?")
        return bool(settled == len(rows))

    def unmark_any(self, conn: Connection) -> list[Address]:
        """Makes one published row pending, if the table keeps any. The caller must roll this back."""
        if self._settings.outbox.after_publish != "mark":
            return []
        return [(order, ctid.encode()) for order, ctid in conn.run(self.queries["unmark_any"])]

    def commit_alone(self, conn: Connection, statement: Statement) -> None:
        """In one round trip, so that a frozen process holds none of its locks."""
        conn.pipelined.run(*self._opening, statement, Statement(b"COMMIT"))

    def hold(
        self,
        conn: Connection,
        stops: list[tuple[Row, Stop]],
        attempts: dict[int, int],
        even_if_none: bool = False,
    ) -> None:
        """`attempts` has the failures so far of rows that are being retried."""
        if not (stops or even_if_none):
            return
        counts = [attempts.get(row[0], 0) + 1 if stop.state == "parked" else 0 for row, stop in stops]
        delays = [
            retry_delay(count, self._settings.retry)
            if count
            else _LOCKED_RETRY
            if stop.state == "locked"
            else None
            for count, (_, stop) in zip(counts, stops, strict=True)
        ]
        conn.run(
            self.queries["hold"],
            **_addresses([row for row, _ in stops]),
            states=[stop.state for _, stop in stops],
            partitions=[stop.partition for _, stop in stops],
            errors=[stop.error for _, stop in stops],
            attempts=counts,
            delays=delays,
        )

    def release(self, conn: Connection, holds: list[bytes]) -> None:
        if holds:
            self.reset_floors(conn, {lane for (lane,) in conn.run(self.queries["release"], holds=holds)})

    def reset_floors(self, conn: Connection, lanes: Collection[int] = range(LANES)) -> None:
        conn.run(self.queries["reset_floors"], lanes=integers(lanes))

    def _fragments(self) -> dict[str, sql.Composable]:
        mapping, deletes = self.mapping, self._settings.outbox.after_publish == "delete"
        named = [
            compose("{value} AS {name}", value=v, name=sql.Identifier(n)) for n, v in mapping.fields.items()
        ]
        layout = sql.Composed([mapping.hold, mapping.index_definition]).as_bytes()
        kind = "partitioned" if mapping.table.partitioned else "plain"
        parts: dict[str, sql.Composable] = {
            "schema": schema_of(self._settings.database),
            "table": mapping.table.identifier,
            "outbox": sql.Literal(self.name),
            "address": fragment("outbox/lanes", f"{kind}_address"),
            "addresses": compose("text[]" if mapping.table.partitioned else "tid[]"),
            "address_type": compose("text" if mapping.table.partitioned else "tid"),
            "is_at": fragment("outbox/lanes", f"{kind}_is_at"),
            "order": mapping.order,
            "lane": mapping.lane,
            "pending": mapping.pending,
            "hold": mapping.hold,
            "topic": mapping.topic,
            "aggregate_id": mapping.aggregate_id,
            "event_id": mapping.text("event_id"),
            "event_type": mapping.text("event_type"),
            "created_at": mapping.created_at,
            "weight": mapping.weight,
            "mark": mapping.marker.mark(),
            "pending_again": mapping.marker.unmark(),
            "fields": commas(named),
            "field_names": commas([sql.Identifier(name) for name in mapping.fields]),
            "light_fields": commas(
                [fragment("outbox/mapping", "when_light", value=v) for v in mapping.fields.values()]
            ),
            "lock_strength": compose("UPDATE" if deletes else "NO KEY UPDATE"),
            "zone": sql.Literal(self._settings.outbox.time_zone),
            "sequence": sql.Literal(self.sequence.oid if self.sequence else 0),
            "fingerprint": sql.Literal(zlib.crc32(layout)),
            "bottom": compose("'-9223372036854775808'::bigint"),
            "last_lane": sql.Literal(LANES - 1),
            "light_bytes": sql.Literal(LIGHT_BYTES),
            "sample": sql.Literal(_BACKLOG_SAMPLE),
        }
        parts["basis"] = fragment("outbox/lanes", "basis", **parts)
        parts["floors"] = (
            fragment("outbox/lanes", "stored_floors", **parts)
            if self.has_floor
            else compose("(NULL::bigint[])")
        )
        parts["is_wanted"] = fragment("outbox/lanes", "is_wanted", **parts)
        parts["is_among"] = fragment("outbox/lanes", f"{kind}_is_among", **parts)
        parts["unheld"] = fragment("outbox/lanes", "unheld", **parts)
        parts["ready"] = fragment("outbox/lanes", "ready", **parts)
        return parts


class OutboxLink:
    """A connection that comes with its checked outbox."""

    outbox: Outbox

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._link = Link(settings.database)
        self._was_open = False

    def connect(self) -> Connection:
        if not self._link.is_open:
            self._link.close()
            try:
                self.outbox = Outbox.open(self._link.conn, self._settings, again=self._was_open)
                self.opened()
                if self._link.conn.is_direct():
                    self.keep_plans()
                self._was_open = True
            except BaseException:
                self._link.close()
                raise
        return self._link.conn

    def opened(self) -> None:
        """Follows each new connection."""

    def keep_plans(self) -> None:
        self._link.conn.prepare_threshold = 2

    def close(self) -> None:
        self._link.close()

    def recover(self) -> None:
        self.close()


def _unusable(outbox: Outbox, error: psycopg.Error) -> ConfigError:
    return ConfigError(
        f"{outbox.name} cannot be published: {describe(error)}. `relay doctor` prints the fix."
    )


def _fetch(conn: Connection, *statements: Statement) -> list[list[Any]]:
    try:
        return conn.pipelined.run(*statements)
    except psycopg.Error as error:
        if conn.closed:
            raise
        raise Unreadable(error) from None


def _addresses(rows: Sequence[Any]) -> dict[str, str]:
    ctids = b'{"' + b'","'.join(map(itemgetter(1), rows)) + b'"}' if rows else b"{}"
    return {"ids": integers(map(itemgetter(0), rows)), "ctids": ctids.decode()}
