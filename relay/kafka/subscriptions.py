"""Finds the topics that a list of names and patterns stands for now."""

from collections.abc import Collection, Iterable

from relay.config.patterns import names_in, patterns_in, selects
from relay.kafka.cluster import Cluster, TopicInfo


def expand(cluster: Cluster, entries: Collection[str]) -> list[str]:
    """The plain names, and the topics that match a pattern. Kafka lists only those that the client may describe."""
    listed = cluster.topic_names() if patterns_in(entries) else []
    return sorted({*names_in(entries), *(topic for topic in listed if selects(entries, topic))})


def describe_matching(
    cluster: Cluster, entries: Collection[str], read_before: Iterable[str] = ()
) -> dict[str, TopicInfo]:
    """Describes the topics that the entries stand for. A missing one is left out, unless it is named.

    Matching topics that were `read_before` are asked for by name, so that a forbidden one does not pass for deleted.
    """
    topics = cluster.describe(
        [*expand(cluster, entries), *(t for t in set(read_before) if selects(entries, t))]
    )
    return {name: info for name, info in topics.items() if name in entries or not info.missing}
