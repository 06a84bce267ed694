"""Reads an outbox as its events would reach a handler, and fires its scheduled events."""

from dataclasses import fields
from datetime import datetime, timedelta
from typing import Any

from relay.config import Settings, SinkSettings
from relay.emitter import time_or_delay
from relay.errors import RelayError
from relay.event import Event
from relay.inbox.consumer.records import RecordReader
from relay.ops.tables import relay_tables
from relay.outbox.batch import Row
from relay.outbox.delivery.encoder import Encoder, fill_standard_headers
from relay.outbox.store.mapping import map_outbox
from relay.outbox.store.tables import find_outboxes
from relay.postgres.connection import Connection
from relay.postgres.locks import lock_seed
from relay.postgres.migrations import require_migrated, schema_of
from relay.postgres.queries import Queries, commas


class OutboxReader:
    """Passes rows through the publisher's encoder and the sink's reader, in the plain format."""

    def __init__(self, conn: Connection, settings: Settings) -> None:
        require_migrated(conn, settings.database)
        settings = of_one_outbox(conn, settings)
        mapping = map_outbox(conn, settings)
        self._conn, self.name = conn, mapping.name
        self._queries = Queries(
            "testing",
            table=mapping.table.identifier,
            order=mapping.order,
            fields=commas(mapping.fields.values()),
        )
        outbox = settings.outbox.model_copy(update={"format": "plain", "key_format": "plain"})
        self._encoder = Encoder(settings.model_copy(update={"outbox": outbox}), self.name, mapping.columns)
        self._reader = RecordReader(SinkSettings())
        self._position = -(2**63)

    def skip_to_the_end(self) -> None:
        self._position = self._conn.value(self._queries["last_event"])

    def read(self) -> list[Event]:
        """The events since the last call. Raises RelayError for a row that the publisher would park."""
        found = self._conn.run(self._queries["events"], after=self._position)
        rows = [Row(order, b"", False, *map(_as_bytes, values)) for order, *values in found]
        self._position = rows[-1].order if rows else self._position
        return [self._event_of(row) for row in rows]

    def _event_of(self, row: Row) -> Event:
        queues, refused = self._encoder.queue_up([row], {row.topic: 1})
        for _, stop in refused:
            raise RelayError(f"The publisher would park row {row.order} of {self.name}: {stop.error}.")
        [[record]] = queues.values()
        headers = [*(record.headers or fill_standard_headers(dict(self._encoder.fixed_headers), row)).items()]
        read = self._reader.read(row.topic.decode(), 0, row.order, 0, record.key, record.value, headers)
        return Event(*(getattr(read, field.name) for field in fields(Event) if field.init))


def of_one_outbox(conn: Connection, settings: Settings) -> Settings:
    """Of those that `outbox.tables` matches, the one that `emit` would write to."""
    if not settings.outbox.is_many:
        return settings
    visible = {(t.schema, t.name) for t in relay_tables(conn, settings.database) if t.is_on_search_path}
    found = [table for table in find_outboxes(conn, settings) if (table.schema, table.table) in visible]
    if len(found) != 1:
        raise RelayError(
            f"The search_path has {len(found)} of the outboxes {settings.outbox.label}.",
            fix='Set it to one tenant\'s schema, or pass settings={"outbox": {"table": "SCHEMA.TABLE"}}.',
        )
    return found[0].settings(settings)


def _as_bytes(value: Any) -> Any:
    if isinstance(value, list):
        return [_as_bytes(item) for item in value]
    if isinstance(value, str):
        return value.encode()
    return bytes(value) if isinstance(value, memoryview) else value


def fire(conn: Connection, settings: Settings, until: datetime | timedelta | None) -> list[Event]:
    outbox, move = OutboxReader(conn, settings), Queries("testing", schema=schema_of(settings.database))
    when = {"due": "infinity", "delay": None} if until is None else time_or_delay(until, "until")
    which = {"outbox": outbox.name, "lock_seed": lock_seed(outbox.name)}
    outbox.skip_to_the_end()
    while tried := conn.run(move["move_scheduled"], **which, **when).fetchall():
        for event_id, failure in tried:
            if failure:
                raise RelayError(f"{outbox.name} refused the scheduled event {event_id}: {failure}.")
    return outbox.read()
