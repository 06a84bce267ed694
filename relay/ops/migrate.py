"""Plans and runs the steps that bring a database in line with the settings."""

from collections.abc import Iterable, Iterator

import psycopg

from relay.config import Settings
from relay.errors import RelayError
from relay.inbox.setup import inbox_steps
from relay.ops.outbox_failures import OutboxFailures
from relay.outbox.store import open_store
from relay.outbox.store.dispatch import namesake_warnings
from relay.outbox.store.setup import TenantSteps, outbox_steps
from relay.outbox.store.tables import find_outboxes, numbered_ids_warning
from relay.postgres.connection import Connection, connect
from relay.postgres.migrations import MigrationStep, migration_lock, migration_steps, take_migration_lock
from relay.postgres.queries import Queries
from relay.postgres.stand_in import savepoint

# The most that is indexed inside a transaction, where the build keeps the application from writing.
_BLOCKING_BYTES = 64 * 1024 * 1024


def plan(conn: Connection | None, settings: Settings) -> list[MigrationStep]:
    """Lists every step before any runs, so that a table that does not fit leaves the database untouched."""
    outbox: Iterable[MigrationStep] = ()
    if settings.outbox.enabled and settings.outbox.is_many:
        tenants = TenantSteps(conn, settings)
        outbox = [*tenants.shared, *(step for table in tenants.tables for step in tenants.of(table))]
    elif settings.outbox.enabled:
        if conn and settings.chosen_outbox:
            find_outboxes(conn, settings)  # raises if that is another one
        outbox = outbox_steps(conn, settings)
    return [*migration_steps(conn, settings.database), *outbox, *inbox_steps(conn, settings)]


def carry_out(settings: Settings) -> Iterator[str]:
    """Runs the steps, and yields each one's note once it is done."""
    with migration_lock(settings.database), connect(settings.database, no_timeout=True) as conn:
        if settings.outbox.enabled and settings.outbox.is_many:
            yield from _carry_out_for_tenants(conn, settings)
            return
        yield from _run(conn, plan(conn, settings))
        if settings.outbox.enabled:
            open_store(conn, settings)


def _run(conn: Connection, steps: list[MigrationStep]) -> Iterator[str]:
    for step in steps:
        step.run(conn)
        yield step.note


def _carry_out_for_tenants(conn: Connection, settings: Settings) -> Iterator[str]:
    """An outbox that fails is reported once the others are set up. If none fits the settings, nothing is changed."""
    tenants, failures, plans = TenantSteps(conn, settings), OutboxFailures(), {}
    for table in tenants.tables:
        with failures.noting(table.name, conn):
            plans[table] = tenants.of(table)
    if plans or not tenants.tables:
        shared = [*migration_steps(conn, settings.database), *tenants.shared, *inbox_steps(conn, settings)]
        yield from _run(conn, shared)
    for table, steps in plans.items():
        with failures.noting(table.name, conn):
            yield from _run(conn, steps)
            open_store(conn, table.settings(settings))
    failures.raise_if_any(len(tenants.tables))


def warnings(settings: Settings) -> list[str]:
    """What is set up, but may not do what the user expects."""
    if not settings.outbox.enabled:
        return []
    with connect(settings.database) as conn:
        found = [warning for warning, _ in namesake_warnings(conn, settings)]
        if settings.outbox.is_many and not find_outboxes(conn, settings):
            found.append(f"No table matches {settings.outbox.label} yet. Create a schema, and migrate again.")
        found += filter(None, [numbered_ids_warning(conn, settings)])
        return found


def plan_for_transaction(
    conn: Connection | None, settings: Settings, *, block_writes: bool = False
) -> list[MigrationStep]:
    """`plan`, for one transaction. Raises RelayError if that would stop the writers of a large table."""
    steps = plan(conn, settings)
    tables = [step.indexed_table.as_string() for step in steps if step.blocking and step.indexed_table]
    if conn and not block_writes:
        sizes = {name: conn.value(Queries("postgres/schema")["table_bytes"], table=name) for name in tables}
        if (total := sum(sizes.values())) > _BLOCKING_BYTES:
            raise RelayError(
                f"Indexing {max(tables, key=sizes.__getitem__)} in a transaction would stop writes while "
                f"{total // 2**20:,} MB are read, and the limit is {_BLOCKING_BYTES // 2**20} MB.",
                fix="Run `relay migrate` first, which builds the index without stopping them. "
                "Or accept the pause, with relay.schema.upgrade(..., block_writes=True).",
            )
    return [step.blocking or step for step in steps]


def carry_out_in_transaction(conn: Connection, settings: Settings, *, block_writes: bool) -> list[str]:
    """Runs every step or none in the caller's transaction, and returns their notes."""
    try:
        with savepoint(conn):
            take_migration_lock(conn)
            steps = plan_for_transaction(conn, settings, block_writes=block_writes)
            for step in steps:
                step.run_in_transaction(conn)
    except psycopg.errors.NoActiveSqlTransaction:
        raise RelayError(
            "The relay's schema is upgraded inside a transaction, and this connection is in autocommit.",
            fix="Leave Django's `atomic` on, and stay out of Alembic's autocommit_block().",
        ) from None
    except psycopg.errors.ActiveSqlTransaction:  # from SET TRANSACTION, in a step that takes the lanes
        raise RelayError(
            "Setting up a cursor or Kafka transactions, or leaving them, needs a READ COMMITTED transaction.",
            fix="Migrate at that isolation level, or run `relay migrate` first.",
        ) from None
    return [step.note for step in steps]
