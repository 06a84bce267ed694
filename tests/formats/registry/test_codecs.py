"""Each schema language in both directions, against a real registry and Confluent's own serializers."""

import importlib
import json
import subprocess
import sys
import uuid
from datetime import UTC, date, datetime, time
from decimal import Decimal
from pathlib import Path
from unittest import mock

import google.type.date_pb2
import pytest
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONDeserializer, JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer, ProtobufSerializer
from confluent_kafka.serialization import SerializationContext
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from relay.config import Settings, SinkSettings
from relay.errors.text import without_values
from relay.formats.framing import frame
from relay.inbox.consumer.records import RecordReader, aggregate_digest
from relay.outbox.batch import Row
from relay.outbox.delivery.encoder import Encoder
from relay.postgres.catalog import Column
from tests.inbox.harness import record
from tests.support.registry import DECIMAL, avro_record
from tests.support.topics import unique_name

pytestmark = pytest.mark.xdist_group("registry")
seeded = settings(derandomize=True, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck))


def logical(kind, name, **more):
    return {"type": kind, "logicalType": name, **more}


ITEM = avro_record("Item", sku="string", price=DECIMAL)
EVERYTHING = avro_record(
    id="long",
    total=DECIMAL,
    small={"type": "fixed", "name": "Small", "size": 4, "logicalType": "decimal", "precision": 6, "scale": 3},
    at=logical("long", "timestamp-micros"),
    local=logical("long", "local-timestamp-millis"),
    day=logical("int", "date"),
    clock=logical("int", "time-millis"),
    token=logical("string", "uuid"),
    blob="bytes",
    ratio="float",
    odd="double",
    mood={"type": "enum", "name": "Mood", "symbols": ["CALM"]},
    note=(["null", "string"], None),
    either=["null", "long", "Item"],
    items={"type": "array", "items": "Item"},
    counts={"type": "map", "values": ["null", logical("int", "date")]},
    unknown=logical("long", "fortnights"),
)
AS_AVRO = {
    "id": 2**62 + 1,
    "total": Decimal("-1234567890123456789012.30"),
    "small": Decimal("-0.001"),
    "at": datetime(2026, 1, 1, 0, 0, 0, 48491, UTC),
    "local": datetime(1969, 12, 31, 23, 59, 59, 999000),
    "day": date(2026, 1, 1),
    "clock": time(0, 2),
    "token": uuid.UUID(int=7),
    "blob": b"\0\1\xff",
    "ratio": 0.10000000149011612,
    "odd": float("-inf"),
    "mood": "CALM",
    "note": None,
    "either": {"sku": "é", "price": Decimal("1.00")},
    "items": [{"sku": "a", "price": Decimal("19.99")}],
    "counts": {"a": date(1, 1, 1), "b": None},
    "unknown": 3,
}
AS_JSON = (
    '{"id":4611686018427387905,"total":-1234567890123456789012.30,"small":-0.001,"at":"2026-01-01T00:00:00.048491Z",'
    '"local":"1969-12-31T23:59:59.999","day":"2026-01-01","clock":"00:02:00",'
    '"token":"00000000-0000-0000-0000-000000000007","blob":"AAH/","ratio":0.1,"odd":"-Infinity","mood":"CALM",'
    '"note":null,"either":{"sku":"é","price":1.00},"items":[{"sku":"a","price":19.99}],'
    '"counts":{"a":"0001-01-01","b":null},"unknown":3}'
)


def read(registry, value, key=None, **sink):
    reader = RecordReader(
        SinkSettings(**{"format": "registry"} | sink), Settings(**registry.settings).registry
    )
    return reader.fetch_and_read("topic", 0, 0, 0, key, value, [])


def write(registry, topic, payload, key="A", event_type="Paid", payload_type="jsonb", **outbox):
    """The row's record, or why it has none."""
    own = Settings(**registry.settings, outbox={"format": "registry"} | outbox)
    encoder = Encoder(
        own, "outbox", {"payload": Column("payload", payload_type), "event_type": Column("type", "text")}
    )
    payload = payload.encode() if isinstance(payload, str) else payload
    row = Row(
        1, b"", False, topic.encode(), key.encode(), b"e", event_type.encode(), b"order", b"now", 0, payload
    )
    while True:
        queues, refused = encoder.queue_up([row], {row.topic: 1})
        if not encoder.schemas_needed:
            return refused[0][1] if refused else queues[topic, 0][0]
        encoder.schemas_needed.popitem()[1].fetch()


def topic_for(registry, *schema, part="value", **options):
    registry.register(f"{(topic := unique_name())}-{part}", *schema, **options)
    return topic


def test_avro_is_read_as_json(registry):
    event = read(registry, registry.avro(EVERYTHING, AS_AVRO, {"Item": ITEM}))
    assert (event.problem, event.raw.decode()) == (None, AS_JSON)


def test_a_payload_is_not_parked_by_a_schema_fetched_just_before_its_version(registry):
    topic = topic_for(registry, avro_record(n="int"))
    assert registry.from_avro(write(registry, topic, '{"n": 1}').value) == {"n": 1}
    registry.register(f"{topic}-value", avro_record(n="int", note=("string", "")))
    with mock.patch("relay.formats.registry.schemas.time", monotonic=lambda: 0.0):  # as if no time had passed
        written = write(registry, topic, '{"n": 2, "note": "new"}')
    assert registry.from_avro(written.value) == {"n": 2, "note": "new"}


def test_json_is_written_as_avro(registry):
    topic = topic_for(registry, EVERYTHING, references={"Item": ITEM})
    assert registry.from_avro(write(registry, topic, AS_JSON).value) == AS_AVRO


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"id": "7"}, "payload.id does not fit"),
        ({"id": 2**63}, "fits an Avro long"),
        ({"id": 1.5}, "whole number"),
        ({"id": True}, "whole number"),
        (
            {"items": [{"sku": "a", "price": 1}, {"sku": "b", "price": 0.001}]},
            "payload.items.1.price does not",
        ),
        ({"small": 1000}, "up to 6 digits, 3 of them"),
        ({"total": "NaN"}, "payload.total"),
        ({"either": {"sku": 1, "price": 1}}, "payload.either.sku does not"),
        ({"either": "x"}, "one of: null, long, Item"),
        ({"items": [{"sku": "a"}]}, "payload.items.0.price does not fit"),
        ({"colour": "red"}, "payload.colour does not fit"),
        ({"at": "yesterday"}, "a time such as 2026-01-31T09:30:00Z"),
        ({"blob": "!"}, "Base64"),
        ({"ratio": 1e39}, "fits an Avro float"),
        ({"mood": "WILD"}, "one of: CALM"),
    ],
)
def test_a_payload_that_does_not_fit_is_parked_with_its_path(registry, change, error):
    topic = topic_for(registry, EVERYTHING, references={"Item": ITEM})
    stop = write(registry, topic, json.dumps(json.loads(AS_JSON) | {"total": 1} | change))
    assert stop.state == "parked"
    assert error in stop.error
    assert f"of subject {topic}-value" in stop.error


def test_what_emit_writes_fits_and_absent_fields_take_their_defaults(registry):
    schema = avro_record(
        total=DECIMAL,
        at=logical("long", "timestamp-millis"),
        nanos=logical("long", "timestamp-nanos"),
        note=(["null", "string"], None),
        seal=("bytes", "\u00ff"),
        next=(["null", "Order"], None),
    )
    payload = '{"total": "19.9", "at": "2026-01-01T02:00:00.123456+02:00", "nanos": "1970-01-01 00:00:01.000000009"}'
    assert read(registry, write(registry, topic_for(registry, schema), payload).value).raw == (
        b'{"total":19.90,"at":"2026-01-01T00:00:00.123Z","nanos":"1970-01-01T00:00:01.000000009Z",'
        b'"note":null,"seal":"/w==","next":null}'
    )


def test_the_bytes_are_those_of_confluents_serializer(registry):
    inner = avro_record("Inner", seal="bytes", on=("boolean", True))
    schema = avro_record(
        n="long",
        text=["string", "null"],
        x="double",
        rows={"type": "map", "values": {"type": "array", "items": "int"}},
        inner=(inner, {"seal": "abcd"}),
        ratios=({"type": "array", "items": ["float", "null"]}, [0.5]),
    )
    topic = topic_for(registry, schema)
    serialize = AvroSerializer(registry.client, registry.schema(schema))
    defaults = {"inner": {"seal": b"abcd", "on": True}, "ratios": [0.5]}
    fields = {
        "n": st.integers(-(2**63), 2**63 - 1),
        "text": st.none() | st.text() | st.just("é" * 5000),
        "x": st.floats(allow_nan=False, allow_infinity=False),
        "rows": st.dictionaries(st.text(), st.lists(st.integers(-(2**31), 2**31 - 1)), max_size=3),
    }

    @seeded
    @given(st.fixed_dictionaries(fields))
    def check(value):
        theirs = serialize(value | defaults, SerializationContext(topic, "value"))
        assert write(registry, topic, json.dumps(value)).value == theirs

    check()


def test_each_version_is_read_with_its_own_schema(registry):
    values = [
        registry.avro(avro_record(id="int"), {"id": 1}),
        registry.avro(avro_record(id="long", note=("string", "")), {"id": 2, "note": "new"}),
    ]
    assert [read(registry, value).payload for value in values] == [{"id": 1}, {"id": 2, "note": "new"}]


def test_debeziums_types_and_envelope_are_read_from_avro(registry):
    def named(kind, name):
        return {"type": kind, "connect.name": f"io.debezium.{name}"}

    amount = avro_record("Amount", scale="int", value="bytes") | named("record", "data.VariableScaleDecimal")
    row = avro_record(
        "Value", at=named("long", "time.MicroTimestamp"), doc=named("string", "data.Json"), n=amount
    )
    envelope = avro_record("Envelope", before=["null", row], after=["null", "Value"], op="string")
    after = {"at": 1767225600048491, "doc": '{"a": 1.10}', "n": {"scale": 2, "value": b"\x07\xcf"}}
    value = registry.avro(envelope, {"before": None, "after": after, "op": "c"})
    event = read(registry, value, registry.avro(avro_record("Key", id="int"), {"id": 7}), format="debezium")
    assert (event.aggregate_id, event.type) == ("7", "create")
    assert event.raw == b'{"at":"2026-01-01T00:00:00.048491Z","doc":{"a": 1.10},"n":19.99}'


@pytest.mark.parametrize(
    ("schema", "key", "as_avro", "aggregate_id"),
    [
        ("string", "A", "A", "A"),
        ("string", "7", "7", "7"),
        ("long", "7", 7, "7"),
        (avro_record("Key", id="long"), "7", {"id": 7}, "7"),
        (
            avro_record("Key", shop="string", id="int"),
            '{"id": 7, "shop": "a"}',
            {"shop": "a", "id": 7},
            '{"shop":"a","id":7}',
        ),
    ],
)
def test_keys_in_both_directions(registry, schema, key, as_avro, aggregate_id):
    topic = topic_for(registry, schema, part="key")
    written = write(registry, topic, "{}", key, format="plain", key_format="registry").key
    assert written == registry.avro(schema, as_avro)
    assert read(registry, None, written).aggregate_id == aggregate_id


def test_a_key_keeps_its_bytes_when_its_subject_gets_a_new_version(registry):
    topic = topic_for(registry, first := avro_record("Key", id="string"), part="key")
    registry.register(f"{topic}-key", first | {"doc": "a new version"})
    assert write(registry, topic, "{}", format="plain", key_format="registry").key == registry.avro(
        first, {"id": "A"}
    )


def test_a_key_whose_schema_is_missing_is_parked_in_its_aggregates_hold(registry):
    key = registry.avro("string", "ORD-1")
    known, unknown = read(registry, None, key), read(registry, None, frame(2**30) + key[5:])
    assert "the key cannot be read: the schema registry has no schema 1073741824" in unknown.problem
    assert aggregate_digest(known) == aggregate_digest(unknown)
    assert "decode_keys = false" in unknown.problem
    plain = read(registry, None, frame(2**30) + key[5:], decode_keys=False)
    assert (plain.problem, aggregate_digest(plain)) == (None, aggregate_digest(known))


def test_a_tombstone_is_in_the_hold_of_an_aggregate_that_comes_from_the_payload(registry):
    value = key = registry.avro(avro_record(id="string"), {"id": "A"})
    events = [
        read(registry, each, key, aggregate_id="payload.id") for each in (value, None, value + b"wrong")
    ]
    assert len(set(map(aggregate_digest, events))) == 1


def test_bytes_that_are_wrong_for_their_schema_never_raise(registry):
    starts = [
        registry.avro(EVERYTHING, AS_AVRO, {"Item": ITEM}),
        frame(registry.register(unique_name(), ORDER_PROTO, "PROTOBUF", {"common.proto": COMMON_PROTO})),
        frame(registry.register(unique_name(), {"$schema": DRAFT, "type": "object"}, "JSON")),
    ]

    @seeded
    @given(st.sampled_from(starts), st.integers(5, 120), st.binary(max_size=12))
    def check(start, length, end):
        event = read(registry, start[:length] + end)
        assert event.problem or isinstance(event.payload, dict)
        assert "\0" not in (event.problem or "")

    check()
    assert "1 byte(s) follow its end" in read(registry, starts[0] + b"\0").problem
    assert 'set format = "json"' in read(registry, b"{}").problem


def test_a_record_that_is_nested_without_end_is_parked(registry):
    start = frame(registry.register(unique_name(), avro_record(next=["null", "Order"])))
    assert read(registry, start + b"\2\0").payload == {"next": {"next": None}}
    assert "RecursionError" in read(registry, start + b"\2" * 400_000 + b"\0").problem


def test_a_bytea_payload_goes_through_a_bytes_schema_as_it_is(registry):
    value = write(registry, topic_for(registry, "bytes"), b"\0\1\xff", payload_type="bytea").value
    assert (
        registry.from_avro(value) == read(registry, value).raw == read(registry, value).payload == b"\0\1\xff"
    )


def test_a_subject_is_a_template_and_a_missing_one_waits(registry):
    topic, outbox = unique_name(), {"subject": "{topic}-{type}"}
    registry.register(f"{topic}-Paid", avro_record(id="int"))
    assert registry.from_avro(write(registry, topic, '{"id": 1}', **outbox).value) == {"id": 1}
    stop = write(registry, topic, '{"id": 1}', event_type="Shipped", **outbox)
    assert (stop.state, f"has no subject {topic}-Shipped" in stop.error) == ("waiting", True)
    assert write(registry, topic, None, event_type="Shipped", **outbox).value is None


COMMON_PROTO = 'syntax = "proto3"; package shop; message Item { string sku = 1; int64 cents = 2; }'
ORDER_PROTO = """
syntax = "proto3";
package shop;
import "common.proto";
import "google/protobuf/timestamp.proto";
import "google/protobuf/wrappers.proto";
import "google/type/date.proto";
message Order {
  enum Status { NEW = 0; PAID = 1; }
  message Refund { string reason = 1; }
  int64 order_id = 1;
  repeated Item items = 2;
  google.protobuf.Timestamp at = 3;
  bytes seal = 4;
  Status status = 5;
  map<int32, Item> by_line = 6;
  optional string note = 7;
  google.protobuf.Int64Value weight = 8;
  float ratio = 9;
  google.type.Date day = 10;
}
message Cancelled { string why = 1; }
"""
ORDER_JSON = (
    '{"order_id":4611686018427387905,"items":[{"sku":"a","cents":0}],"at":"2026-01-01T00:00:00.048491Z",'
    '"seal":"AAH/","status":"NEW","by_line":{"3":{"sku":"b","cents":5}},"weight":9,"ratio":0.1,"day":"2026-01-02"}'
)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """The module that protoc makes of ORDER_PROTO."""
    folder = tmp_path_factory.mktemp("proto")
    (folder / "common.proto").write_text(COMMON_PROTO)
    (folder / "order.proto").write_text(ORDER_PROTO)
    includes = ["-I.", f"-I{Path(google.type.date_pb2.__file__).parents[2]}"]
    command = [
        sys.executable,
        "-m",
        "grpc_tools.protoc",
        *includes,
        "--python_out=.",
        "common.proto",
        "order.proto",
    ]
    subprocess.run(command, cwd=folder, check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        return importlib.import_module("order_pb2")


@pytest.mark.parametrize("registered_as", ["descriptor", "text"])
def test_protobuf_in_both_directions(registry, shop, registered_as):
    order = shop.Order(
        order_id=2**62 + 1, items=[{"sku": "a"}], seal=b"\0\1\xff", weight={"value": 9}, ratio=0.1
    )
    order.MergeFrom(
        shop.Order(at={"seconds": 1767225600, "nanos": 48491000}, day={"year": 2026, "month": 1, "day": 2})
    )
    order.by_line[3].sku, order.by_line[3].cents = "b", 5
    cases = [
        (order, "Paid", ORDER_JSON),
        (shop.Order.Refund(reason="late"), "Refund", '{"reason":"late"}'),
        (shop.Cancelled(why="no"), "shop.Cancelled", '{"why":"no"}'),
    ]
    for message, event_type, as_json in cases:
        context = SerializationContext(topic := unique_name(), "value")
        theirs = ProtobufSerializer(type(message), registry.client)(message, context)
        if registered_as == "text":
            theirs = (
                frame(
                    registry.register(
                        f"{topic}-value", ORDER_PROTO, "PROTOBUF", {"common.proto": COMMON_PROTO}
                    )
                )
                + theirs[5:]
            )
        assert read(registry, theirs).raw.decode() == as_json
        ours = write(registry, topic, as_json, event_type=event_type).value
        assert ours == theirs
        assert ProtobufDeserializer(type(message))(ours, context) == message


def test_protobuf_decimals_keep_their_digits_and_a_misfit_names_its_field(registry):
    text = """syntax = "proto3"; import "confluent/type/decimal.proto";
              message Bill { map<string, int32> counts = 1;
                             message Line { confluent.type.Decimal price = 1; int32 n = 2; }
                             repeated Line lines = 2; }"""
    topic = topic_for(registry, text, "PROTOBUF")
    payload = b'{"counts":{},"lines":[{"price":-12345678901234567890.10,"n":1}]}'
    assert read(registry, write(registry, topic, payload).value).raw == payload
    assert write(registry, topic, "{}", event_type="Line").value[5:] == b"\4\0\0"  # the map is not counted
    for line, path in (
        ({"n": "secret"}, "n"),
        ({"n": 1.5}, "n"),
        ({"price": "secret"}, "price"),
        ({"x": 1}, "x"),
    ):
        stop = write(registry, topic, json.dumps({"lines": [line]}))
        assert stop.error.startswith(f"payload.lines.{path} does not fit")
        assert "secret" not in without_values(stop.error)


DRAFT = "http://json-schema.org/draft-07/schema#"
PRICE = {"$schema": DRAFT, "type": "number", "multipleOf": 0.01}
BILL = {"$schema": DRAFT, "title": "Bill", "type": "object", "required": ["prices"]}
BILL["properties"] = {"prices": {"type": "array", "items": {"$ref": "price.json"}}, "n": {"type": "integer"}}


def test_protobuf_times_reach_their_limits_and_odd_payloads_are_parked(registry):
    text = """syntax = "proto3"; import "google/protobuf/timestamp.proto"; import "google/protobuf/any.proto";
              message Odd { repeated google.protobuf.Timestamp at = 1; optional bytes seal = 2;
                            google.protobuf.Any any = 3; }"""
    topic, payload = (
        topic_for(registry, text, "PROTOBUF"),
        b'{"at":["0001-01-01T00:00:00Z","9999-12-31T23:59:59Z"]}',
    )
    assert read(registry, write(registry, topic, payload).value).raw == payload
    assert write(registry, topic, '{"seal": "hello world!"}').error.startswith("payload.seal does not fit")
    assert write(registry, topic, '{"any": {"@type": 5}}').state == "parked"


def test_json_schema_in_both_directions(registry):
    schema = registry.schema(BILL, "JSON", {"price.json": PRICE})
    context = SerializationContext(topic := unique_name(), "value")
    assert read(registry, JSONSerializer(schema, registry.client)({"prices": [2]}, context)).payload == {
        "prices": [2]
    }
    exact = write(registry, topic, '{"prices":[19.99,12345678901234567890.10],"n":1.0}').value
    assert read(registry, exact).raw == b'{"prices":[19.99,12345678901234567890.10],"n":1.0}'
    ours = write(registry, topic, '{"prices": [2]}').value
    assert JSONDeserializer(None, schema_registry_client=registry.client)(ours, context) == {"prices": [2]}
    for error in (
        write(registry, topic, '{"prices": [1, 0.001]}').error,
        read(registry, ours[:5] + b'{"prices": [1, 0.001]}').problem,
    ):
        assert error.startswith("payload.prices.1 does not fit")
        assert "multipleOf = 0.01" in error


def test_a_json_schema_fetches_nothing_from_its_refs(registry):
    schema = {"$schema": DRAFT, "properties": {"a": {"$ref": f"{registry.url}/subjects"}}}
    assert (
        "not among its references" in write(registry, topic_for(registry, schema, "JSON"), '{"a": 1}').error
    )


def test_an_upsert_gives_each_column_the_form_that_it_needs(registry, db, new_sink):
    db.execute(
        "CREATE TABLE view (id bigint PRIMARY KEY, blob bytea, at timestamptz,"
        " micros bigint, total numeric, shown text)"
    )
    columns = {name: f"payload.{name}" for name in ("id", "blob", "at", "total")}
    upsert = {
        "table": "view",
        "key": ["id"],
        "columns": columns | {"micros": "payload.at", "shown": "payload.at"},
    }
    sink = new_sink(format="registry", registry=registry.url, upsert=upsert)
    sink.take(record("e1", raw=registry.avro(EVERYTHING, AS_AVRO, {"Item": ITEM})))
    assert sink.rows("TABLE view") == [
        (
            2**62 + 1,
            b"\0\1\xff",
            AS_AVRO["at"],
            1767225600048491,
            AS_AVRO["total"],
            "2026-01-01T00:00:00.048491Z",
        )
    ]
    sink.take(record("e2", registry.avro(avro_record("Key", order="long"), {"order": 2**62 + 1}), None))
    assert (sink.rows("TABLE view"), sink.entries()) == ([], [])
