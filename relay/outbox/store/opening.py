"""Chooses the store that the settings ask for, and opens it on a connection."""

from collections.abc import Callable
from typing import Protocol

from relay.config import Settings
from relay.outbox.store.base import Store
from relay.outbox.store.cursor import CursorStore
from relay.outbox.store.lanes import LaneStore
from relay.outbox.store.mapping import Mapping, map_outbox
from relay.outbox.store.settlement import SettlementHealth
from relay.postgres.connection import Connection
from relay.postgres.link import CheckedLink
from relay.postgres.migrations import require_migrated


def store_for(conn: Connection, settings: Settings, mapping: Mapping) -> Store:
    """An unchecked store, for a command that also works on an outbox which is not ready to be published."""
    kind = CursorStore if settings.outbox.after_publish == "leave" else LaneStore
    return kind(conn, settings, mapping)


def worker_count(settings: Settings) -> int:
    """Only one worker can have a cursor at a time, and it does its own reading ahead."""
    return 1 if settings.outbox.after_publish == "leave" else settings.outbox.workers


def open_store(conn: Connection, settings: Settings, previous: Store | None = None) -> Store:
    """Raises ConfigError unless the table can be read as the settings describe it.

    `previous` is the store that the same loop had on its last connection.
    """
    require_migrated(conn, settings.database)
    store = store_for(conn, settings, map_outbox(conn, settings))
    store.check(previous)
    return store


class StoreSource(Protocol):
    """Where a loop gets its store. After `close`, the next `open` checks the outbox again."""

    def open(self) -> Store: ...

    def close(self) -> None: ...


class StoreLink(CheckedLink[Store]):
    """A loop's store, opened again on each new connection. `opened` follows each time.

    A loop that publishes gives the `health` that it shares with the process's others.
    """

    def __init__(
        self,
        settings: Settings,
        opened: Callable[[Store], None] = lambda _store: None,
        health: SettlementHealth | None = None,
    ) -> None:
        super().__init__(settings.database, self._open_store)
        self._all_settings, self._on_open, self._health = settings, opened, health
        self._previous: Store | None = None

    def _open_store(self, conn: Connection) -> Store:
        store = open_store(conn, self._all_settings, self._previous)
        if self._health:
            store.start_publishing(self._health)
        self._on_open(store)
        if conn.is_direct():
            if self._health:
                conn.pipelined.keep_plans()
            else:
                conn.prepare_threshold = 2
        self._previous = store
        return store
