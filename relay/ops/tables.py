"""Finds the tables that `relay migrate` has created or adopted in a database."""

from typing import Literal, NamedTuple

from psycopg import sql

from relay.config import DatabaseSettings
from relay.postgres.connection import Connection
from relay.postgres.migrations import applied_versions, created_tables, schema_of
from relay.postgres.queries import Queries, fragment


class RelayTable(NamedTuple):
    """One of the relay's own tables, an outbox or an inbox."""

    schema: str
    name: str
    kind: Literal["own", "outbox", "inbox"]
    is_on_search_path: bool

    @property
    def identifier(self) -> sql.Identifier:
        return sql.Identifier(self.schema, self.name)


def relay_tables(conn: Connection, settings: DatabaseSettings) -> list[RelayTable]:
    """It goes by the catalog, so it also finds outboxes and inboxes that were set up with other settings."""
    names = fragment("postgres/schema", "outbox_names", schema=schema_of(settings))
    queries = Queries("postgres/schema", outboxes=names if applied_versions(conn, settings) else sql.NULL)
    rows = conn.run(queries["relay_tables"], schema=settings.schema_name, own=" ".join(created_tables()))
    return [RelayTable(*row) for row in rows]


def partitions_of(conn: Connection, tables: list[RelayTable]) -> list[RelayTable]:
    """The partitions of these tables at every level, each of its table's kind."""
    kinds = {(table.schema, table.name): table.kind for table in tables}
    return [
        RelayTable(schema, name, kind, is_visible)
        for root_schema, root, schema, name, is_visible in conn.run(Queries("postgres/schema")["partitions"])
        if (kind := kinds.get((root_schema, root)))
    ]
