"""The outbox's part of `relay migrate`: the table, its index, its lanes and its functions."""

from collections.abc import Iterator

from psycopg import sql

from relay.config import Settings
from relay.errors import ConfigError
from relay.outbox.store.base import find_mode
from relay.outbox.store.cursor import CursorStore
from relay.outbox.store.cursor_sql import require_fit
from relay.outbox.store.dispatch import FunctionNames, dispatch_steps
from relay.outbox.store.functions import function_steps
from relay.outbox.store.mapping import LANES, Mapping, describes_own_table, map_outbox
from relay.outbox.store.switch import step_for_transactions, step_to_cursor, steps_to_lanes
from relay.outbox.store.tables import OutboxTable, find_outboxes
from relay.postgres.catalog import Column, Table, find_table, qualify
from relay.postgres.connection import Connection
from relay.postgres.migrations import MigrationStep, applied_versions, index_steps, schema_of
from relay.postgres.queries import Queries, fragment

_HAS_SCHEDULED_EVENTS = 10  # the migration
_CREATED_COLUMNS = [
    Column("id", "bigint", has_default=True),
    *(Column(name, "text", category="S") for name in ("aggregate_type", "aggregate_id", "event_type")),
    *(Column(name, "text", category="S") for name in ("event_id", "topic")),
    *(Column(name, "jsonb") for name in ("payload", "headers")),
    Column("created_at", "timestamp with time zone", has_default=True),
    Column("published_at", "timestamp with time zone"),
]


def outbox_steps(
    conn: Connection | None, settings: Settings, names: FunctionNames | None = None
) -> Iterator[MigrationStep]:
    """Without a connection, plans for an empty database. Outboxes that are planned together share `names`."""
    name, schema = settings.outbox.table, schema_of(settings.database)
    if conn and (describes_own_table(settings) or find_table(conn, name, "outbox.table")):
        mapping = map_outbox(conn, settings)
        creation: tuple[sql.Composable, ...] = ()
    else:
        table = Table(
            *qualify(conn, name, "outbox.table"), {column.name: column for column in _CREATED_COLUMNS}
        )
        mapping = Mapping(table, settings.outbox, schema)
        creation = (fragment("postgres/schema", "create_outbox", table=table.identifier, schema=schema),)
    if conn:
        mapping.check_values(conn)
    names = names or FunctionNames(conn, settings)
    is_registered, function = mapping.name in names.registered, names.of(mapping.name, mapping.table.name)
    if conn and creation and is_registered and settings.outbox.tables:
        creation, is_registered = (_forgetting(conn, settings, mapping.name), *creation), False

    wants_cursor = settings.outbox.after_publish == "leave"
    mode = find_mode(conn, settings, mapping.name) if conn and is_registered else None
    has_cursor = mode and mode.has_cursor
    switches = settings.outbox.transactional != bool(mode and mode.is_transactional)
    for_transactions = [step_for_transactions(settings, mapping)] if switches else []
    building_index = index_steps(conn, mapping.table, "lanes", mapping.index_definition)
    if conn and wants_cursor and not creation:
        require_fit(conn, mapping)
        if has_cursor is False and is_registered and any(building_index):
            raise ConfigError(
                f"{mapping.table} was last migrated with another marker or key, so its published rows cannot be told.",
                setting="outbox.after_publish",
                fix="Change only this setting, and run `relay migrate` again.",
            )

    if creation:
        yield MigrationStep(f"created table {mapping.name}", creation)
    elif not is_registered:
        yield MigrationStep(f"adopted table {mapping.name}")
    if conn and has_cursor and not wants_cursor:
        yield from steps_to_lanes(CursorStore(conn, settings, mapping), building_index)
    elif not wants_cursor:
        yield from building_index
    sequence = mapping.find_sequence(conn) if conn else None
    if not is_registered:
        registration = fragment(
            "postgres/schema",
            "register_outbox",
            schema=schema,
            outbox=sql.Literal(mapping.name),
            emit_function=sql.Literal(function),
            last_lane=sql.Literal(LANES - 1),
        )
        if wants_cursor:
            yield step_to_cursor(settings, mapping, sequence, registration)
        else:
            yield MigrationStep(f"set up the lanes of {mapping.name}", (registration,))
    elif wants_cursor and not has_cursor:
        yield step_to_cursor(settings, mapping, sequence)
    yield from for_transactions
    yield from function_steps(conn, settings, mapping, function)


def _forgetting(conn: Connection, settings: Settings, outbox: str) -> sql.Composable:
    """For a new tenant with the name of a dropped one, whose state and scheduled events must not become its own."""
    own = {"schema": schema_of(settings.database), "outbox": sql.Literal(outbox)}
    if _HAS_SCHEDULED_EVENTS in applied_versions(conn, settings.database) and (
        count := conn.value(Queries("outbox/emit", **own)["scheduled_for"])
    ):
        raise ConfigError(
            f"{count:,} scheduled event(s) of the dropped {outbox} would be sent as the new one's.",
            fix="`relay scheduled list` shows them. Delete them, and migrate again:",
            sql=fragment("outbox/emit", "forget_scheduled", **own).as_string() + ";",
        )
    return fragment("outbox/emit", "forget_outbox", **own)


class TenantSteps:
    """The steps for `outbox.tables`: the `shared` ones, which come first, and those of each table."""

    def __init__(self, conn: Connection | None, settings: Settings) -> None:
        self._conn, self._settings, self._names = conn, settings, FunctionNames(conn, settings)
        self.tables = find_outboxes(conn, settings, to_create=True) if conn else []
        self.shared = list(
            dispatch_steps(conn, settings, self._names, {table.table for table in self.tables})
        )

    def of(self, table: OutboxTable) -> list[MigrationStep]:
        return list(outbox_steps(self._conn, table.settings(self._settings), self._names))
