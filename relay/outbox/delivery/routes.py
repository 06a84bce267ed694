"""What a process knows about its topics: their partitions, their pins, and which of them refuse records."""

import time
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from relay.config import Settings
from relay.errors import KafkaUnavailable
from relay.kafka.cluster import Cluster, Partition, TopicInfo, partitions_of
from relay.outbox.batch import WHOLE_TOPIC
from relay.postgres.connection import Connection, opening
from relay.postgres.migrations import schema_of
from relay.postgres.pipeline import Statement
from relay.postgres.queries import Queries

_CLOSED_AT_LEAST = 5.0
# A topic that has taken no record for this long may have been deleted and created again unnoticed.
_QUIET = 0.25


class Pin(NamedTuple):
    """How many of a topic's partitions keys are spread over. Only a repartition changes it."""

    topic_id: str
    partitions: int
    paused: bool


class Routes:
    """The topics' metadata and pins, and the destinations that are closed until a probe gets through.

    The publisher's threads share it. Each change is one dictionary operation, so it needs no lock.
    """

    def __init__(self, settings: Settings, cluster: Cluster) -> None:
        self.cluster = cluster
        self.pinned = settings.outbox.partitions == "pinned"
        self.topics: dict[str, TopicInfo] = {}
        self._closed: dict[Partition, tuple[str, float]] = {}
        self._waited_for: dict[str, set[Partition]] = {}
        self._seen: dict[bytes, float] = {}
        self._next_confirmation = 0.0
        self._queries = Queries("outbox/pins", schema=schema_of(settings.database))
        self._begin = opening(settings.database.timeout)

    def refresh(self, topics: Collection[str]) -> dict[str, TopicInfo]:
        found = self.cluster.describe(topics)
        self.topics.update(found)
        self.saw([topic.encode() for topic in found])
        return found

    def saw(self, topics: Collection[bytes]) -> None:
        """Kafka has just described these topics, or taken their records."""
        self._seen.update(dict.fromkeys(topics, time.monotonic()))

    def confirm_quiet(self, topics: Collection[bytes]) -> bool:
        """Reads the topics' ids again if one of them has been quiet, so that no key is placed by a stale pin.

        It asks about every known topic at once, and takes at most a twentieth of the time. Returns False
        if Kafka did not answer. The next round then finds out why.
        """
        now = time.monotonic()
        if now < self._next_confirmation or all(now - self._seen.get(t, now) < _QUIET for t in topics):
            return True
        try:
            self.refresh(list(self.topics))
        except KafkaUnavailable:
            return False
        finally:
            self._next_confirmation = now + 20 * (time.monotonic() - now)
        return True

    def pins(self, conn: Connection, topics: Collection[str] | None = None) -> dict[str, Pin]:
        rows = conn.run(self._queries["all" if topics is None else "of_topics"], topics=list(topics or ()))
        return {topic: Pin(*pin) for topic, *pin in rows}

    def ask_for_pins(self, topics: Collection[str]) -> Statement:
        """For a pipeline, whose answer goes to `read_pins`. Legal names need no escapes."""
        names = ",".join(f'"{topic}"' for topic in topics)
        return Statement(self._queries["of_topics"], {"topics": f"{{{names}}}"})

    @staticmethod
    def read_pins(rows: list[Any]) -> dict[str, Pin]:
        return {topic.decode(): Pin(topic_id.decode(), *rest) for topic, topic_id, *rest in rows}

    def pin(self, conn: Connection, topics: Mapping[str, TopicInfo], before: Mapping[str, Pin]) -> None:
        """Commits before anything is produced. `before` was read before `topics`, so it is never the newer."""
        for topic, info in topics.items():
            old = before.get(topic)
            if info.error or (old and old.topic_id == info.id):
                continue
            with conn.atomic(self._begin):
                count = info.partitions
                if old and old.partitions < count:
                    # A publisher may have written to the new topic under the old pin, before it noticed.
                    conn.run(self._queries["lock_all_lanes"])
                    if any(self.cluster.end_offsets(partitions_of({topic: info})).values()):
                        count = old.partitions
                values = {"topic": topic, "topic_id": info.id, "partitions": count}
                conn.run(self._queries["pin"], **values, old_topic_id=old and old.topic_id)

    def close(self, destinations: Mapping[Partition, str]) -> None:
        """Until a probe gets through, rows for these wait without being tried."""
        self._closed.update(
            {destination: (why, time.monotonic()) for destination, why in destinations.items()}
        )

    def reopen(self, destination: Partition) -> None:
        self._closed.pop(destination, None)

    def reopen_all_but(self, waited_for: Collection[Partition], outbox: str) -> None:
        """Reopens the destinations for which neither this outbox nor another has holds.

        Another publisher's probe may have released the holds. A fresh closure may not have its holds yet.
        """
        if waited_for:
            self._waited_for[outbox] = set(waited_for)
        else:
            self._waited_for.pop(outbox, None)
        for destination, (_, since) in self._closed.copy().items():
            is_waited_for = any(destination in each for each in self._waited_for.copy().values())
            if not is_waited_for and time.monotonic() - since > _CLOSED_AT_LEAST:
                self.reopen(destination)

    def why_closed(self, topic: str, partition: int = WHOLE_TOPIC) -> str | None:
        closed = self._closed.get((topic, partition))
        return closed[0] if closed else None
