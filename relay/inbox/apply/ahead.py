"""Packs a batch's parameters on the thread that fetches, which has time while the batch before it is written."""

from collections.abc import Callable
from typing import Generic, TypeVar

from relay.inbox.consumer.records import Received

T = TypeVar("T")

# The batch that is being written may not have got to its statement yet.
_KEPT = 2


class Ahead(Generic[T]):
    """Needs no lock: a race can only cost a second packing."""

    def __init__(self, pack: Callable[[list[Received]], T]) -> None:
        self._pack = pack
        self._ready: list[tuple[list[Received], T]] = []

    def expect(self, events: list[Received]) -> None:
        if all(expected != events for expected, _ in self._ready):
            self._ready = [*self._ready, (list(events), self._pack(events))][-_KEPT:]

    def take(self, events: list[Received]) -> T:
        """What was packed ahead serves only these very events. Any others are packed now."""
        ready = self._ready
        for place, (expected, packed) in enumerate(ready):
            if expected == events:
                self._ready = ready[place + 1 :]
                return packed
        self._ready = ready[-1:]
        return self._pack(events)
