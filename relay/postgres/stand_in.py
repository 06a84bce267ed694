"""Lets code that reads the catalog and runs DDL on a `Connection` do so on the application's, whatever its driver."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, Self, cast

import psycopg
from psycopg import sql

from relay.postgres.borrowed import Borrowed, Rows, server_error
from relay.postgres.connection import Connection
from relay.postgres.queries import Queries

_SQL = Queries("postgres/borrowed")


class _FetchedRows(Rows):
    """Rows that can be read as from a cursor."""

    def fetchone(self) -> tuple[Any, ...] | None:
        return self[0] if self else None

    def fetchall(self) -> Rows:
        return self


class _StandIn:
    """The part of `Connection` that a migration uses. It raises psycopg's errors, and never ends the transaction."""

    def __init__(self, borrowed: Borrowed) -> None:
        self._borrowed = borrowed

    def execute(self, statement: sql.Composable | bytes) -> _FetchedRows:
        try:
            text = statement if isinstance(statement, bytes) else statement.as_string().encode()
            return _FetchedRows(self._borrowed.fetch(text))
        except Exception as error:
            if isinstance(error, psycopg.Error) or not (found := server_error(error)):
                raise
            state, message = found
            with suppress(KeyError):
                raise psycopg.errors.lookup(state)(message) from error
            raise

    def run(self, query: bytes, /, **parameters: object) -> _FetchedRows:
        """Values go as literals, since each driver has its own idea of a parameter's type."""
        literals = {name: sql.Literal(value).as_string() for name, value in parameters.items()}
        return self.execute((query.decode() % literals).encode())

    def value(self, query: bytes, /, **parameters: object) -> Any:
        row = self.run(query, **parameters).fetchone()
        return row[0] if row else None

    def atomic(self, begin: bytes | None) -> AbstractContextManager[None]:
        return savepoint(cast(Connection, self))

    @property
    def info(self) -> Self:
        return self

    def parameter_status(self, name: str) -> str:
        return str(self.value(_SQL["setting"], name=name))


def stand_in(borrowed: Borrowed) -> Connection:
    return cast(Connection, _StandIn(borrowed))


@contextmanager
def savepoint(conn: Connection) -> Iterator[None]:
    """Undoes the body if it raises. Raises NoActiveSqlTransaction in autocommit."""
    conn.run(_SQL["savepoint"])
    try:
        yield
    except BaseException:
        with suppress(Exception):  # the connection may be lost, and the first error says why
            conn.run(_SQL["roll_back_to_savepoint"])
            conn.run(_SQL["release"])
        raise
    conn.run(_SQL["release"])
