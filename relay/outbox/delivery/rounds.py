"""Sends a batch in rounds, so that nothing overtakes a failure, and finds the record to blame."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from confluent_kafka import KafkaError

from relay.kafka.clients import explain
from relay.outbox.delivery.encoder import WHOLE_TOPIC, Partition, Record, Row, Stop, aggregate_of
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


@dataclass
class Delivery:
    """Rows that are in neither list were not sent, and are simply read again."""

    acknowledged: list[Row] = field(default_factory=list)
    stops: list[tuple[Row, Stop]] = field(default_factory=list)
    unavailable: dict[Partition, str] = field(default_factory=dict)
    fault: str | None = None  # the producer failed, through no fault of a topic or a row
    out_of_time: bool = False
    all_settled: bool = False  # of those acknowledged


def pack(queue: list[Record], most_bytes: int, most_records: int) -> list[Record]:
    """The longest start of the queue that fits. A record that is too large alone goes alone."""
    total = 0
    for count, record in enumerate(queue):
        total += record[3]
        if count and (total > most_bytes or count == most_records):
            return queue[:count]
    return queue


def send_in_rounds(
    queues: dict[Partition, list[Record]], send: Send, limits: SizeLimits, timeout: float, delivery: Delivery
) -> None:
    """Blocks for at most one and a half times `timeout`."""
    windows = {partition: len(queue) for partition, queue in queues.items()}
    last_start = time.monotonic() + timeout / 2
    while queues and time.monotonic() < last_start:
        batches = {p: pack(queue, limits.of(p[0]), windows[p]) for p, queue in queues.items()}
        errors = send(batches, timeout)
        for partition, batch in batches.items():
            error = errors.get(partition)
            if error is None:
                delivery.acknowledged += [record[4] for record in batch]
                queues[partition] = queues[partition][len(batch) :]
                windows[partition] *= 2
            elif error.code() not in _BAD_RECORD:
                _give_up(partition, queues.pop(partition), error, delivery)
            elif len(batch) == 1:
                queues[partition] = _blame(queues[partition], error, delivery)
            elif error.code() in _TOO_LARGE:
                limits.refused(partition[0], sum(record[3] for record in batch))
            else:
                windows[partition] = len(batch) // 2
        if any(error.code() not in _BAD_RECORD for error in errors.values()):
            return  # the producer may be a new one, which is not warm
        queues = {partition: queue for partition, queue in queues.items() if queue}
    delivery.out_of_time = bool(queues)


def _blame(queue: list[Record], error: KafkaError, delivery: Delivery) -> list[Record]:
    value, _, _, _, row = queue[0]
    why = explain(error)
    if error.code() in _TOO_LARGE:
        why += f". The payload has {len(value or b''):,} bytes: shorten it, or raise the topic's max.message.bytes"
    delivery.stops.append((row, Stop("parked", why)))
    return [record for record in queue if aggregate_of(record[4]) != aggregate_of(row)]


def _give_up(partition: Partition, queue: list[Record], error: KafkaError, delivery: Delivery) -> None:
    if error.code() in PURGED:
        return
    if error.fatal() or error.code() == KafkaError._FATAL:
        delivery.fault = f"Kafka: {explain(error)}"
        return
    topic, number = partition
    if error.code() in _TOPIC_UNAVAILABLE:
        stop = Stop("waiting", f"topic {topic}: {explain(error)}", WHOLE_TOPIC)
    else:
        stop = Stop("waiting", f"partition {number} of {topic}: {explain(error)}", number)
    delivery.unavailable[topic, stop.partition] = stop.error
    delivery.stops += [(record[4], stop) for record in queue]


def first_stops(rows: list[Row], delivery: Delivery) -> list[tuple[Row, Stop]]:
    """A row may become a hold's head only if every earlier row of its aggregate was acknowledged."""
    if not delivery.stops:
        return []
    acknowledged = set(map(id, delivery.acknowledged))
    reasons = {id(row): stop for row, stop in delivery.stops}
    heads: dict[object, Row] = {}
    for row in rows:
        if id(row) not in acknowledged:
            heads.setdefault(aggregate_of(row), row)
    return [(row, reasons[id(row)]) for row in heads.values() if id(row) in reasons]
