"""The loop that finds the topics which match a sink's patterns."""

import time

import structlog

from relay.config import Settings
from relay.config.patterns import matches, patterns_in
from relay.inbox.sink import Sink
from relay.kafka.cluster import Cluster
from relay.kafka.subscriptions import expand

log = structlog.get_logger()

_INTERVAL = 2.0
_LONGEST_INTERVAL = 10.0
# Listing a large cluster's topics is costly, so it gets about a fiftieth of the time.
_PAUSE_PER_SECOND = 50


class TopicDiscovery:
    """Lists Kafka's topics, and tells the workers which to subscribe to.

    The client's own subscription by regular expression is not used. The client evaluates it under one group protocol
    and the broker under the other, each on a schedule of its own, and the commands must find the same topics.
    """

    def __init__(self, settings: Settings, sink: str, workers: list[Sink], cluster: Cluster) -> None:
        self.name = f"sink-{sink}-topics"
        self._entries, self._workers, self._cluster = settings.sinks[sink].topics, workers, cluster
        self._log = log.bind(sink=sink)
        self._topics: list[str] | None = None

    def step(self) -> float:
        started = time.monotonic()
        topics = expand(self._cluster, self._entries)
        took = time.monotonic() - started
        if topics != self._topics:
            self._report(topics)
            self._topics = topics
            for worker in self._workers:
                worker.topics = topics
        return min(max(_INTERVAL, _PAUSE_PER_SECOND * took), _LONGEST_INTERVAL)

    def _report(self, topics: list[str]) -> None:
        before = {*(self._topics or ())}
        for name, info in self._cluster.describe(before - {*topics}).items():
            if info.error and not info.missing:
                self._log.warning("topic_forbidden", topic=name, error=info.error)
            else:
                self._log.info("topic_gone", topic=name)
        if found := [topic for topic in topics if topic not in before and topic not in self._entries]:
            self._log.info("topics_matched", topics=found)
        if self._topics is None:
            for pattern in patterns_in(self._entries):
                if not any(matches(pattern, topic) for topic in topics):
                    self._log.warning("pattern_matches_nothing", pattern=pattern)

    def recover(self) -> None:
        pass

    close = recover
