"""A hold and its events as they are stored, for whatever tries them again: a sink's retries, or its calls."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import psycopg

from relay.inbox.apply.blame import PROCESS_DIED
from relay.inbox.apply.collisions import ID_COLLISION, was_renamed
from relay.inbox.consumer.records import UNREADABLE_HEADERS, Received
from relay.postgres.arrays import integers
from relay.postgres.connection import Connection
from relay.postgres.queries import Queries

# A timed retry of one of these would apply an event that an operator must approve, or crash the process.
FOR_OPERATORS = (UNREADABLE_HEADERS, ID_COLLISION, PROCESS_DIED)
# The first crashes may be another hold's fault. The last of these came while the hold was tried alone.
_UNFINISHED_RETRIES_TO_PARK = 3


class Hold(NamedTuple):
    """A hold's row, as read at the start of its retry."""

    error: str | None
    attempts: int
    deaths: int  # earlier retries that never finished
    accepts_collisions: bool

    @property
    def is_parked(self) -> bool:
        return self.error is not None and self.attempts > 0


class HoldState(NamedTuple):
    """A hold's next state. Without an error it is being released; with an error and no attempts, it waits."""

    error: str | None
    attempts: int
    delay: float | None
    traceback: str | None = None


RELEASED = HoldState(None, 0, 0.0)


class StoredEvent(NamedTuple):
    """An event read back from its hold."""

    event: Received
    row_id: int
    is_corrected: bool = False
    has_new_id: bool = False  # its corrected payload, or a change of settings, gave it one
    accepts_collision: bool = False  # an operator has retried it, although its id is another event's


def restore(read: Callable[..., Received], row: Sequence[Any], hold: Hold) -> StoredEvent:
    """Reads a row of the query `oldest_events`. The event has a `problem` if it must not be tried."""
    row_id, event_id, digest, *record, names, values, is_corrected = row
    headers = list(zip(map(bytes.decode, names or ()), values or (), strict=True))
    # A record with unreadable headers is applied without them only when an operator retries it.
    event = read(*record, None if names == [] and not hold.error else headers)
    event.hold = digest
    if collides := was_renamed(event, event_id):
        event.id = event_id
        if not (hold.error or hold.accepts_collisions):
            event.problem = event.problem or ID_COLLISION
    if hold.deaths >= (1 if hold.error == PROCESS_DIED else _UNFINISHED_RETRIES_TO_PARK):
        event.problem = PROCESS_DIED
    return StoredEvent(
        event, row_id, is_corrected, event.id != event_id, collides and hold.error == ID_COLLISION
    )


def remove_events(conn: Connection, queries: Queries, done: list[StoredEvent]) -> None:
    """Takes events out of their holds, once they have their dedup records."""
    if corrected := [stored.row_id for stored in done if stored.is_corrected]:
        # A sink's role need not have the right to update the inbox. Without it, a repeat counts as a collision.
        with suppress(psycopg.errors.InsufficientPrivilege), conn.transaction():
            conn.run(queries["keep_fingerprints"], ids=integers(corrected))
    conn.run(
        queries["remove_events"],
        ids=integers(stored.row_id for stored in done if not stored.has_new_id),
        renamed=integers(stored.row_id for stored in done if stored.has_new_id),
    )
