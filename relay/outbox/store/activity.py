"""Tells which of many outboxes may have new work, at a cost that hardly grows with their number.

A new row draws an id, and whoever draws one holds the sequence until the transaction ends. So a look reads the
sequences and then their holders. Any row that has committed since the last look then shows as a sequence that has
moved, or as a holder that has gone. A release, retry or replay raises the outbox's generation.
"""

from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

import psycopg
from psycopg import sql

from relay.config import Settings
from relay.outbox.store.tables import OutboxTable
from relay.postgres.arrays import integers
from relay.postgres.connection import SESSION, Connection, opening
from relay.postgres.migrations import schema_of
from relay.postgres.pipeline import Statement
from relay.postgres.queries import Queries

_FILE = "outbox/tenants"
_BRIEF_LOCK = 0.05


class Signs(NamedTuple):
    """What one look found: outboxes by name, and sequences and tables by oid."""

    released: set[str]
    written: set[int]
    locked: set[int]  # by a change to the schema, which any query would wait for


class Survey(NamedTuple):
    """What the statistics and the holds say of one outbox."""

    writes: int
    has_holds: bool


class Activity:
    """Compares each look with the one before. It lives as long as its connection."""

    def __init__(self, conn: Connection, settings: Settings) -> None:
        self.conn, self._queries = conn, Queries(_FILE, schema=schema_of(settings.database))
        self._begin = opening(settings.database.timeout)
        self._snapshot: bytes | None = None
        self._last_ids: dict[int, int | None] = {}
        self._generations: dict[bytes, int] = {}
        self._holders: dict[int, set[bytes]] = {}
        self._locked: set[int] = set()

    def survey(self, tables: Collection[OutboxTable]) -> list[Survey]:
        self._snapshot = None  # a lock may have been taken without any transaction ending
        with self.conn.atomic(self._begin):
            names, oids = [table.name for table in tables], integers(table.oid for table in tables)
            return [Survey(*row) for row in self.conn.run(self._queries["survey"], names=names, oids=oids)]

    def is_unchanged(self) -> bool:
        """Whether no transaction has ended since just before the last look, and that look saw none at work."""
        before = self._snapshot
        [[(self._snapshot,)]] = self.conn.pipelined.run(Statement(SESSION["snapshot"]))
        return before == self._snapshot and not (self._holders or self._locked)

    def look(self, sequences: Collection[int], tables: Collection[int]) -> Signs:
        last_ids = self._read_last_ids([oid for oid in sequences if oid not in self._locked])
        relations = {"sequences": integers(sequences), "tables": integers(tables)}
        generations, lockers = self.conn.pipelined.run(
            Statement(self._queries["generations"]), Statement(self._queries["lockers"], relations)
        )
        holders: dict[int, set[bytes]] = defaultdict(set)
        for oid, transaction, _ in lockers:
            holders[oid].add(transaction)
        locked = {oid for oid, _, blocks in lockers if blocks}
        moved = {oid for oid, _ in last_ids.items() - self._last_ids.items()}
        left = {oid for oid, before in self._holders.items() if not before <= holders[oid]}
        released = {name.decode() for name, _ in set(generations) - self._generations.items()}
        self._last_ids, self._generations = last_ids, dict(generations)
        # Reading a sequence locks it too, so a holder counts only if it was there when the sequence had just moved.
        # One that seems to have left may have been prepared for a two-phase commit, and have another name.
        kept = {oid: before & holders[oid] for oid, before in self._holders.items()}
        self._holders = {
            oid: held for oid, held in (kept | {oid: holders[oid] for oid in moved | left}).items() if held
        }
        self._locked = locked
        return Signs(released, moved | left, locked)

    def _read_last_ids(self, sequences: list[int]) -> dict[int, int | None]:
        """If one is being altered or dropped, the next look leaves it out and makes up for this one."""
        reading = Statement(self._queries["last_ids"], {"sequences": integers(sequences)})
        with suppress(psycopg.errors.LockNotAvailable, psycopg.InternalError, psycopg.ProgrammingError):
            return dict(self.conn.pipelined.run(Statement(self._queries["brief_locks"]), reading)[1])
        self._snapshot = None
        return self._last_ids


def require_unlocked(
    conn: Connection, settings: Settings, table: OutboxTable, patience: float = _BRIEF_LOCK
) -> None:
    """Raises LockNotAvailable if the table's schema is being changed."""
    with (
        suppress(psycopg.ProgrammingError),
        conn.atomic(opening(settings.database.timeout, lock=patience)),
    ):
        conn.run(Queries(_FILE, table=sql.Identifier(table.schema, table.table))["touch"])
