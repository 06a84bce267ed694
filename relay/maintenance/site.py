"""One database with its settings, and what it turns out to have: an outbox, sinks, or both."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import psycopg

from relay.config import Settings, SinkSettings
from relay.errors import ConfigError, Unavailable
from relay.errors.text import describe
from relay.inbox.setup import open_inbox
from relay.kafka.cluster import Partition
from relay.outbox.store import Store, open_store
from relay.postgres.catalog import Table, find_table
from relay.postgres.connection import Connection, connect, opening
from relay.postgres.credentials import connection_parameters
from relay.postgres.migrations import require_migrated, schema_of
from relay.postgres.queries import Queries


class OutOfReach(ConfigError):
    """An outbox that the settings say nothing of, and that the defaults do not fit. Sinks can still be read."""


class Stored(NamedTuple):
    topic_id: str
    offset: int
    pruned_below: int
    gap: str | None


@dataclass
class KnownSink:
    name: str
    group: str
    settings: SinkSettings  # the defaults, for a sink that only the offsets table knows
    offsets: dict[Partition, Stored] = field(default_factory=dict)

    @property
    def topics(self) -> list[str]:
        return self.settings.topics or sorted({topic for topic, _ in self.offsets})

    def wants(self, event_type: str | None) -> bool:
        return not self.settings.event_types or event_type in self.settings.event_types


def configured_sinks(settings: Settings) -> dict[str, KnownSink]:
    return {name: KnownSink(name, settings.group_of(name), own) for name, own in settings.sinks.items()}


class Site:
    """Connects when first needed. `prefix` is how a command for this database begins."""

    def __init__(
        self, settings: Settings, prefix: Sequence[str] = ("relay",), *, patient: bool = False
    ) -> None:
        self.settings, self._prefix, self._patient = settings, prefix, patient
        self.schema = schema_of(settings.database)
        self.queries = Queries("maintenance/site", schema=self.schema)

    @cached_property
    def name(self) -> str:
        return str(connection_parameters(self.settings.database).get("dbname") or "the database")

    @cached_property
    def conn(self) -> Connection:
        conn = connect(self.settings.database, patient=self._patient)
        try:
            require_migrated(conn, self.settings.database)
        except BaseException:
            conn.close()
            raise
        return conn

    @cached_property
    def outbox(self) -> Store | None:
        """None unless the settings describe one. A table that they name must be there."""
        own = self.settings.outbox
        if not own.enabled:
            return None
        if own.model_fields_set:
            return open_store(self.conn, self.settings)
        table = find_table(self.conn, own.table, "outbox.table")
        if table is None or f"{table.schema}.{table.name}" not in self.outbox_names():
            return None
        try:
            return open_store(self.conn, self.settings)
        except ConfigError as error:
            raise OutOfReach(
                str(error), fix="Or use its publisher's settings, or set outbox.enabled = false."
            ) from None

    @cached_property
    def inbox(self) -> Table:
        return open_inbox(self.conn, self.settings)

    def outbox_names(self) -> list[str]:
        return [name for (name,) in self.conn.run(self.queries["outboxes"])]

    def sinks(self) -> dict[str, KnownSink]:
        """Those in the settings, and any other that has stored an offset here."""
        sinks = configured_sinks(self.settings)
        for name, topic, partition, *stored in self.conn.run(self.queries["offsets"]):
            sink = sinks.setdefault(name, KnownSink(name, self.settings.group_of(name), SinkSettings()))
            sink.offsets[topic, partition] = Stored(*stored)
        return dict(sorted(sinks.items()))

    def pins(self) -> list[tuple[str, str, int, bool]]:
        """Topic, its id, the pinned count, and whether it is paused."""
        return self.conn.run(self.queries["pins"]).fetchall()

    def command(self, *words: str) -> str:
        return shlex.join([*self._prefix, *words])

    def adopt_command(self, command: str) -> str:
        """`command` starts with "relay"."""
        return self.command() + command.removeprefix("relay")

    @contextmanager
    def bounded(self, seconds: float | None = None) -> Iterator[Connection]:
        """A transaction whose statements the server ends in time."""
        with self.conn.atomic(opening(seconds or self.settings.database.timeout)):
            yield self.conn

    def close(self) -> None:
        for name in ("outbox", "inbox"):
            vars(self).pop(name, None)
        if conn := vars(self).pop("conn", None):
            conn.close()


@dataclass(frozen=True)
class Unreached:
    server: str
    error: str


@contextmanager
def reaching(server: str, unreached: list[Unreached]) -> Iterator[None]:
    """Notes a server that fails, so that the caller can go on without it."""
    try:
        yield
    except (psycopg.OperationalError, psycopg.errors.InsufficientPrivilege, Unavailable, OutOfReach) as error:
        if all(known.server != server for known in unreached):
            unreached.append(Unreached(server, describe(error)))
