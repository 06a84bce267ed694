"""Guesses the settings for a table from its columns' names, types and values."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import psycopg
from psycopg import sql

from relay.config import OutboxSettings
from relay.errors import ConfigError
from relay.ops.doctor.report import Fix, Report, setting
from relay.ops.doctor.sample import TableSample
from relay.outbox.store.column_types import PAYLOAD_COPY, adding_payload_copy
from relay.outbox.store.mapping import ORDER_COLUMN, Mapping
from relay.postgres.catalog import Column, Table
from relay.postgres.connection import Connection
from relay.postgres.queries import Queries, fragment

_DOCTOR = Queries("ops/doctor")
_DONE = "published|sent|processed|dispatched|delivered|relayed|completed?|done|success|succeeded|handled"
_TO_DO = "pending|new|created|ready|queued|scheduled|waiting|open|todo|(un|not)(published|sent|processed)"
# CAP's StatusName. It has no default, and most tables show only the second value.
_CAP_PENDING, _CAP_PUBLISHED = "Scheduled", "Succeeded"
_CAP_STATUSES = {_CAP_PENDING, _CAP_PUBLISHED, "Failed", "Delayed", "Queued"}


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
        "createdat (created|occurred|inserted|creation|create)(at|on|date|time)?(utc|ms)? timestamp added",
        _is_time,
    ),
    "topic": ("topic (kafka)?topic(name)? destination channel", lambda column: column.category in "SE"),
    "headers": (
        "headers (message|kafka)headers metadata",
        lambda column: column.is_json or column.category == "S",
    ),
}


@dataclass(frozen=True)
class Proposal:
    """The settings and SQL that would make a table an outbox, and what the user must still decide."""

    settings: Fix
    statements: Fix | None  # what the table must gain first
    open_points: list[str]


def propose(
    conn: Connection, table: Table, name: str, given: OutboxSettings, schema: sql.Identifier
) -> Proposal:
    """Guesses the settings for `table`. It keeps each column that `given` names and the table has."""
    columns = {
        ours: theirs
        for ours, theirs in given.columns
        if ours in given.columns.model_fields_set and (theirs in table.columns or not theirs)
    }
    sample = TableSample(conn, table)
    open_points = _choose_columns(table, sample, columns)
    order = _find_order(conn, table, columns.get("id"))
    columns["id"] = order or ORDER_COLUMN
    if "aggregate_id" not in columns:
        columns["aggregate_id"] = ""
        open_points.append("No column looks like a key, and events without one have no order.")
    if "event_id" not in columns:
        columns["event_id"] = columns["id"]
    if "payload" not in columns:
        content = (
            c.name
            for c in table.columns.values()
            if (c.is_json or c.type in ("bytea", "oid")) and not sample.objection("payload", c)
        )
        columns["payload"] = next((c for c in content if c not in columns.values()), "NAME_THE_COLUMN")
    payload = table.columns.get(columns["payload"])
    large_objects = payload if payload and sample.names_large_objects(payload) else None
    if large_objects:
        columns["payload"] = PAYLOAD_COPY

    outbox: dict[str, Any] = {"table": name}
    fields = set(re.findall(r"\{([^{}]*)\}", given.topic))
    own_topic = table.columns.get(columns.get("topic", ""))
    routed_by_row = own_topic and not sample.has_gaps(own_topic) and "topic" not in given.model_fields_set
    known = {*filter(columns.get, columns), *(table.columns.keys() - _NAMES.keys())}
    if not routed_by_row and not fields <= known:
        outbox["topic"] = "outbox.event"
        open_points.append("No column looks like an aggregate type: choose the topic.")
    elif "topic" in given.model_fields_set:
        outbox["topic"] = given.topic
    kind = table.columns.get(columns.get("aggregate_type", ""))
    is_routed_by_kind = "aggregate_type" in fields and not (routed_by_row or given.topic_map)
    if kind and is_routed_by_kind and (sample.has_gaps(kind) or not sample.names_topics(kind)):
        open_points.append(f"In some rows {kind.name!r} makes no topic's name, and those would be parked.")
    marker = _find_marker(conn, table, sample, columns)
    marks = given.after_publish == "mark"
    lacks_marker = marks and not (marker or columns.get("published_at"))
    if not marks:
        outbox["after_publish"] = given.after_publish
    # A column that has one of the default names but another purpose must be unmapped explicitly.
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
        statements.append(fragment("ops/doctor", "add_marker", table=table.identifier).as_string() + ";")
    copied = large_objects if PAYLOAD_COPY not in table.columns else None
    if copied:
        added[PAYLOAD_COPY] = Column(PAYLOAD_COPY, "bytea")
        open_points.append(f"{copied.name!r} holds numbers of large objects: the SQL copies their content.")
    try:
        proposed = OutboxSettings.model_validate({**outbox, **sections})
        mapping = Mapping(replace(table, columns=table.columns | added), proposed, schema)
        statements += [mapping.adding_order()] if order is None else []
        statements += [adding_payload_copy(table, copied, mapping.pending)] if copied else []
    except ConfigError as error:
        open_points.append(f"Still open: {error.explanation}")
    return Proposal(
        Fix("toml", "\n\n".join(text)), Fix("sql", "\n".join(statements)) if statements else None, open_points
    )


def check_mapped_values(report: Report, conn: Connection, mapping: Mapping) -> None:
    """Warns of a mapping that fits the columns' types but not their values."""
    table, payload, event_id = mapping.table, mapping.columns["payload"], mapping.columns["event_id"]
    sample = TableSample(conn, table)
    if sample.names_large_objects(payload):
        problem = (
            f"{payload.name!r} holds numbers of large objects, which are sent in place of their content."
        )
        if PAYLOAD_COPY in table.columns:
            fix = setting(("outbox", "columns"), {"payload": PAYLOAD_COPY})
        else:
            problem += f' Copy the content, set outbox.columns.payload = "{PAYLOAD_COPY}", and migrate.'
            fix = Fix("sql", adding_payload_copy(table, payload, mapping.pending))
        report.add("warning", "table", problem, fix)
    if sample.is_empty(event_id) and event_id != mapping.columns["id"]:
        problem = f"{event_id.name!r} is empty in every sampled row, and a row without an event id is parked."
        fix = setting(("outbox", "columns"), {"event_id": mapping.columns["id"].name})
        report.add("warning", "table", problem, fix)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _choose_columns(table: Table, sample: TableSample, columns: dict[str, str]) -> list[str]:
    """Adds to `columns` those that fit by name, type and values. Returns why any was rejected for its values."""
    objections = []
    for ours, (patterns, fits) in _NAMES.items():
        if ours in columns:
            if columns[ours] and (why := sample.objection(ours, table.columns[columns[ours]])):
                objections.append(f"The settings name {columns[ours]!r} as {ours}, but it {why}.")
            continue
        taken = {theirs for other, theirs in columns.items() if other != "id"}
        for column in dict.fromkeys(_matches(table, patterns, fits, taken)):
            if not (why := sample.objection(ours, column)):
                columns[ours] = column.name
                break
            objections.append(f"{column.name!r} is not proposed as {ours}: it {why}.")
    return objections


def _matches(
    table: Table, patterns: str, fits: Callable[[Column], bool], taken: set[str]
) -> Iterator[Column]:
    for pattern in patterns.split():
        for column in table.columns.values():
            if column.name not in taken and re.fullmatch(pattern, _plain(column.name)) and fits(column):
                yield column


def _find(table: Table, patterns: str, fits: Callable[[Column], bool], taken: set[str]) -> Column | None:
    return next(_matches(table, patterns, fits, taken), None)


def _find_order(conn: Connection, table: Table, given: str | None) -> str | None:
    """The order column: the given one, or else an integer column that a sequence fills.

    Names are not trusted, because a column called `sequence` often counts within one aggregate.
    """
    if given and table.columns[given].is_integer:
        return given
    query = Queries("outbox/mapping")["sequence"]
    integers = [column.name for column in table.columns.values() if column.is_integer]
    return next((name for name in integers if conn.value(query, oid=table.oid, column=name)), None)


def _find_marker(
    conn: Connection, table: Table, sample: TableSample, columns: dict[str, str]
) -> dict[str, dict[str, object]]:
    """Returns [outbox.pending] and [outbox.published] where they are needed, and names a plain marker in `columns`."""
    if "published_at" in columns:
        return {}

    def can_be_unset(column: Column) -> bool:
        return _is_time(column) and (column.nullable or column.is_integer)

    def is_flag(column: Column) -> bool:
        return column.type in ("boolean", "smallint", "integer") and sample.is_flag(column)

    time = _find(table, f"({_DONE})(at|on|date|time)?(utc|ms)?", can_be_unset, set(columns.values()))
    flag = _find(table, f"(is|was)?({_DONE}) status", is_flag, set())
    status = _find(table, r"(\w*status|state) statusname", lambda column: column.category in "SE", set())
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
            query = Queries("ops/doctor", table=table.identifier, column=status.identifier)["values_in_use"]
            values = [value for (value,) in conn.run(query)]
    if _plain(status.name) == "statusname" and not labels and set(values) <= _CAP_STATUSES:
        return _CAP_PENDING, _CAP_PUBLISHED
    default = re.match(r"'([^']+)'::", conn.value(_DOCTOR["default_of"], **where) or "")
    pending = default[1] if default else next((v for v in values if re.fullmatch(_TO_DO, _plain(v))), None)
    published = next((value for value in values if re.fullmatch(_DONE, _plain(value))), None)
    if not labels and (known := pending or published):
        pending = pending or ("pending" if known.islower() else "PENDING")
        published = published or ("sent" if known.islower() else "SENT")
    return (pending, published) if pending and published else None
