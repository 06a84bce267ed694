"""Pins, and `relay topic`."""

import contextlib
import json
import signal
import threading

import pytest
from confluent_kafka import Consumer, ConsumerGroupTopicPartitions, KafkaException, TopicPartition

from relay.errors import RelayError
from relay.kafka.groups import GroupProgress
from relay.ops import repartition
from relay.ops.repartition import Repartition
from relay.postgres.connection import connect
from tests.outbox.rig import delete, grow, holds, insert, insert_many, pending
from tests.support.checker import check
from tests.support.topics import unique_name
from tests.support.waiting import wait_until
from tests.support.writers import Writers

PIN = "SELECT partitions FROM relay.pins"
PAUSED = "SELECT coalesce(paused_until > now(), false) FROM relay.pins"


class LaggingConsumer(threading.Thread):
    """An ordinary group member that is stuck on the first twelve partitions until `catch_up` is set."""

    def __init__(self, brokers, topic, protocol="classic"):
        super().__init__(daemon=True)
        self.group, self.arrived, self.assigned = unique_name(), [], 0
        self.catch_up, self._stopping = threading.Event(), threading.Event()
        self._consumer = Consumer(
            {
                "bootstrap.servers": brokers,
                "group.id": self.group,
                "auto.offset.reset": "earliest",
                "enable.auto.commit": False,
                "topic.metadata.refresh.interval.ms": 500,
                "group.protocol": protocol,
            }
            | ({"heartbeat.interval.ms": 300} if protocol == "classic" else {})
        )
        self._consumer.subscribe([topic])

    def run(self):
        late, done = [], {}
        while not self._stopping.is_set():
            messages = [m for m in self._consumer.consume(500, 0.2) if not m.error()]
            if self.catch_up.is_set():
                messages, late = late + messages, []
            for message in messages:
                if message.partition() < 12 and not self.catch_up.is_set():
                    late.append(message)
                else:
                    self.arrived.append(dict(message.headers())["id"].decode())
                    place = message.topic(), message.partition()
                    done[place] = max(done.get(place, 0), message.offset() + 1)
            self.assigned = len(self._consumer.assignment())
            with contextlib.suppress(KafkaException):
                if done:
                    self._consumer.commit(offsets=[TopicPartition(*p, offset) for p, offset in done.items()])
        self._consumer.close()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self.join()

    def findings(self, committed):
        wait_until(lambda: len(set(self.arrived)) >= len(committed), what="the consumer")
        return check(committed, self.arrived, allow_repeats=True)


def commit(topics, group, topic, offsets):
    request = [ConsumerGroupTopicPartitions(group, [TopicPartition(topic, *o) for o in offsets.items()])]
    topics.admin.alter_consumer_group_offsets(request)[group].result(60)


def used_partitions(topics, topic):
    return {number for number, end in topics.end_offsets(topic).items() if end}


def test_following_a_grown_topic_lets_a_lagging_consumer_go_backwards(relay, database, topics, brokers):
    topic = topics.create(partitions=12)
    relay.start("publish", database=database, settings={"outbox": {"topic": topic, "partitions": "follow"}})
    with LaggingConsumer(brokers, topic) as consumer:
        with Writers(database, threads=2, pause=0.02) as writers:
            wait_until(lambda: topics.count(topic) > 200)
            grow(topics, topic, 24)
            wait_until(lambda: len(consumer.arrived) > 20)
        consumer.catch_up.set()
        assert list(consumer.findings(writers.committed()).faults()) == ["overtaken"]


def test_the_pin_and_a_repartition_keep_order_for_a_lagging_consumer(relay, database, topics, brokers):
    topic, other = topics.create(partitions=12), topics.create()
    options = {"database": database, "settings": {"outbox": {"topic": topic}}}
    publishers = [relay.start("publish", **options) for _ in range(2)]
    with LaggingConsumer(brokers, topic) as consumer:
        with Writers(database, threads=2, pause=0.02) as writers:
            wait_until(lambda: topics.count(topic) > 200)
            grow(topics, topic, 24)
            warning = publishers[0].wait_for_log("pin_mismatch", topic=topic, pinned=12, partitions=24)
            wait_until(lambda: publishers[0].metric("relay_outbox_pin_mismatch_topics") == 1)
            [shown] = json.loads(relay.run("topic", "show", "--json", **options).stdout)
            assert (shown["pinned"], shown["partitions"], shown["fix"]) == (12, 24, warning["fix"])
            assert [(g["group"], g["lag"] > 200) for g in shown["groups"]] == [(consumer.group, True)]

            command = relay.start(*warning["fix"].split()[1:], "--execute", **options)
            command.wait_for(lambda: f"group {consumer.group} to read" in command.stderr)
            before = topics.count(topic)
            insert(database, "elsewhere", "elsewhere", topic=other)
            wait_until(lambda: topics.count(other) and len(holds(database)) > 20)
            assert topics.count(topic) == before
            assert max(used_partitions(topics, topic)) < 12

            consumer.catch_up.set()
            assert command.wait(60) == 0
            wait_until(lambda: len(used_partitions(topics, topic)) > 16)
        consumer.findings(writers.committed()).assert_clean()

    wait_until(lambda: publishers[0].metric("relay_outbox_pin_mismatch_topics") == 0)
    assert len(publishers[0].logs("pin_mismatch")) == 1
    [(subject, detail)] = database.execute(
        "SELECT subject, detail FROM relay.audit WHERE action = 'repartition'"
    )
    assert (subject, detail["from"], detail["to"], detail["groups"]) == (topic, 12, 24, [consumer.group])
    assert sum(detail["end_offsets"]) == before


def test_preview_timeout_interruption_and_an_ignored_group(relay, rig, database, topics, topic):
    insert_many(database, 30)
    rig.publish()
    group = unique_name()
    commit(topics, group, topic, {0: 1})
    command = ["topic", "repartition", topic, "--to", 6]

    preview = relay.run(*command, database=database).stdout
    assert all(text in preview for text in ("from 3 to 6", group, "29", "--execute"))
    assert len(topics.partitions(topic)) == 3

    stopped = relay.start(*command, "--execute", database=database)
    stopped.wait_for(lambda: database.value(PAUSED))
    assert stopped.stop() == 1
    assert not database.value(PAUSED)

    failed = relay.run(*command, "--timeout", "1s", "--execute", database=database, expect=1)
    assert "Timed out waiting for" in failed.stderr
    assert (database.value(PIN), database.value(PAUSED)) == (3, False)
    assert database.value("SELECT count(*) FROM relay.audit") == 0

    relay.run(*command, "--ignore-group", group, "--execute", database=database)
    assert database.value("SELECT detail->'ignored_groups' FROM relay.audit") == [group]
    insert_many(database, 100)
    rig.publish()
    assert used_partitions(topics, topic) == set(range(6))
    assert "already pinned" in relay.run(*command, "--execute", database=database).stdout


def test_a_pause_is_renewed_and_ends_by_itself_when_its_command_hangs(relay, rig, database, topics, topic):
    insert_many(database, 30)
    rig.publish()
    group = unique_name()
    commit(topics, group, topic, {0: 0})
    command = relay.start("topic", "repartition", topic, "--to", 6, "--execute", database=database)
    command.wait_for(lambda: f"group {group} to read 30 more" in command.stderr)
    expiry = database.value("SELECT paused_until FROM relay.pins")
    wait_until(lambda: database.value("SELECT paused_until FROM relay.pins") > expiry)
    with pytest.raises(RelayError, match="Another repartition"):
        move(rig, topic, 6)

    command.signal(signal.SIGSTOP)
    insert(database, "A", "a1")
    rig.publish()
    assert holds(database) == {"a1": "waiting"}
    wait_until(lambda: not database.value(PAUSED), interval=0.5)
    rig.run_until(lambda: not pending(database))

    commit(topics, group, topic, topics.end_offsets(topic))
    command.thaw()
    assert command.wait(60) == 1
    assert "lapsed" in command.stderr
    assert database.value(PIN) == 3


def move(rig, topic, to, timeout=60, note=lambda text: None):
    with connect(rig.settings.database) as conn:
        Repartition(conn, rig.settings, rig.routes.cluster, topic, to, ()).run(timeout, note)


def test_it_waits_for_a_group_of_the_consumer_protocol_and_for_one_to_be_deleted(
    rig, database, topics, topic, brokers
):
    insert_many(database, 30)
    rig.publish()
    abandoned, notes = unique_name(), []
    commit(topics, abandoned, topic, {0: 0})
    with LaggingConsumer(brokers, topic, "consumer") as consumer:

        def relent(text):
            notes.append(text)
            if abandoned in text and not consumer.catch_up.is_set():
                topics.admin.delete_consumer_groups([abandoned])[abandoned].result(60)
                consumer.catch_up.set()

        wait_until(lambda: consumer.assigned)
        move(rig, topic, 6, note=relent)
        assert len(consumer.arrived) >= 30
    assert any(f"group {consumer.group} to read 30 more" in text for text in notes)
    assert database.value("SELECT detail->'groups' FROM relay.audit") == [consumer.group]


def test_end_offsets_are_read_after_a_batch_of_any_outbox(rig, database, topics, topic, monkeypatch):
    monkeypatch.setattr(repartition, "LEASE", 60)
    database.execute(
        "INSERT INTO relay.outboxes (outbox, emit_function) VALUES ('shop.second', 'emit_second')"
    )
    database.execute("INSERT INTO relay.lanes SELECT 'shop.second', generate_series(0, 31)")
    batch = database.connect()
    batch.execute("SELECT FROM relay.lanes WHERE outbox = 'shop.second' AND lane = 31 FOR UPDATE")

    def finish_batch(text):
        if "a publisher to finish its batch" in text:
            topics.produce(topic, [{"partition": 2, "value": b"in flight"}])
            batch.commit()

    move(rig, topic, 4, note=finish_batch)
    assert database.value("SELECT detail->'end_offsets' FROM relay.audit") == [0, 0, 1, 0]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("__consumer_offsets", "internal topic"),
        ("app-store-changelog", "internal topic"),
        ("no-such-topic", "does not exist"),
        ("not a topic", "is not a topic"),
    ],
)
def test_refused_topics(new_rig, database, name, message):
    with pytest.raises(RelayError, match=message):
        move(new_rig(database), name, 100)


def test_repartition_is_refused_when_publishers_would_not_pause(new_rig, database, topic):
    with pytest.raises(RelayError, match="follow"):
        move(new_rig(database, partitions="follow"), topic, 6)


def test_a_running_group_must_have_every_new_partition():
    def reader(assigned, rebalancing=False):
        return GroupProgress("group", 1, rebalancing, frozenset(assigned), {0: 5})

    assert not reader(range(3)).has_taken_up(6)
    assert not reader((), rebalancing=True).has_taken_up(6)
    assert reader(range(6)).has_taken_up(6)
    assert reader(()).has_taken_up(6)


def test_two_databases_keep_their_own_pins_and_can_be_brought_in_line(new_rig, new_database, topics, topic):
    first, second = (new_rig(new_database(), topic=topic) for _ in range(2))
    insert_many(first.database, 50)
    first.publish()
    grow(topics, topic, 6)
    move(second, topic, 3)
    for rig in (first, second):
        rig.routes.refresh([topic])
        insert_many(rig.database, 50)
        rig.publish()
    assert (used_partitions(topics, topic), topics.count(topic)) == ({0, 1, 2}, 150)


@pytest.mark.parametrize(
    ("partitions", "written_unawares", "pin"), [(2, False, 2), (6, False, 6), (6, True, 3)]
)
def test_a_topic_created_again_is_pinned_again(
    rig, database, topics, topic, partitions, written_unawares, pin
):
    insert_many(database, 50)
    rig.publish()
    delete(topics, topic)
    topics.create(topic, partitions=partitions)
    if written_unawares:
        topics.produce(topic, [{"partition": 0, "value": b"under the old pin"}])
    rig.routes.refresh([topic])
    insert_many(database, 50)
    rig.run_until(lambda: not pending(database))
    assert database.value(PIN) == pin
    assert (used_partitions(topics, topic), topics.count(topic)) == (set(range(pin)), 50 + written_unawares)


def test_a_pin_that_kafka_cannot_serve_stops_only_its_topic(rig, database, topics, topic):
    other = topics.create()
    insert(database, "A", "a1")
    rig.publish()
    database.execute("UPDATE relay.pins SET partitions = 5")
    insert(database, "A", "a2")
    insert(database, "A", "b1", topic=other)
    rig.publish()
    assert (pending(database), holds(database)) == (["a2"], {"a2": "waiting"})
    move(rig, topic, None)
    rig.run_until(lambda: not pending(database))
