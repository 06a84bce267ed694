"""Sends a batch in rounds, so that nothing overtakes a failure, and finds the record to blame."""

import time
from collections.abc import Callable, Mapping
from operator import attrgetter

from confluent_kafka import KafkaError

from relay.kafka.clients import explain
from relay.kafka.cluster import Partition
from relay.outbox.batch import WHOLE_TOPIC, Batch, Stop
from relay.outbox.delivery.encoder import Record
from relay.outbox.delivery.producer import PURGED, ROUND_BYTES

Send = Callable[[Mapping[Partition, list[Record]], float], dict[Partition, KafkaError]]

_TOO_LARGE = (KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.RECORD_LIST_TOO_LARGE)
_BAD_RECORD = (*_TOO_LARGE, KafkaError.INVALID_RECORD, KafkaError.INVALID_MSG, KafkaError.TOPIC_EXCEPTION)
_TOPIC_UNAVAILABLE = (KafkaError.TOPIC_AUTHORIZATION_FAILED, KafkaError._UNKNOWN_TOPIC)
_LIMIT_MEMORY = 300.0


class SizeLimits:
    """What each topic takes in one record batch, learned from refusals: that needs no right to its config."""

    def __init__(self) -> None:
        self._learned: dict[str, tuple[int, float]] = {}

    def of(self, topic: str) -> int:
        limit, until = self._learned.get(topic, (ROUND_BYTES, 0))
        return limit if time.monotonic() < until else ROUND_BYTES

    def refused(self, topic: str, size: int) -> None:
        self._learned[topic] = min(self.of(topic), size // 2), time.monotonic() + _LIMIT_MEMORY


def pack(queue: list[Record], most_bytes: int, most_records: int) -> list[Record]:
    """The longest start of the queue that fits. A record that is too large alone goes alone."""
    if len(queue) <= most_records and sum(map(attrgetter("size"), queue)) <= most_bytes:
        return queue
    total = 0
    for count, record in enumerate(queue):
        total += record.size
        if count and (total > most_bytes or count == most_records):
            return queue[:count]
    return queue


def send_in_rounds(
    queues: dict[Partition, list[Record]], send: Send, limits: SizeLimits, timeout: float, batch: Batch
) -> None:
    """Sends each partition's queue, and notes the results in `batch`. Blocks for at most 1.5 times `timeout`."""
    stored = _send_rounds(queues, send, limits, timeout, batch)
    if sum(map(len, stored)) == len(batch.rows):
        batch.acknowledged = batch.rows  # in outbox order, so that a mark visits each page once
    else:
        batch.acknowledged = [record.row for records in stored for record in records]


def _send_rounds(
    queues: dict[Partition, list[Record]], send: Send, limits: SizeLimits, timeout: float, batch: Batch
) -> list[list[Record]]:
    """Returns the record batches that were stored."""
    stored = []
    windows = {partition: len(queue) for partition, queue in queues.items()}
    last_start = time.monotonic() + timeout / 2
    while queues and time.monotonic() < last_start:
        records = {p: pack(queue, limits.of(p[0]), windows[p]) for p, queue in queues.items()}
        errors = send(records, timeout)
        for partition, sent in records.items():
            error = errors.get(partition)
            if error is None:
                stored.append(sent)
                queues[partition] = queues[partition][len(sent) :]
                windows[partition] *= 2
            elif error.code() not in _BAD_RECORD:
                _leave_waiting(partition, queues.pop(partition), error, batch)
            elif len(sent) == 1:
                queues[partition] = _park_first(queues[partition], error, batch)
            elif error.code() in _TOO_LARGE:
                limits.refused(partition[0], sum(record.size for record in sent))
            else:
                windows[partition] = len(sent) // 2
        if any(error.code() not in _BAD_RECORD for error in errors.values()):
            return stored  # the producer may have been replaced, and would have no metadata yet
        queues = {partition: queue for partition, queue in queues.items() if queue}
    batch.out_of_time = bool(queues)
    return stored


def _park_first(queue: list[Record], error: KafkaError, batch: Batch) -> list[Record]:
    value, row = queue[0].value, queue[0].row
    why = explain(error)
    if error.code() in _TOO_LARGE:
        why += f". The payload has {len(value or b''):,} bytes: shorten it, or raise the topic's max.message.bytes"
    batch.stops.append((row, Stop("parked", why)))
    return [record for record in queue if record.row.aggregate != row.aggregate]


def _leave_waiting(partition: Partition, queue: list[Record], error: KafkaError, batch: Batch) -> None:
    if error.code() in PURGED:
        return
    if error.fatal() or error.code() == KafkaError._FATAL:
        batch.producer_fault = f"Kafka: {explain(error)}"
        return
    topic, number = partition
    if error.code() in _TOPIC_UNAVAILABLE:
        stop = Stop("waiting", f"topic {topic}: {explain(error)}", WHOLE_TOPIC)
    else:
        stop = Stop("waiting", f"partition {number} of {topic}: {explain(error)}", number)
    batch.unavailable[topic, stop.partition] = stop.error
    batch.stops += [(record.row, stop) for record in queue]
