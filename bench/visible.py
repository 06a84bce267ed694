"""Counts the events that a consumer at read_committed could have, without the cost of consuming them.

End offsets will not do: they count markers, aborted records and open transactions too. So this reads the header of each
record batch in the broker's log files. With one broker, a batch that is in the log is below the high watermark.
"""

import os
import struct
from collections import deque
from dataclasses import dataclass

# Length after its own field, attributes, producer id and number of records, in version 2 of the record format.
_BATCH_HEADER = struct.Struct(">8xi9xh20xq6xi")
_BEFORE_LENGTH_COUNTS = 12
_TRANSACTIONAL, _CONTROL = 0x10, 0x20
# A marker is one record. Five one-byte fields come before its key: a version, then 1 for a commit or 0 for an abort.
_MARKER = struct.Struct(">5x2xh")


@dataclass
class _Batch:
    producer: int
    events: int
    is_open: bool


class _PartitionLog:
    def __init__(self, folder):
        self._folder, self._positions = folder, {}
        self.visible = 0
        self.unstable = deque()  # from the first batch of the oldest open transaction

    def catch_up(self):
        for segment in sorted(self._folder.glob("*.log")):
            with segment.open("rb", buffering=0) as file:
                self._positions[segment] = self._read(file.fileno(), self._positions.get(segment, 0))

    def _read(self, file, position):
        """Returns the position after the last whole batch."""
        size = os.fstat(file).st_size
        while position + _BATCH_HEADER.size <= size:
            start = os.pread(file, _BATCH_HEADER.size + _MARKER.size, position)
            length, attributes, producer, events = _BATCH_HEADER.unpack_from(start)
            if (end := position + _BEFORE_LENGTH_COUNTS + length) > size:
                break
            if attributes & _CONTROL:
                self._end_transaction(producer, committed=_MARKER.unpack_from(start, _BATCH_HEADER.size)[0])
            else:
                self.unstable.append(_Batch(producer, events, is_open=bool(attributes & _TRANSACTIONAL)))
            while self.unstable and not self.unstable[0].is_open:
                self.visible += self.unstable.popleft().events
            position = end
        return position

    def _end_transaction(self, producer, committed):
        for batch in self.unstable:
            if batch.is_open and batch.producer == producer:
                batch.is_open, batch.events = False, batch.events if committed else 0


class VisibleEvents:
    """Of one topic. Each call reads only what was written since the last."""

    def __init__(self, broker, topic, partitions):
        self._logs = [_PartitionLog(broker.data / f"{topic}-{number}") for number in range(partitions)]

    def count(self):
        return sum(log.visible for log in self._caught_up())

    def has_open_transaction(self):
        return any(log.unstable for log in self._caught_up())

    def _caught_up(self):
        for log in self._logs:
            log.catch_up()
        return self._logs
