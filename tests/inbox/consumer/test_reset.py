"""`relay offsets show` and `reset`."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from relay import config
from relay.errors import RelayError
from relay.kafka.cluster import Cluster
from relay.ops.offsets import SinkOffsets
from relay.postgres.connection import connect
from tests.support.waiting import wait_until


def moves(scene, *arguments):
    shown = json.loads(scene.offsets("reset", *arguments, "--json").stdout)
    return [(move["from"], move["to"]) for move in shown["moves"]]


def audit_rows(scene):
    return scene.database.execute("SELECT action, subject, reason, detail FROM relay.audit ORDER BY id")


def test_show_and_each_kind_of_reset(scene):
    noon = (datetime.now(UTC) - timedelta(hours=1)).replace(microsecond=0)
    for minute in range(3):
        scene.send(10, partition=0, timestamp=int(noon.timestamp() + 60 * minute) * 1000)
    scene.send(4, prefix="B", partition=1, timestamp=int(noon.timestamp()) * 1000)
    sink = scene.start()
    scene.finish()
    assert "is running" in scene.offsets("reset", "--to-earliest", "--execute", expect=1).stderr
    assert sink.stop() == 0
    scene.send(3, partition=0)

    # With no settings for the sink, its topics are those that it has read.
    shown = json.loads(
        scene.relay.run("offsets", "show", scene.name, "--json", database=scene.database).stdout
    )
    first = shown["partitions"][0]
    assert [first[name] for name in ("stored", "committed", "earliest", "latest", "lag")] == [
        30,
        30,
        0,
        33,
        3,
    ]
    assert (shown["members"], len(shown["partitions"])) == (0, 3)

    assert "This was a preview" in scene.offsets("reset", "--to-earliest").stdout
    assert moves(scene, "--to-latest") == [(30, 33), (4, 4), (0, 0)]
    moment = (noon + timedelta(seconds=30)).replace(tzinfo=None).isoformat()
    assert moves(scene, "--to-datetime", moment) == [(30, 10), (4, 4), (0, 0)]
    assert (scene.stored(), audit_rows(scene)) == ({0: 30, 1: 4, 2: 0}, [])

    # It counts from a reset by Kafka's tools that the sink has yet to see, and replaces it.
    scene.commit_as_operator({0: 20})
    assert moves(scene, "--shift-by", "-6", "--execute", "--reason", "why") == [(20, 14), (4, 0), (0, 0)]
    assert scene.stored() == scene.committed() == {0: 14, 1: 0, 2: 0}
    [(action, subject, reason, detail)] = audit_rows(scene)
    assert (action, subject, reason, detail["moves"][0]["to"]) == ("offsets reset", scene.name, "why", 14)

    sink = scene.start()
    scene.finish()
    sink.wait_for(lambda: sink.metric("relay_sink_duplicates_total") == 20)


def test_only_reprocess_crosses_pruned_ids_and_it_rebuilds_the_read_model(scene):
    records = scene.send(40, partition=0)
    scene.topics.produce(scene.topic, records[-5:])
    scene.drain()
    scene.database.execute("""
        DELETE FROM inbox_events WHERE kafka_offset < 10;
        UPDATE relay.offsets SET pruned_below = 10 WHERE partition = 0;
        UPDATE inbox_events SET kafka_topic = NULL, kafka_partition = NULL, kafka_offset = NULL
            WHERE kafka_offset = 10;
        INSERT INTO inbox_events (consumer_name, event_id) VALUES ('another sink', 'kept')""")

    assert "--reprocess" in scene.offsets("reset", "--to-earliest", "--execute", expect=1).stderr
    assert moves(scene, "--shift-by", "-35")[0] == (45, 10)
    assert "5 event id(s) would be" in scene.offsets("reset", "--shift-by", "-10", "--reprocess").stdout
    assert "30 event id(s) were" in scene.offsets("reset", "--to-earliest", "--reprocess", "--execute").stdout
    assert scene.database.column("SELECT event_id FROM inbox_events") == ["kept"]
    assert scene.database.value("SELECT max(pruned_below) FROM relay.offsets") == 0

    scene.database.execute("TRUNCATE effects")
    scene.drain()
    scene.assert_once_in_order()


def test_reprocess_waits_for_parked_events_and_keeps_a_discarded_one_out(scene):
    scene.send(3, aggregates=1)
    scene.topics.produce(scene.topic, [{"key": "A0", "value": "not JSON"}])
    scene.drain(expect=3)

    refused = scene.offsets("reset", "--to-earliest", "--reprocess", "--execute", expect=1)

    assert "relay parked list" in refused.stderr
    assert (sum(scene.stored().values()), audit_rows(scene)) == (4, [])

    scene.relay.run("parked", "discard", "--all", "--execute", database=scene.database)
    scene.offsets("reset", "--to-earliest", "--reprocess", "--execute")
    scene.drain()
    assert scene.effects() == ["A0-1", "A0-2", "A0-3"] * 2


@pytest.mark.parametrize("protocol", ["cooperative", "consumer"])
def test_a_member_that_joins_after_the_check_undoes_the_reset(scene, monkeypatch, protocol):
    scene.start(protocol=protocol)
    scene.send(10)
    scene.finish()
    stored = scene.stored()
    wait_until(lambda: scene.committed() == stored)
    given = {"RELAY_DATABASE_URL": scene.database.url, "RELAY_KAFKA_BROKERS": scene.topics.brokers}
    settings = config.load(environment=given)

    with connect(settings.database) as conn:
        offsets = SinkOffsets(conn, settings, Cluster(settings, 60), scene.name)
        assert offsets.members() == 1
        monkeypatch.setattr(offsets, "members", lambda: 0)
        places, _ = offsets.read_partitions([scene.topic])
        with pytest.raises(RelayError, match="is running"):
            offsets.reset(dict.fromkeys(places, 0), reprocess=True, reason=None)

    assert (scene.stored(), audit_rows(scene)) == (stored, [])
    assert scene.database.value("SELECT count(*) FROM inbox_events") == 10


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["--to-earliest", "--shift-by", "0"], 2, "Give one of"),
        (["--to-datetime", "yesterday"], 2, "write a time such as"),
        (["--to-earliest", "--topic", "no-such-topic"], 1, "no-such-topic does not exist"),
        (["--to-earliest", "--partition", "9"], 1, "has no partition 9"),
        (["--to-latest", "--partition", "1"], 1, "all its partitions at once"),
    ],
)
def test_bad_input_changes_nothing(scene, arguments, code, message):
    assert message in scene.offsets("reset", *arguments, "--execute", expect=code).stderr
    assert scene.stored() == {}
