import json
import re
import tomllib
from datetime import UTC, datetime

import psycopg
import pytest

from relay.errors import ConfigError
from tests.support.adoption import file_of, findings, migrate, publish
from tests.support.runner import ROOT
from tests.support.shapes import PRISMA, PROCESSED, RECORDS, SHAPES, write
from tests.support.topics import unique_name


def numbers_by_key(records):
    found = {}
    for record in records:
        found.setdefault(record.key, []).append(json.loads(record.value)["n"])
    return found


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_doctors_proposal_pasted_publishes_the_table_in_order(relay, empty_database, topics, brokers, shape):
    database, name = empty_database, unique_name()
    topic = topics.create(f"outbox.event.{name}")
    database.execute(shape.create)
    write(database, shape, name, 0, 49)
    file = file_of(database, shape.table)

    toml = ""
    for finding in findings(database, brokers):
        if finding.fix.kind == "sql":
            database.execute(finding.fix.text)
        elif finding.fix.kind == "toml":
            toml = finding.fix.text
    migrate(database, toml)
    write(database, shape, name, 50, 99)
    emitted = database.value(
        """SELECT relay.emit(%s, 'k0', 'Changed', '{"n": 100}', topic => %s)""",
        [name, topic if "topic text" in shape.create else None],
    )
    # Two shapes have no other event id than their serial, which doctor warns of.
    left = [finding.problem.partition(".")[0] for finding in findings(database, brokers, toml)]
    assert left == ["The event ids in 'id' come from a sequence"] * (shape in (PROCESSED, RECORDS))
    publish(relay, database, f"{toml}\n[retry]\nattempts = 1".replace("[outbox]", "[outbox]\nbatch_size = 7"))

    records = topics.read(topic)
    assert numbers_by_key(records) == {b"k%d" % k: list(range(k, 101, 5)) for k in range(5)}
    assert len({record.header("id") for record in records}) == 101
    assert [json.loads(record.value) for record in records if record.header("id") == emitted] == [{"n": 100}]
    assert database.value(shape.pending) == 0
    assert file_of(database, shape.table) == file


def test_the_guide_shows_the_real_proposal(empty_database, brokers):
    empty_database.execute(PRISMA.create)
    [shown] = re.findall(
        r"```toml\n(.*?)\n```", (ROOT / "docs/adopting-a-table.md").read_text("utf-8"), re.DOTALL
    )
    assert [f.fix.text for f in findings(empty_database, brokers) if f.fix.kind == "toml"] == [shown]


def test_the_sql_in_the_refusal_adds_an_order_without_a_rewrite(empty_database, new_role):
    database = empty_database
    role, url = new_role(database)
    database.execute(f"{PRISMA.create}; GRANT INSERT ON {PRISMA.table} TO {role}")
    write(database, PRISMA, "order", 0, 4)
    # The youngest row lies first, and one is history.
    database.execute(f"""UPDATE {PRISMA.table} SET "createdAt" = now() - (payload->>'n')::int * interval '1 h',
                         status = CASE WHEN payload->>'n' = '4' THEN 'SENT' ELSE status END""")
    file = file_of(database, PRISMA.table)
    toml = """[outbox]
        table = '"OutboxEvent"'
        topic = "orders"
        pending.status = "PENDING"
        published.status = "SENT"
        [outbox.columns]
        event_id = "id"
        aggregate_id = "aggregateId"
        created_at = "createdAt"
    """
    with pytest.raises(ConfigError, match="needs an integer column") as refusal:
        migrate(database, toml)

    database.execute(str(refusal.value).partition("\n\n")[2])
    with psycopg.connect(url) as application:
        write(application, PRISMA, "order", 5, 5)

    assert "adopted table public.OutboxEvent" in migrate(database, toml + 'id = "relay_seq"')
    assert file_of(database, PRISMA.table) == file
    ordered = f"SELECT payload['n'] FROM {PRISMA.table} WHERE relay_seq IS NOT NULL ORDER BY relay_seq"
    assert database.column(ordered) == [3, 2, 1, 0, 5]


def test_awkward_names_partitions_and_two_outboxes_in_one_database(relay, empty_database, topics):
    database, first, second = empty_database, topics.create(), topics.create()
    table = '"Sh op"."Or%der{s}\'"""'
    database.execute(f"""
        CREATE SCHEMA "Sh op";
        CREATE TABLE {table} ("order" bigserial, "user" text, "select" jsonb, "%s" boolean, "{{group}}" int)
          PARTITION BY LIST ("{{group}}");
        CREATE TABLE "Sh op".even PARTITION OF {table} FOR VALUES IN (0);
        CREATE TABLE odd PARTITION OF {table} FOR VALUES IN (1)""")
    toml = f"""
        database.schema = "Relay's %"
        [outbox]
        table = {json.dumps(table)}
        topic = "{first}"
        batch_size = 3
        columns = {{id = "order", event_id = "order", aggregate_id = "user", payload = "select", published_at = "%s"}}
    """
    other = f"""database.schema = "Relay's %"\noutbox.topic = "{second}" """
    migrate(database, other)
    migrate(database, toml)
    assert migrate(database, toml) == migrate(database, other) == []
    database.execute(f"""
        CREATE TABLE later PARTITION OF {table} FOR VALUES IN (2);
        INSERT INTO {table} ("user", "select", "{{group}}")
          SELECT 'k' || n % 2, jsonb_build_object('n', n), n % 3 FROM generate_series(0, 29) n;
        SELECT "Relay's %".emit('order', 'k0', 'Made', '{{"n": -1}}')""")

    publish(relay, database, toml)
    assert database.value("SELECT count(*) FROM outbox WHERE published_at IS NULL") == 1
    publish(relay, database, other)

    assert numbers_by_key(topics.read(first)) == {b"k0": list(range(0, 30, 2)), b"k1": list(range(1, 30, 2))}
    assert numbers_by_key(topics.read(second)) == {b"k0": [-1]}
    assert database.value(f'SELECT bool_and("%s") FROM {table}')


def test_a_topic_map_a_json_key_header_columns_and_deletion(relay, empty_database, topics):
    database, mapped, own = empty_database, topics.create(), topics.create()
    database.execute("""CREATE TABLE outbox (id bigserial, event_id uuid DEFAULT gen_random_uuid(), kind text,
                          route text, doc json, meta text, tenant int, at bigint)""")
    toml = f"""[outbox]
        after_publish = "delete"
        topic = "{{kind}}"
        topic_map = {{"Order Placed" = "{mapped}"}}
        key_path = "order.id"
        header_columns = {{tenant-id = "tenant"}}
        columns = {{topic = "route", aggregate_id = "doc", payload = "doc", headers = "meta", created_at = "at"}}"""
    migrate(database, toml)
    document = r'{"order":  {"id": 17}, "odd": ["\u0000", "\\ud800\udc00", "\ud800", "\\u0000"]}'
    database.execute(
        "INSERT INTO outbox (kind, route, doc, meta, tenant, at) VALUES "
        """('Order Placed', NULL, %s, '{"a": "b"}', 7, 1700000000123), ('Order Placed', %s, '{}', NULL, NULL, NULL)""",
        [document, own],
    )

    publish(relay, database, toml)

    [keyed], [keyless] = topics.read(mapped), topics.read(own)
    assert (keyed.key, keyed.value) == (b"17", document.encode())
    assert [keyed.header(name) for name in ("a", "tenant-id", "occurredAt")] == [
        "b",
        "7",
        "2023-11-14T22:13:20.123000Z",
    ]
    assert (keyless.key, [name for name, _ in keyless.headers]) == (None, ["id", "sequence"])
    assert database.value("SELECT count(*) FROM outbox") == 0


NOON = datetime(2024, 7, 1, 12, tzinfo=UTC)
UUID = "0b0e7c0e-7d2c-4a53-9f0e-3d1f6f6f0a11"
# The marker's columns, their settings, a pending row's values, and what holds once it is published.
MARKERS = [
    ("m timestamp", 'columns.published_at = "m"', "NULL", "now() - timezone('Asia/Tokyo', m) BETWEEN '0' AND '1h'"),
    ("m bigint", 'columns.published_at = "m"', "0", "abs(m / 1000 - date_part('epoch', now())) < 600"),
    ("m boolean", 'columns.published_at = "m"', "NULL", "m"),
    ("m smallint", 'columns.published_at = "m"', "0", "m = 1"),
    ("m char(1)", 'pending.m = "N"\npublished.m = "Y"', "'N'", "m = 'Y'"),
    ("m mood", 'pending.m = ["calm", "null"]\npublished.m = "glad"', "NULL", "m = 'glad'"),
    (
        "m varchar(9), n boolean, o timestamptz",
        'pending = {m = ["NEW", "RETRY"], n = false}\npublished = {m = "DONE", n = true, o = "now"}',
        "'RETRY', false",
        "m = 'DONE' AND n AND o IS NOT NULL",
    ),
]  # fmt: skip
# A type, a value, and the bytes that it becomes.
KEYS = [
    ("uuid", f"'{UUID}'", UUID.encode()),
    ("bigint", "-42", b"-42"),
    ("numeric(6, 2)", "1.5", b"1.50"),
    ("char(5)", "'é'", "é".encode()),
    ("bytea", r"'\x00ff'", b"\x00\xff"),
    ("mood", "'glad'", b"glad"),
    ("date", "'2024-07-01'", b"2024-07-01"),
]
PAYLOADS = [
    ("jsonb", """'{"b":1.0,"a":2}'""", b'{"a": 2, "b": 1.0}'),
    ("json", """'{"b":1.0,"a":2}'""", b'{"b":1.0,"a":2}'),
    ("text", "'<é/>'", "<é/>".encode()),
    ("bytea", r"'\x0080'", b"\x00\x80"),
    ("varchar(9000)", "repeat('x', 9000)", b"x" * 9000),
    ("document", "'[1]'", b"[1]"),
    ("bytea", "NULL", None),
]
TIMES = [
    ("timestamptz", "'2024-07-01 14:00+02'"),
    ("timestamp", "'2024-07-01 21:00'"),
    ("bigint", "1719835200000"),
]


@pytest.mark.parametrize(
    "number", range(len(MARKERS)), ids=lambda n: f"{MARKERS[n][0]}/{KEYS[n][0]}/{PAYLOADS[n][0]}"
)
def test_kinds_of_marker_key_payload_and_time(relay, empty_database, topics, topic, number):
    database = empty_database
    (marker, marking, pending, published), key, payload = MARKERS[number], KEYS[number], PAYLOADS[number]
    time = TIMES[number % len(TIMES)]
    database.execute(f"""
        CREATE TYPE mood AS ENUM ('calm', 'glad');
        CREATE DOMAIN document AS jsonb;
        CREATE TABLE outbox (id serial, event_id text, aggregate_id {key[0]}, payload {payload[0]},
                             created_at {time[0]}, {marker});
        INSERT INTO outbox VALUES (DEFAULT, 'e1', {key[1]}, {payload[1]}, {time[1]}, {pending})""")
    toml = f'[outbox]\ntopic = "{topic}"\ntime_zone = "Asia/Tokyo"\n{marking}'
    migrate(database, toml)

    publish(relay, database, toml)

    [record] = topics.read(topic)
    assert (record.key, record.value) == (key[2], payload[2])
    assert datetime.fromisoformat(record.header("occurredAt")) == NOON
    assert database.value(f"SELECT {published} FROM outbox")


def test_a_table_without_a_key_or_a_time_is_spread_over_the_partitions(
    relay, empty_database, topics, brokers
):
    database, topic = empty_database, topics.create()
    database.execute("""CREATE TABLE outbox (id bigserial, data jsonb, sent boolean);
                        INSERT INTO outbox (data) SELECT to_jsonb(n) FROM generate_series(1, 9) n""")
    [proposal] = [f for f in findings(database, brokers, f'outbox.topic = "{topic}"') if f.check == "table"]
    assert "events without one have no order" in proposal.problem
    assert tomllib.loads(proposal.fix.text)["outbox"]["columns"]["aggregate_id"] == ""
    migrate(database, proposal.fix.text)

    publish(relay, database, proposal.fix.text)

    records = topics.read(topic)
    assert sorted(int(record.value) for record in records) == list(range(1, 10))
    assert {(record.key, record.partition) for record in records} == {(None, 0), (None, 1), (None, 2)}
