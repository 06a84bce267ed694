"""Kafka is down, silent, short of a broker or refusing. The publisher stays up, blames nothing, and resumes."""

import contextlib
import time

import pytest
from confluent_kafka import KafkaException, Producer
from confluent_kafka.admin import (
    AclBinding,
    AclBindingFilter,
    AclOperation,
    AclPermissionType,
    NewTopic,
    ResourcePatternType,
    ResourceType,
)

from relay.sandbox import Kafka
from tests.outbox.rig import (
    assert_in_outbox_order,
    holds,
    ids,
    insert,
    insert_many,
    outages,
    pending,
    wait_for_failures,
)
from tests.support.checker import check_topic
from tests.support.proxy import Proxy
from tests.support.topics import Topics, unique_name
from tests.support.waiting import wait_until
from tests.support.writers import Writers

pytestmark = pytest.mark.xdist_group("publisher-kafka")

LANES_HELD = """
SELECT count(*) FROM pg_stat_activity
WHERE datname = current_database() AND application_name = 'outbox-relay' AND backend_xid IS NOT NULL
"""


@pytest.fixture(scope="module")
def kafka():
    """Two brokers behind proxies, which create topics on request and check ACLs. Only the first is a controller."""
    proxies = []
    properties = {
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "allow.everyone.if.no.acl.found": True,
        "transactional.id.expiration.ms": 10_000,
        "transaction.remove.expired.transaction.cleanup.interval.ms": 500,
    }
    kafka = Kafka(2, properties, advertise=lambda port: proxies.append(Proxy(port)) or proxies[-1].port)
    first, second = kafka.brokers
    kafka.properties["controller.quorum.voters"] = f"1@127.0.0.1:{first.ports['CONTROLLER']}"
    del second.ports["CONTROLLER"]
    second.properties["process.roles"] = "broker"
    kafka.proxies = proxies
    with kafka:
        yield kafka
    for proxy in proxies:
        proxy.close()


@pytest.fixture
def cluster(kafka, relay):
    relay.brokers = kafka.bootstrap
    yield Topics(kafka.listener("INTERNAL"))
    each_link(kafka, Proxy.restore)


def each_link(kafka, action):
    for proxy in kafka.proxies:
        action(proxy)


def create_on(cluster, assignment, **config):
    name = unique_name()
    topic = NewTopic(name, len(assignment), replica_assignment=assignment, config=config)
    cluster.admin.create_topics([topic])[name].result(60)

    def led():
        with contextlib.suppress(KafkaException):
            return len(cluster.end_offsets(name)) == len(assignment)

    wait_until(led)
    return name


@contextlib.contextmanager
def denied(cluster, kind, name, *operations):
    """Everything else stays allowed."""

    def binding(maker, operation, permission):
        return maker(kind, name, ResourcePatternType.LITERAL, "User:*", "*", operation, permission)

    rules = [binding(AclBinding, AclOperation.ALL, AclPermissionType.ALLOW)]
    rules += [binding(AclBinding, operation, AclPermissionType.DENY) for operation in operations]
    for created in cluster.admin.create_acls(rules).values():
        created.result(60)
    try:
        yield
    finally:
        every_rule = binding(AclBindingFilter, AclOperation.ANY, AclPermissionType.ANY)
        for deleted in cluster.admin.delete_acls([every_rule]).values():
            deleted.result(60)


def switch(relay, database, transactional):
    relay.run("migrate", database=database, settings={"outbox": {"transactional": transactional}})


def start(relay, database, topic, **outbox):
    return relay.start(
        "publish", database=database, settings={"outbox": {"topic": topic, "produce_timeout": 2} | outbox}
    )


def test_unreachable_at_start_and_silent_later(relay, kafka, cluster, database):
    topic = cluster.create()
    each_link(kafka, Proxy.cut)
    with Writers(database, threads=2, pause=0.03) as writers:
        publisher = start(relay, database, topic)
        wait_for_failures(publisher, 5)
        assert (publisher.get("/healthz")[0], publisher.get("/readyz")[0]) == (200, 503)
        assert set(outages(publisher).values()) == {1}
        assert (holds(database), database.value(LANES_HELD)) == ({}, 0)
        each_link(kafka, Proxy.restore)
        publisher.wait_for(lambda: not publisher.metric("relay_outage") and cluster.count(topic))
        # The first rounds may have left the topic waiting. Then no worker would send, or meet the silence.
        publisher.wait_for(lambda: not holds(database))

        # A round is then stored without its answer.
        each_link(kafka, lambda proxy: proxy.silence(requests=False))
        workers = ("publisher-1", "publisher-2")
        publisher.wait_for(lambda: any(publisher.metric("relay_outage", loop=loop) for loop in workers))
        publisher.wait_for(lambda: not database.value(LANES_HELD))
        assert "parked" not in holds(database).values()
        each_link(kafka, Proxy.restore)
    publisher.wait_for(lambda: not pending(database))
    records = cluster.read(topic)
    check_topic(writers.committed(), records).assert_clean()
    assert len(records) > len(ids(records)), "a round without an answer is sent again"
    assert holds(database) == {}


def test_a_stop_does_not_wait_for_a_silent_broker(relay, kafka, cluster, database):
    topic = cluster.create()
    publisher = start(relay, database, topic, produce_timeout=600, workers=1)
    insert(database, "A", "a1")
    publisher.wait_for(lambda: not pending(database))
    each_link(kafka, Proxy.silence)
    insert(database, "A", "a2")
    publisher.wait_for(lambda: database.value(LANES_HELD))
    assert publisher.stop() == 0
    assert pending(database) == ["a2"]


def test_a_broker_that_creates_topics_is_asked_to(new_rig, kafka, cluster, database):
    topic = unique_name()
    insert_many(database, 50)
    new_rig(database, kafka.bootstrap, topic=topic).run_until(lambda: not pending(database))
    assert len({record.header("id") for record in cluster.read(topic)}) == 50
    assert database.value("SELECT partitions FROM relay.pins") == 6


@pytest.mark.parametrize("transactional", [False, True])
@pytest.mark.parametrize("operations", [[AclOperation.WRITE], [AclOperation.ALL]], ids=["write", "all"])
def test_a_forbidden_topic_waits_and_others_flow(
    relay, new_rig, kafka, cluster, database, operations, transactional
):
    topic, forbidden = cluster.create(), create_on(cluster, [[1]])
    switch(relay, database, transactional)
    rig = new_rig(database, kafka.bootstrap, topic=topic, transactional=transactional)
    with denied(cluster, ResourceType.TOPIC, forbidden, *operations):
        wait_until(lambda: not may_write(kafka, forbidden))
        for name in ("f1", "f2"):
            insert(database, "A", name, topic=forbidden)
        insert_many(database, 50)
        rig.run_until(lambda: len(pending(database)) == 2 and holds(database) == {"f1": "waiting"})
        assert "AUTHORIZATION" in database.value("SELECT error FROM relay.outbox_holds")
    rig.run_until(lambda: not pending(database))
    wait_until(lambda: ids(cluster.read(forbidden), "A") == ["f1", "f2"])
    assert len(cluster.read(topic)) == 50


def test_a_topic_that_may_not_be_read_takes_no_batch_number(relay, new_rig, kafka, cluster, database):
    topic, unreadable = cluster.create(), create_on(cluster, [[1]])
    switch(relay, database, True)
    rig = new_rig(database, kafka.bootstrap, topic=topic, transactional=True)
    with denied(cluster, ResourceType.TOPIC, unreadable, AclOperation.READ):
        number = 0

        def waits():
            nonlocal number
            insert(database, "A", f"u{(number := number + 1)}", topic=unreadable)
            rig.publish()
            return holds(database)

        wait_until(waits)  # for every broker to have the rule
        assert "Read right" in database.value("SELECT error FROM relay.outbox_holds")
        insert_many(database, 50)
        rig.run_until(lambda: pending(database) == [f"u{number}"])
    rig.run_until(lambda: not pending(database))
    wait_until(lambda: len(cluster.read(unreadable)) == number and len(cluster.read(topic)) == 50)


@pytest.mark.long
def test_the_first_batch_after_a_transactional_id_has_expired_goes_once(relay, kafka, cluster, database):
    topic = cluster.create()
    switch(relay, database, True)
    publisher = start(relay, database, topic, transactional=True, workers=1)
    insert(database, "A", "before")
    publisher.wait_for(lambda: not pending(database))
    since = time.time()
    publisher.wait_for(
        lambda: publisher.metric("relay_last_cycle_timestamp_seconds", loop="publisher-1") > since + 12
    )
    insert(database, "A", "after")
    publisher.wait_for(lambda: len(cluster.read(topic)) > 1 and not pending(database))
    assert [record.header("id") for record in cluster.read(topic)] == ["before", "after"]
    assert publisher.metric("relay_outbox_aborts_total") == 1


def test_an_owner_that_cannot_reach_kafka_makes_way(relay, kafka, cluster, database):
    topic = create_on(cluster, [[1]])
    switch(relay, database, True)
    owner = start(relay, database, topic, transactional=True)
    owner.wait_for_log("took_over")
    settings = {
        "kafka": {"brokers": kafka.listener("INTERNAL")},
        "outbox": {"topic": topic, "transactional": True},
    }
    standby = relay.start("publish", database=database, settings=settings)
    standby.wait_for_log("standing_by")
    each_link(kafka, Proxy.cut)
    insert_many(database, 20)
    standby.wait_for(lambda: len(cluster.read(topic)) == 20 and not pending(database))


def may_write(kafka, topic):
    errors, producer = [], Producer({"bootstrap.servers": kafka.listener("INTERNAL"), "log_level": 0})
    producer.produce(topic, b"probe", on_delivery=lambda error, _: errors.append(error is not None))
    producer.flush(60)
    return errors == [False]


def test_a_small_limit_is_learned_without_the_right_to_read_it(new_rig, kafka, cluster, database):
    topic = cluster.create(config={"max.message.bytes": 20_000})
    with denied(cluster, ResourceType.TOPIC, topic, AclOperation.DESCRIBE_CONFIGS):
        insert_many(database, 500, aggregates=5, size=1000)
        new_rig(database, kafka.bootstrap, topic=topic).publish()
    records = cluster.read(topic)
    assert (len(records), holds(database)) == (500, {})
    assert_in_outbox_order(records)


def test_a_fatal_producer_error_is_an_outage(relay, kafka, cluster, database):
    topic = cluster.create()
    # With no right to write anywhere, a producer is refused its id, which the client takes as fatal.
    with (
        denied(cluster, ResourceType.BROKER, "kafka-cluster", AclOperation.IDEMPOTENT_WRITE),
        denied(cluster, ResourceType.TOPIC, "*", AclOperation.WRITE),
    ):
        wait_until(lambda: not may_write(kafka, topic))
        insert_many(database, 100, aggregates=10)
        publisher = start(relay, database, topic, workers=1)
        wait_for_failures(publisher, 4)
        [line] = publisher.logs("outage", loop="publisher-1", level="error")
        assert "authorization" in line["error"].lower()
        assert "|FATAL|" not in publisher.stderr
        assert (len(pending(database)), holds(database)) == (100, {})
    publisher.wait_for(lambda: not pending(database))
    records = [record for record in cluster.read(topic) if record.key]
    assert len(records) == 100
    assert_in_outbox_order(records)


@pytest.mark.parametrize("transactional", [False, pytest.param(True, marks=pytest.mark.long)])
def test_partitions_without_a_leader_or_enough_replicas_leave_the_others_flowing(
    relay, kafka, cluster, database, transactional
):
    leaderless = create_on(cluster, [[1], [2], [1]])
    short = create_on(cluster, [[1, 2]], **{"min.insync.replicas": "2"})
    switch(relay, database, transactional)
    publisher = start(relay, database, leaderless, transactional=transactional)

    def write():
        for topic in (leaderless, short):
            insert_many(database, 300, aggregates=150, topic=topic)

    write()
    publisher.wait_for(lambda: not pending(database))
    wait_until(lambda: len(cluster.read(leaderless)) == 300)
    share = sum(record.partition == 1 for record in cluster.read(leaderless)) + 300
    kafka.brokers[1].stop()
    try:
        for rounds in (1, 2):
            write()
            publisher.wait_for(lambda: len(pending(database)) == rounds * share)  # noqa: B023
        stopped = "SELECT DISTINCT topic, partition, state FROM relay.outbox_holds"
        publisher.wait_for(
            lambda: set(database.execute(stopped)) == {(leaderless, 1, "waiting"), (short, 0, "waiting")}
        )
        publisher.wait_for_log("waiting", topic=leaderless, partition=1)
    finally:
        kafka.brokers[1].start()
    publisher.wait_for(lambda: not pending(database))
    for topic in (leaderless, short):
        wait_until(lambda: len(ids(cluster.read(topic))) == 900)  # noqa: B023
        records = cluster.read(topic)
        assert len(records) == 900 or not transactional
        assert_in_outbox_order(records)
    assert not publisher.logs("parked")
