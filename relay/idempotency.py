"""Runs a request's work once for each key, and answers repeats with the stored response."""

import json
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from hashlib import sha256
from inspect import isawaitable
from typing import Any, NamedTuple

import psycopg
from psycopg import sql

from relay.postgres.borrowed import borrow, borrow_async, server_error
from relay.postgres.jsonb import dump_json
from relay.postgres.queries import Queries

__all__ = ["KeyInUse", "KeyReused", "Result", "once", "once_async"]

_DAY = timedelta(days=1)


class KeyInUse(Exception):
    """The first request with this key is still running."""


class KeyReused(Exception):
    """This key was used with another request."""


class Result(NamedTuple):
    """A request's response, and whether it was stored by an earlier request with the same key."""

    response: Any  # as it was stored, so the first answer and its repeats are the same
    repeated: bool


def once(
    conn: Any,
    scope: str,
    key: str,
    request: Any,
    work: Callable[[], Any],
    *,
    keep: timedelta | None = _DAY,
    schema: str = "relay",
) -> Result:
    """Calls `work`, unless this key already has a response, and stores the JSON value that it returns.

    The key, `work`'s writes on `conn` and the response share a transaction: the open one, or else a new one.
    If `work` raises, none of them is kept. `request` is bytes or a JSON value, which a repeat must match.
    `conn` is a connection or session, as for `relay.emit`.
    """
    queries, values = _queries(schema), _values(scope, key, request, keep)
    borrowed = borrow(conn, "Use `await once_async(...)`.")
    with borrowed.transaction():
        with _key_errors():
            [(repeated, stored)] = borrowed.fetch(queries["begin"], values)
        if not repeated:
            with _no_quiet_rollback():
                values["response"] = _encode(work())
            [(stored,)] = borrowed.fetch(queries["finish"], values)
    return Result(json.loads(stored or "null"), repeated)


async def once_async(
    conn: Any,
    scope: str,
    key: str,
    request: Any,
    work: Callable[[], Awaitable[Any]],
    *,
    keep: timedelta | None = _DAY,
    schema: str = "relay",
) -> Result:
    """`once` for an asynchronous connection or session."""
    queries, values = _queries(schema), _values(scope, key, request, keep)
    borrowed = borrow_async(conn, "Use `once(...)`.")
    async with borrowed.transaction():
        with _key_errors():
            [(repeated, stored)] = await borrowed.fetch(queries["begin"], values)
        if not repeated:
            with _no_quiet_rollback():
                values["response"] = _encode(await work())
            [(stored,)] = await borrowed.fetch(queries["finish"], values)
    return Result(json.loads(stored or "null"), repeated)


@cache
def _queries(schema: str) -> Queries:
    return Queries("idempotency", schema=sql.Identifier(schema))


def _values(scope: str, key: str, request: Any, keep: timedelta | None) -> dict[str, object]:
    if isinstance(request, bytes):
        text = f"sha256:{sha256(request).hexdigest()}"
    else:
        text = dump_json(request, sort_keys=True, separators=(",", ":"))
    return {"scope": scope, "key": key, "request": text, "keep": keep}


def _encode(response: object) -> str:
    if isawaitable(response):
        raise TypeError("the work returned without running: write a plain function, or use once_async")
    return dump_json(response)


@contextmanager
def _key_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        state, message = server_error(error) or ("", "")
        if kind := {"RL409": KeyInUse, "RL422": KeyReused}.get(state):
            raise kind(message) from None
        raise


@contextmanager
def _no_quiet_rollback() -> Iterator[None]:
    """Turns psycopg.Rollback into an error. The transaction block would swallow it, leaving no response."""
    try:
        yield
    except psycopg.Rollback as rollback:
        if rollback.transaction:
            raise
        raise RuntimeError("the work rolled back, so the key has no response") from rollback
