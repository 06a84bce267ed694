"""A producer whose rounds belong to a Kafka transaction."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import lru_cache
from threading import Event
from typing import Any

from confluent_kafka import Consumer, KafkaError, Producer, TopicPartition

from relay.config import Settings
from relay.errors import KafkaUnavailable
from relay.kafka.clients import explain
from relay.kafka.cluster import Partition
from relay.outbox.delivery.encoder import Record
from relay.outbox.delivery.producer import (
    CLIENT_ERRORS,
    PURGED,
    TIMED_OUT,
    UNCONFIRMED,
    RoundProducer,
    cause_of,
)
from relay.runtime import metrics

TOPIC_IS_UNUSABLE = (KafkaError.TOPIC_AUTHORIZATION_FAILED, KafkaError.UNKNOWN_TOPIC_OR_PART)

_ABORT_TIME = 1.0
# The coordinator refuses a transaction while it writes the last one's markers, which takes about this long.
_RETRY_BACKOFF_MS = 2
_FENCED = (KafkaError._FENCED, KafkaError.PRODUCER_FENCED, KafkaError.INVALID_PRODUCER_EPOCH)
# What a partition reports when the transaction has failed elsewhere.
_FOLLOW_ON_ERRORS = (*PURGED, UNCONFIRMED.code(), KafkaError._STATE)


class TransactionFailed(KafkaUnavailable):
    """A transaction cannot go on, through no fault of one record."""

    def __init__(self, error: KafkaError) -> None:
        super().__init__(f"Kafka: {explain(error)}")
        self.error = error

    @property
    def is_fenced(self) -> bool:
        """Another producer has taken the id, or the transaction has timed out."""
        return self.error.code() in _FENCED

    @property
    def timed_out(self) -> bool:
        return self.error.code() in (KafkaError._TIMED_OUT, KafkaError._TRANSPORT) or self.error.retriable()


def transaction_timeout(settings: Settings) -> float:
    """Longer than a batch's rounds, and no longer than need be: a dead publisher's transaction blocks readers."""
    return max(2 * settings.outbox.produce_timeout, 1)


class TransactionalProducer(RoundProducer):
    """One transactional id. Any failure aborts the transaction, and the client is then replaced.

    A client that is kept after a refused record has a gap in its sequence numbers, which fails its next transaction.
    `before_start` raises unless this publisher may fence others.
    """

    def __init__(
        self, settings: Settings, stopping: Event, transactional_id: str, before_start: Callable[[], None]
    ) -> None:
        super().__init__(settings, stopping)
        self.transactional_id, self._before_start = transactional_id, before_start
        self._required |= {
            "transactional.id": transactional_id,
            "transaction.timeout.ms": int(1000 * transaction_timeout(settings)),
        }
        self._defaults |= {"retry.backoff.ms": _RETRY_BACKOFF_MS}
        self.has_started = self.in_transaction = False
        self.aborts = 0
        self._abort_cause: KafkaError | None = None

    def start(self, timeout: float) -> None:
        """Fences the id's earlier producers, and ends their transaction one way or the other."""
        self._before_start()
        with self._closing_on_failure():
            # Without a connection, the client would wait a second before it looked for its coordinator again.
            self.client.cluster_id(timeout)
            self.client.init_transactions(timeout)
        self.has_started = True

    def send(
        self,
        batches: Mapping[Partition, list[Record]],
        timeout: float,
        meanwhile: Callable[[], None] | None = None,
    ) -> dict[Partition, KafkaError]:
        """Begins a transaction if none is open. If it returns any error, nothing that was sent in it counts.

        It returns only the partitions that are to blame. If none is, it raises TransactionFailed.
        """
        topics = {topic for topic, _ in batches}
        try:
            self._begin(topics, timeout)
        except TransactionFailed as failure:
            if not failure.timed_out:
                raise
            return dict.fromkeys(batches, TIMED_OUT)
        if not (errors := super().send(batches, timeout, meanwhile)):
            return errors
        self.close()
        cause = self._abort_cause or UNCONFIRMED
        for error in (cause, *errors.values()):
            if error.code() in _FENCED or error.fatal():
                raise TransactionFailed(error)
        if blamed := {p: error for p, error in errors.items() if error.code() not in _FOLLOW_ON_ERRORS}:
            return blamed
        if cause.code() not in TOPIC_IS_UNUSABLE:
            raise TransactionFailed(cause)
        if len(topics) == 1:
            return dict.fromkeys(batches, cause)
        for topic in topics:  # the client does not say which one it is
            blamed |= self.send({p: batches[p] for p in batches if p[0] == topic}, timeout)
            self.close()
        return blamed

    def send_number(self, group: str, topic: str, number: int, token: int, timeout: float) -> None:
        """Makes a batch's number part of the transaction, as the group's offset in the topic's first partition."""
        with self._closing_on_failure():
            offset = TopicPartition(topic, 0, number, str(token))
            self.client.send_offsets_to_transaction([offset], _metadata_of(group), timeout)

    def commit(self, timeout: float) -> None:
        """If this raises, the transaction may have committed all the same."""
        self.in_transaction = False
        with self._closing_on_failure():
            self.client.commit_transaction(timeout)

    def close(self) -> None:
        """An abort that gets no answer is left to the id's next producer, or to the transaction's timeout."""
        client, aborting = self._client, self.in_transaction
        self.has_started = self.in_transaction = False
        if client is not None and aborting:
            self.aborts += 1
            metrics.ABORTS.labels(self._settings.outbox.label).inc()
            self._abort_cause = _error_of_transaction(client)
            with suppress(*CLIENT_ERRORS):
                client.purge(blocking=False)
                client.abort_transaction(_ABORT_TIME)
        super().close()

    def _begin(self, topics: Collection[str], timeout: float) -> None:
        if not self.has_started:
            self.start(timeout)
        for topic in topics:
            if topic not in self._warm:  # the client was replaced since the batch was routed
                self.request_topic(topic)
        if not self.in_transaction:
            with self._closing_on_failure():
                self.client.begin_transaction()
            self.in_transaction = True

    @contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except CLIENT_ERRORS as error:
            self.close()
            raise TransactionFailed(cause_of(error)) from None


def _error_of_transaction(client: Producer) -> KafkaError | None:
    """Why an open transaction cannot go on. The client says so only when it refuses a call, so this provokes one."""
    try:
        client.begin_transaction()
    except CLIENT_ERRORS as refusal:
        if (error := cause_of(refusal)).code() != KafkaError._STATE:
            return error
    return None


@lru_cache(maxsize=64)
def _metadata_of(group: str) -> Any:
    """For a group that nobody joins. The consumer has no broker to connect to."""
    with closing(Consumer({"group.id": group, "log_level": 0})) as consumer:
        return consumer.consumer_group_metadata()
