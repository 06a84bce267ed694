"""When a worker polls, and how many rows it asks for."""

import time
from dataclasses import dataclass, field

from relay.config import OutboxSettings
from relay.outbox.batch import Batch
from relay.outbox.store import LIGHT_BYTES

_BUSY_POLL = 0.002
_IDLE_POLL = 0.1
_SPARE_POLL = 0.5
# A batch that takes longer than this is large or stuck, and a spare worker is worth its processor time.
_SLOW_BATCH = 0.02


@dataclass
class Pace:
    """The polling schedule. A process's workers share it, so that together they poll no more often than one would."""

    last_work: float = field(default_factory=time.monotonic)
    last_empty_poll: float = 0.0
    first_due: float = 0.0  # when the first worker began its poll, or is to begin its next
    backlog: bool = False

    @property
    def idle(self) -> bool:
        return self.last_empty_poll - self.last_work >= 10 * _IDLE_POLL

    def worked(self, *, backlog: bool) -> None:
        self.last_work, self.backlog = time.monotonic(), backlog

    def found_nothing(self) -> None:
        self.last_empty_poll, self.backlog = time.monotonic(), False

    def until_next_poll(self, spare: bool) -> float:
        """Seconds to wait. A `spare` worker waits while the first keeps up: splitting small batches only costs more."""
        now, wait = time.monotonic(), 0.0
        if self.last_work <= self.last_empty_poll:
            interval = min(max((self.last_empty_poll - self.last_work) / 10, _BUSY_POLL), _IDLE_POLL)
            wait = max(self.last_empty_poll + interval - now, 0.0)
        if not spare:
            self.first_due = now + wait
        elif not self.backlog:
            wait = max(self.first_due + _SLOW_BATCH - now, wait)
        return _SPARE_POLL if wait and spare and self.idle else wait


class BatchSize:
    """How many rows one worker claims. It shrinks after trouble, and doubles with each batch that goes well."""

    def __init__(self, settings: OutboxSettings) -> None:
        self._most = max(min(settings.batch_size, settings.batch_bytes // LIGHT_BYTES), 1)
        self.rows = self._most

    def follow(self, batch: Batch) -> None:
        """A link that is too slow for a batch gets smaller ones."""
        too_slow = batch.unavailable or batch.out_of_time
        self.rows = max(len(batch.rows) // 4, 1) if too_slow else min(self.rows * 2, self._most)

    def narrow(self, *, to_one: bool) -> None:
        """After a failed read or an abort: shrinks until the row that caused it is left out, or is read alone."""
        self.rows = 1 if to_one else max(self.rows // 4, 1)
