"""Finds each row's partition, sends the rows, and notes in the batch which were acknowledged and which stopped."""

import time
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from threading import Event

from relay.config import Settings
from relay.config.values import TOPIC_RULE, is_legal_topic
from relay.errors import KafkaUnavailable, RegistryUnavailable
from relay.kafka.cluster import Partition
from relay.outbox.batch import Batch, Stop
from relay.outbox.delivery.encoder import Encoder, Record
from relay.outbox.delivery.producer import RoundProducer
from relay.outbox.delivery.rounds import Send, SizeLimits, send_in_rounds
from relay.outbox.delivery.routes import Pin, Routes
from relay.outbox.store import Store
from relay.postgres.connection import Connection
from relay.postgres.pipeline import Statement

_MOST_RECENT_TOPICS = 32


class UnknownTopics(Exception):
    """Rolls a batch back, so that no lock is held while Kafka is asked about these topics, or schemas are fetched."""

    def __init__(self, topics: list[str]) -> None:
        self.topics = topics


class BatchAborted(Exception):
    """Rolls a batch back after its Kafka transaction was aborted. Nothing is wrong, and its rows are read again."""


class Delivery:
    """One thread's way to Kafka, with a producer of its own. `prepare` comes first.

    Here a record counts once it is acknowledged. The methods that do nothing are for `TransactionalDelivery`.
    """

    def __init__(self, settings: Settings, routes: Routes, stopping: Event) -> None:
        self._settings, self._routes = settings, routes
        self._producer = RoundProducer(settings, stopping)
        self._limits = SizeLimits()
        self._recent_topics: set[str] = set()
        self._last_counts: dict[bytes, int] = {}
        self._may_fetch = True

    def prepare(self, store: Store) -> None:
        """Follows each new store. Raises ConfigError if the table's columns do not fit the format."""
        self._encoder = Encoder(self._settings, store.name, store.mapping.columns)

    def ping(self) -> None:
        self._routes.cluster.ping()

    def start_if_owner(self) -> bool:
        """Gets ready to send a batch. Returns False while this publisher stands by."""
        return True

    def transaction(self) -> AbstractContextManager[None]:
        """Surrounds a batch's transaction in the store."""
        return nullcontext()

    def probing(self, destination: Partition) -> AbstractContextManager[None]:
        """Surrounds everything that a probe does."""
        return nullcontext()

    def pins_query(self) -> Statement:
        """Reads the pins of recent batches' topics. The store sends it with its claim, which saves a round trip."""
        return self._routes.ask_for_pins(self._recent_topics)

    def fetch_metadata(self, conn: Connection, topics: Collection[str]) -> None:
        """Describes and pins these topics, outside any transaction. Raises KafkaUnavailable if no broker answers."""
        self._fetch_schemas()
        pins = self._routes.pins(conn, topics)
        found = self._routes.refresh(topics)
        created = [
            name for name, info in found.items() if info.missing and self._producer.request_topic(name)
        ]
        found |= self._routes.refresh(created)
        for name, info in found.items():
            if not info.error and not self._producer.warm_up(name, info):
                time.sleep(0.02)  # the brokers do not agree yet
        if self._routes.pinned:
            self._routes.pin(conn, found, pins)

    def _fetch_schemas(self) -> None:
        """While the registry is down, the rows that need it wait and the others go on."""
        needed, self._encoder.schemas_needed = self._encoder.schemas_needed, {}
        with suppress(RegistryUnavailable):
            for schema in needed.values():
                schema.fetch()

    def route(self, conn: Connection, batch: Batch, *, is_probe: bool, leave_unknown: bool) -> None:
        """Finds each topic's partition count, and stops the rows of topics that cannot be used.

        Raises UnknownTopics, unless told to leave their rows waiting. A probe also tries topics that are closed.
        """
        topics, self._may_fetch = batch.topics, not leave_unknown
        if not (leave_unknown or self._routes.confirm_quiet(topics)):
            raise UnknownTopics([])  # one transaction must not wait for Kafka both here and in its rounds
        names = {topic: topic.decode(errors="replace") for topic in topics}
        pins = self._pins(conn, batch, set(filter(is_legal_topic, names.values())))
        stopped, unknown = {}, []
        for topic, name in names.items():
            if stop := self._why_unusable(name, pins.get(name), is_probe):
                stopped[topic] = stop
            elif count := self._partition_count(name, pins.get(name)):
                batch.partition_counts[topic] = count
            else:
                unknown.append(name)
                why = f"Kafka does not report the partitions that {name} is pinned to. See `relay topic show`"
                stopped[topic] = Stop("waiting", why)
        if unknown and not leave_unknown:
            raise UnknownTopics(unknown)
        self._last_counts = batch.partition_counts
        if stopped:
            batch.stop([(row, stopped[row.topic]) for row in batch.rows if row.topic in stopped])

    def encode_ahead(self, batch: Batch) -> None:
        """For the batch after the one being sent. It guesses that no partition count will change."""
        topics = batch.topics
        if topics <= (known := self._last_counts).keys():
            counts = {topic: known[topic] for topic in topics}
            batch.encoded_ahead = counts, self._encoder.queue_up(batch.rows, counts)

    def send(self, batch: Batch, probe_timeout: float | None, meanwhile: Callable[[], None] | None) -> None:
        """Blocks for up to one and a half timeouts. A probe also tries partitions that are closed.

        Raises UnknownTopics, having sent nothing, if a schema must be fetched first. `meanwhile` is called while
        Kafka's answers are awaited.
        """
        ahead = batch.encoded_ahead
        is_current = ahead and batch.sendable is batch.rows and ahead[0] == batch.partition_counts
        queues, refused = (
            ahead[1] if is_current else self._encoder.queue_up(batch.sendable, batch.partition_counts)
        )
        if refused and self._may_fetch and self._encoder.schemas_needed:
            raise UnknownTopics([])
        batch.stops += refused
        for topic, partition in list(queues):
            leaderless = partition in self._routes.topics[topic].leaderless
            closed = None if probe_timeout else self._routes.why_closed(topic, partition)
            if reason := f"partition {partition} of {topic} has no leader" if leaderless else closed:
                stop = Stop("waiting", reason, partition)
                batch.stops += [(record.row, stop) for record in queues.pop((topic, partition))]
        timeout = probe_timeout or self._settings.outbox.produce_timeout
        self._producer.fixed_headers = self._encoder.fixed_headers
        self._send_queues(queues, partial(self._producer.send, meanwhile=meanwhile), timeout, batch)
        batch.acknowledged_at = time.time()
        if batch.all_acknowledged:
            self._routes.saw(batch.partition_counts)

    def commit(self, store: Store, batch: Batch) -> None:
        """Comes between the batch's settlement and the store's commit."""

    def committed(self, batch: Batch) -> None:
        """Closes the destinations that failed. Raises KafkaUnavailable if the producer itself did."""
        if batch.unavailable or batch.producer_fault:
            self._routes.close(batch.unavailable)
            self._producer.close()
        if batch.producer_fault:
            raise KafkaUnavailable(batch.producer_fault)

    def close(self) -> None:
        self._producer.close()

    def _send_queues(
        self, queues: dict[Partition, list[Record]], send: Send, timeout: float, batch: Batch
    ) -> None:
        send_in_rounds(queues, send, self._limits, timeout, batch)

    def _pins(self, conn: Connection, batch: Batch, needed: set[str]) -> dict[str, Pin]:
        """Read under the batch's lock. A repartition takes each lane's lock after its pause, so no batch misses it."""
        pins = self._routes.read_pins(batch.pins)
        if self._routes.pinned and not pins.keys() >= needed:
            pins = self._routes.pins(conn, needed)
            has_room = len(self._recent_topics) < _MOST_RECENT_TOPICS
            self._recent_topics = needed | self._recent_topics if has_room else needed
        return pins

    def _why_unusable(self, topic: str, pin: Pin | None, is_probe: bool) -> Stop | None:
        if not is_legal_topic(topic):
            return Stop("parked", f"{topic[:300]!a} is not a legal topic: {TOPIC_RULE}")
        info = self._routes.topics.get(topic)
        if why := (info and info.error) or (None if is_probe else self._routes.why_closed(topic)):
            return Stop("waiting", why)
        if pin and pin.paused:
            return Stop("waiting", f"topic {topic} is paused for a repartition")
        return None

    def _partition_count(self, topic: str, pin: Pin | None) -> int | None:
        """How many partitions keys are spread over, or None until the topic's metadata is fetched."""
        info = self._routes.topics.get(topic)
        if not (info and self._producer.is_warm(topic, info)):
            return None
        if not self._routes.pinned:
            return info.partitions
        return (
            pin.partitions if pin and pin.topic_id == info.id and pin.partitions <= info.partitions else None
        )
