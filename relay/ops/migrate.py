"""Plans and runs the steps that bring a database in line with the settings."""

from collections.abc import Iterator

from relay.config import Settings
from relay.inbox.setup import inbox_steps
from relay.outbox.store import open_store
from relay.outbox.store.setup import outbox_steps
from relay.postgres.connection import Connection, connect
from relay.postgres.migrations import MigrationStep, migration_lock, migration_steps


def plan(conn: Connection | None, settings: Settings) -> list[MigrationStep]:
    """Lists every step before any runs, so that a table that does not fit leaves the database untouched."""
    outbox = outbox_steps(conn, settings) if settings.outbox.enabled else ()
    return [*migration_steps(conn, settings.database), *outbox, *inbox_steps(conn, settings)]


def carry_out(settings: Settings) -> Iterator[str]:
    """Runs the steps, and yields each one's note once it is done."""
    with migration_lock(settings.database), connect(settings.database, no_timeout=True) as conn:
        for step in plan(conn, settings):
            step.run(conn)
            yield step.note
        if settings.outbox.enabled:
            open_store(conn, settings)
