"""What PostgreSQL knows about a user's table."""

import difflib
import re
from dataclasses import dataclass

import psycopg
from psycopg import sql

from relay.errors import ConfigError
from relay.postgres.connection import SESSION, Connection
from relay.postgres.queries import Queries, verbatim

_SCHEMA = Queries("postgres/schema")


@dataclass(frozen=True)
class Column:
    """A column's name, type and constraints."""

    name: str
    type: str  # without length or precision, and past any domain
    exact_type: str = ""
    category: str = "U"  # pg_type.typcategory
    nullable: bool = True
    has_default: bool = False
    generated: bool = False

    @property
    def identifier(self) -> sql.Identifier:
        return sql.Identifier(self.name)

    @property
    def type_sql(self) -> sql.Composable:
        return verbatim(self.type)

    @property
    def rounding_type_sql(self) -> sql.Composable:
        """Rounds numbers and times as the column does. Text keeps no length: a cast would cut it silently."""
        return verbatim(self.exact_type if self.category in "ND" else self.type)

    @property
    def is_json(self) -> bool:
        return self.type in ("json", "jsonb")

    @property
    def is_integer(self) -> bool:
        return self.type in ("smallint", "integer", "bigint")


@dataclass(frozen=True)
class Table:
    """A table and its columns. Its `oid` is 0 if it has yet to be created."""

    schema: str
    name: str
    columns: dict[str, Column]
    oid: int = 0
    partitioned: bool = False

    @property
    def identifier(self) -> sql.Identifier:
        return sql.Identifier(self.schema, self.name)

    def __str__(self) -> str:
        return self.identifier.as_string()

    def sequence_for(self, column: str) -> sql.Identifier:
        """A name for a column's sequence, shortened to PostgreSQL's limit of 63 bytes."""
        stem = self.name.encode()[: 58 - len(column)].decode(errors="ignore")
        return sql.Identifier(self.schema, f"{stem}_{column}_seq")

    def column(self, name: str, setting: str) -> Column:
        if name in self.columns:
            return self.columns[name]
        folded = {column.lower(): column for column in self.columns}
        near = difflib.get_close_matches(name.lower(), folded, 1)
        hint = f"Did you mean {folded[near[0]]!r}?" if near else f"It has: {', '.join(self.columns)}."
        raise ConfigError(f"{self} has no column {name!r}.", setting=setting, fix=hint)


def qualify(conn: Connection | None, name: str, setting: str) -> tuple[str, str]:
    """The schema and name that a table called `name` would get if it were created now."""
    if conn is None:
        if not re.fullmatch(r"([a-z_]\w*\.)?[a-z_]\w*", name) or name != name.lower():
            raise ConfigError(
                f"only PostgreSQL can read the name {name!r}.", setting=setting, fix="Set RELAY_DATABASE_URL."
            )
        schema, _, table = name.rpartition(".")
        return schema or "public", table
    try:
        [(parts, current_schema)] = conn.run(SESSION["parse_name"], name=name)
    except psycopg.DataError:
        parts = []
    if len(parts) not in (1, 2):
        raise ConfigError(
            f"""write {name!r} as in SQL: shop.orders, or '"Shop"."Orders"'.""", setting=setting
        )
    return (parts[0], parts[1]) if len(parts) == 2 else (current_schema or "public", parts[0])


def find_table(conn: Connection, name: str, setting: str) -> Table | None:
    """The table, or None. This needs no right on its schema, so that `relay doctor` can print the missing rights."""
    qualify(conn, name, setting)
    found = conn.run(_SCHEMA["table"], table=name).fetchone()
    if found is None:
        return None
    oid, schema, table, partitioned = found
    columns = {row[0]: Column(*row) for row in conn.run(SESSION["columns"], oid=oid)}
    return Table(schema, table, columns, oid, partitioned)


def require_table(conn: Connection, name: str, setting: str, fix: str) -> Table:
    table = find_table(conn, name, setting)
    if table is None:
        case = " Names with capitals need double quotes, as in SQL." if name != name.lower() else ""
        raise ConfigError(f"there is no table {name}.", setting=setting, fix=fix + case)
    return table


def has_unique_key(conn: Connection, table: Table, columns: list[str]) -> bool:
    return any(set(key) == set(columns) for (key,) in conn.run(SESSION["unique_keys"], oid=table.oid))


def index_is_valid(conn: Connection, schema: str, name: str) -> bool | None:
    """Whether an index's build has finished, or None if there is no such index."""
    valid: bool | None = conn.value(_SCHEMA["index_is_valid"], schema=schema, name=name)
    return valid


def last_pages(conn: Connection, table: Table) -> str:
    """The ctid at which the table's last few pages begin. A sample reads its newest rows from there."""
    return str(conn.value(_SCHEMA["last_pages"], oid=table.oid))
