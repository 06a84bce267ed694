"""Sends each batch in one Kafka transaction, which commits between the batch's settlement and the store's commit.

1. Send the records, and the batch's number as a group offset.
2. The store settles the rows, but does not commit.
3. Commit the intent, durably, on a second connection. The first keeps its lanes.
4. Commit in Kafka, and then in the store.

A transaction without an intent never commits. One with an intent has its number, so Kafka can say what became of it.
"""

import time
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from threading import Event

from relay.config import Settings
from relay.errors import Unavailable
from relay.kafka.clients import explain
from relay.kafka.cluster import Partition
from relay.outbox.batch import WHOLE_TOPIC, Batch, Stop
from relay.outbox.delivery.encoder import Record
from relay.outbox.delivery.rounds import Send, send_in_rounds
from relay.outbox.delivery.routes import Routes
from relay.outbox.delivery.sender import BatchAborted, Delivery
from relay.outbox.delivery.term import Ownership, Term, kafka_name
from relay.outbox.delivery.transactional_producer import (
    TOPIC_IS_UNUSABLE,
    TransactionalProducer,
    TransactionFailed,
)
from relay.outbox.store import Store
from relay.outbox.store.intents import Intent, Intents, SentRecord, identify
from relay.postgres.connection import Connection
from relay.postgres.link import CheckedLink

# A transaction cannot end while one of its partitions is down, and its id is of no use until then.
_IDS_PER_SENDER = 8
_MOST_PASSES = 3
_MOST_SENT_RECORDS = 4


class TransactionalDelivery(Delivery):
    """One sender of a transactional publisher, with its own group, batch numbers and transactional ids."""

    _producer: TransactionalProducer

    def __init__(
        self, settings: Settings, routes: Routes, stopping: Event, ownership: Ownership, sender: str
    ) -> None:
        super().__init__(settings, routes, stopping)
        self._stopping, self._ownership, self._sender = stopping, ownership, sender
        ownership.senders.append(sender)
        self._journal = CheckedLink(settings.database, self._open_journal)
        self._term = Term("", 0, {}, is_over=True)
        self._number = self._id_in_use = 0
        self._producer = self._new_producer("")
        self._is_probing = self._has_intent = False
        self._sent: list[SentRecord] = []

    def prepare(self, store: Store) -> None:
        super().prepare(store)
        self._outbox = store.name

    def ping(self) -> None:
        """An owner that cannot reach Kafka makes way for a standby that can."""
        try:
            super().ping()
        except Unavailable:
            self._ownership.end_term()
            raise

    def start_if_owner(self) -> bool:
        """Starting the producer aborts whatever a predecessor has left open under its id."""
        term = self._ownership.term
        if term is None:
            self.close()
            return False
        if term is not self._term:
            last = term.inherited[self._sender]
            self._term, self._number = term, last.number
            self._use_id(last.producer)
        try:
            if not self._producer.has_started:
                self._producer.start(self._settings.outbox.produce_timeout)
        except BatchAborted:
            return False
        except TransactionFailed as failure:
            if failure.timed_out:
                self._use_id(self._id_in_use + 1)
            raise
        return True

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Aborts if the body raises. After the intent, that leaves the batch in doubt, and so ends the term."""
        self._has_intent = False
        try:
            yield
        except BaseException as error:
            self._term.was_fenced |= isinstance(error, TransactionFailed) and error.is_fenced
            self._term.is_over |= self._has_intent or self._term.was_fenced
            if self._producer.in_transaction:
                self._producer.close()
            raise
        finally:
            self._term.release(self._sender, self._number)

    @contextmanager
    def probing(self, destination: Partition) -> Iterator[None]:
        """A probe has its destination's own transactional id, so one that cannot end blocks no other."""
        usual, self._is_probing = self._producer, True
        self._producer = self._new_producer(f"probe-{zlib.crc32(repr(destination).encode()):08x}")
        try:
            with closing(self._producer):
                yield
        finally:
            self._producer, self._is_probing = usual, False

    def commit(self, store: Store, batch: Batch) -> None:
        if not batch.acknowledged:
            return
        if not batch.all_settled:
            raise BatchAborted  # or the row that has changed would be sent twice
        producer, term = self._producer, self._term
        origin = term.token, self._id_in_use, producer.transactional_id
        intent = Intent(
            self._sender, self._number + 1, "open", *origin, self._sent, *identify(batch.acknowledged)
        )
        if not (self._write_intent(intent) and store.intents.finish(intent, "settled")):
            raise BatchAborted  # the term ends, and the owner's loop finds out why
        self._number = intent.number
        producer.commit(self._settings.outbox.produce_timeout)
        batch.acknowledged_at = time.time()

    def _write_intent(self, intent: Intent) -> bool:
        journal, self._has_intent = self._journal.open(), True
        return journal.write(intent, self._term.finished())

    def committed(self, batch: Batch) -> None:
        if batch.unavailable and not self._is_probing:
            self._use_id(self._id_in_use + 1)
        super().committed(batch)

    def close(self) -> None:
        super().close()
        self._journal.close()

    def _send_queues(
        self, queues: dict[Partition, list[Record]], send: Send, timeout: float, batch: Batch
    ) -> None:
        """A pass that meets a bad record goes on only to find the others. The next pass leaves them out."""
        if self._term.is_over:
            raise BatchAborted
        for _ in range(_MOST_PASSES):
            aborts = self._producer.aborts
            send_in_rounds(dict(queues), send, self._limits, timeout, batch)
            if self._producer.aborts == aborts:
                if batch.acknowledged:
                    self._close_batch(batch, timeout)
                return
            self._producer.close()
            good, batch.acknowledged = set(map(id, batch.acknowledged)), []
            if batch.unavailable or batch.producer_fault or batch.out_of_time:
                return
            queues = {
                p: kept for p, queue in queues.items() if (kept := [r for r in queue if id(r.row) in good])
            }
        batch.out_of_time = True

    def _close_batch(self, batch: Batch, timeout: float) -> None:
        """Adds the number to the transaction, and keeps this process's other senders from the rows."""
        producer, term, topics = self._producer, self._term, self._routes.topics
        last = {topic: (partition, offset) for (topic, partition), offset in producer.last_offsets.items()}
        self._sent = [
            SentRecord(topic, topics[topic].id, *last[topic]) for topic in list(last)[:_MOST_SENT_RECORDS]
        ]
        producer.last_offsets.clear()
        topic, group = self._sent[0].topic, kafka_name(term.identity, self._sender)
        try:
            producer.send_number(group, topic, self._number + 1, term.token, timeout)
        except TransactionFailed as failure:
            if failure.error.code() not in TOPIC_IS_UNUSABLE:
                raise
            why = f"topic {topic} refused a batch's number, which takes the Read right: {explain(failure.error)}"
            batch.unavailable[topic, WHOLE_TOPIC] = why
            batch.stops += [
                (row, Stop("waiting", why)) for row in batch.acknowledged if row.topic == topic.encode()
            ]
            batch.acknowledged = []
            return
        if not term.reserve(self._sender, batch.acknowledged):
            raise BatchAborted

    def _use_id(self, number: int) -> None:
        self._producer.close()
        self._id_in_use = number % _IDS_PER_SENDER
        self._producer = self._new_producer(str(self._id_in_use))

    def _new_producer(self, suffix: str) -> TransactionalProducer:
        name = f"{kafka_name(self._term.identity, self._sender)}.{suffix}"
        return TransactionalProducer(self._settings, self._stopping, name, self._require_token)

    def _require_token(self) -> None:
        """A publisher that was replaced must not fence its successor."""
        if self._term.is_over or not self._journal.open().has_token(self._term.token):
            self._term.is_over = True
            raise BatchAborted

    def _open_journal(self, conn: Connection) -> Intents:
        if conn.is_direct():
            conn.pipelined.keep_plans()
        return Intents(conn, self._settings, self._outbox)
