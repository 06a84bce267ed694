"""Refuses a mapped column whose type does not suit its purpose."""

import zlib

from psycopg import sql

from relay.config import OutboxSettings
from relay.errors import ConfigError
from relay.postgres.catalog import Column, Table
from relay.postgres.queries import fragment

PAYLOAD_COPY = "relay_payload"

_NUMBER_NOT_CONTENT = "it holds the number of a large object, not its content"


def is_large_object(column: Column) -> bool:
    """Whether the column is of type oid, or of a domain over it such as the `lo` extension's."""
    return column.type in ("oid", "oid[]")


def check_types(table: Table, settings: OutboxSettings, columns: dict[str, Column]) -> None:
    """Checks every column but the payload and the topic's fields. An oid is allowed as an event id or a key."""
    for ours in ("aggregate_type", "event_type", "topic", "headers"):
        if ours in columns and is_large_object(columns[ours]):
            raise _refusal(f"outbox.columns.{ours}", columns[ours], _NUMBER_NOT_CONTENT)
    for name in settings.header_columns.values():
        if is_large_object(column := table.column(name, "outbox.header_columns")):
            raise _refusal("outbox.header_columns", column, _NUMBER_NOT_CONTENT)
    event_id = columns["event_id"]
    if event_id.category in "BE" or event_id.type == "date":
        why = "its values repeat, and a sink would drop those events"
        raise _refusal("outbox.columns.event_id", event_id, why, "Name a unique column.")
    # Only columns that the settings name are refused. One found by its default name may be unused.
    named = {ours: column for ours, column in columns.items() if ours in settings.columns.model_fields_set}
    if (headers := named.get("headers")) and headers.category != "S" and not _may_be_json(headers):
        fix = "Name a JSON column, or list single columns in outbox.header_columns."
        raise _refusal("outbox.columns.headers", headers, "it cannot hold a JSON object", fix)
    if topic := named.get("topic"):
        check_topic_part(topic, "outbox.columns.topic", as_it_is=True)


def check_topic_part(column: Column, setting: str, *, as_it_is: bool) -> None:
    """Checks a column that goes into a topic's name. `as_it_is` says that no map or override can replace its text."""
    if is_large_object(column):
        raise _refusal(setting, column, _NUMBER_NOT_CONTENT)
    if as_it_is and (column.category in "ACGR" or column.type == "bytea" or column.type.startswith("time")):
        raise _refusal(setting, column, "its text is never legal in a topic's name")


def check_payload(table: Table, payload: Column, pending: sql.Composable) -> None:
    """Refuses a payload that is a large object. Only its owner may read one, and a missing one would fail a batch."""
    if not is_large_object(payload):
        return
    setting, use_copy = "outbox.columns.payload", f'outbox.columns.payload = "{PAYLOAD_COPY}"'
    if PAYLOAD_COPY in table.columns:
        raise _refusal(setting, payload, _NUMBER_NOT_CONTENT, f"Set {use_copy}.")
    if payload.type != "oid":
        raise _refusal(setting, payload, _NUMBER_NOT_CONTENT)
    fix = (
        "`relay doctor` proposes a copy that a trigger fills. Run this as the owner of the table and its "
        f"objects, and set {use_copy}:"
    )
    raise _refusal(setting, payload, _NUMBER_NOT_CONTENT, fix, adding_payload_copy(table, payload, pending))


def adding_payload_copy(table: Table, payload: Column, pending: sql.Composable) -> str:
    """The SQL that keeps each large object's content in a bytea column. `pending` is over the alias `o`."""
    body = fragment("outbox/large_objects", "trigger_body", column=payload.identifier).as_string()
    script = fragment(
        "outbox/large_objects",
        "add_copy",
        table=table.identifier,
        column=payload.identifier,
        function=sql.Identifier(table.schema, f"{PAYLOAD_COPY}_{zlib.crc32(table.name.encode()):08x}"),
        body=sql.Literal(body),
        pending=pending,
    )
    return f"{script.as_string()};"


def _may_be_json(column: Column) -> bool:
    return column.is_json or column.type == "bytea"


def _refusal(
    setting: str, column: Column, why: str, fix: str = "Name a text column.", statements: str | None = None
) -> ConfigError:
    return ConfigError(
        f"{column.name!r} is of type {column.type}: {why}.", setting=setting, fix=fix, sql=statements
    )
