"""Reading any record, and writing Connect's formats, as properties."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from relay.config import OutboxSettings, SinkSettings, limits
from relay.errors import ConfigError
from relay.formats import load_format
from relay.formats.jsontext import members
from relay.formats.text import as_text
from relay.inbox.consumer.records import RecordReader
from relay.outbox.delivery.encoder import key_converter
from relay.postgres.catalog import Column

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=200, suppress_health_check=list(HealthCheck)
)

NAMES = [
    "id",
    "source",
    "schema",
    "payload",
    "data",
    "data_base64",
    "datacontenttype",
    "type",
    "a\0",
    "\ud800",
]
texts = st.text(st.characters() | st.sampled_from('\0\\x"\ud800'), max_size=8)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(NAMES), inner, max_size=4),
    max_leaves=6,
)
cloudevents = st.fixed_dictionaries(
    {"id": texts, "source": texts}, optional=dict.fromkeys(NAMES[2:], json_values)
)
awkward = [b"", b"\\x00", b"[" * 5000, b"9" * 5000, "é".encode() * 513, b"application/cloudevents+json"]
parts = (
    st.none()
    | st.binary(max_size=8)
    | st.sampled_from(awkward)
    | (json_values | cloudevents).map(lambda value: json.dumps(value).encode())
)
header_names = [
    "id",
    "eventType",
    "aggregateType",
    "sequence",
    "occurredAt",
    "ce_id",
    "ce_source",
    "ce_time",
    "é",
]
structured = ("content-type", b"application/cloudevents+json")
headers = st.none() | st.lists(
    st.tuples(st.sampled_from(header_names), parts) | st.just(structured), max_size=5
)
sinks = st.builds(
    SinkSettings,
    format=st.sampled_from(["json", "bytes", "connect", "debezium"]),
    event_id=st.sampled_from([None, None, "header.é", "payload.id"]),
    aggregate_id=st.sampled_from([None, None, "header.id", "payload.data.id"]),
)


def read(key, value, headers=(), **sink):
    return RecordReader(SinkSettings(**sink)).read("topic", 1, 2, 3, key, value, headers)


@seeded
@given(sinks, parts, parts, headers)
def test_any_record_becomes_an_event_that_postgres_can_hold(sink, key, value, headers):
    event, again = (RecordReader(sink).read("topic", 1, 2, 3, key, value, headers) for _ in range(2))

    assert 0 < len(event.id.encode()) <= limits.ID_BYTES
    assert (event.id, event.sequence, event.occurred_at) == (again.id, again.sequence, again.occurred_at)
    assert (event.key, event.value, list(event.raw_headers)) == (key, value, headers or [])
    names = event.id, event.type, event.aggregate_type, event.aggregate_id, event.problem
    assert b"\0" not in "".join(filter(None, [*names, *event.headers, *event.headers.values()])).encode()


@seeded
@given(st.binary(max_size=6) | texts.map(lambda text: text.encode(errors="surrogatepass")))
def test_different_ids_stay_different(id):
    escaped = "\\x" + id.hex()
    assert as_text(id) != as_text(escaped.encode())
    assert as_text(id) == escaped or as_text(id).encode() == id
    for raw in filter(None, (id, escaped.encode())):
        event = read(raw, b"{}", [("id", raw)])
        assert event.id == event.aggregate_id == as_text(raw)


@seeded
@given(
    st.dictionaries(texts, st.integers() | texts | st.lists(texts, max_size=2)), st.sampled_from([None, 2])
)
def test_members_agree_with_a_json_parser(value, indent):
    text = json.dumps(value, indent=indent)
    assert {name: json.loads(member) for name, member in members(text).items()} == json.loads(text)


@seeded
@given(st.text(), st.text(), st.sampled_from(["connect", "connect-schema"]))
def test_a_sink_reads_back_the_connect_formats(key, value, form):
    writer = load_format(form)
    writer.prepare(OutboxSettings(), "outbox", {"payload": Column("payload", "jsonb")})
    event = read(writer.key_encoder(None)(key.encode()), writer.encode(value.encode()), format="connect")
    assert (event.aggregate_id, event.raw, event.problem) == (as_text(key), value.encode(), None)


@pytest.mark.parametrize("key", ["A-1", "nullable", " 12", '"unclosed', "{x"])
def test_the_connect_format_takes_keys_of_the_string_converter(key):
    assert read(key.encode(), b'"{}"', format="connect").aggregate_id == key


def test_the_connect_format_refuses_a_column_that_it_cannot_match():
    with pytest.raises(ConfigError, match="'total', which is of type numeric"):
        load_format("connect").key_encoder(Column("total", "numeric"))


def test_a_key_with_a_schema_is_refused_on_a_column_with_a_default():
    columns = {"aggregate_id": Column("key", "text", has_default=True)}
    assert key_converter(OutboxSettings(key_format="connect"), columns)(b"A") == b'"A"'
    with pytest.raises(ConfigError, match="change partition"):
        key_converter(OutboxSettings(key_format="connect-schema"), columns)


def test_settings_name_the_id_and_the_aggregate():
    sources = {"event_id": "payload.meta.id", "aggregate_id": "header.order"}
    headers = [("id", b"other"), ("order", b"A-1")]
    event = read(b"key", b'{"meta": {"id": 12345678901234567890.10}}', headers, **sources)
    assert (event.id, event.aggregate_id, event.problem) == ("12345678901234567890.10", "A-1", None)
    assert "no payload.meta.id" in read(b"key", b"{}", headers, **sources).problem


def test_a_value_past_the_limit_is_a_problem_and_is_kept_whole():
    value = b"1" * limits.EVENT_BYTES
    assert read(b"key", value, [("id", b"1")]).problem is None
    event = read(b"key", value + b"1", [("id", b"1")])
    assert "33,554,433 bytes, and the limit is 33,554,432" in event.problem
    assert (event.id, len(event.value)) == ("1", limits.EVENT_BYTES + 1)
