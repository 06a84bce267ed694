"""Reads a sink's offsets, and resets them while the sink is stopped."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from datetime import datetime

from confluent_kafka import KafkaError
from confluent_kafka.admin import OffsetSpec
from psycopg import sql
from psycopg.types.json import Jsonb

from relay.config import Settings
from relay.config.patterns import names_in, patterns_in, selects
from relay.errors import RelayError
from relay.inbox.apply.table import sink_queries
from relay.inbox.consumer.offsets import MARK, Offsets, find_gap, is_foreign, is_reset
from relay.inbox.consumer.patterns import is_new_topic, known_entries, read_patterns
from relay.inbox.setup import open_inbox
from relay.kafka.clients import explain
from relay.kafka.cluster import Cluster, Partition, partitions_of
from relay.kafka.groups import members_of
from relay.kafka.lag import Lag
from relay.kafka.subscriptions import describe_matching
from relay.postgres import audit
from relay.postgres.connection import Connection, opening
from relay.postgres.migrations import schema_of
from relay.postgres.queries import Queries

# Long enough to delete all of a sink's dedup records in one statement.
BULK_TIMEOUT = 86400
_GROUP_IS_ACTIVE = (
    KafkaError.UNKNOWN_MEMBER_ID,
    KafkaError.REBALANCE_IN_PROGRESS,
    KafkaError.STALE_MEMBER_EPOCH,
)


@dataclass(frozen=True)
class PartitionOffsets:
    """A sink's offsets in one partition, beside the partition's own. The fields are keys of the JSON output."""

    topic: str
    partition: int
    topic_id: str
    stored: int | None  # the database's offset, unless it is that of a deleted topic
    committed: int | None  # the group's offset in Kafka
    next: int | None  # where the sink resumes; None if its `start` setting decides
    earliest: int
    latest: int
    pruned_below: int
    gap: str | None
    skipped: int = 0  # records that a jump of the group's offset passed over
    skipped_from: int | None = None
    ignored: bool = False  # the group's offset was committed by another program, and is ignored

    @property
    def key(self) -> Partition:
        return self.topic, self.partition


Moves = dict[PartitionOffsets, int]


class SinkOffsets:
    """Reads and resets one sink's offsets, in the database and in its consumer group."""

    def __init__(self, conn: Connection, settings: Settings, cluster: Cluster, sink: str) -> None:
        self._conn, self._settings, self._cluster, self._sink = conn, settings, cluster, sink
        self.group = settings.group_of(sink)
        self._offsets = Offsets(settings, sink, cluster)
        table, schema = open_inbox(conn, settings).identifier, schema_of(settings.database)
        self._queries = Queries("ops/offsets", schema=schema, sink=sql.Literal(sink), table=table)

    def entries(self) -> list[str]:
        """The names and patterns in the sink's settings, or else those that the database knows."""
        if (own := self._settings.sinks.get(self._sink)) and own.topics:
            return own.topics
        return known_entries(read_patterns(self._conn, self._settings)[self._sink], self._topics_read())

    def topics(self, chosen: Collection[str] = ()) -> list[str]:
        """The sink's topics, or only the `chosen`. A name is taken as given, and a pattern picks among the sink's."""
        if chosen and not patterns_in(chosen):
            return sorted(chosen)
        own = describe_matching(self._cluster, self.entries() or chosen, self._topics_read())
        return sorted({*names_in(chosen), *(topic for topic in own if not chosen or selects(chosen, topic))})

    def _topics_read(self) -> set[str]:
        return {topic for topic, _ in self._offsets.stored(self._conn)}

    def lags(self, parts: Collection[PartitionOffsets]) -> dict[Partition, int]:
        """The lag in each of these partitions in which the sink has a place to resume."""
        lag = Lag(self._settings, {p.key: p.earliest for p in parts}, {p.key: p.latest for p in parts})
        return lag.of({p.key: p.next for p in parts if p.next is not None})

    def read_partitions(self, names: Collection[str]) -> tuple[list[PartitionOffsets], list[str]]:
        """Returns the offsets in each partition of these topics, and an error for each topic that cannot be read."""
        cluster, stored = self._cluster, self._offsets.stored(self._conn)
        topics = cluster.describe(names)
        partitions = partitions_of(topics)
        earliest, latest = cluster.start_offsets(partitions), cluster.end_offsets(partitions)
        highest = cluster.end_offsets(partitions, committed=False)
        group = cluster.group_offsets(self.group, partitions)
        inherited, jumps = self._offsets.inherited(self._conn), self._offsets.jumps.read(self._conn)
        patterns, parts = read_patterns(self._conn, self._settings)[self._sink], []
        for key in partitions:
            topic, position, committed = key[0], stored.get(key), group.get(key)
            if position and position.topic_id != topics[topic].id:
                position = None
            takes_over = key in inherited or (
                (topic, 0) not in stored and self._offsets.takes_over(topic, group)
            )
            counts = takes_over or is_reset(self._settings, self._sink, committed)
            gap = None
            if committed and is_foreign(committed) and counts:
                upcoming: int | None = committed.offset
            elif position:
                upcoming, gap = position.offset, position.gap
            else:
                is_new = not committed and is_new_topic(patterns, topic, topics[topic].id)
                upcoming = 0 if (topic, 0) in stored or is_new else None
            if upcoming is not None:
                gap = gap or find_gap(upcoming, earliest[key], highest[key])
            offsets = position.offset if position else None, committed.offset if committed else None, upcoming
            pruned_below = position.pruned_below if position else 0
            part = PartitionOffsets(
                *key, topics[topic].id, *offsets, earliest[key], latest[key], pruned_below, gap
            )
            if position and (jump := jumps.get(key)):
                part = replace(part, skipped=jump.records, skipped_from=jump.first)
            parts.append(replace(part, ignored=is_foreign(committed) and part.committed != upcoming))
        return parts, [info.error for info in topics.values() if info.error]

    def members(self) -> int:
        return members_of(self._cluster, self.group)

    def at_time(self, parts: list[PartitionOffsets], moment: datetime) -> Moves:
        """Each partition's first record at or after the moment, or else its end."""
        spec = OffsetSpec.for_timestamp(max(int(moment.timestamp() * 1000), 0))
        found = self._cluster.offsets([part.key for part in parts], spec, committed=True)
        return {part: part.latest if found[part.key] < 0 else found[part.key] for part in parts}

    def shifted(self, parts: list[PartitionOffsets], by: int) -> Moves:
        if any(part.next is None for part in parts):
            raise RelayError(
                f"Sink {self._sink} has no offsets to shift.",
                fix="Use --to-earliest, --to-latest or --to-datetime.",
            )
        return {part: min(max((part.next or 0) + by, part.earliest), part.latest) for part in parts}

    def check(self, moves: Moves, *, reprocess: bool) -> None:
        """Raises if the reset is not safe."""
        if count := self.members():
            raise sink_is_running(self._sink, self.group, f"{count} member(s)")
        if reprocess:
            # The events before a parked one would be read again, and be held behind it.
            if count := self._conn.value(self._queries["count_set_aside"], starts=_starts(moves)):
                raise RelayError(
                    f"{count} of the events to reprocess are parked or held.",
                    fix=f"Retry or discard them first: `relay parked list --sink {self._sink}`.",
                )
            return
        for part, offset in moves.items():
            if offset < min(part.pruned_below, part.latest):
                raise RelayError(
                    f"Partition {part.partition} of {part.topic} would go back to {offset}, but event "
                    f"ids below {part.pruned_below} were pruned: those events would take effect again, "
                    "and the later ones would not.",
                    fix="Choose a later offset, or add --reprocess to apply them all again.",
                )

    def count_ids(self, moves: Moves) -> tuple[int, int]:
        """The inbox rows that --reprocess removes, and how many of them are unprocessed."""
        count, unprocessed = self._conn.run(self._queries["count_ids"], **self._range(moves)).fetchall()[0]
        return count, unprocessed

    def reset(self, moves: Moves, *, reprocess: bool, reason: str | None) -> int:
        """Moves the offsets, and returns how many dedup records it deleted."""
        conn, database, forgotten = self._conn, self._settings.database, 0
        with conn.atomic(opening(BULK_TIMEOUT, idle=60, lock=database.timeout * 0.8)):
            conn.run(sink_queries(self._settings, self._sink)["take_positioning_turn"])
            conn.run(self._queries["lock"])
            # Pruning may have gone on since the offsets were read.
            stored = self._offsets.stored(conn)
            pruned = {
                p: stored[p.key].pruned_below for p in moves if p.stored is not None and p.key in stored
            }
            fresh = {replace(p, pruned_below=pruned.get(p, 0)): offset for p, offset in moves.items()}
            self.check(fresh, reprocess=reprocess)
            for part, offset in moves.items():
                self._offsets.reset(conn, part.key, part.topic_id, offset)
            if reprocess:
                forgotten = conn.run(self._queries["forget_ids"], **self._range(moves)).rowcount
                conn.run(self._queries["forget_sequences"])
                conn.run(self._queries["lower_pruned"], starts=_starts(moves))
            detail = {"moves": describe_moves(moves), "reprocess": reprocess, "forgotten_ids": forgotten}
            audit.record(conn, database, "offsets reset", self._sink, reason, detail)
            self._commit_to_group(moves)
        return forgotten

    def _commit_to_group(self, moves: Moves) -> None:
        """Commits the new offsets to the consumer group, which Kafka refuses while the group has a member.

        They carry the relay's mark, so a sink ignores them if the database's transaction then fails to commit.
        """
        offsets = [(*part.key, offset, MARK) for part, offset in moves.items()]
        for code, text in self._cluster.ask_coordinator("commit", group=self.group, offsets=offsets):
            if code in _GROUP_IS_ACTIVE:
                raise sink_is_running(self._sink, self.group, "a member")
            raise RelayError(
                f"Kafka refused the offsets of group {self.group}: {explain(KafkaError(code, text))}"
            )

    def _range(self, moves: Moves) -> dict[str, object]:
        parts, _ = self.read_partitions(self.topics())
        rewound = {part.key for part, offset in moves.items() if offset <= part.earliest}
        return {
            "starts": _starts(moves),
            "everything": bool(rewound) and all(p.key in rewound for p in parts),
        }


def sink_is_running(sink: str, group: str, members: str) -> RelayError:
    return RelayError(
        f"Sink {sink} is running: group {group} has {members}.",
        fix="Stop it first. A killed or static member stays in the group until its session times out.",
    )


def describe_moves(moves: Moves) -> list[dict[str, object]]:
    return [
        {
            "topic": part.topic,
            "partition": part.partition,
            "from": part.next,
            "to": offset,
            "gap": part.gap,
            **({"skipped": part.skipped, "skipped_from": part.skipped_from} if part.skipped else {}),
        }
        for part, offset in moves.items()
    ]


def _starts(moves: Moves) -> Jsonb:
    return Jsonb(by_topic({part.key: offset for part, offset in moves.items()}))


def by_topic(offsets: Mapping[Partition, int]) -> dict[str, dict[str, int]]:
    """Offsets as JSON can hold them: by topic, and then by partition."""
    nested: dict[str, dict[str, int]] = {}
    for (topic, number), offset in offsets.items():
        nested.setdefault(topic, {})[str(number)] = offset
    return nested
