"""Checks the order demo's result from the databases and the topic, without asking any relay process."""

import json
import time
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, TopicPartition

from relay.sandbox import SandboxError
from relay.sandbox.demo.runner import WAIT_SECONDS
from relay.sandbox.demo.service import STATUSES


class Change(NamedTuple):
    """One change of an order's status, and the id of its event."""

    order: str
    status: str
    event_id: str


def read_topic(brokers: str, topic: str) -> list[Change]:
    options = {"group.id": "audit", "enable.partition.eof": True, "enable.auto.commit": False}
    changes, deadline = [], time.monotonic() + WAIT_SECONDS
    with Consumer({"bootstrap.servers": brokers, "fetch.wait.max.ms": 10, **options}) as consumer:
        unread = set(consumer.list_topics(topic, timeout=WAIT_SECONDS).topics[topic].partitions)
        consumer.assign([TopicPartition(topic, partition, OFFSET_BEGINNING) for partition in unread])
        while unread:
            if time.monotonic() > deadline:
                raise SandboxError(f"Could not read {topic} to its end in {WAIT_SECONDS} s.")
            for message in consumer.consume(1000, 0.05):
                if (error := message.error()) is None:
                    payload, event_id = (
                        json.loads(message.value() or b""),
                        dict(message.headers() or [])["id"],
                    )
                    assert isinstance(event_id, bytes)
                    changes.append(Change(payload["orderId"], payload["status"], event_id.decode()))
                elif error.code() == KafkaError._PARTITION_EOF:
                    unread.discard(message.partition())
    return changes


def _overtaken(arrivals: Sequence[Change]) -> set[Change]:
    furthest: dict[str, int] = {}
    late = set()
    for change in dict.fromkeys(arrivals):
        step = STATUSES.index(change.status)
        furthest[change.order] = max(step, furthest.get(change.order, 0))
        if step < furthest[change.order]:
            late.add(change)
    return late


def faults(written: Sequence[Change], topic: Sequence[Change], inbox: Sequence[Change]) -> dict[str, int]:
    """Counts each kind of fault. The topic may repeat an event; the inbox may not."""
    # By content, since the inbox's primary key already rules out the same id twice.
    effects = Counter((change.order, change.status) for change in inbox)
    return {
        "lost": len(set(written) - (set(topic) & set(inbox))),
        "doubled": sum(times - 1 for times in effects.values()),
        "out of order": len(_overtaken(topic) | _overtaken(inbox)),
        "sent but never committed": len({*topic, *inbox} - set(written)),
    }
