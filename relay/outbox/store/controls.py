"""Tells a bad row from an outage, by doing the same work on a control: another row, which ought to succeed."""

import random
import time
from collections.abc import Callable, Iterable, Iterator

from relay.outbox.store.table import Address, Outbox
from relay.postgres.connection import Connection

_TOP = 2**63 - 1


def ready_rows(conn: Connection, outbox: Outbox, oldest: int) -> Iterator[Address]:
    """Rows that wait to be published, in a new order each time.

    Each lane gives its newest, which is the least likely to share the fault of the `oldest`, and one from a
    random depth, so that any good row is found in the end.
    """

    def newest(up_to: int) -> list[Address]:
        return [(order, ctid.encode()) for order, ctid in conn.run(outbox.queries["newest"], up_to=up_to)]

    if last := sorted(newest(_TOP), reverse=True):
        others = newest(random.randint(min(oldest, last[0][0]), last[0][0])) + last
        random.shuffle(others)
        # Not always first: a row that hangs may use up the time of a whole search.
        yield from dict.fromkeys(last[: random.randint(0, 3)] + others)


def find_control(
    candidates: Iterable[Address], succeeds: Callable[[Address], bool], seconds: float
) -> Address | None:
    """The first candidate that succeeds. No try begins after `seconds`."""
    deadline = time.monotonic() + seconds
    for candidate in candidates:
        if succeeds(candidate):
            return candidate
        if time.monotonic() >= deadline:
            break
    return None
