"""The least rights with which a daemon does what its settings ask."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from psycopg import sql

from relay.config import Settings
from relay.errors import ConfigError, RelayError
from relay.ops.doctor.report import Fix, Report
from relay.outbox.store.mapping import Mapping
from relay.postgres.catalog import Table, find_table
from relay.postgres.connection import Connection
from relay.postgres.queries import Queries, commas, compose, fragment

_DOCTOR = Queries("ops/doctor")
_ALL = "SELECT INSERT UPDATE DELETE"
# Locking a row takes the right to update it.
_PUBLISHER = {
    "migrations": "SELECT",
    "outboxes": "SELECT UPDATE",
    "lanes": "SELECT UPDATE",
    "pins": "SELECT INSERT UPDATE",
    "outbox_holds": _ALL,
}
_SINK = {
    "migrations": "SELECT",
    "offsets": "SELECT INSERT UPDATE",
    "sink_holds": _ALL,
    "sink_events": _ALL,
}
_ORCHESTRATOR = {"outboxes": "SELECT", "saga_instance": "SELECT UPDATE", "saga_step": "INSERT"}


class Right(NamedTuple):
    schema: str
    name: str
    privilege: str
    column: str | None = None
    is_sequence: bool = False


def check(
    report: Report, conn: Connection, settings: Settings, mapping: Mapping | None, role: str | None
) -> None:
    if role and not conn.value(_DOCTOR["role_exists"], role=role):
        raise RelayError(f"There is no role {role!r}. Create it first: CREATE ROLE ... LOGIN.")
    [(_, own, _, _)] = conn.run(_DOCTOR["server"])
    role = role or own
    needed = [*(_of_publisher(conn, settings, mapping) if mapping else ()), *_of_sinks(conn, settings)]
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


def _on(schema: str, tables: dict[str, str]) -> Iterator[Right]:
    for name, privileges in tables.items():
        for privilege in privileges.split():
            yield Right(schema, name, privilege)


def _of_publisher(conn: Connection, settings: Settings, mapping: Mapping) -> Iterator[Right]:
    table, deletes = mapping.table, settings.outbox.after_publish == "delete"
    yield from _on(settings.database.schema_name, _PUBLISHER)
    yield Right(table.schema, table.name, "SELECT")
    for column in [mapping.columns["id"]] if deletes else mapping.marker.published:
        yield Right(table.schema, table.name, "UPDATE", column.name)
    if deletes or settings.outbox.retention:
        yield Right(table.schema, table.name, "DELETE")
    if settings.outbox.floor and (sequence := mapping.find_sequence(conn)):
        [(schema, name)] = conn.run(_DOCTOR["name_of"], oid=sequence.oid)
        yield Right(schema, name, "SELECT", is_sequence=True)


def _of_sinks(conn: Connection, settings: Settings) -> Iterator[Right]:
    for name, sink in settings.sinks.items():
        yield from _on(settings.database.schema_name, _SINK)
        if sink.python or sink.python_batch:
            yield from _on(settings.database.schema_name, {"sink_calls": "SELECT INSERT DELETE"})
        if sink.check_order:
            yield from _on(settings.database.schema_name, {"sink_sequences": "SELECT INSERT UPDATE"})
        if sink.sagas:
            yield from _on(settings.database.schema_name, _ORCHESTRATOR)
            if settings.sagas.retention:
                yield Right(settings.database.schema_name, "saga_instance", "DELETE")
        # A name that is not one is reported by the sink's own check.
        with suppress(ConfigError):
            if inbox := find_table(conn, settings.inbox.table, "inbox.table"):
                yield from _to_write(conn, inbox, "SELECT INSERT DELETE")
            if sink.upsert and (target := find_table(conn, sink.upsert.table, f"sinks.{name}.upsert.table")):
                yield from _to_write(conn, target, _ALL)
            if sink.sagas and (outbox := find_table(conn, settings.outbox.table, "outbox.table")):
                yield from _to_write(conn, outbox, "SELECT INSERT")


def _to_write(conn: Connection, table: Table, privileges: str) -> Iterator[Right]:
    yield from _on(table.schema, {table.name: privileges})
    for schema, name in conn.run(_DOCTOR["default_sequences"], oid=table.oid).fetchall():
        yield Right(schema, name, "USAGE", is_sequence=True)
