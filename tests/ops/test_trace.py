import shlex
from contextlib import closing

import pytest

from relay.ops.trace import Tracer
from relay.ops.verify import Scope, Verifier
from tests.support.proxy import Proxy
from tests.support.states import answer, record, relay_database, set_offset, settings_file, take, write
from tests.support.topics import unique_name
from tests.support.waiting import wait_until


def trace(term, *databases, **options):
    return Tracer(databases, databases[0].settings, term, **options).run()


def states(found):
    return [
        (e.event_id, e.outbox and e.outbox.state, len(e.records), *(stay.state for stay in e.sinks))
        for e in found.events
    ]


def test_the_command_that_a_trace_names_frees_the_aggregate(relay, new_database, topics, open_db):
    source, target, sink, topic = new_database(), new_database(), unique_name(), topics.create()
    target.execute("CREATE TABLE seen (id text CONSTRAINT picky CHECK (id <> 'a2'))")
    relay.workspace.write("apply.sql", "INSERT INTO seen VALUES (%(event_id)s)")
    text = f'[retry]\nattempts = 1\n[sinks.{sink}]\ntopics = ["{topic}"]\nsql = "apply.sql"\n'
    other = settings_file(relay, "the target.toml", target, text)
    reader = relay.start("--config", other, "sink", sink)
    write(source, topic, "a1", "a2", "b1", "a3", "a4", "a5")
    source.execute("UPDATE outbox SET headers = '[1]' WHERE event_id = 'a4'")
    relay.run("publish", "--drain", database=source, expect=3)
    reader.wait_for(lambda: target.value("SELECT count(*) FROM relay.sink_events") == 2)
    reader.wait_for(lambda: target.value("SELECT count(*) FROM seen") == 2)

    events = answer(relay.run("trace", "a", "--with", other, "--json", database=source, expect=3))["events"]
    assert [
        (e["event_id"], e["outbox"]["state"], len(e["records"]), e["sinks"][0]["state"]) for e in events
    ] == [
        ("a1", "published", 1, "applied"),
        ("a2", "published", 1, "parked"),
        ("a3", "published", 1, "held"),
        ("a4", "parked", 0, "not yet"),
        ("a5", "held", 0, "not yet"),
    ]
    assert events[4]["blockers"][0]["fix"] == "relay parked retry --outbox a4"

    shown = relay.run("trace", "a3", "--with", other, database=source, expect=3).stdout
    assert "a2 is parked" in shown and "picky" in shown
    fix = shlex.split(shown.splitlines()[-1])
    assert fix[:4] == ["env", "-u", "RELAY_DATABASE_URL", "relay"]
    target.execute("ALTER TABLE seen DROP CONSTRAINT picky")
    relay.run(*fix[4:])
    wait_until(lambda: target.value("SELECT count(*) FROM seen") == 4)
    freed = trace("a3", open_db(source), open_db(target))
    assert states(freed) == [("a3", "published", 1, "applied")] and not freed.events[0].blockers


def test_a_trace_explains_each_way_of_not_arriving(database, topics, topic, open_db):
    sink = unique_name()
    write(database, topic, "a-pruned", "a-skipped", "a-unread", "a-lost", published=True)
    write(database, topic, "a-pending")
    topics.produce(topic, [record(event) for event in ("a-pruned", "a-skipped", "a-unread", "a-skipped")])
    set_offset(database, topics, sink, topic, 2)
    database.execute("UPDATE relay.offsets SET pruned_below = 1")
    db = open_db(database)

    found = trace("a", db)
    assert states(found) == [
        ("a-pruned", "published", 1, "pruned"),
        ("a-skipped", "published", 2, "missing"),
        ("a-unread", "published", 1, "not yet"),
        ("a-lost", "published", 0, "absent"),
        ("a-pending", "pending", 0, "not yet"),
    ]
    assert [[blocker.fix for blocker in event.blockers] for event in found.events] == [
        [],
        ["relay replay a-skipped"],
        [f"relay sink {sink}  # with its own settings: --topic alone would run it without its handler"],
        ["relay replay a-lost"],
        ["relay publish"],
    ]
    assert f"Sink {sink} is not in these settings" in Verifier([db], db.settings, Scope()).run().notes[0]
    newest = trace("a", db, limit=2)
    assert [event.event_id for event in newest.events] == ["a-lost", "a-pending"] and newest.notes
    assert trace("'; nobody %s", db).events == []


def test_events_that_no_outbox_has_are_found_in_kafka_and_in_the_sink(database, topics, open_db):
    sink, by_payload, topic = unique_name(), unique_name(), topics.create()
    topics.produce(topic, [record("a2", 2, '{"n": "own"}'), record("b1", 3), record("a3", 4, partition=2)])
    take(database, sink, topic, "a1", 0)
    take(database, sink, topic, "a2", 0, processed=False)
    take(database, by_payload, topic, "own", 0)
    set_offset(database, topics, sink, topic, 1)
    db = open_db(database, outbox={"after_publish": "delete"})
    assert states(trace("a", db)) == [
        ("a1", None, 0, "applied"),
        ("a2", None, 1, "stored"),
        ("a3", None, 1, "not yet"),
    ]
    assert states(trace("b1", db)) == [("b1", None, 1, "not yet")]

    db = open_db(database, sinks={by_payload: {"topics": [topic], "event_id": "payload.n"}})
    assert {stay.state for stay in trace("a2", db).events[0].sinks} == {"stored", "applied"}


@pytest.mark.parametrize(
    ("key_format", "key"),
    [("connect", '"a"'), ("connect-schema", '{"schema":{"type":"string","optional":false},"payload":"a"}')],
)
def test_an_aggregate_is_known_by_its_id_under_connects_keys(
    database, topics, topic, open_db, key_format, key
):
    sink = unique_name()
    topics.produce(topic, [record("a3", 3, key=key), record("a2", 2, key=key)])
    take(database, sink, topic, "a1", 0)
    database.execute("UPDATE inbox_events SET aggregate_id = %s", [key])
    set_offset(database, topics, sink, topic, 0)
    db = open_db(database, outbox={"after_publish": "delete", "key_format": key_format})

    found = trace("a", db).events
    assert sorted((e.event_id, e.aggregate_id) for e in found) == [("a1", "a"), ("a2", "a"), ("a3", "a")]
    [faults] = Verifier([db], db.settings, Scope()).run().faults
    assert [(faults.kind, f.event_id, f.aggregate_id) for f in faults.listed] == [("out_of_order", "a2", "a")]


def test_a_trace_goes_on_without_kafka(database, topic):
    write(database, topic, "a1", published=True)
    with Proxy(database.port) as dead, closing(relay_database(database, f"127.0.0.1:{dead.port}")) as db:
        dead.cut()
        found = trace("a1", db)
    assert states(found) == [("a1", "published", 0)] and not found.events[0].blockers
    assert [missed.server for missed in found.unreached] == ["kafka"]
