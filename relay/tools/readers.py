"""The consumer groups that read a topic, as Kafka knows them."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from confluent_kafka import ConsumerGroupState, KafkaException
from confluent_kafka.admin import AdminClient

from relay.kafka import Cluster, Partition

_SETTLED = (ConsumerGroupState.STABLE, ConsumerGroupState.EMPTY, ConsumerGroupState.DEAD)


@dataclass(frozen=True)
class Reader:
    group: str
    members: int
    rebalancing: bool
    assigned: frozenset[int]
    offsets: Mapping[int, int]

    def behind(self, starts: Mapping[Partition, int], ends: Mapping[Partition, int]) -> int:
        """Records that retention has removed can no longer be read late, so they do not count."""
        return sum(max(end - max(self.offsets.get(p[1], 0), starts[p]), 0) for p, end in ends.items())

    def has_taken_up(self, partitions: int) -> bool:
        """A consumer that starts new partitions at their end loses what was written before it noticed them."""
        if self.rebalancing:
            return False
        return not self.assigned or self.assigned | self.offsets.keys() >= set(range(partitions))


def group_names(cluster: Cluster) -> list[str]:
    def request(admin: AdminClient) -> list[str]:
        listing = cluster.answer(admin.list_consumer_groups(request_timeout=cluster.timeout))
        if listing.errors:  # a broker that did not answer may have groups of its own
            raise KafkaException(listing.errors[0])
        return sorted(group.group_id for group in listing.valid)

    return cluster.ask(request)


def read_group(cluster: Cluster, group: str, topics: Collection[str]) -> Iterator[tuple[str, Reader]]:
    """Yields those of the topics for which the group has an offset or an assignment."""

    def request(admin: AdminClient) -> Any:
        return cluster.answer(admin.describe_consumer_groups([group], request_timeout=cluster.timeout)[group])

    described, committed = cluster.ask(request), cluster.group_offsets(group)
    assignments = [p for m in described.members if m.assignment for p in m.assignment.topic_partitions]
    for topic in topics:
        assigned = frozenset(p.partition for p in assignments if p.topic == topic)
        offsets = {number: p.offset for (name, number), p in committed.items() if name == topic}
        if assigned or offsets:
            rebalancing = described.state not in _SETTLED
            yield topic, Reader(group, len(described.members), rebalancing, assigned, offsets)
