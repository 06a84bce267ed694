"""An outbox's published rows, which the publisher's own queries never look at."""

from collections.abc import Sequence
from contextlib import suppress
from uuid import UUID

from psycopg import sql

from relay.outbox.store.mapping import Mapping
from relay.outbox.store.table import Outbox
from relay.postgres.catalog import Column
from relay.postgres.queries import compose, fragment

_NO_TIME = sql.SQL("NULL::timestamptz")


def history_fragments(outbox: Outbox) -> dict[str, sql.Composable]:
    mapping, ids = outbox.mapping, outbox.mapping.columns["event_id"]
    typed = ids.type == "uuid" or ids.is_integer
    own = {
        "published": is_published(mapping),
        "published_at": published_at(mapping) or _NO_TIME,
        "event_id_column": sql.Identifier("o", ids.name) if typed else mapping.text("event_id"),
        "event_id_type": ids.type_sql if typed else sql.SQL("text"),
    }
    return outbox.fragments | own


def is_published(mapping: Mapping) -> sql.Composable:
    """Not pending is not enough: a status such as FAILED is neither."""
    tests: list[sql.Composable] = [
        compose(
            "{column} = {value}" if isinstance(value, sql.Literal) else "{column} IS NOT NULL",
            column=sql.Identifier("o", column.name),
            value=value,
        )
        for column, value in mapping.marker.published.items()
        if column in mapping.marker.pending
    ]
    if not tests:
        return sql.SQL("false")
    marked = sql.SQL(" AND ").join(tests)
    return compose(
        "coalesce({marked} AND ({pending}) IS NOT TRUE, false)", marked=marked, pending=mapping.pending
    )


def published_at(mapping: Mapping) -> sql.Composable | None:
    """The time that the mark stores, if it stores one."""
    for column, value in mapping.marker.published.items():
        if not isinstance(value, sql.Literal):
            return _as_time(column, mapping)
    return None


def _as_time(column: Column, mapping: Mapping) -> sql.Composable:
    value: sql.Composable = sql.Identifier("o", column.name)
    if column.is_integer:
        # An earlier publisher may have stored seconds or a flag here, which would read as 1970.
        time = fragment("outbox/mapping", "epoch_time", value=value)
        return compose("greatest({time}, {created_at})", time=time, created_at=mapping.created_at)
    if column.type == "date":
        value = compose("({value} + time '23:59:59')", value=value)
    kind = "zoned_time" if column.type == "timestamp with time zone" else "local_time"
    return fragment("outbox/mapping", kind, value=value, zone=sql.Literal(mapping.settings.time_zone))


def possible_ids(outbox: Outbox, ids: Sequence[str]) -> list[str]:
    """Those that the id column's type can hold. Comparing in that type lets its index serve."""
    column = outbox.mapping.columns["event_id"]
    possible = []
    for text in ids:
        with suppress(ValueError):
            if column.type == "uuid":
                possible.append(str(UUID(text)))
            elif column.is_integer:
                bits = {"smallint": 15, "integer": 31, "bigint": 63}[column.type]
                possible += [str(int(text))] if abs(int(text)) < 2**bits else []
            else:
                possible.append(text)
    return possible
