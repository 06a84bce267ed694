"""The consumer groups that read a topic, as Kafka knows them."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from confluent_kafka import ConsumerGroupState, ConsumerGroupTopicPartitions, KafkaException
from confluent_kafka.admin import AdminClient

from relay.kafka import Cluster, Partition

_GROUPS_AT_ONCE = 25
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


def read_groups(
    cluster: Cluster, groups: list[str], topics: Collection[str]
) -> Iterator[list[tuple[str, Reader]]]:
    """Yields, for one round of requests at a time, each topic in which a group has an offset or an assignment."""
    for start in range(0, len(groups), _GROUPS_AT_ONCE):
        answers = cluster.ask(partial(_request, cluster, groups[start : start + _GROUPS_AT_ONCE]))
        yield [found for answer in answers for found in _readers(*answer, topics)]


def _request(cluster: Cluster, groups: list[str], admin: AdminClient) -> list[tuple[Any, Any]]:
    timeout = cluster.timeout
    described = admin.describe_consumer_groups(groups, request_timeout=timeout)
    committed = {
        group: admin.list_consumer_group_offsets(
            [ConsumerGroupTopicPartitions(group)], request_timeout=timeout
        )[group]
        for group in groups
    }
    return [(cluster.answer(described[group]), cluster.answer(committed[group])) for group in groups]


def _readers(described: Any, committed: Any, topics: Collection[str]) -> Iterator[tuple[str, Reader]]:
    assignments = [p for m in described.members if m.assignment for p in m.assignment.topic_partitions]
    for topic in topics:
        assigned = frozenset(p.partition for p in assignments if p.topic == topic)
        offsets = {
            p.partition: p.offset for p in committed.topic_partitions if p.topic == topic and p.offset >= 0
        }
        if assigned or offsets:
            rebalancing = described.state not in _SETTLED
            yield topic, Reader(committed.group_id, len(described.members), rebalancing, assigned, offsets)
