"""What the released version stored is whole after today's migration, and today's daemons finish the work."""

import json

import pytest
from confluent_kafka.admin import NewPartitions
from psycopg import sql

from relay.idempotency import KeyReused, once
from tests.released import scenes
from tests.released.scenes import HANDLER, NO_RETRIES, TOO_LARGE, call, effects, parked, write
from tests.support.checker import check, check_topic
from tests.support.topics import unique_name
from tests.support.waiting import wait_until
from tests.support.writers import Writers

COLUMNS = """
SELECT table_schema, table_name, array_agg(column_name::text) FROM information_schema.columns
WHERE table_schema IN ('public', 'relay') AND table_name <> 'migrations' GROUP BY 1, 2
"""


def migrate_and_compare(relay, database, *, filled):
    """Runs today's `migrate`, and checks every value stored before it. The tables in `filled` must have rows."""
    tables = database.execute(COLUMNS)

    def contents():
        query = sql.SQL("SELECT ROW({})::text FROM {} ORDER BY 1")
        return {
            table: database.column(
                query.format(sql.SQL(", ").join(map(sql.Identifier, columns)), sql.Identifier(schema, table))
            )
            for schema, table, columns in tables
        }

    before = contents()
    assert [table for table in filled if not before[table]] == []
    assert "applied migration" in relay.run("migrate", database=database).stdout
    assert contents() == before


def test_an_outbox_with_a_backlog_holds_pins_and_floors(released, relay, old_database, topics, small_topic):
    database, topic = old_database, small_topic
    own = {"database": database, "settings": {"outbox": {"topic": topic}, **NO_RETRIES}}
    Writers(database, transactions=100).run()
    [too_large] = write(database, "stuck", padding=TOO_LARGE)
    held = write(database, "stuck", 2)
    last_held = database.value("SELECT max(id) FROM outbox")
    Writers(database, transactions=100, seed=1).run()
    publisher = released.start("publish", **own)
    floors_passed = "SELECT %s <= ALL (floors) FROM relay.outboxes"
    publisher.wait_for(lambda: database.value(floors_passed, [last_held]), what="floors above the held rows")
    assert publisher.stop() == 0
    held += write(database, "stuck")
    committed = Writers(database, transactions=100, seed=2).run()
    # Only the stored pin now keeps each aggregate on its partition.
    topics.admin.create_partitions([NewPartitions(topic, 6)])[topic].result(60)
    wait_until(lambda: len(topics.partitions(topic)) == 6)

    migrate_and_compare(relay, database, filled=["outbox", "outboxes", "outbox_holds", "pins"])

    stuck = {too_large: "parked"} | dict.fromkeys(held, "held")
    assert parked(relay, **own) == stuck
    relay.run("publish", "--drain", expect=3, **own)
    assert check_topic(committed, topics.read(topic)).faults() == {"lost": list(stuck)}

    relay.run("parked", "retry", too_large, "--payload", relay.workspace.write("small.json", "{}"), **own)
    relay.run("publish", "--drain", **own)
    records = topics.read(topic)
    check_topic(committed, records).assert_clean()
    assert len(records) == len(committed)
    assert {record.partition for record in records} == {0, 1, 2}


def test_a_sink_with_offsets_dedup_records_and_holds(released, relay, old_database, topics, topic):
    database, sink = old_database, unique_name()
    sinks = {sink: {"topics": [topic], "python": HANDLER, "check_order": True}}
    own = {"database": database, "settings": {"outbox": {"topic": topic}, "sinks": sinks, **NO_RETRIES}}
    Writers(database, transactions=100).run()
    refused, *held = write(database, "stuck", 3, refused=True)
    [discarded] = write(database, "unwanted", refused=True)
    released.run("run", "--drain", expect=3, **own)
    released.run("parked", "discard", discarded, "--reason", "a test order", "--execute", **own)
    # Unread at the upgrade: a repeat of every record, whatever became of it, and then new events.
    repeats = [{"key": r.key, "value": r.value, "headers": r.headers} for r in topics.read(topic)]
    topics.produce(topic, repeats)
    held += write(database, "stuck")
    write(database, "unwanted")
    committed = [e for e in Writers(database, transactions=100, seed=1).run() if e.id != discarded]
    released.run("publish", "--drain", **own)

    filled = ["inbox_events", "offsets", "sink_holds", "sink_events", "sink_sequences", "audit"]
    migrate_and_compare(relay, database, filled=filled)

    daemon = relay.start("sink", sink, **own)
    stuck = {refused: "parked"} | dict.fromkeys(held, "held")
    read = "SELECT sum(next_offset) FROM relay.offsets"
    daemon.wait_for(lambda: database.value(read) == topics.count(topic), what="the end of the topic")
    assert check(committed, effects(database)).faults() == {"lost": list(stuck)}
    assert parked(relay, **own) == stuck

    database.execute("DELETE FROM refused")
    relay.run("parked", "retry", refused, **own)
    daemon.wait_for(lambda: len(effects(database)) >= len(committed))
    # A sink that ignored the stored offsets would count the first copies too.
    daemon.wait_for(lambda: daemon.metric("relay_sink_duplicates_total") == len(repeats))
    assert daemon.metric("relay_sink_regressions_total") == 0
    assert daemon.stop() == 0
    check(committed, effects(database)).assert_clean()
    assert parked(relay, **own) == {}
    assert daemon.logs("collision") == []


def test_running_sagas(released, relay, old_database, topics):
    database = old_database
    orchestrator, seats, cards = scenes.start_bookings(released, database, topics)
    released.run("run", "--drain", database=database, settings={"sinks": orchestrator | seats}, expect=3)
    assert scenes.bookings(database) == {"paid": ["hold"], "declined": ["hold"]}

    migrate_and_compare(relay, database, filled=["saga_instance", "saga_step", "idempotency_keys"])

    listed = json.loads(relay.run("saga", "list", "--json", database=database).stdout)
    assert [saga["status"] for saga in listed] == ["running", "running"]
    relay.run("run", "--drain", database=database, settings={"sinks": orchestrator | seats | cards})
    assert scenes.sagas_have_ended(database)
    # The seat's number comes from the reply that the released participant stored.
    assert scenes.bookings(database) == {"paid": ["hold", "charge 7A"], "declined": ["hold", "free 7A"]}


def test_idempotency_keys(released, relay, old_database):
    database = old_database
    assert call(released, database, "place_orders") == [[{"order": 1}, False], [{"order": 2}, False]]

    migrate_and_compare(relay, database, filled=["idempotency_keys"])

    for version in (relay, released):
        assert call(version, database, "place_orders") == [[{"order": 1}, True], [{"order": 2}, True]]
    with pytest.raises(KeyReused):
        once(database.connect(), "orders", "json", {"item": "another"}, dict)
    assert database.value("SELECT count(*) FROM orders") == 2
