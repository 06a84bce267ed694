"""Somebody else commits offsets in a sink's group."""

import json
import shlex

import psycopg
import pytest
from confluent_kafka import Consumer, TopicPartition
from psycopg.conninfo import make_conninfo

from relay.config import Settings
from relay.inbox.consumer.offsets import Offsets
from relay.kafka.cluster import Cluster
from relay.postgres.connection import connect
from tests.inbox.consumer.test_rewinds import settings_of
from tests.support.topics import unique_name
from tests.support.waiting import wait_until


def consume(scene, partition, to):
    """Another consumer reads a partition up to an offset in the sink's group, and commits as consumers do."""
    consumer = Consumer(
        {"bootstrap.servers": scene.topics.brokers, "group.id": scene.name, "enable.auto.commit": False}
    )
    try:
        consumer.assign([TopicPartition(scene.topic, partition, to - 1)])
        consumer.commit(wait_until(lambda: consumer.poll(0.1)), asynchronous=False)
    finally:
        consumer.close()


def position(scene, *numbers, settings=None, **own):
    """What a member does when it is assigned these partitions. Returns where it starts them."""
    settings = settings or settings_of(scene, **own)
    with connect(settings.database) as conn:
        offsets = Offsets(settings, scene.name, Cluster(settings))
        found = offsets.position(conn, [(scene.topic, number) for number in numbers], [])
    return [at.offset for at in found.values()]


def shown(scene, partition=0):
    return json.loads(scene.offsets("show", "--json").stdout)["partitions"][partition]


def audited(scene):
    return scene.database.column("SELECT detail FROM relay.audit WHERE action = 'offsets jump' ORDER BY id")


def test_another_consumers_commit_is_ignored_with_a_warning(scene):
    scene.send(10, partition=0)
    scene.drain()
    scene.send(20, partition=0)
    consume(scene, 0, to=25)
    assert (shown(scene)["next"], shown(scene)["ignored"]) == (10, True)

    assert scene.drain().logs("group_offset_ignored", offset=25, stored=10, level="warning")
    scene.assert_once_in_order()
    assert (scene.committed()[0], audited(scene)) == (30, [])


def test_nor_does_it_count_in_a_partition_that_was_added(scene):
    position(scene, 0, 1, 2)
    scene.add_partitions(4)
    scene.send(5, partition=3)
    consume(scene, 3, to=5)
    assert position(scene, 3) == [0]


def test_with_ignore_the_database_wins_over_a_reset_too(scene):
    scene.sink["group_offsets"] = "ignore"
    position(scene, 0, 1, 2)
    scene.send(10, partition=0)
    scene.commit_as_operator({0: 7})
    assert "the group's offset is ignored" in scene.offsets("show").stdout
    assert scene.drain().logs("group_offset_ignored", offset=7, stored=0)
    scene.assert_once_in_order()


@pytest.mark.parametrize("setting", ["honour", "ignore"])
def test_a_new_sink_takes_over_each_partition_where_the_last_consumer_left_it(scene, setting):
    scene.sink["group_offsets"] = setting
    for number in (0, 1):
        scene.send(10, partition=number)
        consume(scene, number, to=4)
    assert shown(scene)["next"] == 4
    assert position(scene, 0, group_offsets=setting) == [4]

    consume(scene, 1, to=6)  # It still had that partition.
    assert shown(scene, 1)["next"] == 6
    assert position(scene, 1, group_offsets=setting) == [6]
    assert audited(scene) == []

    for number in (0, 1):
        consume(scene, number, to=9)
    assert position(scene, 0, 1, group_offsets=setting) == [4, 6]


def test_an_operators_reset_ends_a_takeover(scene):
    scene.send(10, partition=1)
    consume(scene, 1, to=4)
    position(scene, 0)
    scene.offsets("reset", "--partition", "1", "--to-offset", "4", "--execute")
    consume(scene, 1, to=9)
    assert position(scene, 1) == [4]


def test_a_jump_is_reported_across_restarts_until_the_operator_goes_back(scene):
    position(scene, 0, 1, 2)
    scene.send(7, prefix="skipped", partition=0)
    scene.send(3, partition=0)
    scene.commit_as_operator({0: 7})
    [line] = scene.drain().logs("group_offset_honoured", level="warning", stored=0, offset=7, skipped=7)
    assert scene.count() == 3
    assert [(row["from"], row["to"], row["skipped"]) for row in audited(scene)] == [(0, 7, 7)]

    sink = scene.start()
    sink.wait_for(lambda: sink.metric("relay_sink_skipped_records") == 7)
    assert sink.stop() == 0
    command = line["fix"].partition("then: ")[2]
    assert command in scene.offsets("show").stdout

    scene.offsets("reset", *shlex.split(command)[4:], "--execute")
    scene.drain()
    scene.assert_once_in_order()
    assert (shown(scene)["skipped"], len(audited(scene))) == (0, 1)


def test_jumps_add_up_shrink_with_a_reset_back_and_can_be_accepted(scene):
    position(scene, 0, 1, 2)
    scene.send(30, partition=0)

    def skipped_after(offset):
        scene.commit_as_operator({0: offset})
        assert position(scene, 0) == [offset]
        return shown(scene)["skipped"]

    assert [skipped_after(5), skipped_after(5)] == [5, 5]
    scene.database.execute("UPDATE relay.offsets SET next_offset = 10 WHERE partition = 0")
    assert [skipped_after(20), skipped_after(12)] == [15, 7]
    assert len(audited(scene)) == 2

    assert "one --partition" in scene.offsets("reset", "--to-offset", "0", expect=2).stderr
    assert "given up" in scene.offsets("reset", "--partition", "0", "--shift-by", "0", "--execute").stdout
    assert (shown(scene)["next"], shown(scene)["skipped"]) == (12, 0)


def test_a_role_without_a_right_on_the_audit_table_audits_its_jump(scene):
    role, database = unique_name("role").replace("-", "_"), scene.database
    database.execute(
        f"""CREATE ROLE {role} LOGIN PASSWORD 'secret'; GRANT CONNECT ON DATABASE {database.name} TO {role};
            GRANT USAGE ON SCHEMA relay TO {role}""",
        superuser=True,
    )
    url = make_conninfo(database.url, user=role, password="secret")
    with psycopg.connect(url) as conn, pytest.raises(psycopg.errors.InsufficientPrivilege):
        conn.execute("SELECT relay.audit_offset_jump('someone', 'sink', '{}')")

    database.execute(f"""
        GRANT SELECT, INSERT, UPDATE ON relay.offsets TO {role};
        GRANT SELECT, INSERT, UPDATE, DELETE ON relay.sink_holds, relay.sink_events TO {role}""")
    values = {"database": {"url": url}, "kafka": {"brokers": scene.topics.brokers}}
    settings = Settings.model_validate({**values, "sinks": {scene.name: {"topics": [scene.topic]}}})
    position(scene, 0, settings=settings)
    scene.send(5, partition=0)
    scene.commit_as_operator({0: 5})
    assert position(scene, 0, settings=settings) == [5]
    assert database.value("SELECT actor FROM relay.audit").endswith(f" as {role}")
