"""The relay beside the real Debezium outbox router. One Connect worker serves every test."""

import json
import re
import textwrap
import tomllib
import uuid
from types import SimpleNamespace

import psycopg
import pytest

from relay.sandbox import Postgres
from tests.support.checker import check_inbox, check_topic
from tests.support.databases import Database
from tests.support.debezium import DEBEZIUM_TABLE, JSON_CONVERTER, RELAY_TABLE, Debezium, routed_to
from tests.support.runner import ROOT
from tests.support.topics import Topics, unique_name
from tests.support.waiting import wait_until
from tests.support.writers import COMMON_OUTBOX, Writers

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("debezium"), pytest.mark.timeout(600)]

GUIDE = (ROOT / "docs" / "leaving-debezium.md").read_text()
ADD_COLUMNS, DROP_SLOT, CREATE_SLOT, HIGHEST, UNSENT = re.findall(r"```sql\n(.*?)```", GUIDE, re.DOTALL)
MAPPING = tomllib.loads(textwrap.dedent(re.search(r"```toml\n(.*?)```", GUIDE, re.DOTALL)[1]))["outbox"]

AWKWARD = "".join(map(chr, range(1, 0xA1))) + "é\u2028\ud7ff\ue000\uffff😀\U0010ffff\\u0041\\\\%s"
EVENTS = [
    (AWKWARD, json.dumps({"text": AWKWARD}, ensure_ascii=False)),
    ("", "{}"),
    ("tombstone", None),
    ("null", "null"),
    ("123", '{"schema": 1, "payload": 2}'),
    ('"quoted"', '"a string"'),
    ("digits", '{"amount": 1.50, "big": 123456789012345678901234567890}'),
    ("list", "[1, 2]"),
    ("long", json.dumps({"text": "a😀é\n" * 9000})),  # crosses the converter's buffers
    *((f"order-{number % 17}", json.dumps({"number": number})) for number in range(40)),
]
EXPAND = {"transforms.outbox.table.expand.json.payload": True}
TOMBSTONES = {"transforms.outbox.route.tombstone.on.empty.payload": True}
TYPED = {
    "uuids": ("uuid NOT NULL", "text NOT NULL", [(uuid.UUID(int=2**127 + 11), " not  JSON ")]),
    "numbers": ("bigint NOT NULL", "bytea", [(-(2**63), bytes(range(256))), (7, None)]),
    "blank": (
        "text NOT NULL",
        "text",
        [("a", None), ("b", ""), ("c", " \t\n"), ("d", "\u00a0"), ("e", " {}")],
    ),
    "nullable": ("text", "json NOT NULL", [("a", '{ "kept" :\t1.0 }'), (None, "1")]),
}


def json_converters(*, schemas):
    return {
        f"{part}.converter{suffix}": value
        for part in ("key", "value")
        for suffix, value in (("", JSON_CONVERTER), (".schemas.enable", schemas))
    }


CONNECTORS = {
    "plain": {},
    "connect": json_converters(schemas=False),
    "connect-schema": json_converters(schemas=True),
    "expanded": json_converters(schemas=False) | EXPAND,
    "expanded-schema": json_converters(schemas=True) | EXPAND,
    **{name: json_converters(schemas=True) | {"table.include.list": f"public.{name}"} for name in TYPED},
    "blank": json_converters(schemas=True) | {"table.include.list": "public.blank", **TOMBSTONES},
    "headers": RELAY_TABLE | {"table.include.list": "common.outbox"},
}


@pytest.fixture(scope="module")
def router(brokers):
    """Each of CONNECTORS has sent its table's rows to a topic of its own."""
    topics = Topics(brokers)
    with Postgres(
        {"wal_level": "logical", "fsync": "off", "max_replication_slots": 20, "max_wal_senders": 20}
    ) as server:
        source = Database(server.superuser_url)
        ours = "ADD COLUMN relay_seq bigserial, ADD COLUMN published_at timestamptz"
        source.execute(f"{DEBEZIUM_TABLE}; ALTER TABLE outbox {ours}")
        source.execute(f"CREATE SCHEMA common; SET search_path = common; {COMMON_OUTBOX}")
        for name, (key, payload, _) in TYPED.items():
            source.execute(
                f"CREATE TABLE {name} (id uuid PRIMARY KEY, aggregatetype text, aggregateid {key}, type text, "
                f"payload {payload}); ALTER TABLE {name} {ours}"
            )
        names = {name: topics.create(partitions=7) for name in CONNECTORS}
        connectors = [properties | routed_to(names[name]) for name, properties in CONNECTORS.items()]
        with Debezium(source.superuser_url, brokers, *connectors) as worker:
            tables = {"outbox": EVENTS} | {name: rows for name, (_, _, rows) in TYPED.items()}
            with source.connect() as conn:
                for table, rows in tables.items():
                    insert = f"INSERT INTO {table} VALUES (gen_random_uuid(), 'order', %s, 'Changed', %s)"
                    conn.cursor().executemany(insert, rows)
                conn.execute("INSERT INTO common.outbox VALUES (41, 'order', 'A-1', 'Paid', 'e-1', '{}')")
            for name, topic in names.items():
                count = 1 if name == "headers" else len(tables.get(name, EVENTS))
                wait_until(
                    lambda topic=topic, count=count: topics.count(topic) == count, 120, f"router {name}"
                )
            for name in worker.names:
                worker.request("DELETE", f"/connectors/{name}")
            yield SimpleNamespace(server=server, worker=worker, source=source, topics=names)
    topics.delete_created()


def essentials(records):
    return {r.header("id"): (r.partition, r.key, r.value) for r in records}


@pytest.mark.parametrize("case", ["plain", "connect", "connect-schema", *TYPED])
def test_the_same_rows_become_the_same_records(router, relay, topics, case):
    table, form = (case, "connect-schema") if case in TYPED else ("outbox", case)
    topic = topics.create(partitions=7)
    outbox = {"table": table, "topic": topic, "format": form, "key_format": form, "floor": False}
    outbox["tombstone_on_empty_payload"] = case == "blank"
    options = {"database": router.source, "settings": {"outbox": MAPPING | outbox}}
    router.source.execute(f"UPDATE {table} SET published_at = NULL")
    relay.run("migrate", **options)
    relay.run("publish", "--drain", **options)

    assert essentials(topics.read(topic)) == essentials(topics.read(router.topics[case]))


def test_sinks_read_the_router_under_each_converter(router, relay, database):
    cases = {name: unique_name(name) for name in CONNECTORS if name not in TYPED}
    sinks = {
        sink: {
            "topics": [router.topics[name]],
            "format": "json" if name in ("plain", "headers") else "connect",
        }
        for name, sink in cases.items()
    }
    relay.run("run", "--drain", database=database, settings={"outbox": {"enabled": False}, "sinks": sinks})

    stored = "SELECT {} FROM inbox_events WHERE consumer_name = %s"
    fields = "event_id, aggregate_type, aggregate_id, event_type, headers->>'sequence'"
    assert database.execute(stored.format(fields), [cases.pop("headers")]) == [
        ("e-1", "order", "A-1", "Paid", "41")
    ]
    written = router.source.execute("SELECT id::text, aggregateid, payload::text FROM outbox")
    for name, sink in cases.items():
        rows = database.execute(stored.format("event_id, aggregate_id, payload::text"), [sink])
        assert sorted(rows) == sorted(written), name


# The writers' table, in front of the router's.
WRITERS_VIEW = """
CREATE SCHEMA app;
CREATE VIEW app.outbox (event_id, aggregate_type, aggregate_id, event_type, payload) AS
SELECT id::text, aggregatetype, aggregateid, type, payload FROM public.outbox;
CREATE FUNCTION app.write() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
  INSERT INTO public.outbox (id, aggregatetype, aggregateid, type, payload)
  VALUES (NEW.event_id::uuid, NEW.aggregate_type, NEW.aggregate_id, NEW.event_type, NEW.payload);
  RETURN NEW;
END $$;
CREATE TRIGGER write INSTEAD OF INSERT ON app.outbox FOR EACH ROW EXECUTE FUNCTION app.write()
"""


def test_the_guides_cut_over_and_way_back_under_load(router, relay, database, topics):
    source, worker, kind = Database(router.server.superuser_url), router.worker, unique_name()
    source.execute(DEBEZIUM_TABLE + ";" + WRITERS_VIEW)
    source.execute("CREATE PUBLICATION dbz_publication FOR TABLE outbox")
    topic = topics.create(f"outbox.event.{kind}", partitions=5)  # the default of both
    connector = {"database.dbname": source.name, "publication.name": "dbz_publication"}
    options = {"database": source, "settings": {"outbox": MAPPING}}
    writers = Writers(f"{source.url}?options=-csearch_path%3Dapp", aggregate_type=kind, threads=3, pause=0.01)

    def write_some():
        count = len(writers.acknowledged) + 100
        wait_until(lambda: len(writers.acknowledged) > count)
        return set(writers.acknowledged[:count])

    def drop_slot():
        try:
            return source.execute(DROP_SLOT, superuser=True)
        except psycopg.errors.ObjectInUse:
            return False

    worker.add(connector | {"name": "orders"})
    with writers:
        write_some()
        source.execute(ADD_COLUMNS)
        relay.run("migrate", **options)
        before_baseline = write_some()
        relay.run("baseline", "--slot", "orders", "--execute", **options)
        write_some()
        worker.request("DELETE", "/connectors/orders")
        wait_until(drop_slot)
        write_some()  # nobody publishes
        publisher = relay.start("publish", **options)
        before_slot = write_some()

        source.execute(CREATE_SLOT, superuser=True)
        highest = source.value(HIGHEST)
        publisher.wait_for(lambda: source.value(UNSENT.replace("$1", "%s"), [highest]) == 0)
        assert publisher.stop() == 0
        write_some()  # nobody publishes
        worker.add(connector | {"name": "orders_again"})
        write_some()
    committed = writers.committed()
    wait_until(lambda: {e.id for e in committed} <= {r.header("id") for r in topics.read(topic)}, interval=1)
    worker.request("DELETE", "/connectors/orders_again")

    records = topics.read(topic)
    check_topic(committed, records).assert_clean()
    senders = {}
    for record in records:
        senders.setdefault(record.header("__debezium.context.connectorLogicalName"), set()).add(
            record.header("id")
        )
    assert senders.keys() == {"orders", None, "orders_again"}
    assert not senders[None] & before_baseline
    assert not senders["orders_again"] & before_slot
    assert senders[None] & senders["orders"], "the overlap that the sink is to drop"
    sink = unique_name()
    relay.run("sink", sink, "--topic", topic, "--drain", database=database)
    check_inbox(committed, database, sink).assert_clean()
