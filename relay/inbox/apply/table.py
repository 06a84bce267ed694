"""The inbox table: one dedup record for each event that a sink has applied."""

from collections.abc import Callable
from operator import attrgetter

from psycopg import sql
from pydantic_core import to_json

from relay.config import Settings
from relay.formats import load_format
from relay.inbox.apply.collisions import fingerprint
from relay.inbox.apply.overlap import Prepacker
from relay.inbox.consumer.records import Received
from relay.postgres.arrays import byteas, encoded_texts, integers, texts
from relay.postgres.catalog import Table
from relay.postgres.connection import Connection
from relay.postgres.migrations import schema_of
from relay.postgres.queries import Queries, compose


def sink_queries(settings: Settings, sink: str, table: Table | None = None) -> Queries:
    """One sink's named queries. Without `table`, only those on the relay's own tables can be used."""
    as_bytes = sink in settings.sinks and not load_format(settings.sinks[sink].format).is_json
    content, content_type, sent_type = ("raw", "bytea", "bytea") if as_bytes else ("payload", "jsonb", "text")
    return Queries(
        "inbox/inbox",
        schema=schema_of(settings.database),
        sink=sql.Literal(sink),
        content=sql.Identifier(content),
        content_type=compose(content_type),
        sent_type=compose(sent_type),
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

    def __init__(self, queries: Queries, *, stores: bool, as_bytes: bool) -> None:
        self._queries, self._stores = queries, stores
        self.on_send: Callable[[], None] = lambda: None
        self._pack = byteas if as_bytes else encoded_texts
        self.prepacker = Prepacker(self._columns)

    def _columns(self, events: list[Received]) -> dict[str, object]:
        values = positions(events)
        values["aggregate_types"] = texts([event.aggregate_type for event in events])
        if self._stores:
            values["contents"] = self._pack([event.raw for event in events])
            values["headers"] = encoded_texts([to_json(event.headers) for event in events])
        return values

    def insert(self, conn: Connection, events: list[Received]) -> list[Received]:
        """Records the events, whose ids must differ, and returns those that were new."""
        values = self.prepacker.take(events)
        self.on_send()
        new = conn.value(self._queries["store" if self._stores else "claim"], **values, count=len(events))
        if new is None:
            return events
        new_ids = set(new)
        return [event for event in events if event.id in new_ids]

    def remove(self, conn: Connection, events: list[Received]) -> None:
        conn.run(self._queries["unclaim"], ids=texts([event.id for event in events]))

    def seen(self, conn: Connection, events: list[Received]) -> set[str]:
        return {id for (id,) in conn.run(self._queries["seen"], ids=texts([event.id for event in events]))}
