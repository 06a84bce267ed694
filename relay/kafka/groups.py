"""The consumer groups that read a topic, as Kafka knows them."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient

from relay.kafka.cluster import Cluster, Partition

# Transactional publishers keep their batch numbers in groups with this prefix. Those read nothing.
BATCH_GROUP_PREFIX = "outbox-relay.batches."

_GROUPS_AT_ONCE = 200
_SETTLED = ("STABLE", "EMPTY", "DEAD")


@dataclass(frozen=True)
class GroupProgress:
    """One consumer group's assignment and committed offsets in one topic."""

    group: str
    members: int
    rebalancing: bool
    assigned: frozenset[int]
    offsets: Mapping[int, int]

    def offsets_in(self, partitions: Iterable[Partition]) -> dict[Partition, int]:
        """Where the group resumes in these partitions of the topic: at 0 if it has committed nothing."""
        return {partition: self.offsets.get(partition[1], 0) for partition in partitions}

    def has_taken_up(self, partitions: int) -> bool:
        """Whether the group has noticed all the partitions, or has none assigned.

        A consumer that starts a new partition at its end loses what was written there before it noticed.
        """
        if self.rebalancing:
            return False
        return not self.assigned or self.assigned | self.offsets.keys() >= set(range(partitions))


def group_names(cluster: Cluster) -> list[str]:
    """Every group that may read a topic."""

    def request(admin: AdminClient) -> list[str]:
        listing = cluster.answer(admin.list_consumer_groups(request_timeout=cluster.timeout))
        if listing.errors:  # a broker that did not answer may have groups of its own
            raise KafkaException(listing.errors[0])
        return sorted(
            group.group_id for group in listing.valid if not group.group_id.startswith(BATCH_GROUP_PREFIX)
        )

    return cluster.ask(request)


def read_groups(
    cluster: Cluster,
    groups: list[str],
    topics: Collection[str],
    expected: Mapping[str, Collection[str]] | None = None,
) -> Iterator[list[tuple[str, GroupProgress]]]:
    """Yields each group's progress in each of `topics` that it reads, as one list for each batch of requests.

    The groups that are `expected` in a topic count as its readers even without an offset or an assignment.
    """
    for start in range(0, len(groups), _GROUPS_AT_ONCE):
        some = groups[start : start + _GROUPS_AT_ONCE]
        described, committed = cluster.ask_coordinator("describe_with_offsets", groups=some)
        yield [
            found
            for group in some
            for found in _readers(group, described[group], committed[group], topics, expected or {})
        ]


def _readers(
    group: str,
    described: Mapping[str, Any],
    committed: list[tuple[str, int, int, str]],
    topics: Collection[str],
    expected: Mapping[str, Collection[str]],
) -> Iterator[tuple[str, GroupProgress]]:
    for topic in topics:
        assigned = frozenset(number for name, number in described["assigned"] if name == topic)
        offsets = {number: offset for name, number, offset, _ in committed if name == topic and offset >= 0}
        if assigned or offsets or group in expected.get(topic, ()):
            rebalancing = described["state"] not in _SETTLED
            yield topic, GroupProgress(group, described["members"], rebalancing, assigned, offsets)


def members_of(cluster: Cluster, group: str) -> int:
    """The number of members that a group has now."""
    return int(cluster.ask_coordinator("describe", groups=[group])[group]["members"])
