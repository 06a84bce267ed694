"""Several statements in one round trip. At a few events a batch, the round trips are most of the latency.

This goes straight to libpq's pipeline mode, with no cursor or adapter for each statement.
"""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from itertools import count
from typing import Any, NamedTuple

import psycopg
from psycopg.abc import PQGen
from psycopg.adapt import AdaptersMap, Transformer
from psycopg.pq import ConnStatus, ExecStatus, Format
from psycopg.pq.abc import PGconn, PGresult
from psycopg.waiting import Wait

from relay.postgres.arrays import BYTEA_OID, TEXT_OID


class Statement(NamedTuple):
    """One statement from `Queries`. Its parameters are sent as text, and it casts them."""

    query: bytes
    parameters: Mapping[str, object] = {}
    make_row: Callable[[Any], Any] = tuple


class Pipeline:
    """One connection's. Results are binary, and text in them stays the bytes that the server sent."""

    def __init__(self, conn: psycopg.Connection[Any]) -> None:
        self._conn = conn
        self._prepared: dict[bytes, bytes] | None = None
        self._numbers = count(1)
        self._adapters = AdaptersMap(conn.adapters)
        as_bytes = self._adapters.get_loader(BYTEA_OID, Format.BINARY)
        assert as_bytes
        self._adapters.register_loader(TEXT_OID, as_bytes)

    def keep_plans(self) -> None:
        """In psycopg's place: once that has prepared a statement, it drops all of them at each rollback."""
        self._conn.prepare_threshold, self._prepared = None, {}

    def limit_plans(self, most: int) -> None:
        """Drops every kept plan once there are too many, as each costs the server memory. Not in a transaction."""
        if self._prepared and len(self._prepared) > most:
            self._prepared.clear()
            self._conn.execute("DEALLOCATE ALL")

    def run(self, *statements: Statement) -> list[list[Any]]:
        """Each statement's rows. Raises the first error, after which the server has run no other statement."""
        return self.start(*statements)()

    def start(self, *statements: Statement) -> Callable[[], list[list[Any]]]:
        """Sends the statements, and returns the function that waits for their rows. Nothing else may run until then."""
        preparing = self._send(statements)

        def rows() -> list[list[Any]]:
            answers, transformer = [], Transformer(self._adapters)
            for statement, result in zip(statements, self._conn.wait(self._receive(preparing)), strict=True):
                transformer.set_pgresult(result)
                answers.append(transformer.load_rows(0, result.ntuples, statement.make_row))
            return answers

        return rows

    def _send(self, statements: tuple[Statement, ...]) -> list[tuple[bytes, bytes] | None]:
        """Returns an entry for each result to come: the query and name of a statement being prepared, or None."""
        pgconn, prepared = self._conn.pgconn, self._prepared
        preparing: list[tuple[bytes, bytes] | None] = []
        pgconn.enter_pipeline_mode()
        for query, parameters, _ in statements:
            numbered, names = _numbered(query)
            values = [str(parameters[name]).encode() for name in names]
            if prepared is None:
                pgconn.send_query_params(numbered, values, result_format=Format.BINARY)
            else:
                if (name := prepared.get(query)) is None:
                    name = b"relay_%d" % next(self._numbers)
                    pgconn.send_prepare(name, numbered)
                    preparing.append((query, name))
                pgconn.send_query_prepared(name, values, result_format=Format.BINARY)
            preparing.append(None)
        pgconn.pipeline_sync()
        return preparing

    def _receive(self, preparing: list[tuple[bytes, bytes] | None]) -> PQGen[list[PGresult]]:
        pgconn, prepared = self._conn.pgconn, self._prepared
        results = yield from _results(pgconn)
        answers = []
        for result, new in zip(results, preparing, strict=False):
            if result.status == ExecStatus.FATAL_ERROR:
                raise psycopg.errors.error_from_result(result)
            if new and prepared is not None:
                prepared.update([new])
            else:
                answers.append(result)
        if pgconn.status == ConnStatus.BAD:
            raise psycopg.OperationalError("the connection is lost")
        return answers


def _results(pgconn: PGconn) -> PQGen[list[PGresult]]:
    """Up to the pipeline's end, or to the loss of the connection."""
    while pgconn.flush():
        yield Wait.RW
        pgconn.consume_input()  # or a server that is already answering would stop reading
    results: list[PGresult] = []
    while pgconn.status != ConnStatus.BAD:
        while pgconn.is_busy():
            yield Wait.R
            try:
                pgconn.consume_input()
            except psycopg.OperationalError:
                if any(result.status == ExecStatus.FATAL_ERROR for result in results):
                    return results  # the server has said why
                raise
        if (result := pgconn.get_result()) is None:
            continue
        if result.status == ExecStatus.PIPELINE_SYNC:
            pgconn.exit_pipeline_mode()
            break
        results.append(result)
    return results


@lru_cache(maxsize=256)
def _numbered(query: bytes) -> tuple[bytes, list[str]]:
    names = list(dict.fromkeys(filter(None, re.findall(rb"%%|%\((\w+)\)s", query))))
    places = {name: b"$%d" % place for place, name in enumerate(names, 1)}
    return query % places, [name.decode() for name in names]
