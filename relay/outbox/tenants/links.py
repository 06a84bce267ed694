"""Connections that serve many outboxes."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock
from weakref import WeakKeyDictionary

from relay.config import Settings
from relay.outbox.store import Store
from relay.outbox.tenants.tenant import Tenant
from relay.postgres.connection import Connection
from relay.postgres.link import CheckedLink
from relay.postgres.migrations import require_migrated

# Enough for about twenty busy outboxes. The others' statements are planned again at each turn.
_MOST_PLANS = 128


class TenantsLink:
    """One thread's connection, and each outbox's store on it."""

    def __init__(self, settings: Settings) -> None:
        self._database, self._link = settings.database, CheckedLink(settings.database, self._prepare)
        self._stores: WeakKeyDictionary[Tenant, Store] = WeakKeyDictionary()

    def connect(self) -> Connection:
        """Comes before each turn, outside any transaction."""
        conn = self._link.open()
        conn.pipelined.limit_plans(_MOST_PLANS)
        return conn

    def store(self, tenant: Tenant) -> Store:
        """For a tenant that has been checked."""
        conn, model, store = self._link.open(), tenant.checked, self._stores.get(tenant)
        assert model
        if not (store and store.conn is conn and store.mapping is model.mapping):
            store = self._stores[tenant] = model.on(conn, store)
            store.health = tenant.health
        return store

    def close(self) -> None:
        self._link.close()

    def _prepare(self, conn: Connection) -> Connection:
        require_migrated(conn, self._database)
        if conn.is_direct():
            conn.pipelined.keep_plans()
        return conn


class TenantStore:
    """The `StoreSource` of a loop that was written for one outbox. The connection is not that loop's to close."""

    def __init__(self, link: TenantsLink, tenant: Tenant) -> None:
        self._link, self._tenant = link, tenant

    def open(self) -> Store:
        return self._link.store(self._tenant)

    def close(self) -> None:
        pass


class CommonLink:
    """One connection for all threads' brief statements."""

    def __init__(self, settings: Settings) -> None:
        self._link, self._lock = TenantsLink(settings), Lock()

    @contextmanager
    def borrow(self) -> Iterator[Connection]:
        with self._lock:
            try:
                yield self._link.connect()
            except BaseException:
                self._link.close()
                raise

    def close(self) -> None:
        with self._lock:
            self._link.close()
