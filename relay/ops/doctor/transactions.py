"""Checks what `outbox.transactional` needs: the outbox's state, the brokers' settings, and rights in Kafka."""

import shlex
from collections.abc import Collection, Mapping
from contextlib import closing

from confluent_kafka import KafkaError
from confluent_kafka.admin import ClusterMetadata, ResourceType

from relay.config import Settings
from relay.kafka.clients import explain
from relay.kafka.cluster import Cluster, read_config
from relay.kafka.groups import BATCH_GROUP_PREFIX
from relay.ops.doctor.report import AGAIN, MIGRATE, Fix, Report, setting
from relay.ops.doctor.topics import allowing, check_replication, read_topic
from relay.ops.transactions import read_owner
from relay.outbox.candidacy import RESET
from relay.outbox.delivery.transactional_producer import transaction_timeout
from relay.outbox.delivery.trial import TrialProducer
from relay.outbox.store import Store
from relay.outbox.store.base import find_mode
from relay.postgres.connection import Connection

_CHECK = "transactions"
_OFFSETS_TOPIC, _STATE_TOPIC = "__consumer_offsets", "__transaction_state"
# Kafka creates each of these topics when it is first needed, with as many replicas as this setting says.
_REPLICA_SETTINGS = {
    _STATE_TOPIC: "transaction.state.log.replication.factor",
    _OFFSETS_TOPIC: "offsets.topic.replication.factor",
}
_MIN_ISR = "transaction.state.log.min.isr"
_MAX_TIMEOUT = "transaction.max.timeout.ms"
_PREFIXED_RIGHTS = {
    KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED: ("Write", "--transactional-id", "transactional ids"),
    KafkaError.GROUP_AUTHORIZATION_FAILED: ("Read", "--group", "groups"),
}


def check_setting(report: Report, conn: Connection, settings: Settings, outbox: str) -> bool:
    """Returns whether `outbox.transactional` is what `relay migrate` has set the outbox up for."""
    mode, wanted = find_mode(conn, settings, outbox), settings.outbox.transactional
    if mode is None or mode.is_transactional == wanted:
        return True
    if wanted:
        problem = f"outbox.transactional is true, but {outbox} is not set up for Kafka transactions."
        report.add("error", _CHECK, problem, MIGRATE)
    else:
        problem = (
            f"{outbox} is set up for Kafka transactions, so a publisher with these settings stops. To switch them "
            "off, set outbox.transactional = false and migrate. To keep them:"
        )
        report.add("error", _CHECK, problem, setting(("outbox",), {"transactional": True}))
    return False


def check_owner(report: Report, outbox: Store) -> None:
    if (owner := read_owner(outbox)) and owner.stopped:
        problem = f"{outbox.name} is not being published: {owner.stopped}. This previews the way out:"
        report.add("error", _CHECK, problem, Fix("shell", shlex.join(["relay", *RESET])))


def check_kafka(report: Report, cluster: Cluster, settings: Settings, written: Collection[str]) -> None:
    """`written` has the outbox's topics that exist."""
    report.ran(_CHECK)
    metadata = cluster.ask(lambda admin: admin.list_topics(timeout=cluster.timeout))
    for name in _REPLICA_SETTINGS:
        if name in metadata.topics:
            check_replication(report, read_topic(cluster, settings, metadata, name))
    broker = read_config(cluster, ResourceType.BROKER, str(min(metadata.brokers)))
    if "error" in broker:
        problem = f"The brokers' settings for transactions were not checked: {broker['error']}"
        report.add("note", _CHECK, problem, allowing(settings, "DescribeConfigs", "--cluster"))
    # A trial would make Kafka create its topics, and their settings could then no longer be corrected so easily.
    if check_broker_settings(report, settings, broker, metadata):
        _check_rights(report, settings, written, cluster.timeout)


def check_broker_settings(
    report: Report, settings: Settings, broker: Mapping[str, str], metadata: ClusterMetadata
) -> bool:
    """Returns whether all is well. A setting that the broker does not show is left out."""
    before, brokers = len(report.findings), len(metadata.brokers)
    best = min(brokers, 3)
    timeout, longest = int(1000 * transaction_timeout(settings)), broker.get(_MAX_TIMEOUT)
    if longest and timeout > int(longest):
        problem = (
            f"A transaction's timeout is {timeout:,} ms, twice outbox.produce_timeout, and the brokers refuse one "
            f"above {_MAX_TIMEOUT}={longest}. Raise that on every broker, or:"
        )
        fix = setting(("outbox",), {"produce_timeout": f"{int(longest) // 2}ms"})
        report.add("error", _CHECK, problem, fix)
    for topic, name in _REPLICA_SETTINGS.items():
        if topic in metadata.topics or name not in broker:
            continue
        copies, change = int(broker[name]), f"set {name}={best} on every broker, and restart them."
        if copies > brokers:
            problem = (
                f"Kafka cannot create {topic}, so no transaction can commit: {name}={copies}, and the cluster has "
                f"{brokers} broker(s). Start the missing ones, or {change}"
            )
            report.add("error", _CHECK, problem, AGAIN)
        elif copies < best:
            problem = (
                f"Kafka will create {topic} with {copies} replica(s), so a lost broker can stop publishing or "
                f"lose a transaction's outcome. Before the first publish, {change}"
            )
            report.add("warning", _CHECK, problem, AGAIN)
    if _STATE_TOPIC not in metadata.topics and {_MIN_ISR, _REPLICA_SETTINGS[_STATE_TOPIC]} <= broker.keys():
        copies = min(int(broker[_REPLICA_SETTINGS[_STATE_TOPIC]]), brokers)
        least, fitting = int(broker[_MIN_ISR]), max(min(copies - 1, 2), 1)
        change = f"Set {_MIN_ISR}={fitting} on every broker, and restart them."
        if least > copies:
            problem = f"{_MIN_ISR}={least} cannot be met by {copies} replica(s), so no transaction can begin."
            report.add("error", _CHECK, f"{problem} {change}", AGAIN)
        elif least < fitting:
            problem = f"With {_MIN_ISR}={least}, one broker alone can record a commit, and lose it."
            report.add("warning", _CHECK, f"{problem} {change}", AGAIN)
    return len(report.findings) == before


def _check_rights(report: Report, settings: Settings, written: Collection[str], timeout: float) -> None:
    with closing(TrialProducer(settings)) as trial:
        # Until the outbox has a topic, any other shows the rights that do not depend on one.
        for topic in written or [_OFFSETS_TOPIC]:
            if (error := trial.try_number(topic, timeout)) is None:
                continue
            if error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
                if written:
                    problem = (
                        f"A transactional publisher needs the Read right on topic {topic}, since it commits each "
                        "batch's number as an offset there."
                    )
                    report.add("error", _CHECK, problem, allowing(settings, "Read", "--topic", topic))
                continue
            if error.code() in _PREFIXED_RIGHTS:
                right, flag, what = _PREFIXED_RIGHTS[error.code()]
                problem = f"A transactional publisher needs the {right} right on {what} named {BATCH_GROUP_PREFIX}*."
                fix = allowing(
                    settings, right, flag, BATCH_GROUP_PREFIX, "--resource-pattern-type", "prefixed"
                )
                report.add("error", _CHECK, problem, fix)
            else:
                report.add("error", _CHECK, f"A trial transaction failed: {explain(error)}", AGAIN)
            return
