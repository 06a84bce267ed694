"""A loop's connection, together with what was checked or prepared on it."""

from collections.abc import Callable
from typing import Generic, TypeVar

from relay.config import DatabaseSettings
from relay.postgres.connection import Connection, connect

T = TypeVar("T")


class CheckedLink(Generic[T]):
    """Connects when first needed, and again after `close` or a lost connection.

    `check` runs on each new connection. It raises if the database cannot be used, or returns what the loop needs.
    """

    def __init__(self, settings: DatabaseSettings, check: Callable[[Connection], T]) -> None:
        self._settings, self._check = settings, check
        self._opened: tuple[Connection, T] | None = None

    def open(self) -> T:
        if self._opened is None or self._opened[0].closed:
            self.close()
            conn = connect(self._settings)
            try:
                self._opened = conn, self._check(conn)
            except BaseException:
                conn.close()
                raise
        return self._opened[1]

    def close(self) -> None:
        opened, self._opened = self._opened, None
        if opened:
            opened[0].close()
