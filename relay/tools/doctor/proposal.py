"""Guesses the settings for a table from its columns' names, types and values."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import psycopg

from relay.catalog import Column, Table
from relay.config import OutboxSettings
from relay.database import Connection
from relay.errors import ConfigError
from relay.outbox.mapping import ORDER_COLUMN, Mapping
from relay.queries import Queries, fragment
from relay.tools.doctor.report import Fix, setting

_DOCTOR = Queries("doctor")
_DONE = "published|sent|processed|dispatched|delivered|relayed|completed?|done|success|handled"
_TO_DO = "pending|new|created|ready|queued|waiting|open|todo|(un|not)(published|sent|processed)"


def _is_time(column: Column) -> bool:
    return column.type.startswith("timestamp") or column.type == "bigint"


def _is_any(_column: Column) -> bool:
    return True


# Patterns for names in lower case and without separators, best first.
_NAMES: dict[str, tuple[str, Callable[[Column], bool]]] = {
    "event_id": ("eventid messageid (event|message)?[ug]uid id", _is_any),
    "aggregate_type": ("aggregate(type|name) entity(type|name)", _is_any),
    "aggregate_id": (
        "aggregate(id|key) (partition|message|event|kafka|record)?key (entity|stream)id",
        _is_any,
    ),
    "event_type": ("event(type|name) message(type|name) type kind name", _is_any),
    "payload": ("payload (event|message)?(payload|data|body|value|content|json) message event", _is_any),
    "created_at": (
        "createdat (created|occurred|inserted|creation|create)(at|on|date|time)?(utc|ms)? timestamp",
        _is_time,
    ),
    "topic": ("topic (kafka)?topic(name)? destination channel", lambda column: column.category in "SE"),
    "headers": ("headers (message|kafka)headers", lambda column: column.is_json or column.category == "S"),
}


@dataclass(frozen=True)
class Proposal:
    settings: Fix
    statements: Fix | None  # what the table must gain first
    open_points: list[str]


def propose(conn: Connection, table: Table, name: str, given: OutboxSettings) -> Proposal:
    """Keeps each column that `given` names and the table has."""
    columns = {
        ours: theirs
        for ours, theirs in given.columns
        if ours in given.columns.model_fields_set and (theirs in table.columns or not theirs)
    }
    for ours, (patterns, fits) in _NAMES.items():
        taken = {theirs for other, theirs in columns.items() if other != "id"}
        if ours not in columns and (found := _find(table, patterns, fits, taken)):
            columns[ours] = found.name
    order = _find_order(conn, table, columns.get("id"))
    columns["id"] = order or ORDER_COLUMN
    open_points = []
    if "aggregate_id" not in columns:
        columns["aggregate_id"] = ""
        open_points.append("No column looks like a key, and events without one have no order.")
    if "event_id" not in columns:
        columns["event_id"] = columns["id"]
    if "payload" not in columns:
        content = (c.name for c in table.columns.values() if c.is_json or c.type == "bytea")
        columns["payload"] = next((c for c in content if c not in columns.values()), "NAME_THE_COLUMN")

    outbox: dict[str, Any] = {"table": name}
    fields = set(re.findall(r"\{([^{}]*)\}", given.topic))
    routed_by_row = "topic" in columns and "topic" not in given.model_fields_set
    if not routed_by_row and not fields <= {*columns, *table.columns}:
        outbox["topic"] = "outbox.event"
        open_points.append("No column looks like an aggregate type: choose the topic.")
    elif "topic" in given.model_fields_set:
        outbox["topic"] = given.topic
    marker = _find_marker(conn, table, columns)
    deletes = given.after_publish == "delete"
    lacks_marker = not (marker or columns.get("published_at") or deletes)
    if deletes:
        outbox["after_publish"] = "delete"
    # A column that has one of our names but not its meaning must be ruled out.
    for ours, _ in given.columns:
        if ours in table.columns and ours not in columns:
            columns[ours] = ""

    sections = {
        "columns": {ours: columns[ours] for ours, _ in given.columns if columns.get(ours, ours) != ours},
        **marker,
    }
    text = [setting(("outbox",), outbox).text]
    text += [setting(("outbox", section), values).text for section, values in sections.items() if values]
    added = {ORDER_COLUMN: Column(ORDER_COLUMN, "bigint")} if order is None else {}
    statements = []
    if lacks_marker:
        added["published_at"] = Column("published_at", "timestamp with time zone")
        statements.append(fragment("doctor", "add_marker", table=table.identifier).as_string() + ";")
    try:
        proposed = OutboxSettings.model_validate({**outbox, **sections})
        mapping = Mapping(replace(table, columns=table.columns | added), proposed)
        statements += [mapping.adding_order()] if order is None else []
    except ConfigError as error:
        open_points.append(f"Still open: {error}")
    return Proposal(
        Fix("toml", "\n\n".join(text)), Fix("sql", "\n".join(statements)) if statements else None, open_points
    )


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _find(table: Table, patterns: str, fits: Callable[[Column], bool], taken: set[str]) -> Column | None:
    for pattern in patterns.split():
        for column in table.columns.values():
            if column.name not in taken and re.fullmatch(pattern, _plain(column.name)) and fits(column):
                return column
    return None


def _find_order(conn: Connection, table: Table, given: str | None) -> str | None:
    """Only a sequence is taken on trust: a column called `sequence` often counts within one aggregate."""
    if given and table.columns[given].is_integer:
        return given
    query = Queries("outbox_mapping")["sequence"]
    integers = [column.name for column in table.columns.values() if column.is_integer]
    return next((name for name in integers if conn.value(query, oid=table.oid, column=name)), None)


def _find_marker(conn: Connection, table: Table, columns: dict[str, str]) -> dict[str, dict[str, object]]:
    """Returns [outbox.pending] and [outbox.published] where they are needed, and names a plain marker in `columns`."""
    if "published_at" in columns:
        return {}
    time = _find(table, f"({_DONE})(at|on|date|time)?(utc|ms)?", _is_time, set(columns.values()))
    flag = _find(
        table, f"(is|was)?({_DONE}) status", lambda c: c.type in ("boolean", "smallint", "integer"), set()
    )
    status = _find(table, r"(\w*status|state)", lambda column: column.category in "SE", set())
    also: dict[str, object] = {time.name: "now"} if time else {}
    if status and (values := _status_values(conn, table, status)):
        return {"pending": {status.name: values[0]}, "published": {status.name: values[1], **also}}
    if marker := flag or time:
        columns["published_at"] = marker.name
    return {"published": also} if flag and also else {}


def _status_values(conn: Connection, table: Table, status: Column) -> tuple[str, str] | None:
    """The pending and the published value."""
    where = {"oid": table.oid, "column": status.name}
    values = labels = [label for (label,) in conn.run(_DOCTOR["labels"], **where)]
    if not labels:
        with suppress(psycopg.errors.InsufficientPrivilege):
            query = Queries("doctor", table=table.identifier, column=status.identifier)["values_in_use"]
            values = [value for (value,) in conn.run(query)]
    default = re.match(r"'([^']+)'::", conn.value(_DOCTOR["default_of"], **where) or "")
    pending = default[1] if default else next((v for v in values if re.fullmatch(_TO_DO, _plain(v))), None)
    published = next((value for value in values if re.fullmatch(_DONE, _plain(value))), None)
    if not labels and (known := pending or published):
        pending = pending or ("pending" if known.islower() else "PENDING")
        published = published or ("sent" if known.islower() else "SENT")
    return (pending, published) if pending and published else None
