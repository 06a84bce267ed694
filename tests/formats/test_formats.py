"""Headers, CloudEvents, odd records and limits, through real processes."""

import json

from cloudevents.core.bindings import kafka
from cloudevents.core.v1.event import CloudEvent

from relay.config import limits
from tests.support.raw_produce import produce_raw
from tests.support.topics import unique_name

TRACE = {
    "traceparent": "00-4f1c9a7be2d34c58a06b1d2e3f405162-7a1b2c3d4e5f6071-01",
    "tracestate": "shop=a:1;b,pay@eu= x",
}
INSERT = """
INSERT INTO outbox (aggregate_type, aggregate_id, event_type, event_id, payload, headers)
VALUES ('order', %s, 'Paid', %s, %s, %s)
"""
RECORDING_HANDLER = """
import json

def handle(event, conn):
    conn.execute("INSERT INTO seen VALUES (%s, %s)", [event.id, json.dumps(event.headers)])
"""


def test_row_headers_reach_the_handler_and_cannot_replace_the_five(relay, database, topics, topic):
    ours = ["id", "eventType", "aggregateType", "sequence", "occurredAt"]
    # json, unlike jsonb, can hold a NUL.
    database.execute("ALTER TABLE outbox ALTER headers TYPE json; CREATE TABLE seen (id text, headers jsonb)")
    own = dict.fromkeys(ours, "forged") | TRACE | {"größe": "é😀", "nul": "a\0b", "empty": "", "none": None}
    other = '"exact": 1.50, "flag": true, "nested": {"n": 0.12345678901234567890123}'
    database.execute(INSERT, ["A", "good", "{}", f"{json.dumps(own)[:-1]}, {other}}}"])
    bad = {"list": "[1]", "nul-name": '{"a\\u0000b": "c"}', "half-character": '{"a": "\\ud83d"}'}
    for name, headers in bad.items():
        database.execute(INSERT, [name, name, "{}", headers])
    relay.workspace.write("recording.py", RECORDING_HANDLER)
    sinks = {unique_name(): {"topics": [topic], "python": "recording:handle"}}
    options = {"database": database, "settings": {"outbox": {"topic": topic}, "sinks": sinks}}
    relay.run("publish", "--drain", **options, expect=3)
    relay.run("sink", *sinks, "--drain", **options)

    [record] = topics.read(topic)
    assert [name for name, _ in record.headers[:5]] == ours
    assert [record.header(name) for name in ours[:4]] == ["good", "Paid", "order", "1"]
    expected = TRACE | {
        "größe": "é😀",
        "nul": "a\0b",
        "empty": "",
        "none": None,
        "exact": "1.50",
        "flag": "true",
    }
    expected["nested"] = '{"n": 0.12345678901234567890123}'
    assert [(name, record.header(name)) for name, _ in record.headers[5:]] == list(expected.items())
    handled = database.value("SELECT headers FROM seen")
    assert handled == {name: record.header(name) for name in ours} | expected | {"nul": "\\x610062"}
    errors = database.column("SELECT error FROM relay.outbox_holds")
    assert ["must be a JSON object" in error for error in errors] == [True] * len(bad)


def test_the_sdk_reads_published_cloudevents(relay, database, topics, topic):
    headers = json.dumps(TRACE | {"ce_id": "forged", "ce_tenant": "north"})
    database.execute(INSERT, ["Ä 1", "e-1", '{"total": 12}', headers])
    settings = {"outbox": {"topic": topic, "format": "cloudevents"}}
    relay.run("publish", "--drain", database=database, settings=settings)

    [record] = topics.read(topic)
    event = kafka.from_kafka_event(kafka.KafkaMessage(dict(record.headers), record.key, record.value))
    assert event.get_data() == {"total": 12}
    assert event.get_attributes() == {
        "specversion": "1.0",
        "id": "e-1",
        "source": "/public.outbox",
        "type": "Paid",
        "subject": "Ä 1",
        "partitionkey": "Ä 1",
        "time": database.value("SELECT created_at FROM outbox"),
        "datacontenttype": "application/json",
        "tenant": "north",
    }
    assert {name: record.header(name) for name in ("id", *TRACE)} == {"id": "e-1"} | TRACE


def test_a_sink_reads_the_sdks_binary_and_structured_events_alike(relay, database, topics):
    def both_modes(id, data, source="/shop", content_type="application/json"):
        attributes = {"id": id, "source": source, "type": "Paid", "partitionkey": "A", **TRACE}
        event = CloudEvent(attributes | {"datacontenttype": content_type}, data)
        return [vars(write(event)) for write in (kafka.to_binary_event, kafka.to_structured_event)]

    events = [both_modes("1", {"total": 12}), both_modes("1", {"é": [1]}, "/other"), both_modes("2", None)]
    opaque = [
        both_modes("3", b"\0\xff", content_type="application/octet-stream"),
        both_modes("4", 'say "é"', content_type="text/plain"),
    ]
    sinks = {}
    for form, pairs in (("json", events), ("bytes", opaque)):
        for first in (0, 1):  # the other mode follows, as a repeat
            topic = topics.create(partitions=1)
            topics.produce(topic, [pair[mode] for mode in (first, 1 - first) for pair in pairs])
            sinks[unique_name()] = {"topics": [topic], "format": form}
    relay.run("run", "--drain", database=database, settings={"outbox": {"enabled": False}, "sinks": sinks})

    expected = {
        "json": [
            ("/shop 1", '{"total": 12}', None),
            ("/other 1", '{"é": [1]}', None),
            ("/shop 2", "null", None),
        ],
        "bytes": [("/shop 3", None, b"\0\xff"), ("/shop 4", None, 'say "é"'.encode())],
    }
    query = "SELECT event_id, payload::text, raw FROM inbox_events WHERE consumer_name = %s ORDER BY id"
    for sink, own in sinks.items():
        assert database.execute(query, [sink]) == expected[own["format"]]
    shared = "SELECT DISTINCT aggregate_id, event_type, headers->>'traceparent', headers->>'tracestate'"
    assert database.execute(f"{shared} FROM inbox_events") == [("A", "Paid", *TRACE.values())]


def test_odd_records_have_their_documented_results_and_stop_nothing(relay, database, topics, brokers):
    topic, sink = topics.create(partitions=1), unique_name()

    def record(id, *headers, **parts):
        return {"key": id[:20], "value": "{}", "headers": [("id", id), *headers]} | parts

    # Enough repeats of one event for the interpreter to optimise the reading loop, which changes how it fails.
    topics.produce(topic, [record("null-key", key=None)] * 200)
    timestamp = produce_raw(brokers, topic, b"bad-name", b"{}", [(b"id", b"unreadable"), (b"\xff", b"x")])
    produce_raw(brokers, topic, b"cut", b"{}", [(b"id", b"nul-name"), (b"cut\0off", b"x")])
    odd = [
        record("binary-key", key=b"\xff\0"),
        record("long-key", key="k" * 100_000),
        record("null-value", value=None),
        record("headers", ("null", None), ("binary", b"\x80"), ("twice", "1"), ("twice", "2"), ("", "")),
        record("no-headers", headers=None),
        record("null-id", headers=[("id", None)]),
        record("binary-id", headers=[("id", b"\xfe")]),
        record("i" * limits.ID_BYTES),
        record("full-headers", ("big", "h" * (limits.HEADER_BYTES - len("full-headers")))),
        record("empty-value", value=b""),
        record("j" * (limits.ID_BYTES + 1)),
        record("long-headers", ("big", "h" * limits.HEADER_BYTES)),
        record("batch", ("content-type", "application/cloudevents-batch+json"), value="[]"),
        record("last"),
    ]
    topics.produce(topic, odd)
    relay.run("sink", sink, "--topic", topic, "--drain", database=database, expect=3)

    rows = database.execute("SELECT event_id, aggregate_id, payload, headers FROM inbox_events ORDER BY id")
    stored = {id: rest for id, *rest in rows}
    by_position = [id for id in stored if id.startswith(f"{topic}:0:")]
    assert [stored[id][0] for id in by_position] == ["no-headers", "null-id"]
    named = ["null-key", "nul-name", "binary-key", "long-key", "null-value", "headers", *by_position, "\\xfe"]
    assert list(stored) == [*named, "i" * limits.ID_BYTES, "full-headers", "last"]
    assert (stored["null-key"][0], stored["binary-key"][0], stored["null-value"][1]) == (
        None,
        "\\xff00",
        None,
    )
    assert stored["headers"][2] == {"id": "headers", "null": None, "binary": "\\x80", "twice": "2", "": ""}
    assert stored["nul-name"][2] == {"id": "nul-name", "cut": "x"}

    parked = "SELECT aggregate_id, error FROM relay.sink_events JOIN relay.sink_holds USING (sink, hold)"
    errors = dict(database.execute(parked))
    causes = {
        "bad-name": "name is not UTF-8",
        "empty-value": "not JSON",
        "j" * 20: "event id has 1,025 bytes, and the limit is 1,024",
        "long-headers": "header block has 262,156 bytes, and the limit is 262,144",
        "batch": "one JSON object with an id and a source",
    }
    assert errors.keys() == causes.keys()
    assert {name: errors[name] for name, cause in causes.items() if cause not in errors[name]} == {}

    relay.run("parked", "retry", "--sink", sink, "--aggregate", "bad-name", database=database)
    relay.run("sink", sink, "--topic", topic, "--drain", database=database, expect=3)
    retried = "SELECT event_id, headers FROM inbox_events WHERE aggregate_id = 'bad-name'"
    assert database.execute(retried) == [(f"{topic}:0:200:{timestamp}", {})]


def test_rows_past_a_limit_are_parked_and_the_others_leave(relay, database, topics, topic):
    most = limits.ID_BYTES
    database.execute(INSERT, ["k" * most, "i" * most, "{}", json.dumps({"big": "h" * 250_000})])
    database.execute(INSERT, ["id", "é" * (most // 2) + "i", "{}", None])
    database.execute(INSERT, ["k" * (most + 1), "key", "{}", None])
    database.execute(INSERT, ["headers", "headers", "{}", json.dumps({"big": "h" * limits.HEADER_BYTES})])
    database.execute(INSERT, ["payload", "payload", json.dumps("p" * (limits.EVENT_BYTES - 1)), None])
    database.execute(INSERT, ["last", "last", None, None])
    relay.run("publish", "--drain", database=database, settings={"outbox": {"topic": topic}}, expect=3)

    assert sorted(record.header("id") for record in topics.read(topic)) == ["i" * most, "last"]
    errors = sorted(database.column("SELECT error FROM relay.outbox_holds WHERE state = 'parked'"))
    assert [error.partition(" has ")[0] for error in errors] == [
        f"the {part}" for part in ("event id", "header block", "key", "payload")
    ]
    assert "33,554,433 bytes, and the limit is 33,554,432" in errors[-1]
