"""Checks that a topic's keys are in the partitions that the relay would choose.

If they are not, an aggregate's new events can be read before its old ones.
"""

import shlex
import zlib
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from psycopg import sql

from relay.config import Settings
from relay.formats import format_of_key
from relay.kafka.cluster import Cluster, Partition, TopicInfo, partitions_of
from relay.kafka.partitioner import java_partition
from relay.kafka.scanner import scan
from relay.ops.doctor.report import AGAIN, Fix, Report, setting
from relay.postgres.migrations import schema_of
from relay.postgres.queries import fragment

_PER_PARTITION = 50


class KeyedRecord(NamedTuple):
    """A record's key, its partition, and its time in epoch seconds."""

    key: bytes
    partition: int
    time: float


def check(
    report: Report,
    cluster: Cluster,
    settings: Settings,
    topics: Mapping[str, TopicInfo],
    pins: Mapping[str, tuple[int, float]],
) -> None:
    """Checks each topic's newest keys.

    `pins` gives a topic's pinned partition count and the time of the pin. Records from before that time are
    ignored.
    """
    report.ran("keys")
    found, unread = _newest_keys(cluster, settings, topics)
    if unread:
        problem = f"The newest keys of {', '.join(sorted(unread))} could not all be read. Check the Read ACL."
        report.add("note", "keys", problem, AGAIN)
    for name, records in found.items():
        count, since = pins.get(name, (topics[name].partitions, 0.0))
        if settings.outbox.partitions == "follow":
            count = topics[name].partitions
        records = [record for record in records if record.time > since]
        if records:
            _check_form(report, settings, name, records)
            _check_partitions(report, settings, name, topics[name], count, records)


def _check_form(report: Report, settings: Settings, topic: str, records: list[KeyedRecord]) -> None:
    forms = {format_of_key(key) for key, _, _ in records}
    if len(forms) == 1 and (form := forms.pop()) and form.name != settings.outbox.key_format:
        problem = (
            f"The keys of topic {topic} are as {form.key_writer} writes them. Ours would differ, "
            "so each aggregate would move to another partition."
        )
        report.add("warning", "keys", problem, setting(("outbox",), {"key_format": form.name}))


def _check_partitions(
    report: Report, settings: Settings, topic: str, info: TopicInfo, count: int, records: list[KeyedRecord]
) -> None:
    def misplaced(partitions: int) -> int:
        return sum(java_partition(key, partitions) != partition for key, partition, _ in records)

    if not misplaced(count):
        return
    problem = (
        f"{misplaced(count)} of the newest {len(records)} records of topic {topic} are not in the partition where "
        "the relay puts their key, so its events could be read before them."
    )
    earlier = max(record.partition for record in records) + 1
    if earlier < count and not misplaced(earlier) and settings.outbox.partitions == "pinned":
        values = {"topic": topic, "topic_id": info.id, "partitions": earlier}
        literals = {name: sql.Literal(value) for name, value in values.items()}
        pin = fragment("ops/doctor", "pin", schema=schema_of(settings.database), **literals)
        problem += f" They fit {earlier} partition(s). Pin that count, and repartition later."
        report.add("warning", "keys", problem, Fix("sql", pin.as_string() + ";"))
        return
    if all(zlib.crc32(key) % count == partition for key, partition, _ in records):
        problem += " They were placed by CRC32, the default of clients built on librdkafka."
    problem += " Stop their producer, and start the publisher once every group's lag is 0:"
    command = [
        "kafka-consumer-groups.sh",
        "--bootstrap-server",
        settings.kafka.brokers,
        "--describe",
        "--all-groups",
    ]
    report.add("warning", "keys", problem, Fix("shell", shlex.join(command)))


def _newest_keys(
    cluster: Cluster, settings: Settings, topics: Mapping[str, TopicInfo]
) -> tuple[dict[str, list[KeyedRecord]], set[str]]:
    """Returns each topic's newest keys, and the topics that could not be read to their end."""
    partitions = partitions_of(topics)
    starts, ends = cluster.start_offsets(partitions), cluster.end_offsets(partitions)
    newest = {p: range(max(starts[p], ends[p] - _PER_PARTITION), ends[p]) for p in partitions}
    found: dict[str, list[KeyedRecord]] = defaultdict(list)
    failed: set[Partition] = set()
    for record in scan(settings, newest, failed=failed):
        if record.key is not None:
            found[record.topic].append(KeyedRecord(record.key, record.partition, record.timestamp / 1000))
    return found, {topic for topic, _ in failed}
