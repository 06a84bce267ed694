"""Keeps the database busy on a backlog, by overlapping the work of a sink's two threads.

While the writer waits for PostgreSQL, the polling thread reads the next batch and packs its parameters. While the
writer prepares a statement, the polling thread keeps out of its way.
"""

from collections.abc import Callable
from concurrent.futures import Future
from threading import Event
from typing import Any, Generic, TypeVar

from relay.config import SinkSettings
from relay.inbox.apply.sizing import BatchLimit
from relay.inbox.consumer.records import Received

T = TypeVar("T")

# Two packed batches are kept, because the one being written may not have reached its statement yet.
_KEPT = 2
# The longest that the polling thread waits for the writer to send a batch, in seconds.
_HEAD_START = 0.25


class Prepacker(Generic[T]):
    """Caches a statement's packed parameters for the next batch. It has no lock: a race only packs them twice."""

    def __init__(self, pack: Callable[[list[Received]], T]) -> None:
        self._pack = pack
        self._ready: list[tuple[list[Received], T]] = []

    def prepack(self, events: list[Received]) -> None:
        if all(expected != events for expected, _ in self._ready):
            self._ready = [*self._ready, (list(events), self._pack(events))][-_KEPT:]

    def take(self, events: list[Received]) -> T:
        """The parameters for exactly these events: from the cache if they were prepacked, and otherwise packed now."""
        ready = self._ready
        for place, (expected, packed) in enumerate(ready):
            if expected == events:
                self._ready = ready[place + 1 :]
                return packed
        self._ready = ready[-1:]
        return self._pack(events)


class Overlap:
    """Times the polling thread's work so that it runs while the writer waits for PostgreSQL."""

    def __init__(self, settings: SinkSettings, limit: BatchLimit) -> None:
        self._limit, self._filters = limit, bool(settings.event_types)
        self._prepackers: list[Prepacker[Any]] = []
        self._sent = Event()

    def use(self, prepackers: list[Prepacker[Any]]) -> None:
        """Called for each new connection, whose statements are built anew."""
        self._prepackers = prepackers

    def prepack(self, buffer: list[Received]) -> None:
        """Packs the next batch's parameters, if the buffer shows exactly which events it will have."""
        if len(buffer) == self._limit.events and not self._filters:
            events = buffer[: self._limit.fitting(buffer)]
            for prepacker in self._prepackers:
                prepacker.prepack(events)

    def before_write(self) -> None:
        self._sent.clear()

    def statement_sent(self) -> None:
        """Called by the writer as it sends a batch's first large statement."""
        self._sent.set()

    def give_head_start(self, write: Future[Any]) -> None:
        """Blocks until the batch is sent. Polling before that would hold the GIL, and leave the database idle."""
        write.add_done_callback(lambda _: self._sent.set())
        self._sent.wait(_HEAD_START)
