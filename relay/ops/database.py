"""A database that a command inspects. It may have an outbox, sinks, or both."""

import shlex
from collections.abc import Iterable, Sequence
from functools import cached_property

from relay.config import Settings
from relay.errors import ConfigError
from relay.maintenance.database import LazyDatabase
from relay.outbox.store import Store, open_store
from relay.outbox.store.activity import require_unlocked
from relay.outbox.store.tables import OutboxTable, find_outboxes, words_for
from relay.postgres.catalog import find_table
from relay.postgres.credentials import connection_parameters
from relay.postgres.queries import Queries

_LOCK_PATIENCE = 2.0


class UndescribedOutbox(ConfigError):
    """The database has an outbox that the settings do not describe and the defaults do not fit.

    A command can still read the database's sinks.
    """


class RelayDatabase(LazyDatabase):
    """A database with its outbox and pins, and the commands that an operator would run against it.

    `prefix` is how such a command begins, for example `relay --config FILE`.
    """

    def __init__(
        self, settings: Settings, prefix: Sequence[str] = ("relay",), *, no_timeout: bool = False
    ) -> None:
        super().__init__(settings, no_timeout=no_timeout)
        self._prefix, self._queries = prefix, Queries("ops/database", schema=self.schema)

    @cached_property
    def name(self) -> str:
        return str(connection_parameters(self.settings.database).get("dbname") or "the database")

    @cached_property
    def outbox(self) -> Store | None:
        """The outbox that the settings describe, if any. Raises ConfigError if they name a missing table."""
        own = self.settings.outbox
        if not own.enabled:
            return None
        if self.settings.chosen_outbox and not own.tables:
            find_outboxes(self.conn, self.settings)  # raises if that is another one
        if own.model_fields_set:
            return open_store(self.conn, self.settings)
        table = find_table(self.conn, own.table, "outbox.table")
        if table is None or f"{table.schema}.{table.name}" not in self.outbox_names():
            return None
        try:
            return open_store(self.conn, self.settings)
        except ConfigError as error:
            raise UndescribedOutbox(
                str(error), fix="Or use its publisher's settings, or set outbox.enabled = false."
            ) from None

    @cached_property
    def tenants(self) -> list["TenantDatabase"]:
        """The same database once for each table of `outbox.tables`, or for the one of --outbox."""
        if not (self.settings.outbox.enabled and self.settings.outbox.is_many):
            return []
        return [TenantDatabase(self, table) for table in find_outboxes(self.conn, self.settings)]

    def chosen_tenant(self) -> str | None:
        """The full name of the one of `outbox.tables` that --outbox names."""
        return self.tenants[0].table.name if self.settings.chosen_outbox and self.tenants else None

    def unchosen(self) -> "RelayDatabase":
        """The same database and connection, without the choice of --outbox."""
        whole = RelayDatabase(self.settings.choosing(None), self._prefix)
        whole.conn = self.conn
        return whole

    def refresh_tenants(self) -> None:
        vars(self).pop("tenants", None)

    def outbox_names(self) -> list[str]:
        return [name for (name,) in self.conn.run(self._queries["outboxes"])]

    def pins(self) -> list[tuple[str, str, int, bool]]:
        """Topic, its id, the pinned count, and whether it is paused."""
        return self.conn.run(self._queries["pins"]).fetchall()

    def command(self, *words: str) -> str:
        return shlex.join([*self._prefix, *words])

    def command_on(self, outbox: str, words: Iterable[str]) -> str:
        return self.command(*words_for(self.settings, outbox, words))

    def with_prefix(self, command: str) -> str:
        """Rewrites a command that starts with "relay" so that it runs against this database."""
        return self.command() + command.removeprefix("relay")

    def close(self) -> None:
        vars(self).pop("outbox", None)
        self.refresh_tenants()
        super().close()


class TenantDatabase(RelayDatabase):
    """A database as one of `outbox.tables` has it. It uses the whole database's connection."""

    def __init__(self, whole: RelayDatabase, table: OutboxTable) -> None:
        super().__init__(table.settings(whole.settings), whole._prefix)
        self.table, self.conn, self.name = table, whole.conn, whole.name

    @cached_property
    def outbox(self) -> Store:
        require_unlocked(self.conn, self.settings, self.table, _LOCK_PATIENCE)
        return open_store(self.conn, self.settings)
