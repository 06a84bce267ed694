"""A sink whose topics are patterns, while topics come and go."""

import json

import pytest
from confluent_kafka import TopicPartition, admin

from relay.sandbox import Kafka
from tests.inbox.consumer.scene import Scene, assigned, wait_shared
from tests.support.topics import Topics, unique_name
from tests.support.waiting import wait_until


class PatternScene(Scene):
    """The sink reads `PREFIX.*` with start = "latest", so that only the pattern's rule can make it read history."""

    def __init__(self, relay, database, topics):
        super().__init__(relay, database, topics, partitions=1)
        self.prefix = unique_name()
        self.pattern = f"{self.prefix}.*"
        self.sink |= {"topics": [self.pattern], "start": "latest"}

    def create(self, suffix, events=0, *, expected=True, partitions=2):
        topic = self.topics.create(f"{self.prefix}.{suffix}", partitions=partitions)
        self.send(events, topic=topic, prefix=suffix)
        if not expected:
            del self.written[-events:]
        return topic

    def delete(self, topic):
        self.topics.admin.delete_topics([topic])[topic].result(60)
        wait_until(lambda: topic not in self.topics.admin.list_topics(timeout=60).topics)
        vars(self.topics).pop("_producer", None)  # It has the old topic's sequence numbers.

    def wait_applied(self):
        wait_until(lambda: self.count() >= len(self.written), what="every event")
        self.assert_once_in_order()

    def command(self, *arguments, configured=True, expect=0):
        settings = {"outbox": {"enabled": False}, "sinks": {self.name: self.sink} if configured else {}}
        done = self.relay.run(*arguments, "--json", database=self.database, settings=settings, expect=expect)
        return json.loads(done.stdout)


@pytest.fixture
def scene(relay, database, topics):
    return PatternScene(relay, database, topics)


@pytest.mark.parametrize(
    "protocol", ["cooperative", "consumer", pytest.param("eager", marks=pytest.mark.long)]
)
def test_members_follow_topics_that_come_and_go(scene, protocol):
    old = scene.create("old", 10, expected=False)
    scene.topics.produce(scene.topics.create(f"{scene.prefix}-other"), [{"value": "{}"}])
    # The client's own refresh plays no part.
    options = {"protocol": protocol, "properties": {"topic.metadata.refresh.interval.ms": 300_000}}
    members = [scene.start(**options), scene.start(**options)]
    wait_shared(members, 2)
    wait_until(lambda: scene.database.value("SELECT count(*) FROM relay.offsets") == 2)

    scene.send(10, topic=old, prefix="later")
    new = scene.create("new", 40)
    scene.wait_applied()
    wait_shared(members, 4)
    wait_until(lambda: any(member.metric("relay_sink_lag_records", topic=new) == 0 for member in members))

    scene.delete(new)
    for member in members:
        member.wait_for_log("topic_gone", topic=new)
    scene.send(10, topic=old, prefix="later")
    scene.wait_applied()
    wait_until(lambda: all(member.metric("relay_sink_lag_records", topic=new) is None for member in members))
    assert [line for member in members for line in member.logs("outage") if "lag" not in line["loop"]] == []

    scene.create("new", 60)
    scene.wait_applied()


@pytest.mark.parametrize("protocol", ["cooperative", "consumer"])
def test_a_pattern_may_match_nothing_at_first_and_again_later(scene, protocol):
    sink = scene.start(protocol=protocol, start="error").wait_ready()
    sink.wait_for_log("pattern_matches_nothing", pattern=scene.pattern)
    first = scene.create("first", 10)
    scene.wait_applied()

    scene.delete(first)
    sink.wait_for(lambda: sink.logs("topic_gone") and not assigned(sink))
    scene.create("second", 10)
    scene.wait_applied()
    assert sink.stop() == 0


def test_a_topic_created_while_the_sink_is_down_is_read_whole_and_the_commands_see_it(scene):
    [note] = [f for f in scene.command("doctor", expect=None)["findings"] if scene.pattern in f["problem"]]
    assert note["level"] == "note"
    scene.drain()  # a first start that leaves no offset anywhere
    new, deleted = scene.create("new", 10), scene.create("deleted", 5)

    for configured in (True, False):
        [status] = scene.command("status", configured=configured, expect=3)["sinks"]
        assert (status["topics"], status["lag"]) == ([scene.pattern], 15)
    shown = json.loads(scene.offsets("show", "--json", "--topic", f"{scene.prefix}.n*").stdout)["partitions"]
    assert ({p["topic"] for p in shown}, sum(p["lag"] for p in shown)) == ({new}, 10)
    assert scene.command("verify")["sinks"][0]["events"] == {"unread": 15}
    [event] = scene.command("trace", "new0-1", expect=None)["events"]
    assert [sink["state"] for sink in event["sinks"]] == ["not yet"]

    # A plain name that is added follows `start`, and editing the pattern forgets nothing.
    scene.topics.produce(scene.topic, [{"value": "{}", "headers": {"id": "before"}}])
    scene.sink["topics"] = [scene.topic, f"{scene.prefix}.?*"]
    scene.drain()
    scene.assert_once_in_order()

    scene.delete(deleted)
    scene.command("status", configured=False)
    scene.drain()
    assert not [f for f in scene.command("doctor", expect=None)["findings"] if deleted in f["problem"]]
    moves = json.loads(scene.offsets("reset", "--to-earliest", "--json").stdout)["moves"]
    assert {move["topic"] for move in moves} == {scene.topic, new}

    # The sink began at the start of the new topic, so even its first event can be missing.
    scene.database.execute("DELETE FROM inbox_events WHERE kafka_offset = 0 AND event_id LIKE 'new%'")
    [fault] = scene.command("verify", "--topic", scene.pattern, expect=3)["faults"]
    assert (fault["kind"], {each["topic"] for each in fault["listed"]}) == ("missing", {new})


def test_records_that_expired_before_a_new_topic_was_found_are_a_gap(scene):
    scene.drain()
    topic = scene.create("new", 10, partitions=1)
    for deletion in scene.topics.admin.delete_records([TopicPartition(topic, 0, 4)]).values():
        deletion.result(60)
    assert "offsets 0 to 3 were deleted before they were read" in scene.drain(expect=3).stderr
    assert scene.count() == 0


def test_dedup_records_are_not_pruned_while_a_new_topic_is_unread(scene):
    scene.sink["start"] = "earliest"
    scene.create("first", 5)
    scene.drain()
    scene.create("second", 5)
    prune = ["prune", "--sink", scene.name, "--older-than", "1ms"]
    assert f"{scene.prefix}.second" in json.dumps(scene.command(*prune, expect=3))
    assert scene.database.value("SELECT count(*) FROM inbox_events") == 5
    scene.drain()
    scene.command(*prune)
    assert scene.database.value("SELECT count(*) FROM inbox_events") == 0


def test_a_repartition_waits_for_a_sink_that_has_not_found_the_topic(scene, relay, new_database):
    scene.drain()
    topic, source = scene.create("new", 10), new_database()
    repartition = ["topic", "repartition", topic, "--to", 4, "--with", scene.database.url, "--execute"]
    refused = relay.run(*repartition, "--timeout", "3s", database=source, expect=1)
    assert [scene.name, "0", "0", "10"] in [line.split()[1:] for line in refused.stdout.splitlines()]
    assert f"group {scene.name} to read 10 more record(s) (it has no members)" in refused.stderr

    scene.start()
    relay.run(*repartition, database=source)
    scene.assert_once_in_order()


@pytest.mark.long
@pytest.mark.timeout(480)
@pytest.mark.parametrize("protocol", ["cooperative", "consumer"])
def test_a_forbidden_topic_stops_no_other_and_is_read_once_it_is_allowed(relay, database, protocol):
    properties = {
        "auto.create.topics.enable": False,
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "allow.everyone.if.no.acl.found": True,
    }
    with Kafka(properties=properties) as kafka:
        relay.brokers, topics = kafka.bootstrap, Topics(kafka.bootstrap)
        scene = PatternScene(relay, database, topics)
        scene.sink |= {"start": "earliest", "protocol": protocol}

        def change(request, kind, topic, operation, permission):
            literal = admin.ResourcePatternType.LITERAL
            acl = kind("topic", topic, literal, "User:ANONYMOUS", "*", operation, permission)
            request([acl])[acl].result(60)

        def deny(topic, operation):
            change(topics.admin.create_acls, admin.AclBinding, topic, "all", "allow")
            change(topics.admin.create_acls, admin.AclBinding, topic, operation, "deny")

        def allow(topic, operation):
            change(topics.admin.delete_acls, admin.AclBindingFilter, topic, operation, "deny")

        free, hidden, unreadable = (
            scene.create("free", 10),
            scene.create("hidden", 10),
            scene.create("shut", 10),
        )
        deny(unreadable, "read")
        sink = scene.start()
        assert "AUTHORIZATION_FAILED" in sink.wait_for_log("kafka_error")["error"]
        sink.wait_for(lambda: scene.count() == 20)

        deny(hidden, "describe")
        assert "AUTHORIZATION_FAILED" in sink.wait_for_log("topic_forbidden", topic=hidden)["error"]
        scene.send(10, topic=free, prefix="free")
        sink.wait_for(lambda: scene.count() == 30)
        allow(unreadable, "read")
        scene.wait_applied()
        assert hidden in scene.command("status", expect=3)["sinks"][0]["topic_errors"][0]
        assert hidden in scene.command("wait", scene.name, expect=3)["problems"][0]
        findings = scene.command("doctor", expect=None)["findings"]
        assert any(hidden in f["problem"] and "kafka-acls.sh" in f["fix"] for f in findings)

        allow(hidden, "describe")
        wait_until(lambda: hidden in topics.admin.list_topics(timeout=60).topics)
        vars(topics).pop("_producer")
        scene.send(10, topic=hidden, prefix="hidden")
        scene.wait_applied()
