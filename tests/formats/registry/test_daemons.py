"""Real daemons and tools beside a registry that lacks a subject, gets a new version, or is down."""

import base64
import http.server
import json
import os
import subprocess
import sys
import threading
from decimal import Decimal

import pytest

from tests.inbox.harness import record
from tests.support.proxy import Proxy
from tests.support.registry import DECIMAL, avro_record
from tests.support.runner import ROOT
from tests.support.topics import unique_name

pytestmark = pytest.mark.xdist_group("registry")

EXAMPLE = ROOT / "examples" / "avro_orders"
FIRST = avro_record(n="int")
STORED = "SELECT event_id FROM inbox_events ORDER BY id"


def emit(database, topic, event_id, payload, aggregate="A"):
    call = "SELECT relay.emit('order', %s, 'Paid', %s, topic => %s, event_id => %s)"
    database.execute(call, [aggregate, json.dumps(payload), topic, event_id])


def ids_in(topics, topic):
    return [each.header("id") for each in topics.read(topic)]


def own_schema():
    """One that no daemon can know yet."""
    return FIRST | {"doc": unique_name()}


@pytest.fixture
def link(registry_server):
    with Proxy(registry_server.port) as proxy:
        url = registry_server.url.replace(str(registry_server.port), str(proxy.port))
        proxy.settings = {"registry": {"url": url, "timeout": 1}}
        yield proxy


def test_the_example_builds_orders_and_their_items(registry, relay, database, topic):
    env = {"RELAY_REGISTRY_URL": registry.url, "RELAY_SINKS_ORDERS_TOPICS": topic}
    env |= {"RELAY_SINKS_ORDERS_GROUP": unique_name(), "RELAY_KAFKA_BROKERS": relay.brokers}
    database.execute((EXAMPLE / "schema.sql").read_text())
    subprocess.run([sys.executable, EXAMPLE / "produce.py"], env=os.environ | env, check=True)
    relay.run("--config", EXAMPLE / "relay.toml", "sink", "orders", "--drain", database=database, env=env)
    assert database.execute("SELECT id, status, channel, placed_at <= now() FROM orders") == [
        ("A", "PAID", "web", True)
    ]
    assert database.execute("TABLE order_items ORDER BY line") == [
        ("A", 0, "tea", 2, Decimal("4.50")),
        ("A", 1, "pot", 1, Decimal("19.99")),
    ]


@pytest.mark.parametrize(
    "outbox", [{}, {"after_publish": "leave", "transactional": True}], ids=["mark", "leave"]
)
def test_a_missing_subject_waits_and_a_new_version_is_used_at_once(registry, relay, database, topics, outbox):
    ready, late = topics.create(), topics.create()
    options = {
        "database": database,
        "settings": registry.settings | {"outbox": {"format": "registry"} | outbox},
    }
    registry.register(f"{ready}-value", FIRST)
    relay.run("migrate", **options)
    for topic, event_id in ((late, "w1"), (late, "w2"), (ready, "e1")):
        emit(database, topic, event_id, {"n": 1})
    publisher = relay.start("publish", **options)
    assert f"has no subject {late}-value" in publisher.wait_for_log("waiting", topic=late)["error"]
    assert (ids_in(topics, ready), ids_in(topics, late)) == (["e1"], [])
    assert f"has no subject {late}-value" in relay.run("doctor", **options, expect=3).stdout

    registry.register(f"{ready}-value", avro_record(n="int", note=("string", "")))
    registry.register(f"{late}-value", FIRST)
    emit(database, ready, "e2", {"n": 2, "note": "new"})
    publisher.wait_for(lambda: (ids_in(topics, ready), ids_in(topics, late)) == (["e1", "e2"], ["w1", "w2"]))
    assert [registry.from_avro(r.value) for r in topics.read(ready)] == [{"n": 1}, {"n": 2, "note": "new"}]
    assert not publisher.logs("parked")


def test_a_publisher_waits_out_the_registry_and_known_schemas_keep_working(
    registry, link, relay, database, topics
):
    known, new = topics.create(), topics.create()
    for topic in (known, new):
        registry.register(f"{topic}-value", own_schema())
    publisher = relay.start(
        "publish", database=database, settings=link.settings | {"outbox": {"format": "registry"}}
    )
    emit(database, known, "k1", {"n": 1})
    publisher.wait_for(lambda: ids_in(topics, known))
    link.silence()
    for topic, event_id in ((new, "n1"), (new, "n2"), (known, "k2")):
        emit(database, topic, event_id, {"n": 1})
    publisher.wait_for_log("outage", loop="schema-registry")
    emit(database, known, "k3", {"n": 1})
    publisher.wait_for(lambda: ids_in(topics, known) == ["k1", "k2", "k3"])
    assert (ids_in(topics, new), publisher.metric("relay_outage", loop="schema-registry")) == ([], 1)
    link.restore()
    publisher.wait_for(lambda: ids_in(topics, new) == ["n1", "n2"])
    publisher.wait_for_log("outage_over", loop="schema-registry")
    assert not publisher.logs("parked")


def test_a_sink_waits_out_the_registry_and_its_other_partitions_go_on(
    registry, link, relay, database, topics
):
    topic, name = topics.create(partitions=2), unique_name()
    known, new = (registry.avro(own_schema(), {"n": 1}) for _ in range(2))

    def produce(*records):
        topics.produce(
            topic, [record(id, raw=value) | {"partition": partition} for id, value, partition in records]
        )

    settings = link.settings | {"sinks": {name: {"topics": [topic], "format": "registry"}}}
    sink = relay.start("sink", name, database=database, settings=settings)
    produce(("a1", known, 0))
    sink.wait_for(lambda: database.column(STORED))
    link.cut()
    produce(("a2", known, 0), ("a3", new, 0), ("a4", known, 0))
    sink.wait_for_log("outage", loop="schema-registry")
    produce(("b1", known, 1))
    sink.wait_for(lambda: "b1" in database.column(STORED))
    assert database.column(STORED) == ["a1", "a2", "b1"]
    link.restore()
    sink.wait_for(lambda: database.column(STORED) == ["a1", "a2", "b1", "a3", "a4"])
    assert (sink.logs("parked"), len(sink.logs("assigned"))) == ([], 1)


def test_the_tools_decode_and_a_correction_is_json(registry, relay, database, new_database, topic):
    registry.register(f"{topic}-value", avro_record(total=DECIMAL))
    registry.register(f"{topic}-key", avro_record("Key", id="string"))
    database.execute("CREATE TABLE view (id text PRIMARY KEY, total numeric(3, 2))")
    upsert = {"table": "view", "key": ["id"], "columns": {"id": "aggregate_id", "total": "payload.total"}}
    sink = {"topics": [topic], "format": "registry", "upsert": upsert}
    settings = {"outbox": {"format": "registry", "key_format": "registry"}, "sinks": {unique_name(): sink}}
    options = {"database": database, "settings": registry.settings | settings}
    emit(database, topic, "e1", {"total": "-19.99"}, "ORD-1")
    emit(database, topic, "e2", {"total": 5}, "ORD-1")
    relay.run("run", "--drain", **options, expect=3)

    assert 'decoded: {"total":-19.99}' in relay.run("parked", "show", "e1", **options).stdout
    traced = relay.run("trace", "ORD-1", **options, expect=3).stdout
    assert 'e1: {"total":-19.99}\ne2: {"total":5.00}' in traced
    wrong, right = (
        relay.workspace.write(name, text) for name, text in (("a", '{"total": "x"}'), ("b", '{"total": 1}'))
    )
    refused = relay.run("parked", "retry", "e1", "--payload", wrong, **options, expect=1)
    assert "payload.total does not fit" in refused.stderr
    relay.run("parked", "retry", "e1", "--payload", right, **options)
    relay.run("run", "--drain", **options)  # a new process, which knows no schema when it finds the hold
    assert database.execute("TABLE view") == [("ORD-1", Decimal("5.00"))]
    relay.run("verify", **options)


def test_records_that_json_parked_name_the_cure_and_then_pass_in_order(
    registry, relay, database, topics, topic
):
    name, key = unique_name(), registry.avro("string", "ORD-1")
    topics.produce(topic, [record(f"e{n}", key, raw=registry.avro(FIRST, {"n": n})) for n in (1, 2)])
    relay.run("sink", name, "--topic", topic, "--drain", database=database, expect=3)
    assert 'Set format = "registry"' in database.value("SELECT error FROM relay.sink_holds")
    topics.produce(topic, [record("e3", key, raw=registry.avro(FIRST, {"n": 3}))])
    options = {
        "database": database,
        "settings": registry.settings | {"sinks": {name: {"topics": [topic], "format": "registry"}}},
    }
    relay.run("parked", "retry", "--all", **options)
    relay.run("sink", name, "--drain", **options)
    stored = database.execute("SELECT aggregate_id, payload FROM inbox_events ORDER BY id")
    assert stored == [("ORD-1", {"n": n}) for n in (1, 2, 3)]


def test_the_login_is_sent_and_never_shown(relay, database):
    logins = []

    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            logins.append(self.headers["Authorization"])
            self.send_error(401, "hunter2-secret is wrong")

    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        login = {"username": "me", "password_file": relay.workspace.write("password", "hunter2-secret\n")}
        settings = {
            "registry": {"url": f"http://127.0.0.1:{server.server_port}", **login},
            "outbox": {"format": "registry"},
        }
        doctor = relay.run("doctor", "--json", database=database, settings=settings, expect=None)
        server.shutdown()
    assert logins == ["Basic " + base64.b64encode(b"me:hunter2-secret").decode()]
    assert "HTTP status 401. Check registry.username" in doctor.stdout
    assert "hunter2" not in doctor.stdout + doctor.stderr


@pytest.mark.parametrize(
    ("registry_settings", "subject", "error"),
    [
        ({}, "{topic}", "registry.url: the format"),
        ({"url": "registry:8081"}, "{topic}", "with its scheme"),
        ({"url": "https://me:hunter2@registry"}, "{topic}", "registry.username and"),
        (
            {"url": "http://127.0.0.1:1", "ca_file": "absent.pem"},
            "{topic}",
            "registry.ca_file cannot be loaded",
        ),
        ({"url": "http://127.0.0.1:1"}, "{topic}-{kind}", "there is no field {kind}"),
    ],
)
def test_settings_that_cannot_work_are_refused_at_start(relay, database, registry_settings, subject, error):
    settings = {"registry": registry_settings, "outbox": {"format": "registry", "subject": subject}}
    refused = relay.run("publish", "--drain", database=database, settings=settings, expect=78)
    assert error in refused.stderr.replace('\\"', '"')
    assert "hunter2" not in refused.stderr
