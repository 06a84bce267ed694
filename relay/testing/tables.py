"""Empties the tables that a test fills."""

from relay.config import DatabaseSettings
from relay.ops.tables import relay_tables
from relay.postgres.connection import Connection
from relay.postgres.migrations import require_migrated
from relay.postgres.queries import Queries

# The others hold what `relay migrate` set up, or positions in Kafka, which still has its records.
_FILLED_BY_TESTS = {
    *("audit", "held_rows", "idempotency_keys", "outbox_holds", "saga_instance", "scheduled_events"),
    *("sink_calls", "sink_events", "sink_holds", "sink_sequences"),
}


def empty_tables(conn: Connection, settings: DatabaseSettings) -> None:
    """With DELETE, which waits for no reader. Sequences go on, since a publisher relies on that."""
    require_migrated(conn, settings)
    for table in relay_tables(conn, settings):
        if table.kind != "own" or table.name in _FILLED_BY_TESTS:
            conn.run(Queries("testing", table=table.identifier)["delete_rows"])
