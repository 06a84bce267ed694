"""What a sink asks of a handler."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from relay.inbox.consumer.records import Received
from relay.postgres.connection import Connection


class Handled(NamedTuple):
    """A handler's result: how many events it applied, and how many of those were older than the stored row."""

    done: int  # fewer than given, if time ran out
    stale: int = 0


class Handler(Protocol):
    """Applies new events inside the batch's transaction."""

    def check(self, conn: Connection) -> None:
        """Raises ConfigError if the handler cannot work on this database."""

    def check_payload(self, event: Received) -> None:
        """Raises BadEvent for a payload that the handler cannot be given."""

    def apply(self, conn: Connection, events: list[Received], out_of_time: Callable[[], bool]) -> Handled:
        """Applies the events in order. It may stop early, after at least one, once `out_of_time` returns true."""
