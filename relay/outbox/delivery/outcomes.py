"""Asks Kafka what became of an earlier owner's batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from threading import Event
from typing import Any

from relay.config import Settings
from relay.errors import KafkaUnavailable
from relay.kafka.cluster import Cluster
from relay.kafka.scanner import scan
from relay.outbox.delivery.term import Term, kafka_name
from relay.outbox.delivery.transactional_producer import TransactionalProducer, TransactionFailed
from relay.outbox.store.intents import Intent, SentRecord

_FENCING_TIME = 2.0

GroupOffsets = Mapping[str, list[Any]]


def read_numbers(cluster: Cluster, senders: Iterable[tuple[str, str]]) -> GroupOffsets:
    """The batch numbers that Kafka has for these identities and senders. It takes a process, so ask for many."""
    numbers: GroupOffsets = cluster.ask_coordinator(
        "offsets", groups=[kafka_name(*sender) for sender in senders]
    )
    return numbers


class Outcomes:
    """For the batches of one outbox. Its methods raise KafkaUnavailable while Kafka cannot say yet."""

    def __init__(
        self, settings: Settings, cluster: Cluster, identity: str, numbers: GroupOffsets | None = None
    ) -> None:
        """`numbers` is from `read_numbers`, if the caller has asked for several outboxes at once."""
        self._settings, self._cluster, self._identity, self._known = settings, cluster, identity, numbers

    def unknown_batch(self, intents: list[Intent]) -> tuple[Intent, int] | None:
        """A sender's last intent, and the number of a batch in Kafka that came after it or in its place."""
        for last, number, token in self._numbers(intents):
            if number > last.number or (number == last.number and token != last.token):
                return last, number
        return None

    def foreign_batch(self, term: Term) -> tuple[Intent, int] | None:
        """Likewise for a batch that another publisher has committed since this term began."""
        for last, number, token in self._numbers(term.inherited.values()):
            if number > last.number and token != term.token:
                return last, number
        return None

    def _numbers(self, intents: Iterable[Intent]) -> Iterator[tuple[Intent, int, int]]:
        """Each number that the senders' groups have, with its token. One without was set with Kafka's tools."""
        senders = {(self._identity, intent.sender): intent for intent in intents}
        numbers = self._known or read_numbers(self._cluster, senders)
        for sender, intent in senders.items():
            for _topic, _partition, number, token in numbers[kafka_name(*sender)]:
                if token and token.isdecimal():
                    yield intent, number, int(token)

    def end_transaction(self, intent: Intent, before_fencing: Callable[[], None]) -> None:
        """Spares the wait for its timeout. It cannot end everywhere while one of its partitions is down."""
        if intent.transactional_id:
            producer = TransactionalProducer(self._settings, Event(), intent.transactional_id, before_fencing)
            with closing(producer), suppress(TransactionFailed):
                producer.start(_FENCING_TIME)

    def was_committed(self, intent: Intent) -> bool | None:
        """None if Kafka no longer has the batch's number, nor any of the records that the intent names.

        The number was sent before the intent was written, so a stable read waits for the transaction's end.
        """
        where = intent.records[0].topic, 0
        found = self._cluster.group_offsets(
            kafka_name(self._identity, intent.sender), [where], stable=True
        ).get(where)
        if found and (found.offset, found.metadata) == (intent.number, str(intent.token)):
            return True
        if found and found.metadata and found.offset < intent.number:
            return False
        return next((seen for seen in map(self._is_visible, intent.records) if seen is not None), None)

    def _is_visible(self, record: SentRecord) -> bool | None:
        """Whether a record was committed or aborted. None if it is gone."""
        topic = self._cluster.describe([record.topic])[record.topic]
        if topic.error and not topic.missing:
            raise KafkaUnavailable(f"Kafka: {topic.error}")
        if topic.id != record.topic_id:
            return None
        where = record.topic, record.partition
        stable_end = self._cluster.end_offsets([where])[where]
        if stable_end <= record.offset < self._cluster.end_offsets([where], committed=False)[where]:
            raise KafkaUnavailable(
                f"Kafka: a transaction is still open in partition {where[1]} of {where[0]}"
            )
        stretch = {where: range(record.offset, record.offset + 1)}
        if any(scan(self._settings, stretch)):
            return True
        return False if any(scan(self._settings, stretch, aborted=True)) else None
