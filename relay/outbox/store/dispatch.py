"""Which outbox `relay.emit` writes to: the first that was set up, or under `outbox.tables` the caller's own."""

import re
import zlib
from collections.abc import Collection, Iterator

from psycopg import sql

from relay.config import Settings
from relay.outbox.store.functions import function_definition
from relay.postgres.connection import Connection
from relay.postgres.migrations import MigrationStep, applied_versions, schema_of
from relay.postgres.queries import Queries, compose, fragment

_FILE = "outbox/emit"
_HAS_SEARCHED_TABLES = 12  # the migration
_EVENT = "aggregate_type, aggregate_id, event_type, payload, headers, topic, event_id"
_DISPATCHERS = [
    *(("function", "emit", _EVENT, payload) for payload in ("jsonb", "bytea")),
    *(("function_at", "emit_at", f"due, {_EVENT}, schedule_key", payload) for payload in ("jsonb", "bytea")),
    ("function_cancel", "cancel_scheduled", "schedule_key", "jsonb"),
]


class FunctionNames:
    """The name of each outbox's own `emit`, as the database has it or as the steps planned so far will."""

    def __init__(self, conn: Connection | None, settings: Settings) -> None:
        schema, versions = (
            schema_of(settings.database),
            applied_versions(conn, settings.database) if conn else set(),
        )
        self._names: dict[str, str] = {}
        self.searched: set[str] = set()
        if conn and versions:
            self._names = dict(conn.run(Queries("postgres/schema", schema=schema)["emit_functions"]))
        if conn and _HAS_SEARCHED_TABLES in versions:
            self.searched = {name for (name,) in conn.run(Queries(_FILE, schema=schema)["searched_tables"])}
        self.registered, self._dispatches = set(self._names), bool(self.searched or settings.outbox.tables)

    def of(self, outbox: str, table: str) -> str:
        if outbox not in self._names:
            short, checksum = table.lower().encode()[:40].decode(errors="ignore"), zlib.crc32(outbox.encode())
            names = ["emit", f"emit_{short}", f"emit_{short}_{checksum:08x}"]
            if self._dispatches:  # at most 46 bytes follow, so that cancel_scheduled's name fits too
                whole = re.sub(r"[^a-z0-9_]", "_", outbox.lower())
                names = [f"emit_{whole}"] * (len(whole) <= 46) + [f"emit_{whole[:37]}_{checksum:08x}"]
            self._names[outbox] = next(name for name in names if name not in self._names.values())
        return self._names[outbox]

    def free_emit(self) -> tuple[str, str] | None:
        """Gives the outbox that has the plain name another. Returns the two."""
        for outbox in [outbox for outbox, name in self._names.items() if name == "emit"]:
            del self._names[outbox]
            return outbox, self.of(outbox, "")
        return None


def dispatch_steps(
    conn: Connection | None, settings: Settings, names: FunctionNames, tables: Collection[str]
) -> Iterator[MigrationStep]:
    """Makes the plain functions look for these table names on the search_path. It comes before the outboxes' steps."""
    schema, schema_name = schema_of(settings.database), settings.database.schema_name
    statements: list[sql.Composable] = []
    note = f"{schema_name}.emit() now writes to the outbox that its caller's search_path finds"
    if not tables:
        return
    if former := names.free_emit():
        suffix = sql.Literal(former[1].removeprefix("emit"))
        renaming = fragment(_FILE, "renaming", schema_name=sql.Literal(schema_name), suffix=suffix)
        own = {
            "outbox": sql.Literal(former[0]),
            "suffix": suffix,
            "renaming": sql.Literal(renaming.as_string()),
        }
        statements.append(fragment(_FILE, "give_up_emit", schema=schema, **own))
        note += f", and {schema_name}.{former[1]}() always to {former[0]}"
    if new := sorted(set(tables) - names.searched):
        statements.append(fragment(_FILE, "search_for", schema=schema, names=sql.Literal(new)))
    for template, name, arguments, payload in _DISPATCHERS:
        body = _dispatching_body(schema, name, arguments)
        if (
            not conn
            or (body,) not in conn.run(Queries(_FILE)["bodies"], schema=schema_name, name=name).fetchall()
        ):
            statements.append(function_definition(template, settings, name, body, payload))
    if statements:
        yield MigrationStep(note, tuple(statements))


def _dispatching_body(schema: sql.Identifier, name: str, arguments: str) -> str:
    places = ", ".join(f"${number}" for number in range(1, arguments.count(",") + 2))
    return fragment(
        _FILE,
        "dispatching_body",
        schema=schema,
        schema_name=sql.Literal(schema.as_string()),
        name=sql.Literal(name),
        result=compose("boolean" if name == "cancel_scheduled" else "text"),
        places=compose(places),
        arguments=compose(arguments),
    ).as_string()


def namesake_warnings(conn: Connection, settings: Settings) -> Iterator[tuple[str, str]]:
    """For each table name that outboxes share without `outbox.tables`: the danger, and a pattern that ends it."""
    query = Queries(_FILE, schema=schema_of(settings.database))["namesakes"]
    for table, outboxes, has_emit in conn.run(query).fetchall():
        listed = ", ".join(outboxes[:3]) + (f" and {len(outboxes) - 3} more" if outboxes[3:] else "")
        result = f"always writes to {has_emit}" if has_emit else "writes to none of them"
        pattern = "*." + (
            table
            if re.fullmatch(r"[a-z_]\w*", table) and table.islower()
            else sql.Identifier(table).as_string()
        )
        yield (
            f"The outboxes {listed} were set up one by one, so {settings.database.schema_name}.emit() {result}, "
            "whatever its caller's search_path is. For it to follow the search_path, migrate with outbox.tables in "
            "place of outbox.table.",
            pattern,
        )
