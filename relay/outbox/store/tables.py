"""Finds the outboxes that `outbox.tables` matches, and the one among them that a command was given."""

import difflib
import shlex
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from psycopg import sql

from relay.config import Settings
from relay.config.table_patterns import TablePattern, as_like
from relay.errors import RelayError
from relay.outbox.store.base import Store
from relay.outbox.store.mapping import describes_own_table
from relay.postgres.catalog import find_table
from relay.postgres.connection import Connection
from relay.postgres.migrations import schema_of
from relay.postgres.queries import Queries

_QUERIES = Queries("outbox/tenants")


class OutboxTable(NamedTuple):
    """A table that the settings describe. Its `oid` is 0 if `relay migrate` has yet to create it."""

    schema: str
    table: str
    oid: int

    @property
    def name(self) -> str:
        """As in the relay's own tables and output."""
        return f"{self.schema}.{self.table}"

    def settings(self, shared: Settings) -> Settings:
        quoted = sql.Identifier(self.schema, self.table).as_string()
        return shared.for_outbox(quoted) if shared.outbox.is_many else shared

    def is_called(self, name: str) -> bool:
        """By its name as it is printed or as in SQL, or by its schema alone."""
        with suppress(ValueError):
            if TablePattern.parse(name) in (
                (self.schema, self.table),
                (None, self.schema),
                (None, self.table),
            ):
                return True
        return name in (self.name, self.schema, self.table)


def find_outboxes(conn: Connection, settings: Settings, *, to_create: bool = False) -> list[OutboxTable]:
    """The tables that exist, by name. With --outbox, only that one.

    `to_create` adds the table that a matching schema lacks, if the relay can know its name and its columns.
    """
    if settings.outbox.is_many:
        found = _matching(conn, settings) + (_missing(conn, settings) if to_create else [])
    else:
        table = find_table(conn, settings.outbox.table, "outbox.table")
        found = [OutboxTable(table.schema, table.name, table.oid)] if table else []
    found = sorted(set(found))
    return found if settings.chosen_outbox is None else _chosen(found, settings.chosen_outbox, settings)


def _matching(conn: Connection, settings: Settings) -> list[OutboxTable]:
    patterns = [TablePattern.parse(text) for text in settings.outbox.tables]
    schemas, tables = [p.schema and as_like(p.schema) for p in patterns], [as_like(p.table) for p in patterns]
    rows = conn.run(_QUERIES["matching"], schemas=schemas, tables=tables, own=settings.database.schema_name)
    return [OutboxTable(*row) for row in rows]


def _missing(conn: Connection, settings: Settings) -> list[OutboxTable]:
    """A bare * for the schema says nothing of which schemas should have an outbox."""
    own = settings.database.schema_name
    return [
        OutboxTable(name, table, 0)
        for schema, table in map(TablePattern.parse, settings.outbox.tables)
        if schema and schema.strip("*") and "*" not in table and not describes_own_table(settings)
        for (name,) in conn.run(_QUERIES["schemas_without"], schema=as_like(schema), table=table, own=own)
    ]


def _chosen(tables: list[OutboxTable], name: str, settings: Settings) -> list[OutboxTable]:
    called = [t for t in tables if t.name == name] or [t for t in tables if t.is_called(name)]
    if len(called) == 1:
        return called
    names = [table.name for table in called or tables]
    near = ", ".join(difflib.get_close_matches(name, names, 3, cutoff=0))
    problem = "names several outboxes" if called else "is not an outbox"
    raise RelayError(
        f"{name!r} {problem} of {settings.outbox.label}.", fix=near and f"Give one of them, such as {near}."
    )


def outbox_filter(conn: Connection, settings: Settings) -> Callable[[str], bool]:
    """Says which outboxes' state a command is about. What a dropped tenant has left needs no attention."""
    if settings.chosen_outbox:
        return {table.name for table in find_outboxes(conn, settings)}.__contains__
    if settings.outbox.tables:
        query = Queries("outbox/tenants", schema=schema_of(settings.database))["not_dropped"]
        return {name for (name,) in conn.run(query)}.__contains__
    return lambda _: True


def numbered_ids_warning(conn: Connection, settings: Settings) -> str | None:
    """Tables that number their events use the same ids, and a sink takes another tenant's event for a repeat."""
    if not settings.outbox.is_many:
        return None
    oids, column = [table.oid for table in _matching(conn, settings)], settings.outbox.columns.event_id
    if (count := conn.value(_QUERIES["numbering"], oids=oids, column=column)) < 2:
        return None
    return (
        f"The outboxes of {settings.outbox.label} number their events in {count:,} separate series, so their ids "
        "are not unique. A sink that reads several of them drops events as repeats. Set outbox.columns.event_id "
        "to a column of UUIDs, or give each tenant its own topics and sink."
    )


def words_for(settings: Settings, outbox: str, words: Iterable[str]) -> list[str]:
    """A command's words, narrowed to one outbox if the settings describe several."""
    return [*words, *(("--outbox", outbox) if settings.outbox.tables else ())]


def command_for(store: Store, words: Iterable[str]) -> str:
    return shlex.join(["relay", *words_for(store.settings, store.name, words)])
