"""Finds, counts and cancels scheduled events for the operator's commands."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import datetime

from psycopg import sql

from relay.errors import RelayError
from relay.maintenance.scheduled import MOST_COUNTED, Mover, Overdue
from relay.ops.database import RelayDatabase
from relay.postgres import audit
from relay.postgres.connection import opening
from relay.postgres.queries import Queries, commas, compose, fragment


@dataclass
class ScheduledEvent:
    """One event that is not in its outbox yet. Its fields are keys of `relay scheduled list --json`."""

    id: int
    outbox: str
    schedule_key: str | None
    event_id: str | None  # None if the outbox numbers its events
    aggregate_type: str | None
    aggregate_id: str | None
    event_type: str | None
    topic: str | None
    due: datetime
    scheduled_at: datetime
    state: str  # scheduled, overdue, failing or refused
    attempts: int
    error: str | None


@dataclass
class ScheduleStatus:
    """One outbox's scheduled events. `waiting` includes the overdue ones, and `overdue` the failed ones."""

    outbox: str
    waiting: int
    next_due: datetime
    overdue: int
    overdue_age: float
    failed: int
    error: str | None


def read_schedules(db: RelayDatabase) -> list[ScheduleStatus]:
    """Outboxes without scheduled events are left out. Each count stops at a bound."""
    database = db.settings.database
    with db.conn.atomic(opening(database.timeout, index_plans=True)):
        query = Queries("ops/scheduled", schema=db.schema)["waiting"]
        waiting = db.conn.run(query, most=MOST_COUNTED).fetchall()
    late = Mover(db.conn, database.schema_name, timeout=database.timeout).overdue([row[0] for row in waiting])
    return [ScheduleStatus(name, count, due, *late.get(name, Overdue())) for name, count, due in waiting]


def find_scheduled(
    db: RelayDatabase,
    limit: int | None,
    columns: Mapping[str, Sequence[str | int]],
    *,
    outbox: str | None = None,
    overdue: bool = False,
) -> list[ScheduledEvent]:
    """The soonest events that have, in each of `columns` that is not empty, one of its values."""
    outboxes = db.outbox_names()
    if outbox is not None and outbox not in outboxes:
        raise RelayError(f"{db.name} has no outbox {outbox!r}.", fix=f"It has: {', '.join(outboxes)}.")
    conditions = [compose("due <= now()" if overdue else "true")] + [
        compose(
            "{column} IN ({values})", column=sql.Identifier(name), values=commas(map(sql.Literal, values))
        )
        for name, values in columns.items()
        if values
    ]
    queries = Queries(
        "ops/scheduled",
        schema=db.schema,
        columns=fragment("ops/scheduled", "columns"),
        condition=sql.SQL(" AND ").join(conditions),
    )
    with db.bounded() as conn:
        rows = conn.run(queries["find"], outboxes=[outbox] if outbox else outboxes, limit=limit)
        return [ScheduledEvent(*row) for row in rows]


def cancel(db: RelayDatabase, events: Sequence[ScheduledEvent], reason: str | None) -> list[ScheduledEvent]:
    """Moves events to the audit log. Returns those that had not been moved or replaced since they were found."""
    query, cancelled = Queries("ops/scheduled", schema=db.schema)["cancel"], []
    for event in events:
        # A transaction for each, so that this holds no row while it waits for an application's.
        with db.bounded() as conn:
            if content := conn.run(query, id=event.id, outbox=event.outbox).fetchone():
                detail = asdict(event) | dict(
                    zip(("headers", "payload", "payload_base64"), content, strict=True)
                )
                subject = event.event_id or event.schedule_key or str(event.id)
                audit.record(conn, db.settings.database, "cancel scheduled", subject, reason, detail)
                cancelled.append(event)
    return cancelled
