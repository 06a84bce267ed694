"""One round: a single Kafka record batch for each partition, and its answer."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import chain, repeat
from threading import Event
from typing import Any, cast

from confluent_kafka import KafkaError, KafkaException, Message, Producer

from relay.config import Settings, limits
from relay.errors import KafkaUnavailable
from relay.formats import RecordHeaders
from relay.kafka.clients import REQUEST_TIMEOUT, build_client, explain
from relay.kafka.cluster import Partition, TopicInfo
from relay.outbox.delivery.encoder import Record, fill_standard_headers

# Just under the brokers' default max.message.bytes.
ROUND_BYTES = 1_000_000

_STOP_PATIENCE = 2.0
_REQUIRED = {
    "enable.idempotence": True,
    "acks": "all",
    # Nothing expires, or leaves before the flush, or is cut in two: a round is exactly one record batch.
    "message.timeout.ms": 0,
    "linger.ms": 900_000,
    "batch.size": 2 * ROUND_BYTES,
    "batch.num.messages": 1_000_000,
    "message.max.bytes": 2 * limits.EVENT_BYTES,
    "queue.buffering.max.messages": 1_000_000,
}
_DEFAULTS = {"retry.backoff.ms": 20, "retry.backoff.max.ms": 250}

# The client raises a fatal error in any of these forms, depending on what it was doing at the time.
CLIENT_ERRORS: tuple[Any, ...] = (KafkaException, SystemError, KafkaError)
PURGED = (KafkaError._PURGE_QUEUE, KafkaError._PURGE_INFLIGHT)
TIMED_OUT = KafkaError(KafkaError._TIMED_OUT, "no acknowledgement in time")
UNSENT = KafkaError(KafkaError._PURGE_QUEUE, "not sent")
UNCONFIRMED = KafkaError(KafkaError._FATAL, "the producer could not confirm a round")


class RoundProducer:
    """A Kafka producer that sends nothing until it is flushed. After any failure its client is replaced."""

    def __init__(self, settings: Settings, stopping: Event) -> None:
        self._settings, self._stopping = settings, stopping
        self._required: dict[str, object] = dict(_REQUIRED)
        self._defaults: dict[str, object] = dict(_DEFAULTS)
        self._client: Producer | None = None
        self.last_offsets: dict[Partition, int] = {}  # of the last record that each partition stored
        self.fixed_headers: RecordHeaders = {}  # for the records that have just the standard ones
        self._waiter = ThreadPoolExecutor(1, thread_name_prefix="flush")
        self._warm: dict[str, tuple[str, int]] = {}

    @property
    def client(self) -> Producer:
        if self._client is None:
            # Each new client would print a lasting fatal error again, raw. In a queue that nobody reads, it
            # goes with the client.
            quiet = {"debug", "log_level"}.isdisjoint(self._settings.kafka.properties)
            self._client = build_client(
                Producer, self._settings, self._required, {**self._defaults, "log.queue": quiet}
            )
        return self._client

    def close(self) -> None:
        """Drops whatever is unconfirmed. The next client reads its files afresh."""
        client, self._client = self._client, None
        self._warm.clear()
        self.last_offsets.clear()
        if client is not None:
            with suppress(*CLIENT_ERRORS):
                client.purge(blocking=False)

    def is_warm(self, topic: str, info: TopicInfo) -> bool:
        """Whether the client knows the topic's partitions. Otherwise it would send a round in pieces."""
        return self._warm.get(topic) == (info.id, info.partitions)

    def request_topic(self, topic: str) -> int:
        """Returns the partitions that the client now knows. A broker that creates topics creates this one."""
        try:
            found = self.client.list_topics(topic, timeout=REQUEST_TIMEOUT).topics.get(topic)
        except KafkaException as error:
            raise KafkaUnavailable(f"Kafka: {explain(error.args[0])}") from None
        return len(found.partitions) if found and not found.error else 0

    def warm_up(self, topic: str, info: TopicInfo) -> bool:
        if topic in self._warm and self._warm[topic][0] != info.id:
            self.close()  # its sequence numbers belong to the deleted topic
        if not self.is_warm(topic, info) and self.request_topic(topic) >= info.partitions:
            self._warm[topic] = info.id, info.partitions
        return self.is_warm(topic, info)

    def send(
        self,
        batches: Mapping[Partition, list[Record]],
        timeout: float,
        meanwhile: Callable[[], None] | None = None,
    ) -> dict[Partition, KafkaError]:
        """Blocks for up to `timeout`. A partition that is not in the result has stored its whole batch."""
        reports: dict[Partition, list[KafkaError | int | None]] = {partition: [] for partition in batches}
        try:
            for partition, records in batches.items():
                self._enqueue(partition, records, partial(_report, reports[partition]))
        except (KafkaException, BufferError) as error:
            # Part of a batch may be queued. None of this round is flushed.
            refusal = self._fatal_error() or cause_of(error)
            self.close()
            return dict.fromkeys(batches, UNSENT) | {partition: refusal}
        if failure := self._flush_during(meanwhile, timeout) if meanwhile else self._flush(timeout):
            self.close()
        verdicts = {p: _verdict(reports[p], len(batches[p]), failure or UNCONFIRMED) for p in batches}
        if failure and all(verdict is not failure for verdict in verdicts.values()):
            return dict.fromkeys(batches, failure)  # or the next round would go to a client without metadata
        self.last_offsets |= {p: cast(int, reports[p][-1]) for p in batches if verdicts[p] is None}
        return {partition: error for partition, error in verdicts.items() if error is not None}

    def _enqueue(self, partition: Partition, records: list[Record], report: Any) -> None:
        produce, (topic, number) = self.client.produce, partition
        # A record batch is stored whole, so the offsets of its two ends count every record between them.
        # That spares a Python call, and a handover of the interpreter lock, for each record.
        reports = chain([report], repeat(None, len(records) - 2), [report])
        standard: Any = dict(self.fixed_headers)  # the client copies it
        for record, callback in zip(records, reports, strict=False):
            headers: Any = record.headers or fill_standard_headers(standard, record.row)
            produce(topic, record.value, record.key, number, callback, None, 0, headers)

    def _flush_during(self, work: Callable[[], None], timeout: float) -> KafkaError | None:
        """The wait goes to another thread, and not the work: rows that one core made are slow to use on another."""
        flushed = self._waiter.submit(self._flush, timeout)
        try:
            work()
        finally:
            failure = flushed.result()
        return failure

    def _flush(self, timeout: float) -> KafkaError | None:
        """Returns why some reports may be missing."""
        deadline = time.monotonic() + timeout
        try:
            # Longer flushes can lose a report when a fatal error arrives with it.
            while self.client.flush(0.1):
                if self._stopping.is_set():
                    deadline = min(deadline, time.monotonic() + _STOP_PATIENCE)
                if time.monotonic() >= deadline:
                    return TIMED_OUT
        except CLIENT_ERRORS as error:
            return cause_of(error)
        return None

    def _fatal_error(self) -> KafkaError | None:
        """`produce` says only that there was one."""
        try:
            self.client.poll(0)
        except CLIENT_ERRORS as error:
            return cause_of(error)
        return None


def cause_of(error: object) -> KafkaError:
    cause = error.__cause__ if isinstance(error, SystemError) else error
    found = cause.args[0] if isinstance(cause, KafkaException) else cause
    return found if isinstance(found, KafkaError) else UNCONFIRMED


def _report(reports: list[KafkaError | int | None], error: KafkaError | None, message: Message) -> None:
    reports.append(error or message.offset())


def _verdict(reports: list[KafkaError | int | None], sent: int, unreported: KafkaError) -> KafkaError | None:
    for report in reports:
        if isinstance(report, KafkaError):
            # A fatal error purges the queue, and the reports say only that.
            return unreported if report.code() in PURGED else report
    if len(reports) < min(sent, 2):
        return unreported
    first, last = reports[0], reports[-1]
    # A report can come with neither an error nor an offset, for a record that was never stored.
    stored = isinstance(first, int) and isinstance(last, int) and first >= 0 and last - first + 1 == sent
    return None if stored else UNCONFIRMED
