"""The main job: outbox to Kafka to inbox, as real processes."""

import json

import pytest

from tests.support.checker import check_inbox, check_topic
from tests.support.topics import unique_name
from tests.support.waiting import wait_until
from tests.support.writers import Writers


@pytest.mark.parametrize("after_publish", ["mark", "delete"])
def test_drains_carry_every_committed_event_in_order(relay, new_database, topics, topic, after_publish):
    source, target, sink = new_database(), new_database(), unique_name()
    writers = Writers(source, transactions=600)
    writers.run()

    settings = {"outbox": {"topic": topic, "after_publish": after_publish, "batch_size": 100}}
    relay.run("publish", "--drain", database=source, settings=settings)
    relay.run("sink", sink, "--topic", topic, "--drain", database=target)

    records = topics.read(topic)
    check_topic(writers.committed(), records).assert_clean()
    check_inbox(writers.committed(), target, sink).assert_clean()
    assert source.value("SELECT count(*) FROM outbox WHERE published_at IS NULL") == 0
    assert source.value("SELECT count(*) FROM outbox") == (len(records) if after_publish == "mark" else 0)


def test_run_carries_an_emitted_event_whole_and_stops_cleanly(relay, database, topics, topic):
    sink = unique_name()
    settings = {"outbox": {"topic": topic}, "sinks": {sink: {"topics": [topic]}}}
    daemon = relay.start("run", database=database, settings=settings)
    daemon.wait_ready()

    event_id = database.value(
        """SELECT relay.emit('Order', 'ORD-1', 'Paid', '{"amount": 12.500, "note": "é"}',
                             '{"traceparent": "00-ab-cd-01", "id": "not mine"}')"""
    )
    wait_until(lambda: database.value("SELECT count(*) FROM inbox_events"))

    [record] = topics.read(topic)
    assert (record.key, record.value) == (b"ORD-1", '{"note": "é", "amount": 12.500}'.encode())
    names = [name for name, _ in record.headers]
    assert names == ["id", "eventType", "aggregateType", "sequence", "occurredAt", "traceparent"]
    stored = json.loads(database.value("SELECT to_json(i)::text FROM inbox_events i"))
    assert stored["event_id"] == stored["headers"]["id"] == event_id
    assert (stored["aggregate_type"], stored["aggregate_id"], stored["event_type"]) == (
        "Order",
        "ORD-1",
        "Paid",
    )
    assert (stored["kafka_topic"], stored["kafka_offset"], stored["processed_at"]) == (topic, 0, None)
    assert database.value("SELECT payload->>'amount' FROM inbox_events") == "12.500"
    assert database.value("SELECT (headers->>'occurredAt')::timestamptz FROM inbox_events") == database.value(
        "SELECT created_at FROM outbox"
    )
    wait_until(lambda: daemon.metric("relay_sink_applied_total", sink=sink) == 1)
    wait_until(lambda: daemon.metric("relay_outbox_published_total") == 1)

    assert daemon.stop() == 0
    steps = ["stopping", "fetching_stopped", "batch_finished", "offsets_committed", "left_group", "stopped"]
    assert [line["event"] for line in daemon.logs() if line["event"] in steps] == steps
    assert [line for line in daemon.logs() if line["level"] != "info"] == []
