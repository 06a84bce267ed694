"""Writes operators' actions to the audit table."""

import getpass
import os
import socket

from psycopg.types.json import Jsonb

from relay.config import DatabaseSettings
from relay.postgres.connection import Connection
from relay.postgres.jsonb import dump_json
from relay.postgres.migrations import schema_of
from relay.postgres.queries import Queries


def record(
    conn: Connection,
    settings: DatabaseSettings,
    action: str,
    subject: str,
    reason: str | None,
    detail: object,
) -> None:
    """Adds a row to the audit table. Call it in the transaction that does what it records."""
    conn.run(
        Queries("postgres/schema", schema=schema_of(settings))["audit"],
        actor=actor(),
        action=action,
        subject=subject,
        reason=reason,
        detail=Jsonb(detail, dump_json),
    )


def actor() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user often has no name
        user = str(os.getuid())
    return f"{user}@{socket.gethostname()}"
