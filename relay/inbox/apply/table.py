"""The inbox table: one dedup record for each event that a sink has applied."""

import time
from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from typing import Any

import psycopg
from psycopg import sql
from pydantic_core import to_json

from relay.config import Settings, SinkSettings
from relay.formats import Format, load_format
from relay.inbox.apply.collisions import fingerprint
from relay.inbox.apply.overlap import Prepacker
from relay.inbox.consumer.records import Received
from relay.postgres.arrays import byteas, encoded_texts, integers, texts
from relay.postgres.catalog import Table
from relay.postgres.connection import Connection
from relay.postgres.migrations import schema_of
from relay.postgres.queries import Queries, commas, compose, fragment

# ON CONFLICT makes an insert a third slower. So a batch of this size is first tried without it, unless a recent one
# had a repeat.
_WORTH_A_PLAIN_INSERT = 500
_REPEATS_EXPECTED_FOR = 60.0


def sink_queries(settings: Settings, sink: str, table: Table | None = None) -> Queries:
    """One sink's named queries. Without `table`, only those on the relay's own tables can be used."""
    wire_format = load_format((settings.sinks.get(sink) or SinkSettings()).format)
    contents = {"payload": "payload::jsonb"} if wire_format.is_json else {}
    contents |= {"raw": "raw"} if wire_format.has_types or not wire_format.is_json else {}
    return Queries(
        "inbox/inbox",
        schema=schema_of(settings.database),
        sink=sql.Literal(sink),
        content_columns=commas(map(sql.Identifier, contents)),
        contents=commas(map(compose, contents.values())),
        on_conflict=fragment("inbox/inbox", "skip_repeats"),
        **({"table": table.identifier} if table else {}),
    )


def positions(events: list[Received]) -> dict[str, object]:
    """The events' ids, types, places in Kafka and fingerprints, as array parameters."""
    return {
        "ids": texts([event.id for event in events]),
        "aggregate_ids": texts([event.aggregate_id for event in events]),
        "types": texts([event.type for event in events]),
        "topics": texts([event.topic for event in events]),
        "partitions": integers(map(attrgetter("partition"), events)),
        "offsets": integers(map(attrgetter("offset"), events)),
        "fingerprints": integers(map(fingerprint, events)),
    }


class Inbox:
    """Writes and looks up dedup records. For a sink without a handler, they also store the payload and headers."""

    def __init__(self, queries: Queries, wire_format: Format, *, stores: bool) -> None:
        self._queries, self._format, self._stores = queries, wire_format, stores
        self._insert, self._plain_insert = "store" if stores else "claim", queries.without("on_conflict")
        self._repeats_expected_until = 0.0
        self.on_send: Callable[[], None] = lambda: None
        self.prepacker = Prepacker(self._columns)

    def _columns(self, events: list[Received]) -> dict[str, object]:
        values = positions(events)
        values["aggregate_types"] = texts([event.aggregate_type for event in events])
        if self._stores:
            is_json = self._format.is_json
            values["payloads"] = encoded_texts(
                [event.as_json or event.raw for event in events] if is_json else []
            )
            values["raws"] = byteas(self._bytes_of(events))
            values["headers"] = encoded_texts([to_json(event.headers) for event in events])
        return values

    def _bytes_of(self, events: list[Received]) -> list[bytes | None]:
        """For the `raw` column. An empty list stands for a NULL in every row."""
        if not self._format.is_json:
            return [event.raw for event in events]
        return (
            [e.typed if isinstance(e.typed, bytes) else None for e in events]
            if self._format.has_types
            else []
        )

    def insert(self, conn: Connection, events: list[Received]) -> list[Received]:
        """Records the events, whose ids must differ, and returns those that were new."""
        values = self.prepacker.take(events)
        new = self._new_ids(conn, values | {"count": len(events)}, len(events) >= _WORTH_A_PLAIN_INSERT)
        if new is None:
            return events
        new_ids = set(new)
        return [event for event in events if event.id in new_ids]

    def _new_ids(self, conn: Connection, values: dict[str, object], is_large: bool) -> Any:
        """Inserts the events. Returns the ids that were new, or None if all were."""
        if is_large and time.monotonic() >= self._repeats_expected_until:
            with suppress(psycopg.errors.UniqueViolation), conn.transaction():
                self.on_send()
                return conn.value(self._plain_insert[self._insert], **values)
        self.on_send()
        new = conn.value(self._queries[self._insert], **values)
        if new is not None:
            self._repeats_expected_until = time.monotonic() + _REPEATS_EXPECTED_FOR
        return new

    def remove(self, conn: Connection, events: list[Received]) -> None:
        conn.run(self._queries["unclaim"], ids=texts([event.id for event in events]))

    def seen(self, conn: Connection, events: list[Received]) -> set[str]:
        return {id for (id,) in conn.run(self._queries["seen"], ids=texts([event.id for event in events]))}
