"""The store's interface, and the part of it that does not depend on how published rows are told from the rest."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

import psycopg
from psycopg import sql

from relay.config import Settings
from relay.errors import ConfigError, Refusal
from relay.errors.text import describe
from relay.outbox.batch import Address, Batch
from relay.outbox.store.holds import HoldCount, Holds
from relay.outbox.store.intents import LANE_SHIFT, Intent, Intents, checksum
from relay.outbox.store.mapping import LANES, Mapping, Sequence
from relay.outbox.store.rows import RowReader, fetch
from relay.outbox.store.settlement import SettlementHealth
from relay.outbox.store.unreadable import read_heads
from relay.postgres.arrays import integers
from relay.postgres.connection import Connection, opening
from relay.postgres.migrations import schema_of
from relay.postgres.pipeline import Statement
from relay.postgres.queries import Queries, commas, compose, fragment
from relay.postgres.rights import ALL, Right, rights_on

# A row up to this size is read at once. A batch of them is bounded in bytes by its count alone.
LIGHT_BYTES = 2048

# What every publisher needs in the relay's schema. Locking a row takes the right to update it.
_PUBLISHER_RIGHTS = {
    "migrations": "SELECT",
    "outboxes": "SELECT UPDATE",
    "lanes": "SELECT UPDATE",
    "pins": "SELECT INSERT UPDATE",
    "outbox_holds": ALL,
}
_TRANSACTIONAL_RIGHTS = {"owners": "SELECT UPDATE", "intents": ALL}

_BACKLOG_SAMPLE = 500
_HELD_SAMPLE = 20_000

Fragments = dict[str, sql.Composable]


@dataclass(frozen=True)
class Backlog:
    """An outbox's unpublished rows in figures. A large count is an estimate."""

    events: int
    oldest_age: float
    parked: int
    held: int
    parked_age: float


class Mode(NamedTuple):
    """What `relay migrate` has set an outbox up for."""

    has_cursor: bool
    is_transactional: bool


class Store(ABC):
    """One outbox on one connection.

    `queries`, `fragments` and `begin` are for the modules of this package. A subclass has a file of queries with
    the names that are used here, and the fragments that the shared files use.
    """

    query_file: str
    has_cursor = False
    reads_ahead = True
    health: SettlementHealth

    def __init__(
        self, conn: Connection, settings: Settings, mapping: Mapping, like: "Store | None" = None
    ) -> None:
        """`like` is the same outbox on another connection. The two then share their SQL."""
        self.conn, self.settings, self.mapping, self.name = conn, settings, mapping, mapping.name
        self.sequence: Sequence | None = like.sequence if like else mapping.find_sequence(conn)
        self._files: dict[str, Queries] = like._files if like else {}
        if like:
            self.fragments = like.fragments
        # The server must outwait a batch's rounds, which take at most one and a half produce timeouts.
        idle = 2 * settings.outbox.produce_timeout + 5
        begin = opening(settings.database.timeout, idle=idle, lock=1, index_plans=True)
        self.begin = begin + b";" + Queries("outbox/rows")["relaxed_commit"]
        self._opening = [Statement(query) for query in self.begin.split(b";")]

    # Opening.

    def check(self, previous: "Store | None") -> None:
        """Raises ConfigError unless `relay migrate` has set the outbox up for these settings."""
        try:
            self.conn.run(self.rows.queries["check_mapping"])
            self.check_mode(Refusal if previous else ConfigError)
            self._check_setup(previous)
        except (psycopg.ProgrammingError, psycopg.DataError) as error:
            raise self._unusable(error) from None

    def on(self, conn: Connection, previous: "Store | None") -> "Store":
        """This checked outbox on another connection. `previous` is the store that the same loop had before."""
        store = type(self)(conn, self.settings, self.mapping, self)
        store._continue_from(previous)
        return store

    def _continue_from(self, previous: "Store | None") -> None:  # noqa: B027
        """Takes over what a loop had learned on its last connection."""

    def check_mode(self, error: type[ConfigError | Refusal] = Refusal) -> None:
        """Raises if `relay migrate` has set the outbox up for other settings. Waiting cannot fix that."""
        mode, wanted = find_mode(self.conn, self.settings, self.name), self.settings.outbox.transactional
        if mode and mode.is_transactional != wanted:
            raise error(
                f"it is {str(wanted).lower()} here, but {self.mapping.table} is set up for publishers "
                f"{'without' if wanted else 'with'} Kafka transactions.",
                setting="outbox.transactional",
                fix="Correct it, or run `relay migrate` with these settings to switch.",
            )
        if mode and mode.has_cursor != self.has_cursor:
            theirs = '"mark" or "delete"' if self.has_cursor else '"leave"'
            raise error(
                f'it is "{self.settings.outbox.after_publish}" here, but {self.mapping.table} is set up for {theirs}.',
                setting="outbox.after_publish",
                fix="Correct it, or run `relay migrate` with these settings to switch.",
            )

    def check_writable(self) -> None:
        """Raises ConfigError if a batch could not be settled: its events would be sent again on every try."""
        try:
            with self.conn.atomic(self.begin):
                self._settle_nothing()
                self.conn.run(self.rows.queries["lock_lane"], lane=-1)
                self.holds.open([], {})
                if self.settings.outbox.transactional:
                    self.intents.check_writable()
        except (psycopg.ProgrammingError, psycopg.DataError) as error:
            raise self._unusable(error) from None

    def start_publishing(self, health: SettlementHealth) -> None:
        """Comes before the first claim."""
        self.health = health
        self.check_writable()

    # The step.

    @abstractmethod
    def claim(self, most_rows: int, pins_query: Statement) -> Batch | None:
        """Begins the transaction, takes the right to publish some rows, and reads them. May raise Unreadable."""

    def claim_heads(self, lane: int, holds: list[bytes]) -> Batch:
        """Like `claim`, for the oldest row of each of these holds that is still due. May raise LockNotAvailable."""
        self.conn.run(self.begin)
        self._lock(lane)
        if (lane >= LANES) != self.has_cursor:  # the holds have been moved to the other kind of store
            self.check_mode()
        heads, empty = self.holds.heads(holds)
        attempts = {address.order: head.attempts for address, head in heads.items()}
        rows, unreadable = read_heads(self.rows, sorted(heads), attempts)
        of_rows = {address: head.hold for address, head in heads.items()}
        return Batch(rows, unreadable=unreadable, attempts=attempts, holds=of_rows, empty_holds=empty)

    @abstractmethod
    def screen(self, batch: Batch) -> None:
        """Stops the rows that could be sent, but not settled afterwards."""

    def reading_ahead(
        self, batch: Batch, prepare: Callable[[Batch], None]
    ) -> AbstractContextManager[Callable[[], None] | None]:
        """Lets a store have the next batch read while the body sends this one.

        If it does, it gives a function to call while Kafka is awaited, which takes that batch in and calls `prepare`.
        """
        return nullcontext()

    def put_aside(self) -> None:  # noqa: B027
        """Lets go of a batch that was read ahead, because the loop turns to another outbox."""

    def settle(self, batch: Batch) -> None:
        """Records the acknowledged rows as published, opens holds for the stopped ones, and ends finished holds."""
        self._record(batch)
        if batch.holds or batch.empty_holds:
            self.holds.release(batch.empty_holds + [batch.holds[row.address] for row in batch.acknowledged])

    def settle_committed(self, intent: Intent) -> int:
        """Settles a batch that Kafka committed before its publisher could. Commits, and returns how many rows.

        The retrier ends the holds that this leaves empty.
        """
        with self.conn.atomic(self.begin):
            self.conn.run(self.rows.queries["lock_lanes"])
            if not self.intents.finish(intent, "settled"):
                return 0
            sent, ids = intent.rows, integers(set(intent.ids))
            [pending] = fetch(self.conn, Statement(self.queries["pending_among"], {"ids": ids}))
            rows = [
                Address(order, ctid)
                for order, ctid, event_id in pending
                if (order, checksum(event_id)) in sent
            ]
            self._record_published(sorted(rows))
        return len(rows)

    @abstractmethod
    def committed(self, batch: Batch) -> None:
        """Updates the store's own state after the batch's commit, such as its floors."""

    @abstractmethod
    def tidy(self) -> bool:
        """Background upkeep that keeps polls cheap, such as raising floors. Returns whether there was any."""

    def lock_lane(self, lane: int) -> None:
        """Waits until no publisher is sending this lane's rows, and keeps them out until the commit."""
        self._lock(lane)

    def _lock(self, lane: int) -> None:
        if self.conn.value(self.rows.queries["lock_lane"], lane=lane) is None:
            self.check_mode()

    # Questions. None reads more than a bounded number of rows, whatever the history or the backlog.

    def backlog(self) -> Backlog:
        with self.conn.atomic(self.begin):
            [(events, oldest_age)] = self.conn.run(self.queries["backlog"])
            parked, parked_age, lanes = self.holds.parked()
            held = parked and self.conn.value(
                self.queries["held"], lanes=lanes, limit=_HELD_SAMPLE // len(lanes)
            )
        return Backlog(events, oldest_age, parked, held, parked_age)

    def has_ready_rows(self) -> bool:
        """Whether a claim would find work, if no other publisher had it."""
        asking = Statement(self.queries["has_ready_rows"])
        *_, found, _ = self.conn.pipelined.run(*self._opening, asking, Statement(b"COMMIT"))
        return any(is_ready for (is_ready,) in found)

    def oldest_ready_age(self) -> float | None:
        """The age of the oldest row that no hold keeps back, if there is one."""
        with self.conn.atomic(self.begin):
            [(any_ready, age)] = self.conn.run(self.queries["oldest_ready"])
        return age if any_ready else None

    def sequence_went_back(self) -> bool:
        """Whether publishing has stopped because ids are being used again. Only a cursor is misled by that."""
        return False

    def published_count(self) -> int | None:
        """How many rows have been published, if the store counts them."""
        return None

    def now(self) -> datetime:
        now: datetime = self.conn.value(self.rows.queries["now"])
        return now

    def holds_once_drained(self, began: datetime) -> list[HoldCount] | None:
        """None while a row is ready, or a retry that was due at `began` is still to be made."""
        with self.conn.atomic(self.begin):
            if self.holds.any_due_at(began) or self.conn.value(self.queries["has_ready_rows"]):
                return None
            # The holds are read on both sides, or a row that moves between the two states could be missed.
            holds = self.holds.counts()
            if self.conn.value(self.queries["has_unheld_rows"]) or self.holds.any_due_at(began):
                return None
            return holds if holds == self.holds.counts() else None

    def rights(self) -> Iterator[Right]:
        """The least rights of a publisher with these settings."""
        for_transactions = _TRANSACTIONAL_RIGHTS if self.settings.outbox.transactional else {}
        yield from rights_on(self.settings.database.schema_name, _PUBLISHER_RIGHTS | for_transactions)

    @cached_property
    def intents(self) -> Intents:
        return Intents(self.conn, self.settings, self.name)

    @property
    def keeps_published_rows(self) -> bool:
        return True

    @property
    def stores_publication_time(self) -> bool:
        return False

    @property
    def has_floor(self) -> bool:
        return False

    @property
    @abstractmethod
    def index_name(self) -> str | None:
        """The index that `relay migrate` builds on the outbox, if it builds one."""

    # For this package.

    @cached_property
    def fragments(self) -> Fragments:
        """The pieces of SQL that this outbox's queries are made of. The table is always `o`."""
        return self._own_fragments(shared_fragments(self.settings, self.mapping, self.sequence))

    @cached_property
    def queries(self) -> Queries:
        return self.queries_of(self.query_file)

    def queries_of(self, file: str) -> Queries:
        if file not in self._files:
            other = next(iter(self._files.copy().values()), None)
            self._files[file] = other.of_file(file) if other else Queries(file, **self.fragments)
        return self._files[file]

    @cached_property
    def rows(self) -> RowReader:
        queries = self.queries_of("outbox/rows")
        return RowReader(self.conn, queries, self.queries["newest"], self.settings.outbox.batch_bytes)

    @cached_property
    def holds(self) -> Holds:
        return Holds(self.conn, self.queries_of("outbox/holds"), self.begin, self.settings.retry)

    def begin_and_fetch(self, *statements: Statement) -> list[list[Any]]:
        """Begins the transaction and runs these, in one round trip."""
        return fetch(self.conn, *self._opening, *statements)[len(self._opening) :]

    def commit_alone(self, statement: Statement) -> None:
        """A transaction in one round trip, so that a frozen process holds none of its locks."""
        self.conn.pipelined.run(*self._opening, statement, Statement(b"COMMIT"))

    def _read_alone(self, oldest: list[Address]) -> Batch:
        """A batch of one row, which is read apart from the claim so that a failure can be blamed on it."""
        rows, unreadable = read_heads(self.rows, oldest, {})
        return Batch(rows, unreadable=unreadable)

    def _not_set_up(self) -> ConfigError:
        cause = f"{self.mapping.table} is not set up for these settings."
        return ConfigError(cause, fix="Run `relay migrate` with them.")

    def _unusable(self, error: psycopg.Error) -> ConfigError:
        return ConfigError(
            f"{self.name} cannot be published: {describe(error)}.",
            see_doctor="`relay doctor` prints the fix.",
        )

    @abstractmethod
    def _own_fragments(self, shared: Fragments) -> Fragments: ...

    @abstractmethod
    def _check_setup(self, previous: "Store | None") -> None: ...

    @abstractmethod
    def _settle_nothing(self) -> None:
        """Runs the settlement's statements on no rows, which shows a missing right."""

    @abstractmethod
    def _record(self, batch: Batch) -> None:
        """Records the acknowledged rows as published, and opens the batch's holds."""

    @abstractmethod
    def _record_published(self, rows: list[Address]) -> None:
        """Records rows that no claim has read. Raises unless all of them are published afterwards."""


def find_mode(conn: Connection, settings: Settings, outbox: str) -> Mode | None:
    """Goes by the numbers of the outbox's lanes. None if it has none."""
    queries = Queries("outbox/rows", schema=schema_of(settings.database), outbox=sql.Literal(outbox))
    lowest: int | None = conn.value(queries["lowest_lane"])
    return None if lowest is None else Mode(lowest % LANE_SHIFT >= LANES, lowest >= LANE_SHIFT)


def shared_fragments(settings: Settings, mapping: Mapping, sequence: Sequence | None) -> Fragments:
    """The pieces of SQL that are the same in every store."""
    ids = mapping.columns["event_id"]
    named = [compose("{value} AS {name}", value=v, name=sql.Identifier(n)) for n, v in mapping.fields.items()]
    ids_are_typed = ids.type == "uuid" or ids.is_integer
    return {
        "schema": schema_of(settings.database),
        "table": mapping.table.identifier,
        "outbox": sql.Literal(mapping.name),
        "shift": sql.Literal(LANE_SHIFT if settings.outbox.transactional else 0),
        "hold": mapping.hold,
        "topic": mapping.topic,
        "aggregate_id": mapping.aggregate_id,
        "event_id": mapping.text("event_id"),
        "sent_event_id": mapping.fields["event_id"],
        "event_id_column": sql.Identifier("o", ids.name) if ids_are_typed else mapping.text("event_id"),
        "event_id_type": ids.type_sql if ids_are_typed else sql.SQL("text"),
        "event_type": mapping.text("event_type"),
        "created_at": mapping.created_at,
        "payload": mapping.fields["payload"],
        "weight": mapping.weight,
        "fields": commas(named),
        "field_names": commas([sql.Identifier(name) for name in mapping.fields]),
        "light_fields": commas(
            [fragment("outbox/mapping", "when_light", value=v) for v in mapping.fields.values()]
        ),
        "zone": sql.Literal(settings.outbox.time_zone),
        "sequence": sql.Literal(sequence.oid if sequence else 0),
        "light_bytes": sql.Literal(LIGHT_BYTES),
        "sample": sql.Literal(_BACKLOG_SAMPLE),
    }
