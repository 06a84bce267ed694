"""A trial transaction, which shows `relay doctor` what Kafka would refuse a transactional publisher."""

import secrets
from threading import Event

from confluent_kafka import KafkaError

from relay.config import Settings
from relay.kafka.groups import BATCH_GROUP_PREFIX
from relay.outbox.delivery.transactional_producer import TransactionalProducer, TransactionFailed


class TrialProducer(TransactionalProducer):
    """Has a transactional id and a group of its own, so it fences nobody. It sends no record, and never commits."""

    def __init__(self, settings: Settings) -> None:
        name = f"{BATCH_GROUP_PREFIX}doctor.{secrets.token_hex(8)}"
        super().__init__(settings, Event(), name, lambda: None)

    def try_number(self, topic: str, timeout: float) -> KafkaError | None:
        """Why a batch's number could not be put on this topic, if it could not. `close` aborts the transaction."""
        try:
            self._begin((), timeout)
            self.send_number(f"{BATCH_GROUP_PREFIX}doctor", topic, 0, 0, timeout)
        except TransactionFailed as failure:
            return failure.error
        return None
