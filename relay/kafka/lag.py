"""Lag that transaction markers and aborted records do not keep above zero."""

from collections.abc import Mapping

from relay.config import Settings
from relay.kafka.clients import REQUEST_TIMEOUT
from relay.kafka.cluster import Partition
from relay.kafka.scanner import scan


class Lag:
    """Measures how far readers are from the same end offsets.

    Markers and aborted records take offsets, and most consumers commit only up to their last record. So it looks
    for a committed record among the unread offsets, and remembers what it saw for the next reader.
    """

    def __init__(
        self, settings: Settings, starts: Mapping[Partition, int], ends: Mapping[Partition, int]
    ) -> None:
        self._settings, self._starts, self._ends = settings, starts, ends
        self._record_at = dict.fromkeys(ends, -1)  # the highest offset that is known to be a record's
        self._empty_from = dict(ends)  # the lowest offset from which no record follows

    def of(self, offsets: Mapping[Partition, int]) -> dict[Partition, int]:
        """The unread offsets in each of these partitions, or 0 if none of them is a committed record.

        Offsets that retention has deleted do not count. Those that cannot be read, for lack of the right or
        behind an open transaction, do.
        """
        unread = {p: range(max(offset, self._starts[p]), self._ends[p]) for p, offset in offsets.items()}
        unknown = {p: r for p, r in unread.items() if self._record_at[p] < r.start < self._empty_from[p]}
        failed: set[Partition] = set()
        for record in scan(self._settings, unknown, firsts=True, failed=failed, patience=REQUEST_TIMEOUT):
            self._record_at[record.topic, record.partition] = record.offset
        for partition, stretch in unknown.items():
            if partition not in failed and self._record_at[partition] < stretch.start:
                self._empty_from[partition] = stretch.start
        return {p: len(r) if r.start < self._empty_from[p] else 0 for p, r in unread.items()}
