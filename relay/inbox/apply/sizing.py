"""How many events one of a sink's transactions takes."""

from bisect import bisect_left
from itertools import accumulate
from operator import attrgetter

from relay.config import SinkSettings
from relay.inbox.apply.outcome import BatchOutcome
from relay.inbox.consumer.records import Received


class BatchLimit:
    """One worker's limit on a transaction's events. It follows the time that batches take, and shrinks on failure."""

    def __init__(self, settings: SinkSettings, batch_time: float) -> None:
        self._settings, self._batch_time = settings, batch_time
        # A batch handler cannot be interrupted, so its batches start small and grow while they stay in time.
        self.events = 1 if settings.python_batch else settings.batch_size
        self._after_failed_retry: int | None = None  # kept apart, so that a failing retry slows no batch

    def fitting(self, events: list[Received]) -> int:
        """How many of these one transaction takes: up to the first that reaches the limit in bytes."""
        sizes = list(accumulate(map(attrgetter("size"), events[: self.events])))
        return min(bisect_left(sizes, self._settings.batch_bytes) + 1, len(sizes))

    def committed(self, outcome: BatchOutcome) -> None:
        """Aims at half of `batch_time`, and grows at most fourfold."""
        if not outcome.count:
            return
        in_time = int(outcome.count * self._batch_time / 2 / max(outcome.seconds, 1e-6))
        ceiling = min(self.events * 4, self._settings.batch_size)
        self.events = max(min(in_time if outcome.seconds > self._batch_time / 4 else ceiling, ceiling), 1)

    def failed(self, count: int) -> None:
        """Shrinks, because a batch's size can cause a timeout or a deadlock, which would then repeat for ever."""
        self.events = max(count // 4, 1)

    def begin_retries(self) -> int:
        """Returns the limit for this round. The next gets a quarter of it, unless `retries_committed` follows."""
        most = self._after_failed_retry or self.events
        self._after_failed_retry = max(most // 4, 1)
        return most

    def retries_committed(self, outcome: BatchOutcome | None) -> None:
        self._after_failed_retry = None
        if outcome and outcome.applied:
            self.committed(outcome)


class LockLimit:
    """A further limit, for the rest of a connection, once a transaction has filled the server's lock table.

    Each call of `emit` holds a lock until the commit.
    """

    events: int | None = None

    def exceeded(self, count: int) -> None:
        self.events = count // 2
