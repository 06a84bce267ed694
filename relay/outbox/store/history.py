"""An outbox's rows whether published or not, for trace, verify, replay, retention and doctor."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, NamedTuple
from uuid import UUID

import psycopg
from psycopg import sql

from relay.errors import ConfigError
from relay.outbox.store.base import Store
from relay.postgres.catalog import last_pages
from relay.postgres.connection import opening
from relay.postgres.queries import Queries, compose, fragment

Search = Literal["by_id", "by_aggregate", "pending"]


@dataclass(frozen=True)
class Selection:
    """Which rows a command is about. A row must meet every condition that is given."""

    ids: Sequence[str] = ()
    aggregate: str | None = None
    topics: Sequence[str] = ()
    since: datetime | None = None
    until: datetime | None = None


class TracedRow(NamedTuple):
    """A row with its state. `hold` has its hold's state, error and event id, and whether the row is that event."""

    order: int
    event_id: str | None
    event_type: str | None
    aggregate_id: str | None
    topic: str
    created_at: datetime | None
    state: str
    published_at: datetime | None
    hold: list[Any] | None


class PublishedRow(NamedTuple):
    """A published row that can be made pending again."""

    lane: int
    order: int
    ctid: str
    event_id: str | None
    topic: str
    aggregate_id: str | None
    event_type: str | None


class History:
    """Unlike the publisher's queries, these may read the whole table."""

    def __init__(self, store: Store) -> None:
        self._store, self._conn = store, store.conn
        columns = fragment("outbox/history", "traced_columns", **store.fragments)
        self._queries = Queries("outbox/history", **store.fragments, traced_columns=columns)

    def search(self, how: Search, term: str, limit: int) -> list[TracedRow]:
        """The newest rows with this event id or aggregate id, in the caller's transaction."""
        values = {"term": term, "ids": self._possible_ids([term]), "limit": limit}
        return [TracedRow(*row) for row in self._conn.run(self._queries[how], **values)]

    def discarded(self, term: str, limit: int) -> list[Any]:
        """The id, type, aggregate and topic of discarded events, with when and why, from the audit log."""
        return self._conn.run(self._queries["discarded"], term=term, limit=limit).fetchall()

    def written(self, selection: Selection) -> Iterator[list[Any]]:
        """Batches of published and pending rows from one snapshot, in the form that `relay verify` compares."""
        return self._listing("list_written", selection)

    def published(self, selection: Selection) -> Iterator[PublishedRow]:
        """From one snapshot, by lane and then in outbox order."""
        return (PublishedRow(*row) for rows in self._listing("list_published", selection) for row in rows)

    def make_pending(self, lane: int, batches: Iterable[list[PublishedRow]]) -> int:
        """Has a lane's rows sent again, in the caller's transaction. Returns how many had not changed meanwhile."""
        store, count = self._store, 0
        store.lock_lane(lane)
        overtaking: set[bytes] = set()
        for rows in batches:
            addresses = {"ctids": [row.ctid for row in rows], "ids": [row.order for row in rows]}
            [(changed, holds)] = self._conn.run(store.queries["make_pending"], **addresses)
            overtaking.update(holds or ())
            count += changed
        # A retry would send a hold's event first. Without the hold it is tried again in its turn.
        store.holds.release(sorted(overtaking))
        store.holds.announce_release([lane])
        return count

    def expiry(self) -> tuple[sql.Composable, sql.Composable]:
        """For retention, over the alias `o`: whether a row may be deleted once it is old, and when its age starts."""
        mapping, parts = self._store.mapping, self._store.fragments
        if "created_at" not in mapping.columns and not self._store.stores_publication_time:
            raise ConfigError(
                f"{mapping.table} has no time to count from.",
                setting="outbox.retention",
                fix="Set outbox.columns.created_at, or remove the retention.",
            )
        return parts["finished"], compose("coalesce({published_at}, {created_at})", **parts)

    def sample_topics(self, *, with_pending: bool) -> list[tuple[str, int]]:
        """Topics of the table's last pages and of its oldest pending rows, each with the largest payload seen."""
        conn, store = self._conn, self._store
        with suppress(psycopg.errors.InsufficientPrivilege):
            start = last_pages(conn, store.mapping.table)
            with conn.atomic(opening(store.settings.database.timeout, index_plans=True)):
                recent = conn.run(self._queries["recent_topics"], start=start).fetchall()
                return recent + (conn.run(store.queries["pending_topics"]).fetchall() if with_pending else [])
        return []

    def _listing(self, query: str, selection: Selection) -> Iterator[list[Any]]:
        values = {
            "ids": self._possible_ids(selection.ids) if selection.ids else None,
            "aggregate": selection.aggregate,
            "topics": list(selection.topics) or None,
            "since": selection.since,
            "until": selection.until,
        }
        parts = self._store.fragments | {name: sql.Literal(value) for name, value in values.items()}
        queries = Queries("outbox/history", **parts, selected=fragment("outbox/history", "selected", **parts))
        with self._conn.atomic(queries["begin_listing"]):
            self._conn.run(queries[query])
            while rows := self._conn.run(queries["next_batch"]).fetchall():
                yield rows

    def _possible_ids(self, ids: Sequence[str]) -> list[str]:
        """Those that the id column's type can hold. Comparing in that type lets its index serve."""
        column = self._store.mapping.columns["event_id"]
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
