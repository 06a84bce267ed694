"""Checks the server, the pooler in front of it, and the relay's schema."""

import psycopg

from relay.config import Settings
from relay.errors import Unavailable
from relay.errors.text import describe
from relay.ops.doctor.report import AGAIN, MIGRATE, Fix, Report
from relay.postgres.connection import Connection, connect, opening
from relay.postgres.migrations import migration_steps
from relay.postgres.queries import Queries

_OLDEST_SERVER = 14
_POOL_WAIT = 5.0


def reach(report: Report, settings: Settings) -> Connection | None:
    """Returns a connection if transactions work on it."""
    try:
        conn = connect(settings.database)
    except (psycopg.OperationalError, Unavailable) as error:
        fix = Fix("shell", """psql "$RELAY_DATABASE_URL" -c 'SELECT pg_is_in_recovery()'""")
        report.add("error", "database", f"Cannot connect to a writable server: {describe(error)}", fix)
        return None
    report.ran("database", "pooler")
    [(pid, _, version, lax)] = conn.run(Queries("ops/doctor")["server"])
    if version < _OLDEST_SERVER:
        problem = f"This is PostgreSQL {version}. Upgrade it to {_OLDEST_SERVER} or later."
        report.add("error", "database", problem, AGAIN)
    for name in lax:
        problem = (
            f"{name} is off, so a crash can undo a commit. The guarantees cover the commits that are kept."
        )
        report.add(
            "note",
            "database",
            problem,
            Fix("sql", f"ALTER SYSTEM SET {name} = on;\nSELECT pg_reload_conf();"),
        )
    # A pooler makes up the process id that it gives its clients.
    if pid != conn.info.backend_pid and version >= _OLDEST_SERVER:
        _check_pooler(report, conn, settings)
    if conn.closed or report.has_error("database"):
        conn.close()
        return None
    return conn


def _check_pooler(report: Report, conn: Connection, settings: Settings) -> None:
    begin, opened = opening(settings.database.timeout), False
    try:
        with conn.atomic(begin):
            opened = True
            try:
                with connect(settings.database) as second:
                    second.deadline = min(_POOL_WAIT, settings.database.timeout / 2)
                    with second.atomic(begin):
                        pass
            except psycopg.OperationalError as error:
                problem = (
                    f"The pooler gave no second server connection ({describe(error)}). `relay migrate` needs "
                    "two at once, and a daemon one for each busy worker. For PgBouncer, in its console:"
                )
                report.add("error", "pooler", problem, Fix("sql", "SET default_pool_size = 20;"))
    except psycopg.Error as error:
        if opened:
            raise
        conn.close()
        problem = f"The pooler refuses transactions ({describe(error)}). For PgBouncer, in its console:"
        report.add("error", "pooler", problem, Fix("sql", "SET pool_mode = 'transaction';"))


def check_schema(report: Report, conn: Connection, settings: Settings) -> bool:
    """Returns whether the schema is readable and up to date."""
    try:
        behind = any(migration_steps(conn, settings.database))
    except psycopg.errors.InsufficientPrivilege:
        return False  # the rights check has the GRANTs
    report.ran("schema")
    if behind:
        report.add(
            "error", "schema", f"The schema {settings.database.schema_name!r} is not up to date.", MIGRATE
        )
    return not behind
