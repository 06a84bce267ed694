"""What a process has learned about marking or deleting its rows: whether that fails, and how long it takes."""

import math
import time

from relay.config import Settings

_DOUBT_LASTS = 10.0


class SettlementHealth:
    """Shared by the publisher's threads. Each field is replaced whole, so it needs no lock."""

    def __init__(self, settings: Settings) -> None:
        self._timeout, self._batch_size = settings.database.timeout, settings.outbox.batch_size
        self._failed_at: float | None = None
        self.in_doubt = False  # batches are rehearsed before they are sent
        self.most_rows = self._batch_size
        self.seconds_per_row = 0.0
        self.shortest_patience, self.longest_patience = min(1.0, self._timeout / 4), self._timeout / 2
        self.patience = self.shortest_patience  # how long the rehearsal of one row may take

    def failed(self) -> None:
        self._failed_at, self.in_doubt = time.monotonic(), True

    def settled(self, rows: int, seconds: float) -> None:
        """After the first failure, batches are sized to settle in a third of the database's timeout."""
        if self._failed_at is None:
            return
        self.seconds_per_row = max(seconds, 1e-6) / rows
        self.most_rows = min(math.ceil(self._timeout / 3 / self.seconds_per_row), self._batch_size)
        if time.monotonic() - self._failed_at > _DOUBT_LASTS:
            self.in_doubt = False

    def wait_for_rows(self, seconds: float) -> None:
        self.patience = min(max(seconds, self.shortest_patience), self.longest_patience)
