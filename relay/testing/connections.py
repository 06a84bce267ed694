"""Turns a test's connection or session into the one that the relay's own code runs on."""

import re
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus

from relay.config import DatabaseSettings
from relay.errors import RelayError
from relay.postgres.arrays import Packed, PackedDumper
from relay.postgres.borrowed import borrow
from relay.postgres.connection import Connection, connect
from relay.postgres.queries import Queries
from relay.postgres.stand_in import stand_in

_SQL, _BORROWED = Queries("testing"), Queries("postgres/borrowed")
_TRANSACTION_LOST = "A handler sent COMMIT or ROLLBACK, which rolled back the test's own transaction."
_IF_ASYNC = "Commit, and pass the database's URL. With SQLAlchemy you can also call this inside run_sync()."


class _SharedConnection(Connection):
    """A sink's connection, on the test's own database session. In the test's transaction, its own are savepoints."""

    def __del__(self, *_: object) -> None:
        """The test closes the session."""

    @contextmanager
    def atomic(self, begin: bytes | None) -> Iterator[None]:
        if self.autocommit:
            with super().atomic(begin):
                yield
            return
        self.run(_BORROWED["savepoint"])
        try:
            if begin:
                self.run(begin.partition(b";")[2])  # its settings, without the BEGIN
            yield
        except BaseException:
            if self.pgconn.transaction_status == TransactionStatus.IDLE:
                warnings.warn(_TRANSACTION_LOST, RuntimeWarning, stacklevel=1)
            elif not self.closed:
                self.run(_BORROWED["roll_back_to_savepoint"] + b";" + _BORROWED["release"])
            raise
        self.run(_BORROWED["release"])


def _connect(url: str) -> "closing[Connection]":
    url = re.sub(r"^postgresql\+\w+:", "postgresql:", url)  # SQLAlchemy's names its driver
    return closing(connect(DatabaseSettings.model_validate({"url": url}), no_timeout=True))


@contextmanager
def joined(conn: Any) -> Iterator[Connection]:
    """For plain statements, which any driver can run."""
    if isinstance(conn, str):
        with _connect(conn) as own:
            yield own
    else:
        yield stand_in(borrow(conn, _IF_ASYNC))


@contextmanager
def for_handlers(conn: Any) -> Iterator[Connection]:
    """A handler needs psycopg 3. On another driver that takes a second session, which commits."""
    if isinstance(conn, str):
        with _connect(conn) as own:
            yield own
        return
    borrowed = borrow(conn, _IF_ASYNC)
    # Also begins the test's transaction, unless the connection is in autocommit.
    [(has_written, search_path)] = borrowed.fetch(_SQL["has_written"])
    if pgconn := getattr(borrowed.driver_connection, "pgconn", None):
        with _shared(pgconn) as shared:
            yield shared
        return
    if has_written:
        raise RelayError(
            "A handler runs on psycopg 3, so it cannot see what this connection has not committed.",
            fix="Commit first, or run the test on psycopg 3.",
        )
    with _connect(borrowed.conninfo()) as own:
        own.run(_SQL["set_search_path"], path=search_path)
        yield own


@contextmanager
def _shared(pgconn: Any) -> Iterator[Connection]:
    handlers = pgconn.notice_handler, pgconn.notify_handler
    conn = _SharedConnection(pgconn)
    pgconn.notice_handler, pgconn.notify_handler = handlers
    conn.prepare_threshold = None  # the names of prepared statements belong to the test's connection
    conn.adapters.register_dumper(Packed, PackedDumper)
    if pgconn.transaction_status == TransactionStatus.IDLE:
        conn.autocommit = True
        yield conn
        return
    # A sink's timeouts last until its transaction ends, and here the transaction goes on.
    settings = conn.value(_SQL["session_settings"])
    try:
        yield conn
    finally:
        with suppress(psycopg.Error):
            conn.run(_SQL["restore_settings"], settings=settings)
