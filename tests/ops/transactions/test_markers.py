"""Markers, aborted records and open transactions in a topic mislead none of the tools."""

import json

import pytest
from confluent_kafka import ConsumerGroupTopicPartitions, TopicPartition

from relay.kafka import cluster as kafka
from relay.kafka.cluster import Cluster
from relay.kafka.lag import Lag
from relay.ops.trace import Tracer
from relay.ops.verify import Scope, Verifier
from tests.outbox.rig import pending
from tests.support.states import answer, record, set_offset
from tests.support.topics import unique_name
from tests.support.waiting import wait_until
from tests.support.writers import Writers


def commit(topics, group, topic, offset):
    offsets = ConsumerGroupTopicPartitions(group, [TopicPartition(topic, 0, offset)])
    topics.admin.alter_consumer_group_offsets([offsets])[group].result(60)


def publish(scene):
    """Returns the offset after the last record, which is what most consumers commit."""
    scene.write()
    scene.run("publish", "--drain")
    scene.assert_each_once_in_order()
    return scene.topics.read(scene.topic)[-1].offset + 1


def test_lag_is_zero_only_if_no_record_is_left_or_may_come(
    open_db, database, topics, topic, abort, transaction
):
    settings, where = open_db(database).settings, (topic, 0)
    abort("a1")
    topics.produce(topic, [record("a2")])
    abort("a3", "a4")
    for order in ([0, 1, 2, 3, 4, 5, 6], [6, 5, 4, 3, 2, 1, 0]):
        lag = Lag(settings, {where: 0}, {where: 6})
        found = {offset: lag.of({where: offset})[where] for offset in order}
        assert found == {0: 6, 1: 5, 2: 4, 3: 0, 4: 0, 5: 0, 6: 0}
    with transaction("a5"):
        assert Lag(settings, {where: 0}, {where: 7}).of({where: 3}) == {where: 4}


def test_no_tool_shows_lag_for_markers_and_aborted_records(relay, scene, topics, topic, abort):
    sink, after_last = unique_name(), publish(scene)
    abort("x1", "x2")
    options = {
        "database": scene.database,
        "settings": {"outbox": scene.outbox, "sinks": {sink: {"topics": [topic]}}},
    }

    def lags(offset, expect):
        set_offset(scene.database, topics, sink, topic, offset)
        commit(topics, sink, topic, offset)
        [shown] = answer(relay.run("status", "--json", **options, expect=expect))["sinks"]
        [state] = answer(relay.run("topic", "show", "--json", **options))
        [part] = answer(relay.run("offsets", "show", sink, "--json", **options))["partitions"]
        return {shown["lag"], shown["partitions"][0]["lag"], state["groups"][0]["lag"], part["lag"]}

    assert lags(after_last - 1, expect=3) == {topics.count(topic) - after_last + 1}
    assert lags(after_last, expect=0) == {0}
    relay.run("sink", sink, "--drain", **options)
    assert scene.database.value("SELECT next_offset FROM relay.offsets") == topics.count(topic)


@pytest.mark.long
def test_a_running_sink_s_lag_passes_aborted_records(relay, scene, topics, topic, abort):
    publish(scene)
    sink = relay.start("sink", unique_name(), "--topic", topic, database=scene.database)
    sink.wait_for(lambda: sink.metric("relay_sink_applied_total") == 6)
    abort("x1", "x2")
    sink.wait_for(
        lambda: scene.database.value("SELECT next_offset FROM relay.offsets") == topics.count(topic)
    )
    sink.wait_for(lambda: sink.metric("relay_sink_lag_records") == 0)
    assert sink.metric("relay_sink_applied_total") == 6


@pytest.mark.parametrize("committed", [False, pytest.param(True, marks=pytest.mark.long)])
def test_repartition_waits_for_an_open_transaction_and_not_for_markers(
    relay, scene, topics, topic, abort, transaction, committed
):
    group = unique_name()
    commit(topics, group, topic, publish(scene))
    abort("x1")
    publisher = scene.start()
    arguments = ("topic", "repartition", topic, "--to", 2, "--execute")
    with transaction("x2", commit=committed):
        command = relay.start(
            *arguments, database=scene.database, settings={"outbox": scene.outbox}, http=False
        )
        command.wait_for(lambda: "an open transaction in partition 0" in command.stdout + command.stderr)
        assert scene.database.value("SELECT partitions FROM relay.pins") == 1
    if committed:
        command.wait_for(lambda: f"group {group} to read" in command.stdout + command.stderr)
        commit(topics, group, topic, topics.read(topic)[-1].offset + 1)
    assert command.wait(60) == 0
    scene.write(20, aggregates=20)
    scene.wait_until_seen(publisher)
    assert {r.partition for r in topics.read(topic)} == {0, 1}


def test_verify_trace_and_replay_ignore_aborted_records(scene, topics, topic, abort):
    abort("e1", "ghost", "lost")
    publish(scene)
    abort("e1")
    scene.database.execute(
        "INSERT INTO outbox (aggregate_type, aggregate_id, event_type, event_id, published_at) "
        "VALUES ('order', 'l', 'Changed', 'lost', now())"
    )

    report = answer(scene.run("verify", "--json", expect=3))
    assert [(f["kind"], [e["event_id"] for e in f["listed"]]) for f in report["faults"]] == [
        ("missing", ["lost"])
    ]
    assert (report["in_topics"], report["not_in_outbox"], report["unverifiable"]) == (6, 0, 0)
    [event] = answer(scene.run("trace", "e1", "--json"))["events"]
    assert [r["offset"] for r in event["records"]] == [
        r.offset for r in topics.read(topic) if r.header("id") == "e1"
    ]
    assert "Kafka does not have it" in scene.run("trace", "lost", expect=3).stdout

    scene.run("replay", "lost", "e1", "--execute")
    scene.run("publish", "--drain")
    report = answer(scene.run("verify", "--json"))
    assert [(f["kind"], [e["event_id"] for e in f["listed"]]) for f in report["faults"]] == [
        ("repeated", ["e1"])
    ]


def test_verify_and_trace_wait_for_a_transaction_that_hides_published_rows(
    scene, open_db, transaction, monkeypatch
):
    db, end_offsets = open_db(scene.database, outbox=scene.outbox), Cluster.end_offsets
    hiding = transaction("x1")
    hiding.__enter__()
    scene.write()
    scene.run("publish", "--drain")

    with monkeypatch.context() as patch:
        patch.setattr(kafka, "_TRANSACTION_PATIENCE", 0.1)
        report, trace = Verifier([db], db.settings, Scope()).run(), Tracer([db], db.settings, "e1").run()
    assert (report.faults, report.unverifiable, trace.events[0].blockers) == ([], 6, [])
    assert all("A transaction stays open" in json.dumps(each.notes) for each in (report, trace))

    def end_it_after_the_first_look(cluster, partitions, *, committed=True):
        found = end_offsets(cluster, partitions, committed=committed)
        if committed:
            monkeypatch.undo()
            hiding.__exit__(None, None, None)
        return found

    monkeypatch.setattr(Cluster, "end_offsets", end_it_after_the_first_look)
    report = Verifier([db], db.settings, Scope()).run()
    assert (report.faults, report.in_topics, report.unverifiable) == ([], 6, 0)


@pytest.mark.long
def test_verify_gives_a_full_verdict_beside_a_busy_publisher(scene, open_db):
    db, publisher = open_db(scene.database, outbox=scene.outbox), scene.start()
    scene.database.execute(
        "INSERT INTO outbox (aggregate_type, aggregate_id, event_type, event_id, published_at) "
        "VALUES ('order', 'l', 'Changed', 'lost', now())"
    )
    with Writers(scene.database, threads=1, pause=0.02):
        wait_until(lambda: publisher.metric("relay_outbox_published_total"))
        reports = [Verifier([db], db.settings, Scope()).run() for _ in range(4)]
    assert reports[0].published < reports[-1].published
    for report in reports:
        assert [(f.kind, f.count) for f in report.faults] == [("missing", 1)]
        assert report.unverifiable == 0
    publisher.wait_for(lambda: not pending(scene.database))
