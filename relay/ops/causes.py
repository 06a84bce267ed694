"""Counts the parked and waiting events by cause, for `relay parked list` and `relay status`."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from psycopg import sql

from relay.errors.causes import cause_of
from relay.postgres.connection import Connection
from relay.postgres.queries import Queries


class Failure(NamedTuple):
    """The event that blocks one hold."""

    source: str  # "outbox TABLE" or "sink NAME"
    waits: bool
    error: str
    aggregate_id: str | None
    event_id: str | None
    since: datetime
    failed_at: datetime | None


@dataclass
class Cause:
    """The events that fail for one reason. Its fields are keys of `relay status --json`."""

    cause: str
    first: datetime
    last: datetime
    error: str  # this and the ids are the example's, which is the oldest
    aggregate_id: str | None
    event_id: str | None
    count: int = 0
    waiting: int = 0  # of the count; the others are parked
    sources: dict[str, int] = field(default_factory=dict)


def count_causes(failures: Iterable[Failure]) -> list[Cause]:
    """The causes, most frequent first. The failures may be those of any number of outboxes and sinks."""
    causes: dict[str, Cause] = {}
    for source, waits, error, aggregate_id, event_id, since, failed_at in failures:
        text = cause_of(error, aggregate_id, event_id)
        if (cause := causes.get(text)) is None:
            cause = causes[text] = Cause(text, since, since, error, aggregate_id, event_id)
        elif (since, event_id or "") < (cause.first, cause.event_id or ""):
            cause.first, cause.error, cause.aggregate_id, cause.event_id = (
                since,
                error,
                aggregate_id,
                event_id,
            )
        cause.last = max(cause.last, failed_at or since)
        cause.count += 1
        cause.waiting += waits
        cause.sources[source] = cause.sources.get(source, 0) + 1
    return sorted(causes.values(), key=lambda cause: (-cause.count, cause.first, cause.cause))


def read_failures(conn: Connection, schema: sql.Composable) -> list[Failure]:
    """Those of every outbox and sink of the database. It reads no held event, and needs no outbox's settings."""
    return list(map(Failure._make, conn.run(Queries("ops/parked", schema=schema)["failures"]).fetchall()))
