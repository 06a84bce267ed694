"""Topics as `relay topic show` reports them: the pin, the partitions, and who reads them."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from relay.config import Settings
from relay.config.patterns import patterns_in, selects
from relay.config.values import TOPIC_RULE, is_legal_topic
from relay.errors import RelayError
from relay.kafka.cluster import Cluster, partitions_of
from relay.kafka.groups import group_names, read_groups
from relay.kafka.lag import Lag
from relay.maintenance.database import KnownSink
from relay.outbox.delivery.routes import Routes
from relay.postgres.connection import Connection
from relay.postgres.migrations import require_migrated


@dataclass(frozen=True)
class GroupState:
    """A consumer group that reads a topic, and its lag there."""

    group: str
    members: int
    assigned_partitions: int
    lag: int


@dataclass(frozen=True)
class TopicState:
    """A topic's partitions, pin and consumer groups."""

    topic: str
    partitions: int | None
    pinned: int | None  # None before the first publish, also to a topic that was created again
    paused: bool
    error: str | None
    groups: list[GroupState] = field(default_factory=list)

    @property
    def fix(self) -> str | None:
        if self.pinned and self.partitions and self.pinned != self.partitions:
            return f"relay topic repartition {'-- ' if self.topic.startswith('-') else ''}{self.topic}"
        return None


def pattern_groups(sinks: Iterable[KnownSink], topic: str, topic_id: str) -> set[str]:
    """The groups of the sinks that will read this topic from its beginning because a pattern matches it.

    Until such a sink has found the topic, Kafka shows nothing of it there.
    """
    return {
        sink.group
        for sink in sinks
        if sink.patterns
        and selects(patterns_in(sink.topics), topic)
        and sink.start_in(topic, topic_id) == "earliest"
    }


def describe_topics(
    conn: Connection,
    settings: Settings,
    cluster: Cluster,
    names: Collection[str] = (),
    sinks: Collection[KnownSink] = (),
) -> list[TopicState]:
    """Describes the named topics, or else every topic that has a pin. `sinks` may add groups that are yet to come."""
    for name in names:
        if not is_legal_topic(name):
            raise RelayError(f"{name[:300]!a} is not a topic: {TOPIC_RULE}.")
    require_migrated(conn, settings.database)
    pins = Routes(settings, cluster).pins(conn, names or None)
    topics = cluster.describe(names or pins)
    states = {}
    for name, info in sorted(topics.items()):
        pin = pins.get(name)
        pinned = pin.partitions if pin and (info.error or pin.topic_id == info.id) else None
        states[name] = TopicState(name, info.partitions or None, pinned, bool(pin and pin.paused), info.error)
    expected = {name: pattern_groups(sinks, name, info.id) for name, info in topics.items() if not info.error}
    groups = sorted({*group_names(cluster)}.union(*expected.values())) if topics else []
    readers = [found for some in read_groups(cluster, groups, topics, expected) for found in some]
    read = partitions_of({name: topics[name] for name, _ in readers})
    led = [p for p in read if p[1] not in topics[p[0]].leaderless]
    lags = Lag(settings, cluster.start_offsets(led), cluster.end_offsets(led))
    for name, reader in readers:
        lag = sum(lags.of(reader.offsets_in(p for p in led if p[0] == name)).values())
        states[name].groups.append(GroupState(reader.group, reader.members, len(reader.assigned), lag))
    return list(states.values())
