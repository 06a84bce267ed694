"""Checks what is particular to `outbox.tables`, and to outboxes that would be better off with it."""

from collections.abc import Iterator
from contextlib import contextmanager

import psycopg

from relay.config import Settings
from relay.errors.text import describe
from relay.ops.doctor.report import AGAIN, MIGRATE, Report, setting
from relay.outbox.store.activity import require_unlocked
from relay.outbox.store.dispatch import namesake_warnings
from relay.outbox.store.setup import TenantSteps
from relay.outbox.store.tables import find_outboxes, numbered_ids_warning
from relay.postgres.connection import Connection

_LOCK_PATIENCE = 2.0


def each_settings(report: Report, conn: Connection, settings: Settings) -> Iterator[Settings]:
    """The settings of each outbox that is there to be checked."""
    if not settings.outbox.is_many:
        if settings.chosen_outbox:
            find_outboxes(conn, settings)  # raises if that is another one
        yield settings
        return
    tables = find_outboxes(conn, settings, to_create=True)
    if not tables:
        problem = f"No table matches {settings.outbox.label}. Correct outbox.tables, or create a schema and migrate."
        report.add("warning", "table", problem, AGAIN)
    if numbered := numbered_ids_warning(conn, settings):
        report.add("warning", "table", numbered, AGAIN)
    for table in tables:
        if not table.oid:
            report.add("error", "table", f"There is no table {table.name}.", MIGRATE)
            continue
        own, is_free = table.settings(settings), False
        with contained(report, conn, own):
            require_unlocked(conn, own, table, _LOCK_PATIENCE)
            is_free = True
        if is_free:
            yield own


@contextmanager
def contained(report: Report, conn: Connection, own: Settings) -> Iterator[None]:
    """Lets the checks go on to the other outboxes if the server refuses one's."""
    try:
        yield
    except psycopg.Error as error:
        if conn.closed or not own.outbox.tables:
            raise
        report.add(
            "error", "table", f"The checks of {own.outbox.table} were cut short: {describe(error)}", AGAIN
        )


def check_emit(report: Report, conn: Connection, settings: Settings) -> None:
    if not settings.outbox.is_many:
        for problem, pattern in namesake_warnings(conn, settings):
            report.add("warning", "table", problem, setting(("outbox",), {"tables": [pattern]}))
    elif TenantSteps(conn, settings).shared:
        problem = f"{settings.database.schema_name}.emit() does not yet follow its caller's search_path."
        report.add("error", "table", problem, MIGRATE)
