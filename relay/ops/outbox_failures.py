"""Lets a command go on to the other outboxes when one of them fails."""

from collections.abc import Iterator
from contextlib import contextmanager

import psycopg

from relay.errors import ConfigError, Refusal, RelayError
from relay.errors.text import describe
from relay.postgres.connection import Connection

_SHOWN = 10


class OutboxFailures:
    """The error of each outbox on which a command has failed."""

    def __init__(self) -> None:
        self.errors: dict[str, Exception] = {}

    @contextmanager
    def noting(self, outbox: str, conn: Connection | None = None) -> Iterator[None]:
        """A lost connection is no outbox's fault, and is raised."""
        try:
            yield
        except (RelayError, psycopg.Error) as error:
            if conn and conn.closed:
                raise
            self.errors[outbox] = error

    def texts(self) -> dict[str, str]:
        return {name: str(e) if isinstance(e, RelayError) else describe(e) for name, e in self.errors.items()}

    def raise_if_any(self, outboxes: int) -> None:
        if not self.errors:
            return
        lines = [f"{name}: {text}" for name, text in self.texts().items()]
        more = [f"And {len(lines) - _SHOWN} more."] if lines[_SHOWN:] else []
        is_configuration = all(isinstance(error, ConfigError | Refusal) for error in self.errors.values())
        text = "\n".join([f"{len(lines)} of {outboxes} outbox(es) failed.", *lines[:_SHOWN], *more])
        raise ConfigError(text) if is_configuration else RelayError(text)
