"""Checks the topics that the outbox writes to and that the sinks read."""

import difflib
import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from confluent_kafka.admin import ClusterMetadata, ResourceType

from relay.config import Settings
from relay.config.values import TOPIC_RULE, is_legal_topic
from relay.kafka.cluster import Cluster, TopicInfo, read_config
from relay.ops.doctor import keys
from relay.ops.doctor.report import Fix, Report, setting

_MOST_TOPICS = 200
_RECORD_MARGIN = 1024


class PinRow(NamedTuple):
    """A topic's row in the pins table. `since` is in epoch seconds."""

    topic_id: str
    partitions: int
    since: float


@dataclass(frozen=True)
class OutboxTopics:
    """The topics that an outbox writes to, with the largest sampled payload and the pin of each."""

    largest_payloads: dict[str, int] = field(default_factory=dict)
    pins: dict[str, PinRow] = field(default_factory=dict)

    def __add__(self, other: "OutboxTopics") -> "OutboxTopics":
        own = self.largest_payloads
        largest = {topic: max(size, own.get(topic, 0)) for topic, size in other.largest_payloads.items()}
        return OutboxTopics(own | largest, self.pins | other.pins)


@dataclass(frozen=True)
class Topic:
    """A topic's replicas and configuration."""

    name: str
    servers: str
    brokers: list[int]  # all that the cluster has now
    replicas: dict[int, list[int]]
    in_sync: int  # the fewest that a partition has
    config: Mapping[str, str]

    def altering(self, change: str) -> Fix:
        return _tool("configs", self.servers, "--alter", "--topic", self.name, "--add-config", change)


def _tool(name: str, servers: str, *arguments: object) -> Fix:
    return Fix("shell", shlex.join([f"kafka-{name}.sh", "--bootstrap-server", servers, *map(str, arguments)]))


def allowing(settings: Settings, operation: str, *resource: str) -> Fix:
    """The command that gives the relay's principal a right."""
    right = ["--allow-principal", _principal(settings), "--operation", operation, *resource]
    return _tool("acls", settings.kafka.brokers, "--add", *right)


def read_topic(cluster: Cluster, settings: Settings, metadata: ClusterMetadata, name: str) -> Topic:
    partitions = metadata.topics[name].partitions
    replicas = {number: partition.replicas for number, partition in partitions.items()}
    in_sync = min((len(partition.isrs) for partition in partitions.values()), default=0)
    config = read_config(cluster, ResourceType.TOPIC, name)
    return Topic(name, settings.kafka.brokers, sorted(metadata.brokers), replicas, in_sync, config)


def check(report: Report, cluster: Cluster, settings: Settings, outbox_topics: OutboxTopics) -> list[str]:
    """Returns the topics that the outbox writes to, without those that are missing, forbidden or leaderless."""
    metadata = cluster.ask(lambda admin: admin.list_topics(timeout=cluster.timeout))
    report.ran("kafka", "topics")
    servers, brokers = settings.kafka.brokers, sorted(metadata.brokers)
    written = {*outbox_topics.largest_payloads, *(outbox_topics.pins.keys() & metadata.topics.keys())}
    if illegal := sorted(name for name in written if not is_legal_topic(name)):
        problem = f"Rows ask for the topic {illegal[0][:300]!r} and will be parked: {TOPIC_RULE}. Map it, or fix them."
        report.add(
            "warning", "topics", problem, setting(("outbox", "topic_map"), {illegal[0][:300]: "LEGAL-NAME"})
        )
    read = {topic for sink in settings.sinks.values() for topic in sink.topics}
    names = sorted((written | read) - set(illegal))
    if len(names) > _MOST_TOPICS:
        problem = f"Only the first {_MOST_TOPICS} of {len(names)} topics were checked."
        report.add("note", "topics", problem, _tool("topics", servers, "--describe"))
    usable: dict[str, TopicInfo] = {}
    for name, info in cluster.describe(names[:_MOST_TOPICS]).items():
        if info.error and not info.missing:
            role = ["--producer"] if name in written else ["--consumer", "--group", _group(settings, name)]
            fix = _tool(
                "acls", servers, "--add", "--allow-principal", _principal(settings), *role, "--topic", name
            )
            report.add("error", "topics", info.error, fix)
        elif name not in metadata.topics or info.missing:
            broker = read_config(cluster, ResourceType.BROKER, str(brokers[0]))
            automatic = name in written and broker.get("auto.create.topics.enable") == "true"
            problem = f"Topic {name} does not exist."
            problem += "".join(
                f" There is {near}." for near in difflib.get_close_matches(name, metadata.topics, 1, 0.85)
            )
            problem += " Its first event will create it, with the broker's defaults." * automatic
            copies = min(len(brokers), 3)
            shape = ["--partitions", 12, "--replication-factor", copies]
            shape += ["--config", "min.insync.replicas=2"] * (copies == 3)
            fix = _tool("topics", servers, "--create", "--topic", name, *shape)
            report.add("note" if automatic else "error", "topics", problem, fix)
        else:
            usable[name] = info
    for name, info in usable.items():
        topic = read_topic(cluster, settings, metadata, name)
        if info.leaderless:
            problem = (
                f"Topic {name} has no leader for partition(s) {sorted(info.leaderless)}. Start their brokers."
            )
            report.add("error", "topics", problem, _tool("topics", servers, "--describe", "--topic", name))
        if "error" in topic.config:
            problem = f"The settings of topic {name} were not checked: {topic.config['error']}"
            report.add("note", "topics", problem, allowing(settings, "DescribeConfigs", "--topic", name))
        check_replication(report, topic)
        keyless = name in written and not settings.outbox.columns.aggregate_id
        if keyless or not (name in written and settings.outbox.transactional):
            _check_compaction(report, topic, keyless=keyless)
        if name in written:
            _check_size(report, topic, outbox_topics.largest_payloads.get(name, 0))
        _check_retention(report, settings, topic)
    placed = {name: info for name, info in usable.items() if name in written and not info.leaderless}
    pins = {
        name: pin
        for name, pin in outbox_topics.pins.items()
        if name in placed and pin.topic_id == placed[name].id
    }
    for name, pin in pins.items():
        if settings.outbox.partitions == "pinned" and pin.partitions < placed[name].partitions:
            problem = (
                f"Topic {name} has {placed[name].partitions} partitions, and is pinned to {pin.partitions}."
            )
            report.add("warning", "pins", problem, Fix("shell", f"relay topic repartition {name} --execute"))
    if placed:
        report.ran("pins")
        keys.check(report, cluster, settings, placed, {name: pin[1:] for name, pin in pins.items()})
    return list(placed)


def _principal(settings: Settings) -> str:
    properties = settings.kafka.properties
    anonymous = properties.get("security.protocol", "plaintext").lower() == "plaintext"
    return "User:" + properties.get("sasl.username", "ANONYMOUS" if anonymous else "YOUR-PRINCIPAL")


def _group(settings: Settings, topic: str) -> str:
    return next(settings.group_of(name) for name, sink in settings.sinks.items() if topic in sink.topics)


def check_replication(report: Report, topic: Topic) -> None:
    name, copies = topic.name, min(map(len, topic.replicas.values()))
    if copies < min(len(topic.brokers), 3):
        problem = f"Topic {name} has {copies} replica(s), so a lost broker can lose its events or stop them."
        report.add("warning", "topics", problem, _adding_replicas(topic))
    elif copies == 1:
        problem = "The cluster has one broker, so events last only as long as its disk."
        report.add("note", "topics", problem, _tool("topics", topic.servers, "--describe"))
    if "min.insync.replicas" in topic.config:
        least, best = int(topic.config["min.insync.replicas"]), max(min(copies - 1, 2), 1)
        has = f"Topic {name} has {copies} replica(s) and min.insync.replicas={least}"
        fix = topic.altering(f"min.insync.replicas={best}")
        if least > copies:
            report.add("warning", "topics", f"{has}, which it can never meet.", fix)
        elif topic.in_sync < least:
            problem = (
                f"{has}, but only {topic.in_sync} in sync, so it takes no events. Start the missing brokers."
            )
            report.add(
                "error", "topics", problem, _tool("topics", topic.servers, "--describe", "--topic", name)
            )
        elif least < best:
            report.add(
                "warning", "topics", f"{has}, so one broker alone can acknowledge an event, and lose it.", fix
            )
        elif least == copies >= 3:
            report.add("warning", "topics", f"{has}, so every restart of a broker stops its events.", fix)
    if topic.config.get("unclean.leader.election.enable") == "true":
        problem = f"Topic {name} allows a replica that is behind to lead, which loses acknowledged events."
        report.add("warning", "topics", problem, topic.altering("unclean.leader.election.enable=false"))


def _adding_replicas(topic: Topic) -> Fix:
    plan = []
    for number, replicas in sorted(topic.replicas.items()):
        others = [broker for broker in topic.brokers if broker not in replicas]
        turn = number % max(len(others), 1)
        wanted = [*replicas, *others[turn:], *others[:turn]][: max(len(replicas), 3)]
        plan.append({"topic": topic.name, "partition": number, "replicas": wanted})
    run = _tool(
        "reassign-partitions", topic.servers, "--execute", "--reassignment-json-file", "replicas.json"
    )
    return Fix(
        "shell",
        f"echo {shlex.quote(json.dumps({'version': 1, 'partitions': plan}))} > replicas.json\n{run.text}",
    )


def _check_compaction(report: Report, topic: Topic, *, keyless: bool) -> None:
    policy = topic.config.get("cleanup.policy", "")
    if "compact" in policy:
        harm = (
            "it refuses events without a key"
            if keyless
            else "a slow reader misses an aggregate's earlier events, and a late repeat can outlive a newer event"
        )
        # Otherwise the change would start to delete what compaction has kept.
        change = "cleanup.policy=delete" + ",retention.ms=-1" * ("delete" not in policy)
        problem = f"Topic {topic.name} is compacted: {harm}."
        report.add("error" if keyless else "warning", "topics", problem, topic.altering(change))


def _check_size(report: Report, topic: Topic, largest: int) -> None:
    limit = int(topic.config.get("max.message.bytes", 0))
    if limit and largest + _RECORD_MARGIN > limit:
        problem = (
            f"Topic {topic.name} takes {limit:,} bytes at once, and the outbox has a payload of {largest:,} for "
            "it. An event that does not fit, with its headers, is parked."
        )
        report.add(
            "warning",
            "topics",
            problem,
            topic.altering(f"max.message.bytes={2 * (largest + _RECORD_MARGIN)}"),
        )


def _check_retention(report: Report, settings: Settings, topic: Topic) -> None:
    kept = int(topic.config.get("retention.ms", -1)) / 1000
    for name, sink in settings.sinks.items():
        if topic.name in sink.topics and sink.retention and sink.retention < kept:
            problem = f"Sink {name} forgets event ids sooner than topic {topic.name} forgets the events."
            report.add(
                "note",
                "sinks",
                problem,
                setting(("sinks", name), {"retention": f"{int(kept // 86400) + 1}d"}),
            )
