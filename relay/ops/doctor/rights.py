"""Checks that a role has the rights that its settings need, and writes GRANTs for the missing ones."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from psycopg import errors, sql

from relay.config import Settings
from relay.errors import ConfigError, RelayError
from relay.ops.doctor.report import Fix, Report
from relay.outbox.store import store_for
from relay.outbox.store.mapping import Mapping
from relay.postgres.catalog import Table, find_table
from relay.postgres.connection import Connection
from relay.postgres.migrations import schema_of
from relay.postgres.queries import Queries, commas, compose, fragment
from relay.postgres.rights import ALL, Right, rights_on

_DOCTOR = Queries("ops/doctor")
_SINK = {
    "migrations": "SELECT",
    "offsets": "SELECT INSERT UPDATE",
    "sink_holds": ALL,
    "sink_events": ALL,
}
_ORCHESTRATOR = {"outboxes": "SELECT", "saga_instance": "SELECT UPDATE", "saga_step": "INSERT"}


def check(
    report: Report,
    conn: Connection,
    settings: Settings,
    outboxes: list[tuple[Settings, Mapping]],
    role: str | None,
) -> None:
    """`outboxes` has each outbox that the settings describe, with its own settings."""
    if role and not conn.value(_DOCTOR["role_exists"], role=role):
        raise RelayError(f"There is no role {role!r}.", fix="Create it first: CREATE ROLE ... LOGIN.")
    [(_, own, _, _)] = conn.run(_DOCTOR["server"])
    role = role or own
    needed = [right for outbox in outboxes for right in _of_publisher(conn, *outbox, role)]
    needed += _of_sinks(conn, settings)
    grants = [
        _grant(compose("USAGE"), "SCHEMA ", sql.Identifier(schema), role)
        for schema in dict.fromkeys([settings.database.schema_name, *(right.schema for right in needed)])
        if conn.value(_DOCTOR["has_schema_right"], role=role, schema=schema) is False
    ]
    missing: dict[tuple[str, str, bool], list[sql.Composable]] = defaultdict(list)
    for right in dict.fromkeys(needed):
        if conn.value(_DOCTOR["has_right"], role=role, **right._asdict()) is False:
            template = right.privilege + (" ({column})" if right.column else "")
            privilege = compose(template, column=sql.Identifier(right.column or ""))
            missing[right.schema, right.name, right.is_sequence].append(privilege)
    grants += [
        _grant(commas(privileges), "SEQUENCE " * is_sequence, sql.Identifier(schema, name), role)
        for (schema, name, is_sequence), privileges in missing.items()
    ]
    report.ran("rights")
    if grants:
        problem = f"Role {role} lacks rights that these settings need. As the tables' owner:"
        report.add("error", "rights", problem, Fix("sql", "\n".join(grants)))


def _grant(privileges: sql.Composable, kind: str, name: sql.Identifier, role: str) -> str:
    parts = {"privileges": privileges, "kind": compose(kind), "object": name, "role": sql.Identifier(role)}
    return fragment("ops/doctor", "grant", **parts).as_string() + ";"


def _of_publisher(conn: Connection, settings: Settings, mapping: Mapping, role: str) -> Iterator[Right]:
    yield from store_for(conn, settings, mapping).rights()
    yield from rights_on(settings.database.schema_name, {"scheduled_events": "SELECT UPDATE DELETE"})
    query = Queries("ops/scheduled", schema=schema_of(settings.database))["inserts_itself"]
    # A schema that is not migrated, or cannot be read, has a finding of its own.
    unreadable = errors.UndefinedTable, errors.InvalidSchemaName, errors.InsufficientPrivilege
    with suppress(*unreadable), conn.transaction():
        if conn.value(query, outbox=mapping.name, oid=mapping.table.oid, role=role):
            yield from _to_write(conn, mapping.table, "INSERT")


def _of_sinks(conn: Connection, settings: Settings) -> Iterator[Right]:
    for name, sink in settings.sinks.items():
        yield from rights_on(settings.database.schema_name, _SINK)
        if sink.python or sink.python_batch or sink.sagas:
            yield from rights_on(settings.database.schema_name, {"sink_calls": "SELECT INSERT DELETE"})
        if sink.check_order:
            yield from rights_on(settings.database.schema_name, {"sink_sequences": "SELECT INSERT UPDATE"})
        if sink.sagas:
            yield from rights_on(settings.database.schema_name, _ORCHESTRATOR)
            if settings.sagas.retention:
                yield Right(settings.database.schema_name, "saga_instance", "DELETE")
        # A name that is not one is reported by the sink's own check.
        with suppress(ConfigError):
            if inbox := find_table(conn, settings.inbox.table, "inbox.table"):
                yield from _to_write(conn, inbox, "SELECT INSERT DELETE")
            if sink.upsert and (target := find_table(conn, sink.upsert.table, f"sinks.{name}.upsert.table")):
                yield from _to_write(conn, target, ALL)
            for child in sink.upsert.children if sink.upsert else ():
                if target := find_table(conn, child.table, f"sinks.{name}.upsert.children.table"):
                    yield from _to_write(conn, target, "SELECT INSERT DELETE")
            if sink.sagas and (outbox := find_table(conn, settings.outbox.table, "outbox.table")):
                yield from _to_write(conn, outbox, "SELECT INSERT")


def _to_write(conn: Connection, table: Table, privileges: str) -> Iterator[Right]:
    yield from rights_on(table.schema, {table.name: privileges})
    for schema, name in conn.run(_DOCTOR["default_sequences"], oid=table.oid).fetchall():
        yield Right(schema, name, "USAGE", is_sequence=True)
