"""Defines the SQL functions with which applications write to one outbox."""

from collections.abc import Iterator

from psycopg import sql

from relay.config import Settings
from relay.outbox.store.mapping import Mapping
from relay.outbox.store.markers import now_as
from relay.postgres.catalog import Column
from relay.postgres.connection import Connection
from relay.postgres.locks import lock_seed
from relay.postgres.migrations import MigrationStep, schema_of
from relay.postgres.queries import Queries, commas, compose, fragment


def function_steps(
    conn: Connection | None, settings: Settings, mapping: Mapping, emit: str
) -> Iterator[MigrationStep]:
    yield from _emit_steps(conn, settings, mapping, emit)
    yield from _scheduling_steps(conn, settings, mapping, emit)


def _emit_steps(
    conn: Connection | None, settings: Settings, mapping: Mapping, name: str
) -> Iterator[MigrationStep]:
    """An outbox with a bytea payload gets a second function of the same name, which takes bytes."""
    schema, where = schema_of(settings.database), {"schema": settings.database.schema_name, "name": name}
    for payload_type in _payload_types(mapping):
        takes_bytes = payload_type == "bytea"
        body = _emit_body(mapping, schema, takes_bytes=takes_bytes)
        if (
            conn
            and conn.value(Queries("postgres/schema")["function_body"], **where, payload=payload_type) == body
        ):
            continue
        definition = function_definition("function", settings, name, body, payload_type)
        note = f"defined {'.'.join(where.values())}(){' for bytes' * takes_bytes}, which writes to {mapping.name}"
        yield MigrationStep(note, (definition,))


def _scheduling_steps(
    conn: Connection | None, settings: Settings, mapping: Mapping, emit: str
) -> Iterator[MigrationStep]:
    """`emit_at` and `cancel_scheduled`. Their names end as that of the outbox's `emit` does."""
    schema, schema_name = schema_of(settings.database), settings.database.schema_name
    emit_at, cancel = (name + emit.removeprefix("emit") for name in ("emit_at", "cancel_scheduled"))
    cancel_body = fragment("outbox/emit", "cancel_body", schema=schema, outbox=sql.Literal(mapping.name))
    wanted = [
        ("function_at", emit_at, _emit_body(mapping, schema, takes_bytes=kind == "bytea", later=True), kind)
        for kind in _payload_types(mapping)
    ] + [("function_cancel", cancel, cancel_body.as_string(), "jsonb")]
    bodies = Queries("outbox/emit")["bodies"]
    definitions = tuple(
        function_definition(template, settings, name, body, kind)
        for template, name, body, kind in wanted
        if not conn or (body,) not in conn.run(bodies, schema=schema_name, name=name).fetchall()
    )
    if definitions:
        yield MigrationStep(f"defined {schema_name}.{emit_at}() and {schema_name}.{cancel}()", definitions)


def _payload_types(mapping: Mapping) -> tuple[str, ...]:
    return ("jsonb", "bytea") if mapping.columns["payload"].type == "bytea" else ("jsonb",)


def function_definition(
    template: str, settings: Settings, name: str, body: str, payload_type: str
) -> sql.Composable:
    text = "{schema}.aggregate_type" if payload_type == "bytea" else "text"
    return fragment(
        "outbox/emit",
        template,
        function=sql.Identifier(settings.database.schema_name, name),
        text=compose(text, schema=schema_of(settings.database)),
        payload=compose(payload_type),
        body=sql.Literal(body),
    )


def _emit_body(mapping: Mapping, schema: sql.Identifier, *, takes_bytes: bool, later: bool = False) -> str:
    """The body of `emit`, or with `later` of `emit_at`. An argument that the table has no place for is refused."""
    columns, settings = mapping.columns, mapping.settings
    values: dict[Column, sql.Composable] = {}
    if "created_at" in columns and not columns["created_at"].has_default:
        values[columns["created_at"]] = now_as(columns["created_at"], settings) or sql.NULL
    for column, pending in mapping.marker.pending.items():
        if pending[0] is not None:
            values[column] = sql.Literal(pending[0])
    for header, name in settings.header_columns.items():
        column = mapping.table.columns[name]
        values[column] = _cast(compose("(all_headers ->> {header})", header=sql.Literal(header)), column)
    variables = {"event_id": "new_id", "headers": "all_headers"}
    # The payload comes last: it wins the column that a key path shares with it.
    for ours in ("aggregate_type", "aggregate_id", "event_type", "topic", "event_id", "headers", "payload"):
        if ours in columns:
            values[columns[ours]] = _cast(sql.Identifier(variables.get(ours, ours)), columns[ours])
    if takes_bytes:
        values[columns["payload"]] = sql.Identifier("payload")
    values = {column: value for column, value in values.items() if not column.generated}
    refusals: dict[str, sql.Composable] = {}
    if columns["event_id"].is_integer:
        values.pop(columns["event_id"], None)
        refusals["takes no event_id: the table numbers its events"] = compose("event_id IS NOT NULL")
    if "aggregate_id" in columns:
        refusals["needs an aggregate_id"] = compose("aggregate_id IS NULL")
    if "topic" not in columns:
        refusals["has no column for a topic"] = compose("topic IS NOT NULL")
    if "headers" not in columns:
        stored = sql.Literal(list(settings.header_columns))
        refusals["has no column for these headers"] = compose(
            "headers - {stored}::text[] - 'traceparent' - 'tracestate' <> jsonb_build_object()", stored=stored
        )
    checks = [
        fragment(
            "outbox/emit",
            "check",
            schema=schema,
            condition=test,
            message=sql.Literal(f"emit: {mapping.name} {why}"),
        )
        for why, test in refusals.items()
    ]
    if later:
        write = fragment(
            "outbox/emit",
            "write_later",
            schema=schema,
            outbox=sql.Literal(mapping.name),
            values=commas(list(values.values())),
            event_id=compose("NULL" if columns["event_id"].is_integer else "new_id"),
            payloads=compose("NULL, payload" if takes_bytes else "payload, NULL"),
        )
    else:
        write = fragment(
            "outbox/emit",
            "write_now",
            lock_seed=sql.Literal(lock_seed(mapping.name)),
            table=mapping.table.identifier,
            columns=commas([column.identifier for column in values]),
            values=commas(list(values.values())),
            event_id=sql.Identifier("o", columns["event_id"].name),
        )
    return fragment(
        "outbox/emit",
        "body",
        schema=schema,
        checks=sql.Composed([check + sql.SQL(";\n    ") for check in checks]),
        payload=compose("payload" if takes_bytes else "payload::text"),
        write=write,
    ).as_string()


def _cast(value: sql.Composable, column: Column) -> sql.Composable:
    if column.type == "bytea":
        return compose("convert_to({value}::text, 'UTF8')", value=value)
    return compose("{value}::{type}", value=value, type=column.type_sql)
