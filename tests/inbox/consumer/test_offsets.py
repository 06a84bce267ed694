"""Where a sink starts, and what it does when Kafka's side changes under it."""

import json
import subprocess

import pytest
from confluent_kafka import TopicPartition

from relay.sandbox import Kafka
from tests.support.topics import unique_name
from tests.support.waiting import wait_until


def test_latest_applies_to_a_new_sink_only(scene):
    scene.send(30, prefix="old")
    scene.written.clear()
    later = unique_name()
    sink = scene.start(start="latest", topics=[scene.topic, later])
    scene.wait_caught_up()
    scene.send(30)
    scene.finish()

    sink.freeze()
    scene.topics.create(later)
    scene.send(30, topic=later, prefix="awaited")
    scene.add_partitions(4)
    scene.send(30, prefix="added-while-running", partition=3)
    sink.thaw()
    wait_until(lambda: scene.count() == 90)
    assert sink.stop() == 0

    scene.send(30, prefix="while-stopped", partition=0)
    scene.add_partitions(5)
    scene.send(30, prefix="added-while-stopped", partition=4)
    scene.drain(start="latest")
    scene.assert_once_in_order()


def test_start_error_waits_for_an_operator_to_choose(scene):
    scene.send(30)
    refused = scene.drain(start="error", expect=78)
    assert f"relay offsets reset {scene.name} --topic {scene.topic} --to-earliest" in refused.stderr
    assert (scene.count(), scene.stored()) == (0, {})
    assert "no offsets to shift" in scene.offsets("reset", "--shift-by", "1", expect=1).stderr

    scene.offsets("reset", "--to-earliest", "--execute")
    scene.drain(start="error")
    scene.assert_once_in_order()


def test_a_previous_consumers_position_and_a_reset_by_kafkas_tool_are_honoured_once(scene):
    scene.send(10, prefix="read-by-another", partition=0)
    scene.written.clear()
    scene.commit_as_operator({0: 10})
    scene.send(10, partition=0)
    scene.drain(start="latest")
    scene.assert_once_in_order()

    expected = list(scene.written)
    scene.send(5, prefix="skipped", partition=0)
    scene.written = expected
    scene.send(5, partition=0)
    unstarted = Kafka()
    tool = unstarted.java(
        "org.apache.kafka.tools.consumer.group.ConsumerGroupCommand",
        *("--bootstrap-server", scene.topics.brokers, "--group", scene.name, "--topic", f"{scene.topic}:0"),
        *("--reset-offsets", "--shift-by", "5", "--execute"),
    )
    try:
        subprocess.run(tool, check=True, capture_output=True, timeout=120)
    finally:
        unstarted.close()
    assert "will start at 25" in scene.offsets("show").stdout
    assert scene.drain().logs("group_offset_honoured", offset=25, stored=20)
    scene.assert_once_in_order()

    scene.commit_as_operator({0: 25})
    scene.database.execute("UPDATE relay.offsets SET pruned_below = next_offset")
    sink = scene.start()
    sink.wait_for(lambda: sink.metric("relay_sink_duplicates_total") == 5)
    assert sink.logs("offset_reset_past_pruned_ids")
    assert sink.stop() == 0
    assert not scene.drain().logs("offset_reset_past_pruned_ids")
    scene.assert_once_in_order()


def delete_records(scene, partition, before):
    for deletion in scene.topics.admin.delete_records(
        [TopicPartition(scene.topic, partition, before)]
    ).values():
        deletion.result(60)


def test_a_retention_gap_stops_its_partition_until_a_reset(scene):
    scene.send(10, prefix="read", partition=0)
    scene.drain()
    read = list(scene.written)
    scene.send(7, prefix="expired", partition=0)
    scene.written = read
    scene.send(5, prefix="after", partition=0)
    delete_records(scene, 0, before=17)

    sink = scene.start()
    alert = sink.wait_for_log("retention_gap", partition=0)
    assert alert["gap"] == "offsets 10 to 16 were deleted before they were read"
    scene.send(10, prefix="other", partition=1)
    wait_until(lambda: scene.stored()[1] == 10)
    sink.wait_for(lambda: sink.metric("relay_sink_retention_gaps") == 1)
    assert sink.stop() == 0
    assert len(sink.logs("retention_gap")) == 1
    assert alert["gap"] in scene.drain(expect=3).stderr
    assert (scene.stored()[0], scene.count()) == (10, 20)
    shown = json.loads(scene.offsets("show", "--json", expect=3).stdout)
    assert [partition["gap"] for partition in shown["partitions"]] == [alert["gap"], None, None]

    _, _, arguments = alert["fix"].partition(f"relay offsets reset {scene.name} ")
    assert "skips 7" in scene.offsets("reset", *arguments.split(), "--execute").stdout
    assert scene.stored() == {0: 17, 1: 10, 2: 0}
    assert not scene.drain().logs("kafka_error")
    scene.assert_once_in_order()


def test_an_offset_past_the_end_stays_a_gap_when_the_end_passes_it(scene):
    scene.send(5, partition=0)
    scene.commit_as_operator({0: 8})
    assert "offset 8 is past the partition's end at 5" in scene.drain(expect=3).stderr

    scene.send(10, partition=0)
    scene.drain(expect=3)
    assert scene.count() == 0


@pytest.mark.parametrize(("running", "new_records"), [(True, 15), (True, 150), (False, 150)])
def test_a_topic_that_is_created_again_is_read_whole(scene, running, new_records):
    sink = scene.start()
    scene.send(60)
    scene.finish()
    if not running:
        assert sink.stop() == 0
    elif new_records > 60:  # It wakes to find its old offsets valid in the new topic.
        sink.freeze()

    scene.topics.admin.delete_topics([scene.topic])[scene.topic].result(60)
    wait_until(lambda: scene.topic not in scene.topics.admin.list_topics(timeout=60).topics)
    scene.topics.create(scene.topic, partitions=3)
    vars(scene.topics).pop("_producer")  # It has the old topic's sequence numbers.
    scene.send(new_records)

    if running:
        sink.thaw()
        sink.wait_for(lambda: scene.count() == len(scene.written), 120, "every new event")
    else:
        scene.drain(start="latest")
    scene.finish()
