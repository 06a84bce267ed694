"""A program that makes one admin request to consumer groups' coordinators, for `Cluster`.

librdkafka aborts its process if it finds a coordinator after such a request has timed out, or cannot send to the
one that it found (https://github.com/confluentinc/librdkafka/issues/4605). So these requests get a process of their
own. It reads the request from stdin and writes the answer to stdout, both as JSON. To start quickly it imports
nothing of the relay.
"""

import json
import os
import resource
import sys
from typing import Any

from confluent_kafka import ConsumerGroupTopicPartitions, KafkaError, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient


def describe(admin: AdminClient, timeout: float, groups: list[str]) -> dict[str, object]:
    described: dict[str, object] = {}
    for name, future in admin.describe_consumer_groups(groups, request_timeout=timeout).items():
        try:
            group = future.result(timeout + 1)
        except KafkaException as error:
            if error.args[0].code() != KafkaError.GROUP_ID_NOT_FOUND:
                raise
            described[name] = {"state": "DEAD", "members": 0, "assigned": []}
            continue
        assigned = [p for m in group.members if m.assignment for p in m.assignment.topic_partitions]
        described[name] = {
            "state": group.state.name,
            "members": len(group.members),
            "assigned": [(p.topic, p.partition) for p in assigned],
        }
    return described


def offsets(admin: AdminClient, timeout: float, groups: list[str]) -> dict[str, object]:
    """Each group's topics, partitions, offsets and their metadata."""
    futures = {
        name: admin.list_consumer_group_offsets(
            [ConsumerGroupTopicPartitions(name)], request_timeout=timeout
        )[name]
        for name in groups
    }
    return {
        name: [
            (p.topic, p.partition, p.offset, p.metadata) for p in future.result(timeout + 1).topic_partitions
        ]
        for name, future in futures.items()
    }


def describe_with_offsets(admin: AdminClient, timeout: float, groups: list[str]) -> list[object]:
    return [describe(admin, timeout, groups), offsets(admin, timeout, groups)]


def commit(admin: AdminClient, timeout: float, group: str, offsets: list[list[Any]]) -> list[object]:
    """Returns the errors of the partitions that were refused."""
    wanted = ConsumerGroupTopicPartitions(group, [TopicPartition(*offset) for offset in offsets])
    answer = admin.alter_consumer_group_offsets([wanted], request_timeout=timeout)[group].result(timeout + 1)
    return [_plain(p.error) for p in answer.topic_partitions if p.error]


def delete(admin: AdminClient, timeout: float, group: str) -> list[object]:
    """Returns the broker's error, if it refused."""
    try:
        admin.delete_consumer_groups([group], request_timeout=timeout)[group].result(timeout + 1)
    except KafkaException as error:
        if error.args[0].code() < 0:  # the client's own codes: no broker answered
            raise
        return [_plain(error.args[0])]
    return []


def _plain(error: KafkaError) -> tuple[int, str]:
    return error.code(), error.str()


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core file would hold the credentials
    request = json.load(sys.stdin)
    causes: list[KafkaError] = []
    properties = {**request["properties"], "error_cb": causes.append}
    if token := request["token"]:
        properties["oauth_cb"] = lambda _: tuple(token)
    admin = AdminClient(properties)
    admin.poll(0)
    calls: dict[str, Any] = {
        call.__name__: call for call in (describe, offsets, describe_with_offsets, commit, delete)
    }
    try:
        reply = {"answer": calls[request["call"]](admin, request["timeout"], **request["arguments"])}
    except (KafkaException, TimeoutError) as error:
        admin.poll(0)
        failure = error.args[0] if isinstance(error, KafkaException) else KafkaError(KafkaError._TIMED_OUT)
        causes = [cause for cause in causes if cause.code() != KafkaError._ALL_BROKERS_DOWN]
        reply = {"errors": [_plain(each) for each in (failure, *causes[-1:])]}
    print(json.dumps(reply), flush=True)
    os._exit(0)  # closing the client could wait for a broker, or abort


if __name__ == "__main__":
    main()
