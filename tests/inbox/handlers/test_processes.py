"""Handlers and parking in real `relay` processes."""

import contextlib
import json
import shlex
import subprocess
import sys

import pytest

from tests.inbox.handlers.manual import block
from tests.inbox.harness import LocalSink, record
from tests.support.runner import QUICK_SESSIONS, ROOT
from tests.support.topics import unique_name
from tests.support.waiting import wait_until

TRACE = {"traceparent": "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01", "tracestate": "a=1,b=2"}
EFFECTS = "CREATE TABLE effects (n bigint GENERATED ALWAYS AS IDENTITY, what text)"
NOTE = "INSERT INTO effects (what) VALUES (%(event_id)s)"
UPSERT = {"table": "view", "key": ["id"], "columns": {"id": "aggregate_id", "last": "event_id"}}


def test_the_examples_follow_the_order_writer(relay, new_database, topic):
    source, target, examples = new_database(), new_database(), ROOT / "examples"
    writer = [sys.executable, examples / "order_writer.py", "--orders", "12", "--pause", "0"]
    subprocess.run(writer, env={"RELAY_DATABASE_URL": source.url}, check=True, capture_output=True)
    source.execute("UPDATE outbox SET headers = %s", [json.dumps(TRACE)])
    relay.run("publish", "--drain", database=source, settings={"outbox": {"topic": topic}})

    for folder, sink in (("read_model", "order-view"), ("handler", "customer-totals")):
        target.execute((examples / folder / "schema.sql").read_text())
        group = {f"RELAY_SINKS_{sink.upper().replace('-', '_')}_GROUP": unique_name()}
        command = "--config", examples / folder / "relay.toml", "sink", sink, "--topic", topic, "--drain"
        relay.run(*command, database=target, env=group)

    orders = source.execute("SELECT id, customer, total, status FROM orders ORDER BY id")
    assert [order[3] for order in orders] == ["shipped"] * 12
    assert (
        target.execute("SELECT order_id, customer, total, status FROM order_read_model ORDER BY 1") == orders
    )
    totals = source.execute("SELECT customer, count(*), sum(total) FROM orders GROUP BY 1 ORDER BY 1")
    assert target.execute("TABLE customer_totals ORDER BY 1") == totals
    assert target.column("SELECT headers FROM outbox WHERE event_type = 'SpendingChanged'") == [TRACE] * 12


def test_the_manuals_handlers_work_and_are_counted(relay, database, topics, topic):
    database.execute((ROOT / "examples/read_model/schema.sql").read_text())
    database.execute((ROOT / "examples/handler/schema.sql").read_text())
    database.execute("CREATE TABLE order_log (order_id bigint, status text)")
    assert block("handlers.md", "Upsert", "toml") in (ROOT / "examples/read_model/relay.toml").read_text()
    assert (
        block("handlers.md", "Python", "python") in (ROOT / "examples/handler/customer_totals.py").read_text()
    )
    relay.workspace.write("add.sql", block("handlers.md", "SQL", "sql"))
    relay.workspace.write("log.py", block("handlers.md", "A batch at a time", "python"))
    columns = {"order_id": "aggregate_id", "version": "sequence", "updated_at": "now"}
    columns |= {name: f"payload.{name}" for name in ("customer", "total", "status")}
    upsert = {"table": "order_read_model", "key": ["order_id"], "version": "version", "columns": columns}
    view, adder, logger = (unique_name() for _ in range(3))
    sinks = {
        view: {"topics": [topic], "upsert": upsert, "check_order": True},
        adder: {"topics": [topic], "sql": "add.sql", "event_types": ["paid"]},
        logger: {"topics": [topic], "python_batch": "log:on_orders"},
    }
    history = [(1, "placed"), (3, "shipped"), (2, "paid"), (2, "paid")]
    order = {"customer": "c", "total": "12.50"}
    topics.produce(
        topic, [record(n, "7", {**order, "status": s}, eventType=s, sequence=n) for n, s in history]
    )
    daemon = relay.start("run", database=database, settings={"outbox": {"enabled": False}, "sinks": sinks})

    def counts(sink):
        names = "applied", "duplicates", "filtered", "stale_versions", "regressions"
        return [daemon.metric(f"relay_sink_{name}_total", sink=sink) for name in names]

    expected = [[3, 1, 0, 1, 1], [1, 1, 2, 0, 0], [3, 1, 0, 0, 0]]
    daemon.wait_for(lambda: [counts(sink) for sink in sinks] == expected)
    daemon.wait_for_log("regression", sink=view, event_id="2", sequence=2, applied=3)
    assert database.execute("SELECT order_id, status FROM order_read_model") == [(7, "shipped")]
    assert database.execute("SELECT orders, spent::text FROM customer_totals") == [(1, "12.50")]
    assert database.column("SELECT status FROM order_log") == ["placed", "shipped", "paid"]


@pytest.mark.parametrize(
    ("handler", "why"),
    [
        ({"python": "shop:absent"}, "cannot import 'shop:absent'"),
        ({"sql": "note.sql"}, '"effects" does not exist'),
        ({"upsert": UPSERT}, "there is no table view"),
    ],
)
def test_a_wrong_handler_exits_78_with_the_cause(relay, database, topic, handler, why):
    relay.workspace.write("note.sql", NOTE)
    settings = {"sinks": {(sink := unique_name()): {"topics": [topic], **handler}}}
    assert why in relay.run("sink", sink, database=database, settings=settings, expect=78).stderr.replace(
        '\\"', '"'
    )


def test_a_hold_outlives_its_sink_and_a_timed_retry_releases_it(relay, database, topics, topic):
    database.execute(f"{EFFECTS}; ALTER TABLE effects ADD CONSTRAINT mistaken CHECK (what <> 'a2')")
    relay.workspace.write("note.sql", NOTE)
    own = {"topics": [topic], "sql": "note.sql"}
    retry = {"attempts": 10_000, "backoff": 0.2, "max_backoff": 0.2}
    settings = {"sinks": {(sink := unique_name()): own}, "retry": retry}
    options = {"database": database, "settings": settings, "env": QUICK_SESSIONS}

    def produce(*ids):
        topics.produce(topic, [record(id, id[0]) for id in ids])

    def effects(key):
        return [id for id in database.column("SELECT what FROM effects ORDER BY n") if id[0] == key]

    def aside():
        return database.column("SELECT event_id FROM relay.sink_events ORDER BY id")

    produce("a1", "a2", "b1", "a3")
    first = relay.start("sink", sink, **options)
    assert "mistaken" in first.wait_for_log("parked", event_id="a2")["error"]
    first.wait_for(lambda: effects("b") == ["b1"] and aside() == ["a2", "a3"])
    first.kill()

    produce("a2", "a4", "b2")
    second = relay.start("sink", sink, **options)
    second.wait_for(lambda: effects("b") == ["b1", "b2"] and aside() == ["a2", "a3", "a4"])
    third = relay.start("sink", sink, **options)
    third.wait_for(lambda: third.metric("relay_sink_assigned_partitions"))
    produce("a5")
    second.stop()
    produce("a6", "b3")
    third.wait_for(lambda: effects("b") == ["b1", "b2", "b3"] and len(aside()) == 5)
    third.wait_for(lambda: (third.metric("relay_parked_events"), third.metric("relay_held_events")) == (1, 4))
    assert effects("a") == ["a1"]

    database.execute("ALTER TABLE effects DROP CONSTRAINT mistaken")
    produce("a7")
    third.wait_for(lambda: len(effects("a")) >= 7)
    assert (effects("a"), aside()) == ([f"a{n}" for n in range(1, 8)], [])


def test_a_topic_of_undecodable_records_is_parked_in_few_transactions(relay, database, topics, topic):
    topics.produce(topic, [record(n, f"key{n % 2000}", raw=b"\x00\x01avro") for n in range(3000)])
    topics.produce(topic, [record("good", "other")])
    options = {"database": database, "settings": {"retry": {"attempts": 1}}}
    relay.run("sink", unique_name(), "--topic", topic, "--drain", expect=3, **options)

    assert database.column("SELECT event_id FROM inbox_events") == ["good"]
    assert database.value("SELECT count(*) FROM relay.sink_holds") == 2000
    [(records, transactions)] = database.execute(
        "SELECT count(*), count(DISTINCT received_at) FROM relay.sink_events"
    )
    assert records == 3000
    assert transactions <= 30


def test_a_target_that_refuses_writes_parks_nothing_and_gets_everything_once(relay, database, topics, topic):
    database.execute(f"""
        {EFFECTS}; CREATE TABLE view (id text PRIMARY KEY, last text);
        CREATE FUNCTION no_room() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE disk_full; END $$
    """)
    relay.workspace.write("note.sql", NOTE)
    relay.workspace.write(
        "shop.py", f"def note(event, conn): conn.execute({NOTE!r}, {{'event_id': 'py' + event.id}})"
    )
    handlers = [{"upsert": UPSERT}, {"sql": "note.sql"}, {"python": "shop:note"}, {}]
    sinks = {unique_name(): {"topics": [topic], **handler} for handler in handlers}
    daemon = relay.start("run", database=database, settings={"outbox": {"enabled": False}, "sinks": sinks})
    handled, everyone = list(sinks)[:3], list(sinks)
    trigger = "CREATE TRIGGER no_room BEFORE INSERT OR UPDATE ON {} FOR EACH ROW EXECUTE FUNCTION no_room()"
    refusals = [
        (["view", "effects"], handled, trigger, "DROP TRIGGER no_room ON {}"),
        (["view", "effects"], handled, "ALTER TABLE {0} RENAME TO {0}_", "ALTER TABLE {0}_ RENAME TO {0}"),
        (
            ["inbox_events"],
            everyone,
            "REVOKE INSERT ON {} FROM CURRENT_USER",
            "GRANT INSERT ON {} TO CURRENT_USER",
        ),
    ]
    sent = []

    def produce():
        sent.extend(ids := [f"e{len(sent) + n}" for n in range(3)])
        topics.produce(topic, [record(id) for id in ids])

    def all_arrive():
        daemon.wait_for(lambda: database.value("SELECT count(*) FROM inbox_events") == len(sinks) * len(sent))
        daemon.wait_for(lambda: daemon.metric("relay_outage") == 0)

    def waiting(names):
        return all(daemon.metric("relay_outage", loop=f"sink-{name}-writer") for name in names)

    produce()
    all_arrive()
    for tables, affected, refuse, mend in refusals:
        for table in tables:
            database.execute(refuse.format(table))
        produce()
        daemon.wait_for(lambda: waiting(affected))  # noqa: B023
        offsets = database.column(
            "SELECT sum(next_offset) FROM relay.offsets WHERE sink = ANY (%s) GROUP BY sink", [affected]
        )
        assert offsets == [len(sent) - 3] * len(affected)
        for table in tables:
            database.execute(mend.format(table))
        all_arrive()

    effects = database.column("SELECT what FROM effects ORDER BY n")
    assert [what for what in effects if what[0] == "e"] == sent
    assert [what[2:] for what in effects if what[0] == "p"] == sent
    assert database.execute("TABLE view") == [("A", sent[-1])]
    assert daemon.logs("parked") == []


def test_an_operator_frees_a_sinks_aggregates(relay, database, topics, tmp_path):
    topic, sink = topics.create(partitions=1), unique_name()
    hostile = "[red]\x1b[2J\u202e\nerror: forged'$(id)"
    records = [
        record("a1", raw=b"{oops"),
        record("a2"),
        record(hostile, hostile, raw=b"\xff\x1b"),
        record("b2", hostile),
    ]
    records += [
        record("-c1", "C", raw=b""),
        record("c2", "C"),
        record("c3", "C"),
        record("d1", "D", raw=b"?"),
    ]
    topics.produce(topic, records)
    options = {
        "database": database,
        "settings": {"sinks": {sink: {"topics": [topic]}}, "retry": {"attempts": 1}},
    }
    daemon = relay.start("sink", sink, **options)
    daemon.wait_for(lambda: database.value("SELECT count(*) FROM relay.sink_events") == len(records))

    def parked(*arguments, expect=0):
        process = relay.run("parked", *arguments, expect=expect, **options)
        return process.stderr if expect else process.stdout

    def taken():
        return database.column("SELECT event_id FROM inbox_events ORDER BY id")

    listed = json.loads(parked("list", "--json"))
    assert [(e["event_id"], e["state"], e["blocked_by"]) for e in listed[:4]] == [
        ("a1", "parked", None),
        ("a2", "held", "a1"),
        (hostile, "parked", None),
        ("b2", "held", hostile),
    ]
    assert {(e["side"], e["name"], e["topic"], e["retry_at"]) for e in listed} == {
        ("sink", sink, topic, None)
    }
    for text in (parked("list", "--sink", sink), parked("show", "--aggregate", hostile)):
        assert r"[red]\x1b[2J\u202e\nerror: forged'$(id)" in text
        assert text.replace("\n", "").isprintable()
        assert listed[2]["fix"] in text
    assert "value: \\xff1b" in text
    words = subprocess.run(
        ["bash", "-c", "printf '%s\\0' " + listed[2]["fix"]], capture_output=True, check=True
    )
    assert words.stdout.decode().split("\0")[:-1] == ["relay", "parked", "retry", "--sink", sink, hostile]

    assert "Say which events" in parked("discard", "--execute", expect=2)
    assert "Not parked or held: nope" in parked("discard", "a1", "nope", "--execute", expect=1)
    assert "4 event(s) would move" in parked("discard", "--all")
    corrected = tmp_path / "payload.json"
    corrected.write_text("{still wrong")
    assert "not JSON" in parked("retry", "a1", "--payload", corrected, expect=1)
    assert database.value("SELECT count(*) FROM relay.audit") == 0

    corrected.write_text('{"total": 1}\n', "utf-8-sig")
    parked("retry", "--aggregate", "A", "--payload", corrected)
    wait_until(lambda: taken() == ["a1", "a2"])
    assert database.value("SELECT payload FROM inbox_events WHERE event_id = 'a1'") == {"total": 1}
    assert "retry of 1 event" in parked(*shlex.split(listed[4]["fix"])[2:])
    wait_until(lambda: database.value("SELECT max(attempts) FROM relay.sink_holds") == 2)
    parked("discard", "c2", "--reason", "sent by mistake", "--execute")
    assert "Discarded 3" in parked("discard", "--sink", sink, "--execute")
    wait_until(lambda: sorted(taken()) == ["a1", "a2", "b2", "c3"])

    audit = database.execute("SELECT subject, action, detail #>> '{content,value}', reason FROM relay.audit")
    assert {subject: (action, value) for subject, action, value, _ in audit} == {
        "a1": ("correct", "{oops"),
        "c2": ("discard", "{}"),
        hostile: ("discard", "\\xff1b"),
        "-c1": ("discard", ""),
        "d1": ("discard", "?"),
    }
    reasons = {subject: reason for subject, _, _, reason in audit}
    assert (reasons["c2"], reasons["d1"]) == ("sent by mistake", listed[7]["error"])
    assert parked("list") == "Nothing is parked.\n"


def test_one_command_covers_the_outbox_and_a_sink_unless_told_which(relay, database, topics, topic):
    for id, own_topic in (("o1", "no spaces"), ("o2", "no spaces"), ("o3", "no/slashes")):
        database.execute("SELECT relay.emit('order', 'A', 'Paid', '[1]', NULL, %s, %s)", [own_topic, id])
    options = {"database": database, "settings": {"retry": {"attempts": 1}}}
    relay.run("publish", "--drain", expect=3, **options)
    with contextlib.closing(LocalSink(database)) as sink:
        sink.take(record("s1", "A", raw=b"?"))

    shown = json.loads(relay.run("parked", "show", "--aggregate", "A", "--json", **options).stdout)
    assert [(e["side"], e["event_id"], e["state"]) for e in shown] == [
        ("outbox", "o1", "parked"),
        ("outbox", "o2", "held"),
        ("outbox", "o3", "parked"),
        ("sink", "s1", "parked"),
    ]
    assert (shown[0]["content"]["payload"], shown[3]["content"]["value"]) == ("[1]", "?")

    database.execute("UPDATE outbox SET topic = %s WHERE event_id IN ('o1', 'o2')", [topic])
    assert "retry of 3 event" in relay.run("parked", "retry", "--all", **options).stdout
    relay.run("publish", "--drain", expect=3, **options)
    assert [published.header("id") for published in topics.read(topic)] == ["o1", "o2"]

    relay.run("parked", "discard", "--outbox", "--execute", **options)
    assert database.column("SELECT subject FROM relay.audit") == ["o3"]
    assert database.value("SELECT count(*) FROM relay.outbox_holds") == 0
    assert database.column("SELECT event_id FROM relay.sink_events WHERE hold IS NOT NULL") == ["s1"]


def test_a_sink_that_had_a_handler_does_not_start_without_it(relay, database, topics, topic):
    database.execute(EFFECTS)
    sink, statement = unique_name(), relay.workspace.write("note.sql", NOTE)
    command = "sink", sink, "--topic", topic, "--drain"
    topics.produce(topic, [{"key": "a", "value": "{}", "headers": {"id": "1"}}])
    relay.run(*command, database=database, settings={"sinks": {sink: {"sql": statement}}})
    topics.produce(topic, [{"key": "a", "value": "{}", "headers": {"id": "2"}}])

    assert "has run with a handler" in relay.run(*command, database=database, expect=78).stderr
    assert database.column("SELECT event_id FROM inbox_events") == ["1"]

    relay.run(*command, database=database, settings={"sinks": {sink: {"format": "json"}}})
    assert database.column("SELECT event_id FROM inbox_events WHERE processed_at IS NULL") == ["2"]
