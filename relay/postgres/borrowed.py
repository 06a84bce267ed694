"""Runs the relay's SQL on the application's own connection or session, in the application's transaction.

No library but psycopg is imported: an object can belong only to one that the application has loaded. Values cross as
text or bytes and are cast by the server, so a driver's own JSON codec plays no part. Errors stay the library's own.
"""

import re
import sys
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    asynccontextmanager,
    contextmanager,
    suppress,
)
from importlib import import_module
from itertools import count
from typing import Any, cast
from uuid import UUID

import psycopg
from psycopg.adapt import PyFormat, Transformer
from psycopg.conninfo import make_conninfo
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row

from relay.postgres.queries import Queries

Values = Mapping[str, object]
Rows = list[tuple[Any, ...]]

_SQL = Queries("postgres/borrowed")
_PLACEHOLDER = re.compile(r"%%|%\((\w+)\)s")


class Borrowed(ABC):
    """The application's synchronous connection or session."""

    def __init__(self, conn: Any) -> None:
        self._conn = conn

    @abstractmethod
    def fetch(self, query: bytes, values: Values | None = None) -> Rows:
        """Runs one statement from `Queries`. Without `values` it is sent as it is, percent signs included."""

    @abstractmethod
    def transaction(self) -> AbstractContextManager[object]:
        """A savepoint in the application's transaction, or a transaction of its own in autocommit."""

    @property
    def driver_connection(self) -> Any:
        return self._conn

    def conninfo(self) -> str:
        """What opens another connection to the same database. It has the password."""
        info = self.driver_connection.info
        return make_conninfo(**info.dsn_parameters, password=info.password or None)


class AsyncBorrowed(ABC):
    """`Borrowed`, for an asynchronous connection or session."""

    def __init__(self, conn: Any) -> None:
        self._conn = conn

    @abstractmethod
    async def fetch(self, query: bytes, values: Values) -> Rows: ...

    @abstractmethod
    def transaction(self) -> AbstractAsyncContextManager[object]: ...


class _Psycopg(Borrowed):
    """A psycopg 3 connection, whatever its row and cursor factories."""

    def fetch(self, query: bytes, values: Values | None = None) -> Rows:
        with psycopg.Cursor(self._conn, row_factory=tuple_row) as cursor:
            cursor.execute(query, values)
            # In pipeline mode there is no description until the rows are fetched.
            return cursor.fetchall() if values or cursor.description else []

    def transaction(self) -> AbstractContextManager[object]:
        return cast(psycopg.Connection[Any], self._conn).transaction()


class _AsyncPsycopg(AsyncBorrowed):
    """A psycopg 3 AsyncConnection."""

    async def fetch(self, query: bytes, values: Values) -> Rows:
        async with psycopg.AsyncCursor(self._conn, row_factory=tuple_row) as cursor:
            await cursor.execute(query, values)
            return await cursor.fetchall()

    def transaction(self) -> AbstractAsyncContextManager[object]:
        return cast(psycopg.AsyncConnection[Any], self._conn).transaction()


class _Psycopg2(Borrowed):
    """A psycopg2 connection, whatever its cursor factory."""

    def fetch(self, query: bytes, values: Values | None = None) -> Rows:
        plain = import_module("psycopg2.extensions").cursor
        return _fetch_with(self._conn.cursor(cursor_factory=plain), query, values)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        # psycopg2 begins with the first statement, and inside `with conn:` it does so even in autocommit.
        self.fetch(_SQL["nothing"])
        is_own = self._conn.info.transaction_status == TransactionStatus.IDLE
        self.fetch(_SQL["begin" if is_own else "savepoint"])
        try:
            yield
        except BaseException:
            with suppress(self._conn.Error):
                for name in ["roll_back"] if is_own else ["roll_back_to_savepoint", "release"]:
                    self.fetch(_SQL[name])
            raise
        self.fetch(_SQL["commit" if is_own else "release"])


class _Asyncpg(AsyncBorrowed):
    """An asyncpg connection, or a pool's proxy for one."""

    async def fetch(self, query: bytes, values: Values) -> Rows:
        text, arguments = _positional(query, values, numbered=True)
        return [tuple(row) for row in await self._conn.fetch(text, *arguments)]

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[None]:
        if not self._conn.is_in_transaction():
            async with self._conn.transaction():
                yield
            return
        # asyncpg's own nesting refuses a transaction that was begun with SQL.
        await self._conn.execute(_SQL["savepoint"].decode())
        try:
            yield
        except BaseException:
            with suppress(Exception):
                for name in ("roll_back_to_savepoint", "release"):
                    await self._conn.execute(_SQL[name].decode())
            raise
        await self._conn.execute(_SQL["release"].decode())


class _Django(Borrowed):
    """`django.db.connection`, or one of `django.db.connections`."""

    def fetch(self, query: bytes, values: Values | None = None) -> Rows:
        _require_postgresql(self._conn.vendor)
        return _fetch_with(self._conn.cursor(), query, values)

    def transaction(self) -> AbstractContextManager[object]:
        atomic: AbstractContextManager[object] = import_module("django.db.transaction").atomic(
            self._conn.alias
        )
        return atomic

    @property
    def driver_connection(self) -> Any:
        return self._conn.connection


class _SqlAlchemy(Borrowed):
    """A SQLAlchemy Connection, on any driver. SQLAlchemy begins its transaction if need be, and its owner commits."""

    def _connection(self) -> Any:
        return self._conn

    def fetch(self, query: bytes, values: Values | None = None) -> Rows:
        conn = self._connection()
        _require_postgresql(conn.dialect.name)
        options = {"stream_results": False, "no_parameters": values is None}  # a cursor cannot hold an INSERT
        if values is None:
            result = conn.exec_driver_sql(query.decode(), execution_options=options)
        else:
            # pg8000 takes both styles, but leaves a %% inside quotes doubled.
            numbered = conn.dialect.paramstyle == "numeric_dollar" or conn.dialect.driver == "pg8000"
            result = conn.exec_driver_sql(*_positional(query, values, numbered=numbered), options)
        return [tuple(row) for row in result] if result.returns_rows else []

    def transaction(self) -> AbstractContextManager[object]:
        nested: AbstractContextManager[object] = self._conn.begin_nested()
        return nested

    @property
    def driver_connection(self) -> Any:
        return self._connection().connection.driver_connection

    def conninfo(self) -> str:
        if hasattr(self.driver_connection, "info"):
            return super().conninfo()
        url = self._connection().engine.url
        return make_conninfo(**url.translate_connect_args(username="user", database="dbname"))


class _SqlAlchemySession(_SqlAlchemy):
    """A SQLAlchemy Session."""

    def _connection(self) -> Any:
        # As before a query. Rows are then locked before their aggregate is, which keeps two writers from deadlocking.
        # The caller may be one of the session's flush hooks.
        if self._conn.autoflush and not self._conn._flushing:
            self._conn.flush()
        return self._conn.connection()


class _AsyncSqlAlchemy(AsyncBorrowed):
    """A SQLAlchemy AsyncSession or AsyncConnection."""

    async def fetch(self, query: bytes, values: Values) -> Rows:
        rows: Rows = await self._conn.run_sync(lambda conn: borrow(conn).fetch(query, values))
        return rows

    def transaction(self) -> AbstractAsyncContextManager[object]:
        nested: AbstractAsyncContextManager[object] = self._conn.begin_nested()
        return nested


_KINDS: dict[str, type[Borrowed | AsyncBorrowed]] = {
    "psycopg.Connection": _Psycopg,
    "psycopg.AsyncConnection": _AsyncPsycopg,
    "sqlalchemy.orm.Session": _SqlAlchemySession,
    "sqlalchemy.engine.Connection": _SqlAlchemy,
    "sqlalchemy.ext.asyncio.AsyncSession": _AsyncSqlAlchemy,
    "sqlalchemy.ext.asyncio.AsyncConnection": _AsyncSqlAlchemy,
    "django.db.backends.base.base.BaseDatabaseWrapper": _Django,
    "psycopg2.extensions.connection": _Psycopg2,
    "asyncpg.Connection": _Asyncpg,
}
_SESSION = "Pass the session that makes the change."
_CONNECTION = "Pass the connection that makes the change."
# Each of these would run the statement on some other connection, outside the caller's transaction.
_NO_TRANSACTION = {
    "sqlalchemy.engine.Engine": _CONNECTION,
    "sqlalchemy.ext.asyncio.AsyncEngine": _CONNECTION,
    "sqlalchemy.orm.sessionmaker": _SESSION,
    "sqlalchemy.ext.asyncio.async_sessionmaker": _SESSION,
    "sqlalchemy.pool.Pool": _CONNECTION,
    "psycopg_pool.base.BasePool": _CONNECTION,
    "psycopg2.pool.AbstractConnectionPool": _CONNECTION,
    "asyncpg.Pool": _CONNECTION,
    "django.db.utils.ConnectionHandler": "Pass django.db.connection, or connections[alias].",
}


def borrow(conn: Any, if_async: str = "Pass a synchronous one.") -> Borrowed:
    """Raises TypeError for anything but a synchronous connection or session. `if_async` is the advice for the other."""
    borrowed = _recognise(conn)
    if isinstance(borrowed, AsyncBorrowed):
        raise TypeError(f"{_name_of(conn)} is asynchronous. {if_async}")
    return borrowed


def borrow_async(conn: Any, if_sync: str) -> AsyncBorrowed:
    borrowed = _recognise(conn)
    if isinstance(borrowed, _Django):
        raise TypeError(
            f"Django's connection is synchronous. {if_sync.removesuffix('.')}, under sync_to_async."
        )
    if isinstance(borrowed, Borrowed):
        raise TypeError(f"{_name_of(conn)} is synchronous. {if_sync}")
    return borrowed


def server_error(error: BaseException | None) -> tuple[str, str] | None:
    """The SQLSTATE and the message of an error from PostgreSQL, however its driver and an ORM have wrapped it."""
    found = None
    while error is not None:
        fields = error.args[0] if error.args and isinstance(error.args[0], dict) else {}  # pg8000
        if state := getattr(error, "sqlstate", None) or getattr(error, "pgcode", None) or fields.get("C"):
            primary = getattr(getattr(error, "diag", None), "message_primary", None)
            found = state, primary or fields.get("M") or getattr(error, "message", None) or str(error)
        error = error.__cause__
    return found


def _recognise(conn: Any) -> Borrowed | AsyncBorrowed:
    for name, kind in _KINDS.items():
        if _is_a(conn, name):
            return kind(conn)
    if _is_a(conn, "sqlalchemy.orm.scoped_session") or _is_a(
        conn, "sqlalchemy.ext.asyncio.async_scoped_session"
    ):
        return _recognise(conn())
    if _is_a(conn, "django.utils.connection.ConnectionProxy") and hasattr(conn, "vendor"):
        return _Django(conn)
    if _is_a(conn, "sqlalchemy.pool.PoolProxiedConnection"):
        # SQLAlchemy sends asyncpg's BEGIN with its own first statement, so ours could commit by itself before that.
        if _is_a(conn.driver_connection, "asyncpg.Connection"):
            raise TypeError(
                "A raw asyncpg connection may be outside SQLAlchemy's transaction. "
                "Pass the AsyncConnection or AsyncSession."
            )
        return _recognise(conn.driver_connection)
    for name, advice in _NO_TRANSACTION.items():
        if _is_a(conn, name):
            raise TypeError(f"{_name_of(conn)} has no transaction to join. {advice}")
    if hasattr(conn, "pgconn"):  # a wrapper, such as a tracer's
        return (_AsyncPsycopg if hasattr(conn, "__aenter__") else _Psycopg)(conn)
    raise TypeError(
        f"{_name_of(conn)} is not a connection or a session. "
        "Pass one from psycopg, psycopg2, asyncpg, SQLAlchemy or Django."
    )


def _is_a(conn: object, class_name: str) -> bool:
    module, _, name = class_name.rpartition(".")
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(conn, kind)


def _name_of(conn: object) -> str:
    """Never its repr, which may show a password."""
    library = type(conn).__module__.partition(".")[0]
    return f"A {type(conn).__name__}" if library == "builtins" else f"{library}'s {type(conn).__name__}"


def _require_postgresql(name: str) -> None:
    if name != "postgresql":
        raise TypeError(f"The relay's tables are in PostgreSQL, and this connection is to {name}.")


def _fetch_with(cursor: Any, query: bytes, values: Values | None) -> Rows:
    with cursor:
        cursor.execute(*((query.decode(),) if values is None else _positional(query, values, numbered=False)))
        return list(cursor.fetchall()) if cursor.description else []


def _positional(query: bytes, values: Values, *, numbered: bool) -> tuple[str, tuple[object, ...]]:
    """The query with `$1` or `%s` in place of each name, and the values in that order."""
    text, numbers = query.decode(), count(1)

    def placeholder(match: re.Match[str]) -> str:
        if not match[1]:
            return "%" if numbered else "%%"
        return f"${next(numbers)}" if numbered else "%s"

    arguments = tuple(_plain(values[name]) for name in _PLACEHOLDER.findall(text) if name)
    return _PLACEHOLDER.sub(placeholder, text), arguments


def _plain(value: object) -> object:
    """A value as bytes, or as the text that the server would make of it through psycopg."""
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if value is None or type(value) is str:
        return value
    if isinstance(value, UUID):  # psycopg leaves its dashes to the server
        return str(value)
    return bytes(Transformer().get_dumper(value, PyFormat.TEXT).dump(value) or b"").decode()
