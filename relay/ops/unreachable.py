"""Lets a command go on without a server that fails, and report it at the end."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import psycopg

from relay.errors import RegistryUnavailable, Unavailable
from relay.errors.text import describe
from relay.ops.database import RelayDatabase, UndescribedOutbox
from relay.ops.outbox_failures import OutboxFailures
from relay.outbox.store import Store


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


def read_each_outbox(
    db: RelayDatabase, unreached: list[Unreachable], read: Callable[[Store], object], only: str | None = None
) -> None:
    """Calls `read` on each outbox that the settings describe. One of many that fails is added to `unreached`.

    `only` is the one of `outbox.tables` that --outbox chose in another database.
    """
    if not db.settings.outbox.is_many and db.outbox:
        read(db.outbox)
    failures = OutboxFailures()
    for tenant in db.tenants:
        if only in (None, tenant.table.name):
            with failures.noting(tenant.table.name, db.conn):
                read(tenant.outbox)
    found = [Unreachable(f"outbox {name}", text) for name, text in failures.texts().items()]
    unreached += [missed for missed in found if missed not in unreached]
