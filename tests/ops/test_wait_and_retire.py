"""`relay wait` and `relay retire`."""

import json

import pytest
from confluent_kafka import ConsumerGroupTopicPartitions, Producer, TopicPartition

from tests.inbox.consumer.scene import Scene
from tests.support.topics import unique_name
from tests.support.waiting import wait_until

CALLED = """
import pathlib, time

def call(event):
    while pathlib.Path("closed").exists():
        time.sleep(0.02)
"""


@pytest.fixture
def scene(relay, database, topics):
    return Scene(relay, database, topics, partitions=2)


def command(scene, name, *arguments, configured=True, expect=0):
    settings = {"sinks": {scene.name: scene.sink}} if configured else {}
    return scene.relay.run(
        name, scene.name, *arguments, database=scene.database, settings=settings, expect=expect
    )


def groups(scene):
    return {group.group_id for group in scene.topics.admin.list_consumer_groups().result(60).valid}


def rows_of(scene, sink):
    """How many rows each table has of a sink, for every table that has a column for one."""
    tables = scene.database.execute(
        "SELECT table_schema || '.' || table_name, column_name FROM information_schema.columns "
        "WHERE column_name IN ('sink', 'consumer_name')"
    )
    counts = {t: scene.database.value(f"SELECT count(*) FROM {t} WHERE {c} = %s", [sink]) for t, c in tables}
    return {table: count for table, count in counts.items() if count}


def park_one(scene):
    scene.topics.produce(scene.topic, [{"key": "bad", "value": "not JSON", "headers": {"id": "bad"}}])


def test_wait_says_what_is_left_and_never_passes_over_a_parked_event(scene):
    assert "has no offsets and no topics" in command(scene, "wait", configured=False, expect=1).stderr
    scene.send(10)
    timed_out = command(scene, "wait", "--timeout", "0s", "--json", expect=1)
    assert "waiting for 10 record(s) to be read" in timed_out.stderr
    assert json.loads(timed_out.stdout).items() >= {"caught_up": False, "unread": 10}.items()

    scene.start()
    command(scene, "wait")
    scene.assert_once_in_order()
    park_one(scene)
    assert "1 parked event(s)" in command(scene, "wait", configured=False, expect=3).stdout


def test_wait_awaits_a_retry_that_was_asked_for(scene, relay, database):
    park_one(scene)
    settings = {"sinks": {scene.name: scene.sink}, "retry": {"attempts": 1}}
    relay.run("sink", scene.name, "--drain", database=database, settings=settings, expect=3)
    fixed = relay.workspace.write("fixed.json", "{}")
    relay.run("parked", "retry", "bad", "--payload", fixed, database=database)
    assert "1 parked event(s)" in command(scene, "wait", "--timeout", "0s", expect=3).stdout
    waiting = relay.start("wait", scene.name, database=database, settings=settings)
    waiting.wait_for(lambda: "Waiting for 1 parked event(s) to be retried" in waiting.stderr)
    database.execute("DELETE FROM relay.sink_events; DELETE FROM relay.sink_holds")  # as a retry leaves them
    assert waiting.wait(60) == 0


def test_wait_goes_on_to_what_came_during_a_long_lap(scene, relay):
    gate = scene.send_gate(partition=0)
    scene.start(batch_size=1)
    waiting = relay.start(
        "wait",
        scene.name,
        "--max-age",
        "500ms",
        database=scene.database,
        settings={"sinks": {scene.name: scene.sink}},
    )
    waiting.wait_for(lambda: "Waiting for" in waiting.stderr)
    scene.send(1, prefix="slow", payload={"sleep": 2}, partition=0)
    gate.open()
    assert waiting.wait(60) == 0
    scene.assert_once_in_order()


def test_wait_counts_queued_calls_and_records_behind_an_open_transaction(scene, relay):
    relay.workspace.write("called.py", CALLED)
    closed = relay.workspace.write("closed", "")
    scene.sink = {"topics": [scene.topic], "call": "called:call"}
    scene.send(3)
    scene.start()
    scene.wait_caught_up()
    assert "3 queued" in command(scene, "wait", "--timeout", "0s", expect=1).stderr
    closed.unlink()
    command(scene, "wait")

    producer = Producer({"bootstrap.servers": scene.topics.brokers, "transactional.id": unique_name()})
    producer.init_transactions(60)
    producer.begin_transaction()
    producer.produce(scene.topic, "{}", partition=0)
    producer.flush(60)
    scene.send(1, partition=0)
    assert "2 record(s) to be read" in command(scene, "wait", "--timeout", "0s", expect=1).stderr
    producer.abort_transaction(60)
    command(scene, "wait")
    assert scene.database.value("SELECT count(*) FROM inbox_events") == 4


def test_retire_removes_one_sink_whole_and_keeps_it_from_starting(scene, relay, database):
    assert "has nothing of a sink" in command(scene, "retire", "--execute", expect=1).stderr
    scene.sink |= {"topics": [f"{scene.topic}*"], "check_order": True}
    scene.topics.produce(scene.topic, [{"key": "a", "value": "{}", "headers": {"id": "a", "sequence": "1"}}])
    park_one(scene)
    other = unique_name()
    scene.drain(expect=3)
    relay.run("sink", other, "--topic", scene.topic, "--drain", database=database, expect=3)
    before, others = rows_of(scene, scene.name), rows_of(scene, other)
    assert before.keys() >= {"relay.sink_holds", "relay.sink_patterns", "relay.sink_sequences"}

    assert "1 parked, held or queued event(s). That needs --discard" in command(scene, "retire").stdout
    assert "add --discard" in command(scene, "retire", "--execute", expect=1).stderr
    assert "1 stored event(s) that are not processed" in relay.run("retire", other, database=database).stdout
    assert (rows_of(scene, scene.name), scene.name in groups(scene)) == (before, True)

    command(scene, "retire", "--execute", "--discard", "--reason", "replaced", configured=False)
    assert (rows_of(scene, scene.name), rows_of(scene, other)) == ({"relay.retired_sinks": 1}, others)
    assert {scene.name, other} & groups(scene) == {other}
    [(subject, reason, detail)] = database.execute(
        "SELECT subject, reason, detail FROM relay.audit WHERE action = 'retire'"
    )
    assert (subject, reason, detail["dedup_records"], detail["set_aside"]) == (scene.name, "replaced", 1, 1)
    status = json.loads(relay.run("status", "--json", database=database, expect=3).stdout)
    assert [sink["name"] for sink in status["sinks"]] == [other]

    assert "was retired" in scene.drain(expect=78).stderr
    assert "was retired" in command(scene, "wait", expect=1).stderr
    doctor = relay.run("doctor", database=database, settings={"sinks": {scene.name: scene.sink}}, expect=None)
    assert "was retired" in doctor.stdout
    assert scene.effects() == ["a"]
    scene.offsets("reset", "--to-latest", "--execute")
    scene.drain()
    assert scene.effects() == ["a"]


def test_retire_finds_no_way_round_a_sink_in_another_group(scene):
    group = scene.sink["group"] = unique_name()
    scene.send(10)
    sink = scene.start()
    scene.finish()
    refused = command(scene, "retire", "--execute", configured=False, expect=1)
    assert "may be running in another group" in refused.stderr
    assert (
        "is running"
        in command(scene, "retire", "--execute", "--group", group, configured=False, expect=1).stderr
    )

    mistyped = command(scene, "retire", "--group", f"{group}x", configured=False)
    assert "has no offsets of a sink" in mistyped.stdout

    # A frozen member drops out of its group, and may wake after the sink is gone.
    sink.freeze()
    admin = scene.topics.admin
    wait_until(lambda: not admin.describe_consumer_groups([group])[group].result(60).members)
    foreign = ConsumerGroupTopicPartitions(group, [TopicPartition(scene.topics.create(), 0, 0)])
    admin.alter_consumer_group_offsets([foreign])[group].result(60)
    assert "which the sink does not read" in command(scene, "retire", "--execute").stdout
    assert group in groups(scene)
    sink.thaw()
    assert (sink.wait(60), "was retired" in sink.stderr) == (78, True)
    scene.assert_once_in_order()
    assert rows_of(scene, scene.name) == {"relay.retired_sinks": 1}


def test_a_sink_may_be_called_like_the_commands(relay, database, topic):
    for name in ("wait", "retire"):
        settings = {"sinks": {name: {"topics": [topic], "group": unique_name()}}}
        relay.run("sink", name, "--drain", database=database, settings=settings)
    assert database.column("SELECT DISTINCT sink FROM relay.offsets ORDER BY 1") == ["retire", "wait"]
