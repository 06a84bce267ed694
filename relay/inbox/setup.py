"""Creates or adopts the inbox table for `relay migrate`, and checks it when a sink starts."""

from collections.abc import Iterator

from psycopg import sql

from relay.config import Settings
from relay.errors import ConfigError
from relay.postgres.catalog import Table, find_table, has_unique_key, qualify, require_table
from relay.postgres.connection import Connection
from relay.postgres.migrations import MigrationStep, index_steps, require_migrated
from relay.postgres.queries import compose, fragment

_KEY = ["consumer_name", "event_id"]
_TEXT = ("text", "character varying")
_TIME = ("timestamp with time zone", "timestamp without time zone")
# The first type of each is the one that migrate gives it.
_COLUMNS = {
    "id": ("bigint", "integer", "uuid"),
    "received_at": _TIME,
    "aggregate_type": _TEXT,
    "aggregate_id": _TEXT,
    "event_type": _TEXT,
    "payload": ("jsonb", "json"),
    "raw": ("bytea",),
    "headers": ("jsonb", "json"),
    "kafka_topic": _TEXT,
    "kafka_partition": ("integer", "bigint"),
    "kafka_offset": ("bigint",),
    "processed_at": _TIME,
    "relay_fingerprint": ("bigint",),
}

INBOX_COLUMNS = (*_KEY, *_COLUMNS)


def open_inbox(conn: Connection, settings: Settings) -> Table:
    """Returns the inbox table. Raises ConfigError if a sink cannot work on this database."""
    encoding = conn.info.parameter_status("server_encoding")
    if encoding not in ("UTF8", "SQL_ASCII"):
        raise ConfigError(
            f"This database's encoding is {encoding}, which cannot hold every event.",
            fix="A sink needs UTF8.",
        )
    require_migrated(conn, settings.database)
    table = require_table(conn, settings.inbox.table, "inbox.table", "Run `relay migrate`.")
    _check(conn, table)
    if missing := [name for name in _COLUMNS if name not in table.columns]:
        raise ConfigError(f"{table} lacks {', '.join(missing)}.", fix="Run `relay migrate`.")
    return table


def _check(conn: Connection, table: Table) -> None:
    other = "Change it, or set inbox.table to a new name and run `relay migrate`."
    if not has_unique_key(conn, table, _KEY):
        raise ConfigError(f"{table} needs a primary key on (consumer_name, event_id).", fix=other)
    for name, types in {**dict.fromkeys(_KEY, _TEXT), **_COLUMNS}.items():
        if name in table.columns and table.columns[name].type not in types:
            raise ConfigError(
                f"{table}: {name} is of type {table.columns[name].type}, not {types[0]}.", fix=other
            )


def inbox_steps(conn: Connection | None, settings: Settings) -> Iterator[MigrationStep]:
    """The migration steps that the inbox still needs. Without a connection, those for an empty database."""
    found = find_table(conn, settings.inbox.table, "inbox.table") if conn else None
    if conn and found:
        _check(conn, found)
    table = found or Table(*qualify(conn, settings.inbox.table, "inbox.table"), {})
    present = found.columns if found else ["received_at"]
    statements = [] if found else [fragment("postgres/schema", "create_inbox", table=table.identifier)]
    statements += [_addition(table, name) for name in _COLUMNS if name not in present]
    if found and "id" not in present:
        statements.append(fragment("postgres/schema", "share_sequence", sequence=table.sequence_for("id")))
    if statements:
        yield MigrationStep(
            f"{'adopted' if found else 'created'} table {table.schema}.{table.name}", tuple(statements)
        )
    yield from index_steps(conn, table, "unprocessed", fragment("postgres/schema", "inbox_index"))


def _addition(table: Table, name: str) -> sql.Composed:
    if name == "id":
        sequence = table.sequence_for("id")
        names = {"sequence": sequence, "sequence_name": sql.Literal(sequence.as_string())}
        return fragment("postgres/schema", "add_inbox_id", table=table.identifier, **names)
    if name == "processed_at":
        return fragment("postgres/schema", "add_processed_at", table=table.identifier)
    kind = compose(_COLUMNS[name][0] + (" DEFAULT now()" if name == "received_at" else ""))
    return fragment(
        "postgres/schema", "add_column", table=table.identifier, column=sql.Identifier(name), type=kind
    )
