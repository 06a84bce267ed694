"""What an outbox needs in order to have a cursor, and the pieces of SQL that the cursor's queries are made of."""

from psycopg import sql

from relay.errors import ConfigError
from relay.outbox.store.base import Fragments
from relay.outbox.store.mapping import LANES, Mapping, Sequence
from relay.postgres.connection import Connection
from relay.postgres.queries import Queries, compose, fragment

# The two lanes of an outbox with a cursor. The first guards the cursor, and the second the retries of its holds.
CURSOR_LANE, HOLDS_LANE = LANES, LANES + 1

_SETTING = 'outbox.after_publish = "leave"'
_IN_ORDER_OF_USE = """
    all_ids cursor is_current unpublished in_range went_back pending finished published is_discarded is_held
    ready_rows backlog_rows has_released_rows running writer_has_ended has_work"""


def cursor_fragments(shared: Fragments, mapping: Mapping, sequence: Sequence | None) -> Fragments:
    """A row's id is its whole address. The column is used as it is, so that its own index serves."""
    order = sql.Identifier("o", mapping.columns["id"].name)
    last_value = (
        "pg_sequence_last_value({sequence}::oid)" if sequence and sequence.readable else "NULL::bigint"
    )
    parts = shared | {
        "order": order,
        "address": compose("''::text"),
        "addresses": compose("text[]"),
        "is_at": compose("{order} = wanted.id", order=order),
        "is_wanted": compose("{order} = wanted.id", order=order),
        "lane": sql.Literal(HOLDS_LANE),
        "cursor_lane": sql.Literal(CURSOR_LANE),
        "table_oid": sql.Literal(mapping.table.oid),
        "published_at": compose("NULL::timestamptz"),
        "last_value": compose(last_value, **shared),
    }
    is_numbered = mapping.columns["event_id"].is_integer
    parts["checksum"] = (
        fragment("outbox/cursor", "checksum", **parts) if is_numbered else compose("NULL::text")
    )
    for name in _IN_ORDER_OF_USE.split():
        parts[name] = fragment("outbox/cursor", name, **parts)
    return parts | {"rows_of_lane": parts["backlog_rows"]}


def require_fit(conn: Connection, mapping: Mapping) -> None:
    """Raises ConfigError unless the order column gets its ids one at a time, in order, and has an index."""
    table, column, sequence = mapping.table, mapping.columns["id"], mapping.find_sequence(conn)
    name = column.identifier.as_string()
    if sequence is None:
        cause = f"column {name} of {table} does not get its values from a sequence, so a late row could be missed."
        raise ConfigError(
            cause, setting=_SETTING, fix='Name one that does as outbox.columns.id, or use "mark".'
        )
    if sequence.cache != 1 or sequence.increment != 1:
        raise ConfigError(
            f"{sequence.name} has CACHE {sequence.cache} and INCREMENT {sequence.increment}, so its ids are not used "
            "in order, and a late row could be missed.",
            setting=_SETTING,
            fix="If no writer takes blocks of ids, run this. Then let every writer reconnect:",
            sql=f"ALTER SEQUENCE {sequence.name} CACHE 1 INCREMENT 1;",
        )
    [(indexed, never_null)] = conn.run(Queries("outbox/cursor")["fitness"], oid=table.oid, column=column.name)
    if not indexed:
        how = "" if table.partitioned else "CONCURRENTLY "
        raise ConfigError(
            f"no index of {table} starts with {name}.",
            setting=_SETTING,
            fix="Create one:",
            sql=f"CREATE INDEX {how}ON {table} ({name});",
        )
    if not never_null:
        raise ConfigError(
            f"column {name} of {table} allows NULL, and a row without an id is never sent.",
            setting=_SETTING,
            fix="Number any such rows that are still to be sent, and then keep new ones out:",
            sql=f"ALTER TABLE {table} ADD CHECK ({name} IS NOT NULL) NOT VALID;",
        )
