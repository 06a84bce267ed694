"""Where a sink starts reading a partition. The database's offset wins, unless somebody else set the group's."""

from collections.abc import Collection
from typing import NamedTuple

import structlog
from confluent_kafka import TopicPartition

from relay.config import Settings
from relay.database import Connection, opening
from relay.errors import KafkaUnavailable, Refusal
from relay.inbox.table import sink_queries
from relay.kafka import Cluster, Partition, TopicInfo, partitions_of

log = structlog.get_logger()

# The metadata of every group offset that a sink commits. Kafka's tools and other consumers do not write it.
MARK = "outbox-relay"


class Position(NamedTuple):
    topic_id: str
    offset: int
    pruned_below: int = 0
    gap: str | None = None


def is_foreign(committed: TopicPartition | None) -> bool:
    return committed is not None and committed.metadata != MARK


def reset_command(sink: str, partition: Partition) -> str:
    """The command that accepts a gap, and goes on with the oldest record that is left."""
    return f"relay offsets reset {sink} --topic {partition[0]} --partition {partition[1]} --to-earliest"


class Offsets:
    def __init__(self, settings: Settings, sink: str, cluster: Cluster) -> None:
        self._settings, self._sink, self._cluster = settings, sink, cluster
        self._queries = sink_queries(settings, sink)
        self.awaited_topics: set[str] = set()

    def stored(self, conn: Connection) -> dict[Partition, Position]:
        return {
            (topic, number): Position(*rest) for topic, number, *rest in conn.run(self._queries["offsets"])
        }

    def store(self, conn: Connection, partition: Partition, topic_id: str, offset: int) -> None:
        conn.run(
            self._queries["set_offset"],
            topic=partition[0],
            partition=partition[1],
            topic_id=topic_id,
            offset=offset,
        )

    def position(
        self, conn: Connection, partitions: Collection[Partition], doubted: Collection[Partition]
    ) -> dict[Partition, Position]:
        """Stores where each partition starts. For the `doubted`, it also looks whether that offset still exists."""
        topics = self._cluster.describe(topic for topic, _ in partitions)
        for topic, number in partitions:
            if number >= topics[topic].partitions:
                raise KafkaUnavailable(
                    f"Kafka: {topics[topic].error or f'{topic} has no partition {number} yet'}"
                )
        group = self._cluster.group_offsets(self._settings.group_of(self._sink), partitions_of(topics))
        # Kafka is asked outside the transaction, and only about topics that are new to the sink.
        stored = self.stored(conn)
        new = {name: info for name, info in topics.items() if (name, 0) not in stored}
        seeds = {
            p: offset for name, info in new.items() for p, offset in self._seeds(name, info, group).items()
        }
        suspects = {p: stored[p] for p in doubted if p in stored and not stored[p].gap}
        low = self._cluster.start_offsets(suspects)
        high = self._cluster.end_offsets(suspects, committed=False)

        with conn.atomic(opening(self._settings.database.timeout)):
            conn.run(self._queries["take_positioning_turn"])
            stored = self.stored(conn)
            wanted = {p: offset for p, offset in seeds.items() if p not in stored}
            for partition in partitions:
                old = stored.get(partition)
                if is_foreign(group.get(partition)):
                    wanted[partition] = group[partition].offset
                    self._report_reset(partition, old, wanted[partition])
                elif partition not in wanted and (old is None or old.topic_id != topics[partition[0]].id):
                    wanted[partition] = 0  # a partition added later, or a topic created again
            for partition, offset in sorted(wanted.items()):
                self.store(conn, partition, topics[partition[0]].id, offset)
            stored = self.stored(conn)
            # Only a new offset clears a gap: an end that grows past the stored offset does not close it.
            for partition, position in suspects.items():
                gap = find_gap(position.offset, low[partition], high[partition])
                if gap and stored.get(partition) == position:
                    conn.run(self._queries["set_gap"], topic=partition[0], partition=partition[1], gap=gap)
                    stored[partition] = position._replace(gap=gap)
        return {partition: stored[partition] for partition in partitions}

    def _seeds(
        self, topic: str, info: TopicInfo, group: dict[Partition, TopicPartition]
    ) -> dict[Partition, int]:
        """Every partition gets its offset at once, so one without an offset is one that was added later."""
        partitions = partitions_of({topic: info})
        # With group offsets the sink is not new: its database was restored, or it follows another consumer.
        is_new = topic not in self.awaited_topics and not any(partition in group for partition in partitions)
        start = self._settings.sinks[self._sink].start if is_new else "earliest"
        if start == "error":
            raise Refusal(
                f'Sink {self._sink} has no offsets for {topic}, and its start is "error". Choose them with '
                f"`relay offsets reset {self._sink} --topic {topic} --to-earliest` (or --to-latest, "
                "--to-datetime)."
            )
        seeds = (self._cluster.end_offsets if start == "latest" else self._cluster.start_offsets)(partitions)
        return seeds | {p: group[p].offset for p in partitions if is_foreign(group.get(p))}

    def _report_reset(self, partition: Partition, old: Position | None, offset: int) -> None:
        where = {"sink": self._sink, "topic": partition[0], "partition": partition[1], "offset": offset}
        if old and offset < old.pruned_below:
            log.warning("offset_reset_past_pruned_ids", **where, pruned_below=old.pruned_below)
        elif old is None or old.offset != offset:
            log.info("group_offset_honoured", **where, stored=old and old.offset)


def find_gap(offset: int, low: int, high: int) -> str | None:
    if offset < low:
        return f"offsets {offset} to {low - 1} were deleted before they were read"
    if offset > high:
        return f"offset {offset} is past the partition's end at {high}"
    return None
