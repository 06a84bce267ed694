"""A database connection that opens on first use, and the sinks that the database knows."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from relay.config import Settings, SinkSettings
from relay.config.patterns import selects
from relay.inbox.consumer.patterns import PatternRow, is_new_topic, known_entries, read_patterns
from relay.inbox.consumer.retired import retired_sinks
from relay.inbox.setup import open_inbox
from relay.kafka.cluster import Cluster, Partition, TopicInfo
from relay.kafka.subscriptions import describe_matching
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
    """A sink that the settings name, or that has stored offsets or patterns in the database."""

    name: str
    group: str
    settings: SinkSettings  # the defaults, for a sink that only the offsets table knows
    offsets: dict[Partition, OffsetRow] = field(default_factory=dict)
    patterns: list[PatternRow] = field(default_factory=list)

    @property
    def topics(self) -> list[str]:
        """Names and patterns. `reads` and `describe_topics` say which topics they stand for."""
        return self.settings.topics or known_entries(self.patterns, [topic for topic, _ in self.offsets])

    def reads(self, topic: str | None) -> bool:
        return topic is not None and selects(self.topics, topic)

    def describe_topics(self, cluster: Cluster) -> dict[str, TopicInfo]:
        return describe_matching(cluster, self.topics, (topic for topic, _ in self.offsets))

    def start_in(self, topic: str, topic_id: str) -> str:
        """The sink's `start`, which does not hold for a topic that came after its pattern."""
        return "earliest" if is_new_topic(self.patterns, topic, topic_id) else self.settings.start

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
        """The sinks in the settings, and any other that has run in this database, without those that were retired."""
        sinks = configured_sinks(self.settings)
        for name, topic, partition, *stored in self.conn.run(self.queries["offsets"]):
            sink = sinks.setdefault(name, KnownSink(name, self.settings.group_of(name), SinkSettings()))
            sink.offsets[topic, partition] = OffsetRow(*stored)
        for name, rows in read_patterns(self.conn, self.settings).items():
            sink = sinks.setdefault(name, KnownSink(name, self.settings.group_of(name), SinkSettings()))
            sink.patterns = rows
            if not (sink.settings.topics or sink.settings.group):
                sink.group = rows[0].group
        retired = retired_sinks(self.conn, self.settings)
        return {name: sink for name, sink in sorted(sinks.items()) if name not in retired}

    @contextmanager
    def bounded(self, seconds: float | None = None) -> Iterator[Connection]:
        """A transaction with a statement timeout of `seconds`, or else of database.timeout."""
        with self.conn.atomic(opening(seconds or self.settings.database.timeout)):
            yield self.conn

    def close(self) -> None:
        vars(self).pop("inbox", None)
        if conn := vars(self).pop("conn", None):
            conn.close()
