"""Connections and transactions that cannot hang, and that work through a pooler."""

import os
import re
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from typing import Any, TypeVar

import psycopg
from psycopg import sql
from psycopg.abc import PQGen
from psycopg.pq import TransactionStatus
from psycopg.rows import TupleRow, tuple_row

from relay.config import DatabaseSettings
from relay.errors import ConfigError, Unavailable, secrets
from relay.postgres.arrays import Packed, PackedDumper
from relay.postgres.credentials import connection_parameters
from relay.postgres.pipeline import Pipeline
from relay.postgres.queries import Queries, fragment

T = TypeVar("T")

SESSION = Queries("postgres/session")

_DEFAULTS = {
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "30000",
    "target_session_attrs": "read-write",
    "fallback_application_name": "outbox-relay",
}
_BAD_OPTION = re.compile(r"(invalid (\"?\w+\"? value:|integer value)|bad value for connect_timeout).*")


class Connection(psycopg.Connection[TupleRow]):
    """A psycopg connection with a deadline.

    It gives up on a server that stays silent for `deadline` seconds, which TCP alone may never do.
    """

    deadline: float | None = None
    last_error: psycopg.Error | None = None
    # Set while a handler has the connection. It may then neither end the transaction nor run outside it.
    lent = False
    # When the server last answered, or None while it is being waited for.
    idle_since: float | None = None

    def wait(self, gen: PQGen[T], interval: float = 0.1, timeout: float | None = None) -> T:
        if self.lent and self.pgconn.transaction_status == TransactionStatus.IDLE:
            raise psycopg.ProgrammingError("the batch's transaction has ended")
        started, self.idle_since = time.monotonic(), None
        try:
            return super().wait(gen, interval, self.deadline if timeout is None else timeout)
        except Exception as error:
            if self.deadline and time.monotonic() - started >= self.deadline:
                self.pgconn.finish()
                raise psycopg.OperationalError(f"no answer from the server in {self.deadline:g} s") from None
            if isinstance(error, psycopg.Error) and error.sqlstate != "25P02":
                self.last_error = error
            raise
        finally:
            self.idle_since = time.monotonic()

    def cut_off(self) -> None:
        """Ends the session from another thread, whatever the connection's own thread is doing."""
        with suppress(OSError, psycopg.Error), socket.socket(fileno=os.dup(self.pgconn.socket)) as channel:
            channel.shutdown(socket.SHUT_RDWR)

    def commit(self) -> None:
        self._refuse_if_lent("commit")
        super().commit()

    def rollback(self) -> None:
        self._refuse_if_lent("roll back")
        super().rollback()

    def close(self) -> None:
        self._refuse_if_lent("close")
        super().close()

    def _refuse_if_lent(self, action: str) -> None:
        if self.lent:
            raise psycopg.ProgrammingError(
                f"a handler cannot {action}: the sink ends the batch's transaction"
            )

    @cached_property
    def pipelined(self) -> Pipeline:
        return Pipeline(self)

    def is_direct(self) -> bool:
        """Whether no pooler is in between, so that statements may be prepared. A pooler reports a pid of its own."""
        return bool(self.value(SESSION["backend"]) == self.info.backend_pid)

    def run(self, query: bytes, /, **parameters: object) -> psycopg.Cursor[TupleRow]:
        return psycopg.Cursor(self, row_factory=tuple_row).execute(query, parameters)

    def value(self, query: bytes, /, **parameters: object) -> Any:
        """The first column of the first row, or None."""
        row = self.run(query, **parameters).fetchone()
        return row[0] if row else None

    @contextmanager
    def atomic(self, begin: bytes | None) -> Iterator[None]:
        """A transaction that raises unless it commits.

        `begin` comes from `opening`, or is None if the body sends it.
        """
        try:
            if begin:
                self.run(begin)
            yield
            if self.execute("COMMIT").statusmessage != "COMMIT":
                raise Unavailable("the server rolled the transaction back")
        except BaseException:
            with suppress(psycopg.Error):
                self.execute("ROLLBACK")
            raise


@cache
def opening(timeout: float, *, idle: float = 0, lock: float = 0, index_plans: bool = False) -> bytes:
    """The statements that begin a transaction. The server gives up on a statement before the client does."""
    begin = fragment(
        "postgres/session",
        "begin",
        statement_ms=sql.Literal(int(timeout * 900)),
        lock_ms=sql.Literal(int((lock or timeout / 4) * 1000)),
        idle_ms=sql.Literal(int((idle or timeout) * 1000)),
    ).as_bytes()
    return begin + b";" + SESSION["index_plans"] if index_plans else begin


def connect(settings: DatabaseSettings, *, no_timeout: bool = False) -> Connection:
    """Connects, reading the secrets again.

    With `no_timeout`, the client waits for a statement however long it takes.
    """
    parameters: dict[str, Any] = {**_DEFAULTS, **connection_parameters(settings), "client_encoding": "UTF8"}
    # Prepared statements break behind older poolers: see `is_direct`.
    try:
        conn = Connection.connect(autocommit=True, prepare_threshold=None, **parameters)
    except psycopg.Error as error:
        if bad := _BAD_OPTION.search(str(error)):  # libpq reports it like a server that is down
            raise ConfigError(
                f"{secrets.redact(bad[0])}.", setting="database.url", fix="Correct that option."
            ) from None
        raise
    conn.adapters.register_dumper(Packed, PackedDumper)
    conn.deadline = None if no_timeout else settings.timeout
    return conn


class Link:
    """One loop's connection, opened when first needed and again after `close`."""

    def __init__(self, settings: DatabaseSettings) -> None:
        self.settings = settings
        self._conn: Connection | None = None

    @property
    def is_open(self) -> bool:
        return self._conn is not None and not self._conn.closed

    @property
    def conn(self) -> Connection:
        if self._conn is None:
            self._conn = connect(self.settings)
        return self._conn

    def close(self) -> None:
        conn, self._conn = self._conn, None
        if conn is not None:
            conn.close()
