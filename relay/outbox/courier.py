"""Carries rows that are already claimed to Kafka, and settles them. One for each thread that publishes."""

import time
from collections.abc import Collection, Mapping
from operator import itemgetter
from threading import Event

import structlog

from relay.config import Settings
from relay.config.values import TOPIC_RULE, is_legal_topic
from relay.errors import KafkaUnavailable
from relay.outbox.delivery.encoder import Encoder, Row, Stop, aggregate_of
from relay.outbox.delivery.producer import RoundProducer
from relay.outbox.delivery.rounds import Delivery, SizeLimits, first_stops, send_in_rounds
from relay.outbox.delivery.routes import Pin, Routes
from relay.outbox.store.floors import Lift
from relay.outbox.store.rehearsal import LostConnections, Rehearsal
from relay.outbox.store.settlement import SettlementHealth
from relay.outbox.store.table import OutboxLink
from relay.postgres.connection import Connection
from relay.runtime import metrics

log = structlog.get_logger()

Pins = dict[str, Pin]

_LOGGED_STOPS = 5
_USUAL_TOPICS = 32


class NewTopics(Exception):
    """Ends the transaction, so that no lane is held while Kafka is asked about these topics."""

    def __init__(self, topics: list[str]) -> None:
        self.topics = topics


class Courier(OutboxLink):
    def __init__(
        self, settings: Settings, routes: Routes, stopping: Event, health: SettlementHealth | None = None
    ) -> None:
        super().__init__(settings)
        self._routes, self._label = routes, settings.outbox.table
        self._producer = RoundProducer(settings, stopping)
        self._limits = SizeLimits()
        self.health = health or SettlementHealth(settings)
        self._losses = LostConnections()
        self._usual_topics: set[str] = set()

    def opened(self) -> None:
        self.outbox.check_writable(self._link.conn)
        self._encoder = Encoder(self._settings.outbox, self.outbox.name, self.outbox.mapping.columns)
        self.lift = Lift(self.outbox)

    def keep_plans(self) -> None:
        self._link.conn.pipelined.keep_plans()

    def close(self) -> None:
        super().close()
        self._producer.close()

    def claim(self, conn: Connection, most_lanes: int, most_rows: int) -> tuple[list[int], list[Row], Pins]:
        """Begins the transaction. The pins of recent batches' topics come along, for `deliver`."""
        asked = self._routes.ask_for_pins(self._usual_topics)
        lanes, rows, [pins] = self.outbox.claim(conn, most_lanes, most_rows, asked)
        return lanes, rows, self._routes.read_pins(pins)

    def learn(self, topics: Collection[str]) -> None:
        """Runs outside any transaction. Raises KafkaUnavailable while no broker answers."""
        conn = self._link.conn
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

    def deliver(
        self,
        conn: Connection,
        rows: list[Row],
        *,
        pins: Pins | None = None,
        timeout: float = 0,
        probing: bool = False,
        last_try: bool = False,
        attempts: Mapping[int, int] | None = None,
    ) -> Delivery:
        """`probing` also tries destinations that are closed. `attempts` is given for the heads of holds.

        Raises NewTopics before it sends anything, except on the `last_try`, when their rows wait instead.
        """
        delivery = Delivery()
        topics = set(map(itemgetter(3), rows))
        if not (last_try or self._routes.confirm_quiet(topics)):
            raise NewTopics([])  # the wait for Kafka must not add to the rounds' in one transaction
        counts, stopped_topics, new = self._partition_counts(conn, topics, pins or {}, probing)
        if new and not last_try:
            raise NewTopics(new)
        for name in new:
            why = f"Kafka does not report the partitions that {name} is pinned to. See `relay topic show`"
            stopped_topics[name.encode()] = Stop("waiting", why)
        locked = self.outbox.locked(conn, rows)
        sendable = (
            self._set_aside(rows, stopped_topics, locked, delivery) if stopped_topics or locked else rows
        )
        if sendable and (attempts or self.health.in_doubt):
            rehearsal = Rehearsal(conn, self.outbox, self.health, self._losses, attempts or {})
            sendable, unsettled = rehearsal.screen(sendable)
            delivery.stops += unsettled
        queues, refused = self._encoder.queue_up(sendable, counts)
        delivery.stops += refused
        for topic, partition in list(queues):
            leaderless = partition in self._routes.topics[topic].leaderless
            closed = None if probing else self._routes.why_closed(topic, partition)
            if reason := f"partition {partition} of {topic} has no leader" if leaderless else closed:
                stop = Stop("waiting", reason, partition)
                delivery.stops += [(record[4], stop) for record in queues.pop((topic, partition))]
        timeout = timeout or self._settings.outbox.produce_timeout
        send_in_rounds(queues, self._producer.send, self._limits, timeout, delivery)
        delivery.stops = first_stops(rows, delivery)
        if len(delivery.acknowledged) == len(rows):
            delivery.acknowledged = rows  # in outbox order, which is kinder to the table's pages
            self._routes.saw(topics)
        self._observe(delivery.acknowledged)
        return delivery

    def settle(self, conn: Connection, delivery: Delivery, attempts: dict[int, int] | None = None) -> None:
        """`attempts` is given for rows that are the heads of holds."""
        try:
            if delivery.acknowledged:
                started = time.monotonic()
                delivery.all_settled = self.outbox.settle(conn, delivery.acknowledged)
                self.health.settled(len(delivery.acknowledged), time.monotonic() - started)
            self.outbox.hold(conn, delivery.stops, attempts or {})
        except Exception:
            self.health.failed()  # only the batches that follow pay for rehearsals
            raise

    def report(self, delivery: Delivery) -> None:
        """Follows the commit. Raises KafkaUnavailable if the producer itself failed."""
        metrics.PUBLISHED.labels(self._label).inc(len(delivery.acknowledged))
        parked = [(row, stop) for row, stop in delivery.stops if stop.state == "parked"]
        if parked:
            metrics.ERRORS.labels("bad_event").inc(len(parked))
        for row, stop in parked[:_LOGGED_STOPS]:
            topic, key, event_id = ((part or b"")[:200].decode(errors="replace") for part in row[3:6])
            names = {"topic": topic, "aggregate_id": key, "event_id": event_id}
            log.warning("parked", outbox=self.outbox.name, **names, error=stop.error, in_batch=len(parked))
        if delivery.unavailable or delivery.fault:
            self._routes.close(delivery.unavailable)
            self._producer.close()
        if delivery.fault:
            raise KafkaUnavailable(delivery.fault)

    def _partition_counts(
        self, conn: Connection, topics: set[bytes], pins: Pins, probing: bool
    ) -> tuple[dict[bytes, int], dict[bytes, Stop], list[str]]:
        names = {topic: topic.decode(errors="replace") for topic in topics}
        stopped = {
            topic: Stop("parked", f"{name[:300]!a} is not a legal topic: {TOPIC_RULE}")
            for topic, name in names.items()
            if not is_legal_topic(name)
        }
        legal = {topic: name for topic, name in names.items() if topic not in stopped}
        # Read under the lanes' locks: a repartition passes through those after it commits its pause.
        if self._routes.pinned and not pins.keys() >= (needed := set(legal.values())):
            pins = self._routes.pins(conn, needed)
            room = len(self._usual_topics) < _USUAL_TOPICS
            self._usual_topics = needed | self._usual_topics if room else needed
        counts, new = {}, []
        for topic, name in legal.items():
            info, pin = self._routes.topics.get(name), pins.get(name)
            if why := (info and info.error) or (None if probing else self._routes.why_closed(name)):
                stopped[topic] = Stop("waiting", why)
            elif pin and pin.paused:
                stopped[topic] = Stop("waiting", f"topic {name} is paused for a repartition")
            elif not (info and self._producer.is_warm(name, info)):
                new.append(name)
            elif not self._routes.pinned:
                counts[topic] = info.partitions
            elif pin and pin.topic_id == info.id and pin.partitions <= info.partitions:
                counts[topic] = pin.partitions
            else:
                new.append(name)
        return counts, stopped, new

    @staticmethod
    def _set_aside(
        rows: list[Row], topics: dict[bytes, Stop], locked: list[Row], delivery: Delivery
    ) -> list[Row]:
        stops = {id(row): Stop("locked", "another transaction has locked the row") for row in locked}
        held, sendable = set(), []
        for row in rows:
            if stop := topics.get(row[3]) or stops.get(id(row)):
                delivery.stops.append((row, stop))
                held.add(aggregate_of(row))
            elif aggregate_of(row) not in held:
                sendable.append(row)
        return sendable

    def _observe(self, rows: list[Row]) -> None:
        if rows:
            now = time.time()
            ages = [
                now - created if created < now else 0.0 for row in rows if (created := row[9]) is not None
            ]
            metrics.PUBLISH_TIME.observe(self._label, ages)
            metrics.PUBLISH_BATCH.observe(self._label, [len(rows)])
