"""`format = "debezium"` against the real connector: a copy of a table with every common type equals its source."""

import json

import pytest

from relay.config import SinkSettings
from relay.inbox.consumer.records import RecordReader
from relay.sandbox import Postgres
from tests.support.databases import Database
from tests.support.debezium import JSON_CONVERTER, Debezium
from tests.support.topics import unique_name
from tests.support.waiting import wait_until

# Each type, with a usual value and odd ones.
TYPES = {
    "smallint": ["1", "-32768"],
    "integer": ["2", "2147483647"],
    "bigint": ["3", "-9223372036854775808"],
    "real": ["0.1", "NaN", "-Infinity"],
    "double precision": ["0.1", "1e300", "Infinity"],
    "numeric(30, 4)": ["19.99", "-12345678901234567890123456.7891", "0"],
    "numeric": ["1.5", "-0.000000000000000000001", "100000"],
    "money": ["19.99", "-1234567.89"],
    "boolean": ["true", "false"],
    "text": ["é😀\\\"'", "", "null"],
    "varchar(10)": ["1234"],
    "char(4)": ["ab"],
    "bytea": ["\\x0001ff", "\\x"],
    "uuid": ["0e4ad2b2-6f0e-4d7a-9a39-1d5f3c7e8a10"],
    "json": ['{"b": 1.10,  "a": []}', '"text"', "null"],
    "jsonb": ['{"a": 12345678901234567890.10}', "null", "[1]"],
    "xml": ["<a>1</a>"],
    "mood": ["calm"],
    "date": ["2026-01-01", "0044-03-15 BC", "infinity", "-infinity"],
    "time(3)": ["00:02:00", "23:59:59.999"],
    "time": ["00:00:00.000001", "24:00:00"],
    "timetz": ["12:00:00.5+00"],
    "timestamp(3)": ["2026-01-01 00:00:00.048", "1969-12-31 23:59:59.999", "infinity"],
    "timestamp": ["2026-01-01 00:00:00.048491", "0001-01-01", "-infinity", "12026-01-01"],
    "timestamptz": ["2026-01-01 02:00:00.048491+02", "infinity", "1900-01-01 00:00+00"],
    "interval": ["01:02:03.5", "-00:00:00.000001", "9000:00:00"],
    "bit(1)": ["1", "0"],
    "bit(10)": ["0000000101", "1000000000"],
    "varbit": ["101"],
    "inet": ["192.0.2.1/24"],
    "cidr": ["192.0.2.0/24"],
    "macaddr": ["08:00:2b:01:02:03"],
    "int4range": ["[1,5)", "empty"],
    "daterange": ["[2026-01-01,2026-02-01)"],
    "point": ["(1.5,-2)"],
    "hstore": ['a=>"1\\"", b=>NULL', ""],
    "ltree": ["a.b"],
    "citext": ["Ab"],
    "text[]": ['{a,"b,\\"c",NULL}', "{}"],
    "integer[]": ["{1,NULL}"],
    "bigint[]": ["{1}"],
    "numeric(10, 2)[]": ["{19.99,NULL}"],
    "uuid[]": ["{0e4ad2b2-6f0e-4d7a-9a39-1d5f3c7e8a10}"],
    "date[]": ["{2026-01-01}"],
    "timestamp[]": ['{"2026-01-01 00:00:00.048491"}'],
    "jsonb[]": ['{"{\\"a\\": 1}"}'],
    "bytea[]": ['{"\\\\x00ff"}'],
}
COLUMNS = {kind: f"c{number}" for number, kind in enumerate(TYPES)}
# Values that are stored out of line, so that an update which leaves them alone sends a placeholder.
_MANY = "FROM generate_series(1, 700) n"
_NOISE = f"(SELECT string_agg(md5(n::text), '') {_MANY})"
TOASTED = {
    "text": _NOISE,
    "bytea": f"convert_to({_NOISE}, 'UTF8')",
    "jsonb": f"to_jsonb({_NOISE})",
    "json": f"to_json({_NOISE})",
    "hstore": f"hstore('a', {_NOISE})",
    "text[]": f"ARRAY[{_NOISE}]",
    "jsonb[]": f"ARRAY[to_jsonb({_NOISE})]",
    "bytea[]": f"ARRAY[convert_to({_NOISE}, 'UTF8')]",
    "integer[]": "ARRAY(SELECT hashint4(n) FROM generate_series(1, 3000) n)",
    "bigint[]": "ARRAY(SELECT hashint4extended(n, 1) FROM generate_series(1, 3000) n)",
    "uuid[]": f"ARRAY(SELECT md5(n::text)::uuid {_MANY})",
}
TABLE = f"""
CREATE TYPE mood AS ENUM ('calm');
CREATE TABLE things (
  shop text, day date, n integer, {", ".join(f"{name} {kind}" for kind, name in COLUMNS.items())},
  PRIMARY KEY (shop, day))
"""


def insert(database, shop, place):
    cells = [options[place] if place < len(options) else None for options in TYPES.values()]
    database.execute(
        f"INSERT INTO things VALUES (%s, '2026-01-01', 0, {', '.join(['%s'] * len(cells))})", [shop, *cells]
    )


def contents(database):
    cells = ", ".join(f"{name}::text" for name in COLUMNS.values())
    rows = database.execute(f"SELECT shop, day, n, {cells} FROM things")
    return {
        (row[0], kind): cell for row in rows for kind, cell in zip(["day", "n", *TYPES], row[1:], strict=True)
    }


@pytest.mark.timeout(600)
def test_a_copy_equals_its_source(relay, database, topics):
    prefix = unique_name("cdc").replace("-", "_")
    topic = topics.create(f"{prefix}.public.things")
    connector = {
        "name": prefix,
        "table.include.list": "public.things",
        "transforms": "",
        "snapshot.mode": "initial",
    }
    connector |= {"key.converter": JSON_CONVERTER, "value.converter": JSON_CONVERTER}
    with Postgres({"wal_level": "logical", "fsync": "off"}) as server:
        source = Database(server.superuser_url)
        for each in (source, database):
            each.execute(
                "CREATE EXTENSION hstore; CREATE EXTENSION ltree; CREATE EXTENSION citext", superuser=True
            )
            each.execute(TABLE)
        insert(source, "snapshot", 0)
        with Debezium(source.superuser_url, topics.brokers, connector):
            for place in range(5):
                insert(source, f"row-{place}", place)
            for shop in ("large", "deleted", "moved"):
                insert(source, shop, 0)
            large = ", ".join(f"{COLUMNS[kind]} = {value}" for kind, value in TOASTED.items())
            source.execute(f"UPDATE things SET {large} WHERE shop = 'large'")
            source.execute("UPDATE things SET n = 1 WHERE shop = 'large'")
            source.execute("DELETE FROM things WHERE shop = 'deleted'")
            source.execute("UPDATE things SET day = '2026-02-02' WHERE shop = 'moved'")
            insert(source, "last", 9)
            wait_until(lambda: topics.count(topic) == 17, 120)
        expected = contents(source)

    sources = {name: f"payload.{name}" for name in ("shop", "day", "n", *COLUMNS.values())}
    sink = {
        "topics": [topic],
        "format": "debezium",
        "upsert": {"table": "things", "key": ["shop", "day"], "columns": sources},
    }
    relay.run("sink", prefix, "--drain", database=database, settings={"sinks": {prefix: sink}}, expect=None)
    assert database.column("SELECT error FROM relay.sink_holds") == []
    copied = contents(database)
    assert {
        at: (copied.get(at), expected.get(at))
        for at in copied | expected
        if copied.get(at) != expected.get(at)
    } == {}
    assert copied.keys() == expected.keys()
    [update] = [r.value for r in topics.read(topic) if b'"n":1,' in (r.value or b"")]
    assert set(COLUMNS.values()) - read(update).payload.keys() == {COLUMNS[kind] for kind in TOASTED}


def read(value, key=None):
    value = json.dumps(value).encode() if isinstance(value, dict) else value
    return RecordReader(SinkSettings(format="debezium")).read("topic", 0, 0, 0, key, value, [])


def test_an_event_without_schemas_has_its_row_key_table_and_time():
    event = read({"op": "u", "after": {"id": 7}, "source": {"table": "orders", "ts_ms": 1500}}, b'{"id":7}')
    assert (event.payload, event.aggregate_id, event.aggregate_type, event.type) == (
        {"id": 7},
        "7",
        "orders",
        "update",
    )
    assert event.occurred_at.timestamp() == 1.5
    deleted = read({"op": "d", "before": {"id": 7}, "after": None})
    assert (deleted.raw, deleted.type, deleted.problem) == (None, "delete", None)


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        ({"id": 7}, 'set format = "connect"'),
        (b"[]", "not a Debezium change event"),
        (b"{", "not JSON"),
        ({"op": "t"}, "a truncate, which has no row"),
        ({"op": "c", "after": {"text": "__debezium_unavailable_value"}}, "lacks its large value of text"),
        (b"\0\0\0\0\1avro", "Set registry.url"),
    ],
)
def test_what_cannot_be_applied_is_parked_with_the_reason(value, problem):
    assert problem in read(value).problem
