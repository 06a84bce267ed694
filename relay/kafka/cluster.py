"""Admin requests about topics, offsets and groups, each with a timeout."""

import json
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from confluent_kafka import (
    Consumer,
    IsolationLevel,
    KafkaError,
    KafkaException,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, ConfigResource, OffsetSpec, ResourceType

from relay.config import Settings
from relay.errors import KafkaUnavailable, secrets
from relay.errors.dropped import DroppedClients
from relay.kafka.clients import REQUEST_TIMEOUT, build_client, client_properties, explain

T = TypeVar("T")
Partition = tuple[str, int]

_COORDINATOR = Path(__file__).with_name("coordinator.py")
_START_TIMEOUT = 5.0  # for an interpreter, on a busy machine
_TRANSACTION_PATIENCE = 5.0


@dataclass(frozen=True)
class TopicInfo:
    """A topic's metadata, or why it cannot be used."""

    id: str = ""
    partitions: int = 0
    leaderless: frozenset[int] = frozenset()
    error: str | None = None  # why the topic cannot be used: it is missing, or forbidden
    missing: bool = False


class Cluster:
    """Makes admin requests to Kafka.

    Safe to share between threads. A failed request raises KafkaUnavailable, and the next one uses a new client.
    """

    def __init__(self, settings: Settings, timeout: float = REQUEST_TIMEOUT) -> None:
        self.timeout = timeout
        self._settings = settings
        self._lock = threading.Lock()
        self._admin: AdminClient | None = None
        self._dropped = DroppedClients()
        self._causes: list[str] = []

    @property
    def admin(self) -> AdminClient:
        self._dropped.free()
        with self._lock:
            if self._admin is None:
                causes = self._causes = []

                def note(error: KafkaError) -> None:
                    if error.code() != KafkaError._ALL_BROKERS_DOWN:
                        causes[:] = [explain(error)]

                required = {"error_cb": note, "allow.auto.create.topics": False}
                self._admin = build_client(AdminClient, self._settings, required)
            return self._admin

    def check_properties(self) -> None:
        """Raises ConfigError if the client refuses them."""
        _ = self.admin  # in a caller's variable, it would outlive its replacement

    def ask(self, request: Callable[[AdminClient], T]) -> T:
        admin = self.admin
        try:
            admin.poll(0)
            return request(admin)
        except (KafkaException, TimeoutError) as error:
            admin.poll(0)
            reason = explain(error.args[0]) if isinstance(error, KafkaException) else "no answer"
            causes = self._causes
            with self._lock:
                if self._admin is admin:
                    self._admin = None
                    self._dropped.add(admin)
            raise KafkaUnavailable("; ".join([f"Kafka: {reason}", *causes])) from None

    def ask_coordinator(self, call: str, **arguments: object) -> Any:
        """Runs a function of `coordinator` in a child process. No request about a group may go through `ask`."""
        self.check_properties()  # the child would only fail
        properties = client_properties(self._settings, {"allow.auto.create.topics": False})
        tokens = properties.pop("oauth_cb", None)
        request = {"call": call, "arguments": arguments, "timeout": self.timeout, "properties": properties}
        try:
            child = subprocess.run(
                [sys.executable, "-P", _COORDINATOR],
                input=json.dumps({**request, "token": tokens and tokens("")}).encode(),
                capture_output=True,
                timeout=self.timeout + _START_TIMEOUT,
                start_new_session=True,  # Ctrl-C is for the command to handle
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise KafkaUnavailable("Kafka: no answer from a group's coordinator") from None
        if child.returncode:
            last_words = secrets.redact(child.stderr.decode(errors="replace").strip().rpartition("\n")[2])
            raise KafkaUnavailable(
                f"Kafka: the client that asked a group's coordinator ended with {child.returncode}: {last_words}"
            )
        reply = json.loads(child.stdout)
        if errors := reply.get("errors"):
            raise KafkaUnavailable("Kafka: " + "; ".join(explain(KafkaError(*error)) for error in errors))
        return reply["answer"]

    def answer(self, future: Future[T]) -> T:
        return future.result(self.timeout + 1)

    def ping(self) -> None:
        self.ask(lambda admin: self.answer(admin.describe_cluster(request_timeout=self.timeout)))

    def topic_names(self) -> list[str]:
        return list(self.ask(lambda admin: admin.list_topics(timeout=self.timeout)).topics)

    def describe(self, topics: Iterable[str]) -> dict[str, TopicInfo]:
        def request(admin: AdminClient) -> dict[str, TopicInfo]:
            futures = admin.describe_topics(TopicCollection(names), request_timeout=self.timeout)
            return {name: self._topic_info(name, future) for name, future in futures.items()}

        names = sorted(set(topics))
        return self.ask(request) if names else {}

    def _topic_info(self, name: str, future: Future[Any]) -> TopicInfo:
        try:
            topic = self.answer(future)
        except KafkaException as error:
            if error.args[0].code() == KafkaError.UNKNOWN_TOPIC_OR_PART:
                return TopicInfo(error=f"topic {name} does not exist", missing=True)
            if error.args[0].code() < 0:  # the client's own codes: no broker answered
                raise
            return TopicInfo(error=f"topic {name}: {explain(error.args[0])}")
        leaderless = frozenset(p.id for p in topic.partitions if p.leader is None or p.leader.id < 0)
        return TopicInfo(str(topic.topic_id), len(topic.partitions), leaderless)

    def offsets(
        self, partitions: Collection[Partition], spec: Any, *, committed: bool = False
    ) -> dict[Partition, int]:
        """Looks up an OffsetSpec in each partition. With `committed`, the end is the last stable offset."""

        def request(admin: AdminClient) -> dict[Partition, int]:
            futures = admin.list_offsets(
                {TopicPartition(*partition): spec for partition in partitions},
                isolation_level=IsolationLevel.READ_COMMITTED
                if committed
                else IsolationLevel.READ_UNCOMMITTED,
                request_timeout=self.timeout,
            )
            return {(p.topic, p.partition): self.answer(future).offset for p, future in futures.items()}

        return self.ask(request) if partitions else {}

    def start_offsets(self, partitions: Collection[Partition]) -> dict[Partition, int]:
        return self.offsets(partitions, OffsetSpec.earliest())

    def end_offsets(
        self, partitions: Collection[Partition], *, committed: bool = True
    ) -> dict[Partition, int]:
        return self.offsets(partitions, OffsetSpec.latest(), committed=committed)

    def group_offsets(
        self, group: str, partitions: Collection[Partition], *, stable: bool = False
    ) -> dict[Partition, TopicPartition]:
        """A group's committed offsets. With `stable`, it waits for any transaction that may still change them.

        Reads them with a consumer that never joins, because an admin client could abort the process: see
        relay.kafka.coordinator.
        """
        if not partitions:
            return {}
        isolation = "read_committed" if stable else "read_uncommitted"
        required = {"group.id": group, "enable.auto.commit": False, "isolation.level": isolation}
        with closing(build_client(Consumer, self._settings, required)) as consumer:
            try:
                found = consumer.committed([TopicPartition(*p) for p in partitions], self.timeout)
            except KafkaException as error:
                raise KafkaUnavailable(f"Kafka: group {group}: {explain(error.args[0])}") from None
        for partition in found:
            if partition.error is not None:
                raise KafkaUnavailable(f"Kafka: group {group}: {explain(partition.error)}")
        return {(p.topic, p.partition): p for p in found if p.offset >= 0}


def partitions_of(topics: Mapping[str, TopicInfo]) -> list[Partition]:
    return [(name, number) for name, info in topics.items() for number in range(info.partitions)]


def partition_columns(partitions: Collection[Partition]) -> dict[str, object]:
    """The partitions as two parallel arrays, for a query's parameters."""
    return {"topics": [topic for topic, _ in partitions], "partitions": [number for _, number in partitions]}


def compacted(cluster: Cluster, topics: Collection[str]) -> set[str]:
    """The topics with cleanup.policy=compact. One whose configuration may not be read counts as not compacted."""

    def request(admin: AdminClient) -> set[str]:
        asked = [ConfigResource(ResourceType.TOPIC, topic) for topic in topics]
        found = set()
        for resource, future in admin.describe_configs(asked, request_timeout=cluster.timeout).items():
            try:
                if "compact" in cluster.answer(future)["cleanup.policy"].value:
                    found.add(resource.name)
            except KafkaException as error:
                if error.args[0].code() < 0:  # the client's own codes: no broker answered
                    raise
        return found

    return cluster.ask(request) if topics else set()


def offsets_at(cluster: Cluster, ends: Mapping[Partition, int], moment: datetime) -> dict[Partition, int]:
    """The offset of each partition's first record at or after `moment`, or else its end."""
    found = cluster.offsets(ends, OffsetSpec.for_timestamp(max(int(moment.timestamp() * 1000), 0)))
    return {p: end if found[p] < 0 else min(found[p], end) for p, end in ends.items()}


def stable_ends(cluster: Cluster, partitions: Collection[Partition]) -> tuple[dict[Partition, int], set[str]]:
    """End offsets that cover every transaction committed before this call, and the topics in which they may not.

    A commit reaches its partitions a moment after it has returned, and an open transaction hides the records that
    follow it. So this waits briefly for the transactions that are open now, but not for later ones.
    """
    highs = cluster.end_offsets(partitions, committed=False)
    ends, deadline = cluster.end_offsets(partitions), time.monotonic() + _TRANSACTION_PATIENCE
    while (unstable := [p for p in partitions if ends[p] < highs[p]]) and time.monotonic() < deadline:
        time.sleep(0.05)
        ends |= cluster.end_offsets(unstable)
    return ends, {topic for topic, _ in unstable}


def read_config(cluster: Cluster, kind: ResourceType, name: str) -> dict[str, str]:
    """A topic's or broker's configuration. If the cluster refuses the request, the only key is "error"."""

    def request(admin: AdminClient) -> dict[str, str]:
        [future] = admin.describe_configs(
            [ConfigResource(kind, name)], request_timeout=cluster.timeout
        ).values()
        try:
            return {
                key: entry.value for key, entry in cluster.answer(future).items() if entry.value is not None
            }
        except KafkaException as error:
            if error.args[0].code() < 0:  # the client's own codes: no broker answered
                raise
            return {"error": explain(error.args[0])}

    return cluster.ask(request)
