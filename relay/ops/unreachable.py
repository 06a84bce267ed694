"""Lets a command go on without a server that fails, and report it at the end."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import psycopg

from relay.errors import RegistryUnavailable, Unavailable
from relay.errors.text import describe
from relay.ops.database import UndescribedOutbox


@dataclass(frozen=True)
class Unreachable:
    """A server that a command could not read, and why."""

    server: str
    error: str


@contextmanager
def noting_unreachable(server: str, unreached: list[Unreachable]) -> Iterator[None]:
    """Catches a server's failure and adds it to `unreached`, so that the caller can go on without it."""
    try:
        yield
    except (
        psycopg.OperationalError,
        psycopg.errors.InsufficientPrivilege,
        Unavailable,
        UndescribedOutbox,
    ) as error:
        server = "schema registry" if isinstance(error, RegistryUnavailable) else server
        if all(known.server != server for known in unreached):
            unreached.append(Unreachable(server, describe(error)))
