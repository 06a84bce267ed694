"""Kafka Connect's typed records, bytes in every format, and records that used to get misleading advice."""

import json
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import relay as public
from relay.config import Settings, SinkSettings
from relay.formats import values
from relay.inbox.consumer.records import RecordReader
from tests.inbox.conftest import _module_database, db, new_sink  # noqa: F401
from tests.inbox.harness import record
from tests.support.topics import unique_name

CONNECT, DEBEZIUM = "org.apache.kafka.connect.data.", "io.debezium."
BYTES = {"type": "bytes"}
PRICE = {"type": "bytes", "name": f"{CONNECT}Decimal", "parameters": {"scale": "2"}}
MICROS = {"type": "int64", "name": f"{DEBEZIUM}time.MicroTimestamp"}
DAY = {"type": "int32", "name": f"{DEBEZIUM}time.Date"}
JSON = {"type": "string", "name": f"{DEBEZIUM}data.Json"}
NEW_YEAR = datetime(2026, 1, 1, 0, 0, 0, 48491)


def struct(**fields):
    return {"type": "struct", "fields": [{"field": name, **schema} for name, schema in fields.items()]}


def typed(schema, value):
    return json.dumps({"schema": {"optional": True} | schema, "payload": value}).encode()


def read(value, key=None, **sink):
    return RecordReader(SinkSettings(**sink)).read("topic", 0, 0, 0, key, value, [("id", b"e")])


def time_type(name):
    return {"type": "int64", "name": name if "." in name else f"{DEBEZIUM}time.{name}"}


@pytest.mark.parametrize(
    ("schema", "wire", "decoded"),
    [
        (BYTES, "AAH/", '"AAH/"'),
        (PRICE, "1234", "-26588.24"),
        (PRICE, "B88=", "19.99"),
        (PRICE, "AA==", "0.00"),
        (PRICE, 19.99, "19.99"),  # decimal.format = NUMERIC
        (PRICE, None, "null"),
        (time_type(f"{CONNECT}Time"), 120000, '"00:02:00"'),
        (time_type(f"{CONNECT}Date"), -1, '"1969-12-31"'),
        (time_type(f"{CONNECT}Timestamp"), -1, '"1969-12-31T23:59:59.999Z"'),
        (time_type(f"{CONNECT}Timestamp"), "2026-01-01", '"2026-01-01"'),
        (MICROS, 1767225600048491, '"2026-01-01T00:00:00.048491Z"'),
        (MICROS, 9223372036825200000, '"infinity"'),
        (DAY, 20454, '"2026-01-01"'),
        (DAY, 3_000_000, '"+10183-09-21"'),
        (time_type("NanoTimestamp"), 1, '"1970-01-01T00:00:00.000000001Z"'),
        (time_type("NanoTime"), 10**9 + 10**6, '"00:00:01.001"'),
        (time_type("MicroDuration"), -3_723_500_000, '"PT-1H-2M-3.500S"'),
        ({"type": "string", "name": f"{DEBEZIUM}time.IsoDate"}, "2026-01-01Z", '"2026-01-01"'),
        (JSON, '{"a": 1.10}', '{"a": 1.10}'),
        (
            {"type": "bytes", "name": f"{DEBEZIUM}data.Bits", "parameters": {"length": "10"}},
            "BQA=",
            '"0000000101"',
        ),
        (
            struct(scale={"type": "int32"}, value=BYTES) | {"name": f"{DEBEZIUM}data.VariableScaleDecimal"},
            {"scale": 3, "value": "B88="},
            "1.999",
        ),
        ({"type": "int64", "name": "com.example.Unknown"}, 5, "5"),
        (
            {"type": "array", "items": struct(price=PRICE)},
            [{"price": "B88="}, None],
            '[{"price":19.99},null]',
        ),
        ({"type": "map", "keys": {"type": "string"}, "values": DAY}, {"a": 0}, '{"a":"1970-01-01"}'),
        ({"type": "map", "keys": DAY, "values": PRICE}, [[0, "B88="]], '[["1970-01-01",19.99]]'),
    ],
)
def test_decode_types_decodes_and_the_default_does_not(schema, wire, decoded):
    value = typed(struct(x=schema, day=DAY), {"x": wire})
    assert read(value, format="connect", decode_types=True).raw.decode() == f'{{"x":{decoded}}}'
    assert read(value, format="connect").raw.decode() == json.dumps({"x": wire})


@settings(derandomize=True, deadline=None)
@given(st.datetimes())
def test_times_agree_with_pythons(moment):
    micros = (moment - datetime(1970, 1, 1)) // timedelta(microseconds=1)
    assert datetime.fromisoformat(values.timestamp(micros, values.MICROS).json) == moment.replace(tzinfo=UTC)


@pytest.mark.parametrize(
    ("schema", "wire", "column", "stored"),
    [
        (BYTES, "AAH/", "bytea", b"\0\1\xff"),
        (BYTES, "AAH/", "text", "AAH/"),
        ({"type": "string"}, "AAH/", "bytea", b"AAH/"),
        (PRICE, "1234", "numeric", Decimal("-26588.24")),
        (PRICE, "B88=", "numeric(10, 1)", Decimal("20.0")),
        (PRICE, "B88=", "text", "B88="),
        (time_type(f"{CONNECT}Time"), 120000, "time", time(0, 2)),
        (MICROS, 1767225600048491, "timestamp", NEW_YEAR),
        (MICROS, 1767225600048491, "timestamptz", NEW_YEAR.replace(tzinfo=UTC)),
        (MICROS, 1767225600048491, "bigint", 1767225600048491),
        (MICROS, 1767225600048491, "jsonb", 1767225600048491),
        (DAY, 20454, "date", date(2026, 1, 1)),
        (DAY, None, "date", None),
        (JSON, '{"a": 1}', "jsonb", {"a": 1}),
        (JSON, '{"a":1}', "text", '{"a":1}'),
        (
            {"type": "array", "items": {"type": "array", "items": DAY}},
            [[0, None], [None, None]],
            "date[]",
            [[date(1970, 1, 1), None], [None, None]],
        ),
    ],
)
def test_an_upsert_decodes_where_the_columns_type_calls_for_it(db, new_sink, schema, wire, column, stored):  # noqa: F811
    db.execute(f"CREATE TABLE view (id text PRIMARY KEY, x {column})")
    upsert = {"table": "view", "key": ["id"], "columns": {"id": "aggregate_id", "x": "payload.in.0.x"}}
    sink = new_sink(format="connect", upsert=upsert)
    sink.take(
        record(
            "e",
            raw=typed(struct(**{"in": {"type": "array", "items": struct(x=schema)}}), {"in": [{"x": wire}]}),
        )
    )
    assert (sink.entries(), sink.column("SELECT x FROM view")) == ([], [stored])


@pytest.mark.parametrize(
    ("form", "key", "columns"),
    [
        ("connect", typed(struct(id={"type": "string"}), {"id": "A"}), ["id"]),
        ("connect", b'{"id": "A"}', ["id"]),
        ("connect", b'{"order": "A"}', ["id"]),
        ("json", b'{"id": "A"}', ["id"]),
        ("debezium", b'"A"', ["id"]),
        ("connect", typed(struct(day=DAY, id={"type": "string"}), {"day": 20454, "id": "A"}), ["id", "day"]),
        ("connect", typed(DAY, 20454), ["day"]),
    ],
)
def test_a_tombstone_with_a_struct_or_typed_key_deletes_its_row(db, new_sink, form, key, columns):  # noqa: F811
    db.execute(f"CREATE TABLE view (id text, day date, UNIQUE ({', '.join(columns)}))")
    db.execute("INSERT INTO view VALUES ('A', '2026-01-01'), ('B', '2026-01-02')")
    sink = new_sink(
        format=form, upsert={"table": "view", "key": columns, "columns": {c: f"payload.{c}" for c in columns}}
    )
    sink.take(record("e", key, None))
    assert (sink.entries(), sink.column("SELECT id FROM view")) == ([], ["B"])


def test_a_tombstone_never_passes_in_silence_or_takes_another_row(db, new_sink):  # noqa: F811
    db.execute(
        """CREATE TABLE view (id text PRIMARY KEY); INSERT INTO view VALUES ('A'), ('1'), ('{"a":1}')"""
    )
    by_payload, by_aggregate = (
        {"table": "view", "key": "id", "columns": {"id": s}} for s in ("payload.id", "aggregate_id")
    )
    (ambiguous := new_sink(format="connect", upsert=by_payload)).take(
        record("e", '{"shop": 1, "order": "A"}', None)
    )
    assert "has no payload.id" in ambiguous.error_of("e")
    new_sink(upsert=by_payload).take(record("e", '{"a":1}', None))
    new_sink(format="connect", aggregate_id="payload.id", upsert=by_aggregate).take(
        record("e", '{"id": "A"}', None)
    )
    assert db.column("TABLE view") == ["1"]


def test_a_null_key_is_no_aggregate_and_a_struct_key_stays_as_it_was():
    for key, aggregate_id in ((b"null", None), (b'"null"', "null"), (b'{"id":"A"}', '{"id":"A"}')):
        assert read(b"{}", key, format="connect").aggregate_id == aggregate_id


@pytest.mark.parametrize(
    ("written", "sink_format"),
    [("plain", "bytes"), ("cloudevents", "bytes"), ("connect", "connect"), ("connect-schema", "connect")],
)
def test_emitted_bytes_come_back_in_every_format(relay, empty_database, topic, written, sink_format):
    database, stored, handled = empty_database, unique_name(), unique_name()
    payloads = [
        b"\0\1\xff",
        b"",
        b"\xd7\x6d\xf8",
        b'{"a":  1}',
        b"\xef\xbb\xbf\0",
    ]  # the third is 1234 in Base64
    relay.run("migrate", database=database)
    database.execute(
        "ALTER TABLE outbox ALTER payload TYPE bytea USING NULL; CREATE TABLE view (id int PRIMARY KEY, x bytea)"
    )
    upsert = {"table": "view", "key": ["id"], "columns": {"id": "sequence", "x": "raw"}}
    sinks = {name: {"topics": [topic], "format": sink_format} for name in (stored, handled)}
    sinks[handled]["upsert"] = upsert
    options = {
        "database": database,
        "settings": {"outbox": {"topic": topic, "format": written}, "sinks": sinks},
    }
    relay.run("migrate", **options)
    with database.connect() as conn:
        for payload in payloads:
            public.emit(conn, "order", "A", "Paid", payload)
    relay.run("run", "--drain", **options)
    assert (
        database.column("SELECT raw FROM inbox_events WHERE consumer_name = %s ORDER BY id", [stored])
        == payloads
    )
    assert database.column("SELECT x FROM view ORDER BY id") == payloads


def test_emit_takes_bytes_only_for_bytea_and_its_other_calls_stay_unambiguous(relay, database):
    with database.connect() as conn, pytest.raises(TypeError, match="payload column is bytea"):
        public.emit(conn, "order", "A", "Paid", b"\0")
    database.execute("ALTER TABLE outbox ALTER payload TYPE bytea USING NULL")
    assert "for bytes" in relay.run("migrate", database=database).stdout
    assert "defined" not in relay.run("migrate", database=database).stdout
    for first in ("'order'", "'order'::text", "'order'::varchar"):
        for payload in ("""'{"a":"\\\\"}'""", "NULL", "'\\x00ff'::bytea"):
            database.execute(f"SELECT relay.emit({first}, 'A', 'Paid', {payload})")
    assert (
        database.column("SELECT payload FROM outbox ORDER BY id") == [b'{"a": "\\\\"}', None, b"\0\xff"] * 3
    )
    with database.connect() as conn:
        public.emit(conn, "order", "A", "Paid", memoryview(b"x"))
        assert (
            conn.execute(
                "SELECT FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()"
            ).rowcount
            == 1
        )


def test_base64_of_json_from_an_older_publisher_is_read_and_a_mere_word_is_not():
    assert read(b'"eyJhIjoxfQ=="', format="connect").payload == {"a": 1}
    assert read(b'"PAID"', format="connect").raw == b"PAID"


@pytest.mark.parametrize(
    ("sink", "value"),
    [
        ({}, b'{"id": "7"}'),
        ({"event_id": "payload.id"}, b'{"id": "7"}'),
        ({"format": "connect"}, typed(struct(), {"id": "7"})),
        ({"format": "debezium"}, b'{"op": "c", "after": {"id": "7"}}'),
    ],
)
def test_json_after_a_byte_order_mark_is_read(sink, value):
    event = read(b"\xef\xbb\xbf" + value, **sink)
    assert (event.problem, event.payload) == (None, {"id": "7"})
    assert read(b"\xef\xbb\xbf" + value, format="bytes").raw.startswith(b"\xef")


@pytest.mark.parametrize("form", ["connect", "debezium"])
def test_a_record_that_cannot_be_decoded_holds_the_aggregate_that_its_header_names(form):
    event = read(b"{", b"key", format=form, aggregate_id="header.id")
    assert (bool(event.problem), event.aggregate_id) == (True, "e")


def test_an_id_can_be_in_an_array():
    assert read(b'{"items": [{}, {"id": 1.10}]}', event_id="payload.items.1.id").id == "1.10"


@pytest.mark.parametrize(
    ("sink", "error"),
    [
        ({"event_id": "payload.items.*.id"}, "no wildcard"),
        ({"upsert": {"table": "t", "key": "id", "columns": {"id": "payload.items.*.sku"}}}, "no wildcard"),
        ({"upsert": {"table": "t", "key": "id", "columns": {"id": "payload.items[*].sku"}}}, "no wildcard"),
        ({"upsert": {"table": "t", "key": "id", "columns": {"id": {"form": "payload.a"}}}}, "or { value ="),
        ({"decode_types": True}, "needs records with a schema"),
        (
            {
                "event_types": "Paid",
                "upsert": {"table": "t", "key": "id", "columns": {"id": "topic"}, "delete_on": "Gone"},
            },
            "event_types skips",
        ),
    ],
)
def test_what_can_never_work_is_refused(sink, error):
    with pytest.raises(ValueError, match=error):
        Settings(sinks={"a": sink})


def test_an_id_from_bytes_is_refused_at_start_unless_they_are_json(relay, database, topics):
    for value, status in ((b"\x08\x01", 78), (b'{"id": "7"}', 0)):
        topics.produce(topic := topics.create(), [{"value": value}])
        sinks = {(name := unique_name()): {"topics": [topic], "format": "bytes", "event_id": "payload.id"}}
        sink = relay.run("sink", name, "--drain", database=database, settings={"sinks": sinks}, expect=status)
        assert ("Name a header in its place" in sink.stderr) == bool(status)
    assert database.column("SELECT event_id FROM inbox_events") == ["7"]
    assert "Name a header in its place" in read(b"\x08", format="bytes", event_id="payload.id").problem


def test_doctor_suggests_decode_types_until_it_is_set(relay, database, topic):
    for chosen in ({}, {"decode_types": False}):
        settings = {"sinks": {"a": {"topics": [topic], "format": "connect", **chosen}}}
        assert (
            "decode_types = true" in relay.run("doctor", database=database, settings=settings).stdout
        ) != bool(chosen)


@pytest.mark.parametrize("after_publish", ["mark", "leave"])
def test_a_key_path_reads_json_in_a_text_column(relay, empty_database, topics, topic, after_publish):
    empty_database.execute(
        "CREATE TABLE outbox (id bigserial PRIMARY KEY, payload text, published_at timestamptz)"
    )
    outbox = {
        "topic": topic,
        "key_path": "headers.PARTITION_ID",
        "columns": {"aggregate_id": "payload", "event_id": "id"},
    }
    options = {"database": empty_database, "settings": {"outbox": outbox | {"after_publish": after_publish}}}
    relay.run("doctor", **options, expect=None)
    relay.run("migrate", **options)
    keyed = '{"headers": {"PARTITION_ID": "A"}, "odd": "\\u0000"}'
    for payload in (keyed, "not JSON", "[" * 100_000, None):
        empty_database.execute("INSERT INTO outbox (payload) VALUES (%s)", [payload])
    relay.run("publish", "--drain", **options)
    assert {r.header("id"): r.key for r in topics.read(topic)} == {"1": b"A", "2": None, "3": None, "4": None}


def test_a_cloudevent_without_data_is_a_tombstone_only_with_a_null_value():
    binary = [("ce_id", b"1"), ("ce_source", b"/s")]
    structured = [("content-type", b"application/cloudevents+json")]
    cases = (
        (None, binary, None),
        (b"", binary, b"null"),
        (b'{"id": "1", "source": "/s"}', structured, b"null"),
    )
    for value, headers, raw in cases:
        assert RecordReader(SinkSettings()).read("topic", 0, 0, 0, None, value, headers).raw == raw
