"""What passes between a sink's two threads: a fetched batch one way, and what was committed of it the other."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from relay.inbox.consumer.offsets import SinkPosition
from relay.inbox.consumer.records import Received
from relay.kafka.cluster import Partition


@dataclass
class FetchedBatch:
    """Fetched events, and the range of offsets in each partition that they come from."""

    events: list[Received]
    starts: dict[Partition, SinkPosition]  # what the database should hold now
    ends: dict[Partition, int]  # past the last event, and past any transaction marker after it
    unfetched: Mapping[Partition, int] = field(default_factory=dict)  # each next offset, if the batch is full
    surplus: float = (
        0.0  # how far it exceeds one batch's limits, in batches. That much will return to the buffer
    )

    def offsets_after(self, count: int) -> dict[Partition, int]:
        """Where each partition stands once the first `count` events are done."""
        return self.ends | {(e.topic, e.partition): e.offset for e in reversed(self.events[count:])}


@dataclass
class Written:
    """A committed batch. The events that are `left` come again in the next."""

    offsets: dict[Partition, int]
    left: list[Received]
    applied: list[Received]
    committed_at: float = field(default_factory=time.time)
