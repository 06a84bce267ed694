"""What the publisher's tests share."""

import contextlib
import json
from collections import Counter, defaultdict

from confluent_kafka import KafkaException
from confluent_kafka.admin import NewPartitions

from relay.config import Settings
from relay.errors import KafkaUnavailable
from relay.kafka.cluster import Cluster
from relay.outbox.pacing import Pace
from relay.outbox.service import OutboxService
from tests.support.waiting import wait_until

INSERT = """
INSERT INTO outbox (aggregate_type, aggregate_id, event_type, event_id, payload, topic)
VALUES ('order', %s, 'Changed', %s, %s, %s)
"""
INSERT_MANY = """
INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload, topic)
SELECT 'order', %(prefix)s || n %% %(aggregates)s, 'Changed', to_jsonb(repeat('x', %(size)s)), %(topic)s
FROM generate_series(1, %(count)s) n
"""


def insert(target, aggregate, event_id, *, size=0, topic=None):
    """`target` is a Database, or a connection in the middle of its transaction."""
    target.execute(INSERT, [aggregate, event_id, json.dumps("x" * size), topic])


def insert_many(target, count, *, aggregates=None, prefix="many-", size=0, topic=None):
    values = {"count": count, "aggregates": aggregates or count, "prefix": prefix, "size": size}
    target.execute(INSERT_MANY, values | {"topic": topic})


def pending(database):
    return database.column("SELECT event_id FROM outbox WHERE published_at IS NULL ORDER BY id")


def holds(database):
    return dict(database.execute("SELECT event_id, state FROM relay.outbox_holds"))


def ids(records, key=None):
    """In order of first appearance."""
    return list(dict.fromkeys(r.header("id") for r in records if key is None or r.key == key.encode()))


def assert_in_outbox_order(records):
    sequences = defaultdict(dict)
    for record in records:
        sequences[record.key][int(record.header("sequence"))] = None
    assert sequences
    assert [key for key, seen in sequences.items() if list(seen) != sorted(seen)] == []


def grow(topics, topic, partitions):
    topics.admin.create_partitions([NewPartitions(topic, partitions)])[topic].result(60)

    def led():
        with contextlib.suppress(KafkaException):
            return len(topics.end_offsets(topic)) == partitions

    wait_until(led)


def delete(topics, topic):
    topics.admin.delete_topics([topic])[topic].result(60)
    wait_until(lambda: topic not in topics.admin.list_topics(timeout=60).topics)


def failures(publisher):
    return publisher.metric("relay_errors_total")


def wait_for_failures(publisher, count):
    before = failures(publisher)
    publisher.wait_for(lambda: failures(publisher) >= before + count)


def outages(publisher):
    return Counter((line["loop"], line["kind"]) for line in publisher.logs("outage", level="error"))


class Rig:
    """A publisher's loops in this process, stepped by the test, so that it decides what happens between steps."""

    def __init__(self, database, brokers, retry=None, timeout=60, registry=None, **outbox):
        self.database = database
        self.settings = Settings.model_validate(
            {
                "database": {"url": database.url, "timeout": timeout},
                "kafka": {"brokers": brokers},
                "outbox": {"produce_timeout": 30} | outbox,
                "registry": registry or {},
                "retry": retry or {"attempts": 1},
            }
        )
        service = OutboxService(self.settings, Cluster(self.settings, timeout=30))
        self.routes, self.health = service.routes, service.health
        self.worker, self.retrier, self.upkeep = service.workers[0], service.retrier, service.upkeep
        self.owner, self.spare = service.owner, service.workers[-1]

    @property
    def store(self):
        return self.worker.link.open()

    def take_over(self):
        """Steps the owner's loop until this publisher has a term."""

        def has_term():
            try:
                self.owner.step()
            except KafkaUnavailable:  # a new cluster's coordinators take a moment
                self.owner.recover()
            return self.owner._ownership.term

        return wait_until(has_term)

    def step(self):
        """Returns whether it found anything to do."""
        if self.owner:
            self.take_over()
        self.worker._pace = Pace()
        self.worker.step()
        return not self.worker._pace.last_empty_poll

    def publish(self):
        """Steps until a poll finds nothing, and returns the number of batches."""
        for batches in range(2000):
            if not self.step():
                return batches
        raise AssertionError("The worker never ran out of work")

    def run_until(self, condition):
        def turn():
            self.retrier.step()
            self.publish()
            return condition()

        return wait_until(turn)

    def close(self):
        self.worker.close()
        self.retrier.close()
        self.upkeep.close()
        if self.owner:
            self.owner.close()
