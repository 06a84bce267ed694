"""A database connection that opens on first use, and the sinks that the database knows."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from relay.config import Settings, SinkSettings
from relay.inbox.setup import open_inbox
from relay.kafka.cluster import Partition
from relay.postgres.catalog import Table
from relay.postgres.connection import Connection, connect, opening
from relay.postgres.migrations import require_migrated, schema_of
from relay.postgres.queries import Queries


class OffsetRow(NamedTuple):
    """A sink's stored offset in one partition, as in the offsets table."""

    topic_id: str
    offset: int
    pruned_below: int
    gap: str | None


@dataclass
class KnownSink:
    """A sink that the settings name, or that has stored offsets in the database."""

    name: str
    group: str
    settings: SinkSettings  # the defaults, for a sink that only the offsets table knows
    offsets: dict[Partition, OffsetRow] = field(default_factory=dict)

    @property
    def topics(self) -> list[str]:
        return self.settings.topics or sorted({topic for topic, _ in self.offsets})

    def wants(self, event_type: str | None) -> bool:
        return not self.settings.event_types or event_type in self.settings.event_types


def configured_sinks(settings: Settings) -> dict[str, KnownSink]:
    return {name: KnownSink(name, settings.group_of(name), own) for name, own in settings.sinks.items()}


class LazyDatabase:
    """A database and its settings. It connects on first use, and again after `close`."""

    def __init__(self, settings: Settings, *, no_timeout: bool = False) -> None:
        self.settings, self._no_timeout = settings, no_timeout
        self.schema = schema_of(settings.database)
        self.queries = Queries("maintenance/database", schema=self.schema)

    @cached_property
    def conn(self) -> Connection:
        conn = connect(self.settings.database, no_timeout=self._no_timeout)
        try:
            require_migrated(conn, self.settings.database)
        except BaseException:
            conn.close()
            raise
        return conn

    @cached_property
    def inbox(self) -> Table:
        return open_inbox(self.conn, self.settings)

    def sinks(self) -> dict[str, KnownSink]:
        """The sinks in the settings, and any other that has stored an offset in this database."""
        sinks = configured_sinks(self.settings)
        for name, topic, partition, *stored in self.conn.run(self.queries["offsets"]):
            sink = sinks.setdefault(name, KnownSink(name, self.settings.group_of(name), SinkSettings()))
            sink.offsets[topic, partition] = OffsetRow(*stored)
        return dict(sorted(sinks.items()))

    @contextmanager
    def bounded(self, seconds: float | None = None) -> Iterator[Connection]:
        """A transaction with a statement timeout of `seconds`, or else of database.timeout."""
        with self.conn.atomic(opening(seconds or self.settings.database.timeout)):
            yield self.conn

    def close(self) -> None:
        vars(self).pop("inbox", None)
        if conn := vars(self).pop("conn", None):
            conn.close()
