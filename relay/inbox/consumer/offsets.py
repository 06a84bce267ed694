"""Where a sink starts reading a partition. The database's offset wins, unless an operator reset the group's."""

import shlex
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import structlog
from confluent_kafka import TopicPartition
from psycopg import sql

from relay.config import Settings
from relay.config.patterns import selects
from relay.errors import KafkaUnavailable, Refusal
from relay.inbox.apply.regroup import Regrouper
from relay.inbox.apply.table import sink_queries
from relay.inbox.consumer.jumps import Jumps, back_arguments
from relay.inbox.consumer.patterns import PatternRow, is_new_topic, record_patterns
from relay.inbox.consumer.retired import refuse_if_retired
from relay.kafka.cluster import Cluster, Partition, TopicInfo, partition_columns, partitions_of
from relay.postgres.connection import Connection, opening
from relay.postgres.migrations import schema_of
from relay.postgres.queries import Queries
from relay.runtime import metrics

log = structlog.get_logger()

# The metadata of every group offset that a sink commits. Kafka's tools and other consumers do not write it.
MARK = "outbox-relay"


class SinkPosition(NamedTuple):
    """A sink's place in one partition, as its row in the offsets table has it. `offset` is the next to apply."""

    topic_id: str
    offset: int
    pruned_below: int = 0
    gap: str | None = None


def is_foreign(committed: TopicPartition | None) -> bool:
    """Whether something other than a sink committed this group offset."""
    return committed is not None and committed.metadata != MARK


def is_reset(settings: Settings, sink: str, committed: TopicPartition | None) -> bool:
    """Whether the group's offset is an operator's reset, which wins over the stored offset.

    A consumer commits the leader epoch of the record that it read, and Kafka's reset tool commits none. Some
    consumers commit none either, which is why a jump forward is reported.
    """
    ignores = sink in settings.sinks and settings.sinks[sink].group_offsets == "ignore"
    return committed is not None and is_foreign(committed) and committed.leader_epoch is None and not ignores


def reset_command(sink: str, partition: Partition) -> str:
    """The command that accepts a gap, and goes on with the oldest record that is left."""
    return f"relay offsets reset {sink} --topic {partition[0]} --partition {partition[1]} --to-earliest"


class Offsets:
    """One sink's rows in the offsets table, and the choice between them and the group's offsets."""

    def __init__(self, settings: Settings, sink: str, cluster: Cluster) -> None:
        self._settings, self._sink, self._cluster = settings, sink, cluster
        self._queries = sink_queries(settings, sink)
        self._positioning = Queries(
            "inbox/positioning", schema=schema_of(settings.database), sink=sql.Literal(sink)
        )
        self._ignored: dict[Partition, int] = {}  # a partition with a gap is positioned again and again
        self.jumps = Jumps(settings, sink)
        self.awaited_topics: set[str] = set()
        self._patterns: list[PatternRow] = []

    def before_joining(self, conn: Connection, first_topics: Callable[[], Mapping[str, TopicInfo]]) -> None:
        """Raises Refusal for a retired sink. Otherwise it notes the sink's patterns, which `position` goes by."""
        refuse_if_retired(conn, self._settings, self._sink)
        # Earlier rows are kept, for a database that was restored to before the first start.
        rows = record_patterns(conn, self._settings, self._sink, first_topics)
        self._patterns += [row for row in rows if row not in self._patterns]

    def has_gone(self, topic: str, info: TopicInfo) -> bool:
        """Whether a topic that only a pattern stands for is deleted or forbidden. The sink goes on without it."""
        entries = self._settings.sinks[self._sink].topics
        return bool(info.error) and topic not in entries and selects(entries, topic)

    def stored(self, conn: Connection) -> dict[Partition, SinkPosition]:
        return {
            (topic, number): SinkPosition(*rest)
            for topic, number, *rest in conn.run(self._queries["offsets"])
        }

    def store(self, conn: Connection, partition: Partition, topic_id: str, offset: int) -> None:
        conn.run(
            self._queries["set_offset"],
            topic=partition[0],
            partition=partition[1],
            topic_id=topic_id,
            offset=offset,
        )

    def reset(self, conn: Connection, partition: Partition, topic_id: str, offset: int) -> None:
        """Stores an operator's choice of offset. It clears any skipped ranges, and ends a takeover from another
        consumer.
        """
        self.store(conn, partition, topic_id, offset)
        self.jumps.forget(conn, partition)
        conn.run(self._positioning["own"], **partition_columns([partition]))

    def position(
        self, conn: Connection, partitions: Collection[Partition], out_of_range: Collection[Partition]
    ) -> dict[Partition, SinkPosition]:
        """Decides and stores where each partition starts. For those `out_of_range`, it also checks for a gap.

        It also moves the partitions' held events to the holds that the settings give, and raises Refusal if it
        cannot. The partitions of a topic that `has_gone` are left out.
        """
        described = self._cluster.describe(topic for topic, _ in partitions)
        topics = {name: info for name, info in described.items() if not self.has_gone(name, info)}
        if not (partitions := [p for p in partitions if p[0] in topics]):
            return {}
        for topic, number in partitions:
            if number >= topics[topic].partitions:
                raise KafkaUnavailable(
                    f"Kafka: {topics[topic].error or f'{topic} has no partition {number} yet'}"
                )
        group = self._cluster.group_offsets(self._settings.group_of(self._sink), partitions_of(topics))
        # Kafka is asked outside the transaction, and only about topics that are new to the sink.
        stored = self.stored(conn)
        new = {name: info for name, info in topics.items() if (name, 0) not in stored}
        initial = {
            p: offset
            for name, info in new.items()
            for p, offset in self._initial_offsets(name, info, group).items()
        }
        to_verify = {
            p: stored[p] for p in out_of_range if p[0] in topics and p in stored and not stored[p].gap
        }
        low = self._cluster.start_offsets(to_verify)
        high = self._cluster.end_offsets(to_verify, committed=False)

        with conn.atomic(opening(self._settings.database.timeout)):
            conn.run(self._queries["take_positioning_turn"])
            refuse_if_retired(conn, self._settings, self._sink)  # while this member was out of its group
            # A batch of the last owner may still be running: a jump counts from where that ends.
            conn.run(self._positioning["lock"], **partition_columns(partitions))
            stored = self.stored(conn)
            initial = {p: offset for p, offset in initial.items() if p not in stored}
            for partition, offset in sorted(initial.items()):
                self.store(conn, partition, topics[partition[0]].id, offset)
            taken_over = [p for p in initial if self.takes_over(p[0], group)]
            conn.run(self._positioning["inherit"], **partition_columns(taken_over))
            inherited = self.inherited(conn)
            for partition in sorted(partitions):
                topic_id, old = topics[partition[0]].id, stored.get(partition)
                if old is None or old.topic_id != topic_id:
                    # Without an initial offset, it is a partition added later, or of a topic created again.
                    old = SinkPosition(topic_id, initial.get(partition, 0))
                    self.store(conn, partition, topic_id, old.offset)
                    self.jumps.forget(conn, partition)
                if (committed := group.get(partition)) and is_foreign(committed):
                    if partition in inherited:
                        self._take_over(conn, partition, topic_id, stored.get(partition), committed.offset)
                    elif is_reset(self._settings, self._sink, committed):
                        self._honour(conn, partition, old, committed.offset)
                    else:
                        self._ignore(partition, old, committed)
            conn.run(self._positioning["own"], **partition_columns(partitions))
            Regrouper(self._settings, self._sink).run(conn, partitions)
            stored = self.stored(conn)
            # Only a new offset clears a gap: an end that grows past the stored offset does not close it.
            for partition, position in to_verify.items():
                gap = find_gap(position.offset, low[partition], high[partition])
                if gap and stored.get(partition) == position:
                    conn.run(self._queries["set_gap"], topic=partition[0], partition=partition[1], gap=gap)
                    stored[partition] = position._replace(gap=gap)
        self.measure_jumps(conn)
        return {partition: stored[partition] for partition in partitions}

    def inherited(self, conn: Connection) -> set[Partition]:
        """The partitions taken over from another consumer and never yet assigned to the sink, so that one may still
        read them.
        """
        return set(conn.run(self._positioning["inherited"]))

    def measure_jumps(self, conn: Connection) -> None:
        entries, jumps = self._settings.sinks[self._sink].topics, self.jumps.read(conn)
        skipped = sum(jump.records for (topic, _), jump in jumps.items() if selects(entries, topic))
        metrics.SKIPPED.labels(self._sink).set(skipped)

    def takes_over(self, topic: str, group: dict[Partition, TopicPartition]) -> bool:
        """Whether only other consumers have committed offsets for this topic in the sink's group."""
        commits = [committed for (name, _), committed in group.items() if name == topic]
        return bool(commits) and all(map(is_foreign, commits)) and topic not in self.awaited_topics

    def _initial_offsets(
        self, topic: str, info: TopicInfo, group: dict[Partition, TopicPartition]
    ) -> dict[Partition, int]:
        """The first offsets for a new topic. All its partitions get one, so any without an offset was added later."""
        partitions = partitions_of({topic: info})
        # With group offsets the sink is not new: its database was restored, or it follows another consumer.
        has_commits = any(partition in group for partition in partitions)
        if is_new_topic(self._patterns, topic, info.id) and not has_commits:
            return dict.fromkeys(partitions, 0)  # so what retention has deleted meanwhile is a gap
        is_new = topic not in self.awaited_topics and not has_commits
        start = self._settings.sinks[self._sink].start if is_new else "earliest"
        if start == "error":
            raise Refusal(
                f'Sink {self._sink} has no offsets for {topic}, and its start is "error".',
                fix="Choose them with "
                f"`relay offsets reset {self._sink} --topic {topic} --to-earliest` (or --to-latest, "
                "--to-datetime).",
            )
        initial = (self._cluster.end_offsets if start == "latest" else self._cluster.start_offsets)(
            partitions
        )
        if self.takes_over(topic, group):
            initial |= {p: group[p].offset for p in partitions if p in group}
        return initial

    def _take_over(
        self, conn: Connection, partition: Partition, topic_id: str, old: SinkPosition | None, offset: int
    ) -> None:
        self.store(conn, partition, topic_id, offset)
        if old is None or old.offset != offset:
            log.info("group_offset_honoured", **self._where(partition, offset), stored=old and old.offset)

    def _honour(self, conn: Connection, partition: Partition, old: SinkPosition, offset: int) -> None:
        self.store(conn, partition, old.topic_id, offset)
        jump, where = self.jumps.record(conn, partition, old.offset, offset), self._where(partition, offset)
        if offset > old.offset:
            fix = (
                f"stop the sink, then: relay {shlex.join(back_arguments(self._sink, partition, jump.first))}"
            )
            log.warning(
                "group_offset_honoured", **where, stored=old.offset, skipped=offset - old.offset, fix=fix
            )
        elif offset < old.pruned_below:
            log.warning("offset_reset_past_pruned_ids", **where, pruned_below=old.pruned_below)
        elif offset < old.offset:
            log.info("group_offset_honoured", **where, stored=old.offset)

    def _ignore(self, partition: Partition, old: SinkPosition, committed: TopicPartition) -> None:
        if committed.offset in (old.offset, self._ignored.get(partition)):
            return
        self._ignored[partition] = committed.offset
        if committed.leader_epoch is None:
            why = 'group_offsets is "ignore". Move the sink with `relay offsets reset`'
        else:
            group = self._settings.group_of(self._sink)
            why = f"another consumer committed it in group {group}. Give that consumer a group of its own"
        log.warning(
            "group_offset_ignored", **self._where(partition, committed.offset), stored=old.offset, why=why
        )

    def _where(self, partition: Partition, offset: int) -> dict[str, object]:
        return {"sink": self._sink, "topic": partition[0], "partition": partition[1], "offset": offset}


def find_gap(offset: int, low: int, high: int) -> str | None:
    """Describes why an offset is outside a partition's range, or returns None if it is inside."""
    if offset < low:
        return f"offsets {offset} to {low - 1} were deleted before they were read"
    if offset > high:
        return f"offset {offset} is past the partition's end at {high}"
    return None
