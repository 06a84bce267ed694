"""Tells a bad row from an outage, by doing the same work on a control: another row, which ought to succeed."""

import time
from collections.abc import Callable, Iterable

from relay.outbox.batch import Address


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
