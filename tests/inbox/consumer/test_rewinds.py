"""A sink that has to read again, or to try again, driven step by step in this process."""

from contextlib import suppress
from pathlib import Path

import pytest
from confluent_kafka import TopicPartition

from relay.config import Settings
from relay.errors import KafkaUnavailable, Unavailable
from relay.inbox.apply.writer import Writer
from relay.inbox.batch import FetchedBatch
from relay.inbox.consumer.member import Member
from relay.inbox.consumer.offsets import SinkPosition
from relay.inbox.consumer.records import RecordReader
from relay.inbox.handlers.python import PythonHandler
from relay.inbox.sink import Sink
from relay.kafka.cluster import Cluster
from relay.runtime.supervisor import Supervisor
from tests.support.waiting import wait_until


def settings_of(scene, **own):
    values = {
        "database": {"url": scene.database.url},
        "kafka": {"brokers": scene.topics.brokers},
        "sinks": {scene.name: {"topics": [scene.topic], **own}},
    }
    return Settings.model_validate(values, context={"directory": Path()})


def repeat(action, until):
    wait_until(lambda: (action(), until())[1], interval=0.01)


def test_a_pause_after_a_seek_back_skips_nothing(new_scene):
    """A pause sends the client to its last delivered record, unless the seek has made it forget that one."""
    scene = new_scene(partitions=1)
    scene.send(10)
    settings, partition = settings_of(scene), (scene.topic, 0)
    member = Member(settings, scene.name, 1, RecordReader(settings.sinks[scene.name]), lambda: None)
    try:
        repeat(lambda: member.fetch(0.05, 100), lambda: member.assignments)
        assignment = member.assignments[partition]
        repeat(lambda: member.start_at(partition, SinkPosition("id", 0)), lambda: assignment.position)
        repeat(lambda: member.fetch(0.05, 100), lambda: assignment.fetched == 10)

        member.unposition([partition])
        scene.send(5)
        member.start_at(partition, SinkPosition("id", 3))
        member.set_paused(True)
        member.set_paused(False)
        repeat(lambda: member.fetch(0.05, 100), lambda: assignment.fetched == 15)
        assert [event.offset for event in member.buffer] == list(range(3, 15))
    finally:
        member.leave(commit=False)


@pytest.fixture
def stepped(scene):
    settings = settings_of(scene)
    sink = Sink(settings, scene.name, 1, None, Cluster(settings), lambda: None)
    yield sink
    sink.close()


def test_a_consumer_that_ran_out_of_range_is_built_again_once_the_offset_is_mended(
    scene, stepped, monkeypatch
):
    scene.send(10, partition=0)
    scene.commit_as_operator({0: 2})
    for deletion in scene.topics.admin.delete_records([TopicPartition(scene.topic, 0, 5)]).values():
        deletion.result(60)
    monkeypatch.setattr("relay.inbox.consumer.member._REPOSITION_DELAY", 0.05)
    repeat(stepped.step, lambda: any(assignment.gap for assignment in stepped.member.assignments.values()))

    monkeypatch.setattr(Cluster, "group_offsets", lambda *_: {})  # offset 2 may not be marked as honoured yet
    scene.database.execute("UPDATE relay.offsets SET next_offset = 5, gap = NULL WHERE partition = 0")
    with pytest.raises(KafkaUnavailable, match="lost its place"):
        repeat(stepped.step, lambda: False)
    stepped.recover()
    repeat(stepped.step, lambda: scene.stored()[0] == 10)
    assert scene.database.column("SELECT kafka_offset FROM inbox_events ORDER BY id") == [5, 6, 7, 8, 9]


def test_a_partition_that_cannot_be_positioned_lets_the_others_work(scene, stepped, monkeypatch):
    repeat(stepped.step, lambda: sum(bool(r.position) for r in stepped.member.assignments.values()) == 3)
    refusals = []

    def refuse(_writer, partitions, _out_of_range):
        refusals.append(partitions)
        raise KafkaUnavailable("no leader")

    monkeypatch.setattr(Writer, "position", refuse)
    stepped.member.unposition([(scene.topic, 0)])
    repeat(stepped.step, lambda: refusals)
    scene.send(5, partition=1)
    repeat(stepped.step, lambda: scene.stored()[1] == 5)
    assert stepped.member.assignments[scene.topic, 0].position is None
    assert scene.database.column("SELECT kafka_partition FROM inbox_events") == [1] * 5


def test_a_batch_that_times_out_is_tried_again_smaller(scene):
    sizes = []

    def slow_for_many(events, conn):
        sizes.append(len(events))
        conn.execute("SELECT pg_sleep(%s)", [60 if len(events) > 10 else 0])

    settings, partition = settings_of(scene, handler_timeout=1), (scene.topic, 0)
    handler = PythonHandler(slow_for_many, takes_batch=True)
    writer = Writer(settings, scene.name, handler, Cluster(settings), batch_time=0.5)
    events = [writer.reader.read(*partition, n, 0, b"A", b"{}", [("id", b"%d" % n)]) for n in range(20)]
    try:
        while events:
            events = writer.write(
                FetchedBatch(events, writer.position([partition], []), {partition: 20})
            ).left
    finally:
        writer.close()
    assert scene.database.column("SELECT kafka_offset FROM inbox_events ORDER BY id") == list(range(20))
    assert scene.database.value("SELECT count(*) FROM relay.sink_holds") == 0
    assert sizes[0] == 20 and sizes[1] <= 10


def test_held_events_that_fail_together_are_released_in_smaller_lots(scene):
    mended, lots = False, []

    def only_a_few(events, _conn):
        if not mended:
            raise ValueError("bad")
        lots.append(len(events))
        if len(events) > 5:
            raise Unavailable("too many")

    settings, partition = settings_of(scene), (scene.topic, 0)
    handler = PythonHandler(only_a_few, takes_batch=True)
    writer = Writer(settings, scene.name, handler, Cluster(settings), batch_time=60)
    events = [writer.reader.read(*partition, n, 0, b"A", b"{}", [("id", b"%d" % n)]) for n in range(20)]
    try:
        writer.write(FetchedBatch(events, writer.position([partition], []), {partition: 20}))
        assert scene.database.value("SELECT count(*) FROM relay.sink_events") == 20
        mended = True
        scene.database.execute("UPDATE relay.sink_holds SET retry_at = now()")
        for _ in range(50):
            with suppress(Unavailable):
                writer.retry_holds({})
    finally:
        writer.close()
    assert scene.database.column("SELECT kafka_offset FROM inbox_events ORDER BY id") == list(range(20))
    assert max(lots) > 5 >= lots[-1]


@pytest.mark.parametrize(("batch_time", "stall"), [(1, 90), (120, 360), (3600, 450)])
def test_a_long_batch_is_not_taken_for_a_stalled_loop(batch_time, stall):
    values = {"sinks": {"slow": {"batch_time": batch_time}}}
    settings = Settings.model_validate(values, context={"directory": Path()})
    assert Supervisor(settings, Cluster(settings), [])._stall == stall
