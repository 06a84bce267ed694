"""A real daemon among many bad rows: the good ones leave, an outage parks nothing, and no row reaches the log."""

import json

import pytest

from tests.outbox.rig import assert_in_outbox_order, holds, ids, insert_many, pending, wait_for_failures
from tests.outbox.test_blame import BAD, FAULTS, copies, trigger

SECRET = "card-4111"


def publish(relay, database, topic, **settings):
    return relay.start("publish", database=database, settings={"outbox": {"topic": topic}} | settings)


def test_25_unmarkable_rows_do_not_stop_the_1000_behind_them(relay, database, topics, topic):
    insert_many(database, 25, prefix="bad-")
    insert_many(database, 1000, aggregates=100)
    database.execute(FAULTS["check"][1])
    relay.run("publish", "--drain", database=database, settings={"outbox": {"topic": topic}}, expect=3)
    assert holds(database) == dict.fromkeys(pending(database), "parked")
    assert (
        len(holds(database)) == database.value(f"SELECT count(*) FROM relay.outbox_holds WHERE {BAD}") == 25
    )
    assert max(copies(topics, topic).values()) <= 2
    records = topics.read(topic)
    assert len(ids([record for record in records if record.key.startswith(b"many-")])) == 1000
    assert_in_outbox_order(records)


def test_1025_unmarkable_rows_with_no_good_one_are_an_outage(relay, database, topics, topic):
    insert_many(database, 1025, prefix="bad-", aggregates=125)
    database.execute(FAULTS["check"][1])
    publisher = publish(relay, database, topic)
    publisher.wait_for_log("outage", kind="database")
    wait_for_failures(publisher, 8)
    assert (holds(database), max(copies(topics, topic).values())) == ({}, 1)
    database.execute(FAULTS["check"][2])
    publisher.wait_for(lambda: not pending(database))
    assert not publisher.logs("parked")
    assert_in_outbox_order(topics.read(topic))


@pytest.mark.parametrize(
    ("fault", "state"),
    [
        pytest.param(FAULTS["check"][1], "23514", id="failing row"),
        pytest.param(trigger("PERFORM OLD.event_type::int"), "22P02", id="refused value"),
        pytest.param(trigger("PERFORM repeat(OLD.event_type, 100)::int"), "22P02", id="long refused value"),
        pytest.param(trigger("PERFORM format('{%s', OLD.event_type)::int[]"), "22P02", id="value and detail"),
    ],
)
def test_a_row_that_cannot_be_marked_stays_out_of_logs_and_metrics(relay, database, topic, fault, state):
    insert_many(database, 5, prefix="bad-")
    database.execute("UPDATE outbox SET payload = to_jsonb(%s::text), event_type = %s", [SECRET, SECRET])
    database.execute(fault)
    publisher = publish(relay, database, topic)
    outage = publisher.wait_for_log("outage", kind="database")
    insert_many(database, 5)
    parked = publisher.wait_for_log("parked")
    publisher.wait_for(lambda: len(holds(database)) == 5)
    said = publisher.get("/metrics")[1]
    publisher.stop()
    drain = relay.run(
        "publish", "--drain", database=database, settings={"outbox": {"topic": topic}}, expect=3
    )
    said += publisher.stderr + drain.stderr
    assert SECRET not in said
    assert "Failing row contains" not in said
    for error in (outage["error"], parked["error"], drain.logs("needs_attention")[0]["what"]):
        assert f"SQLSTATE {state}" in error
    assert "relay parked retry" in parked["error"]
    assert all(SECRET in error for error in database.column("SELECT error FROM relay.outbox_holds"))


def test_a_row_that_cannot_be_read_stays_out_of_logs(relay, database, topic):
    insert_many(database, 1, prefix="bad-")
    insert_many(database, 5)
    database.execute(
        f"""CREATE TYPE label AS ENUM ('good', 'bad');
            CREATE FUNCTION render(label) RETURNS text LANGUAGE sql AS
            $$ SELECT (CASE WHEN $1 = 'bad' THEN '{{{SECRET}' ELSE '{{1}}' END)::int[]::text $$;
            ALTER TABLE outbox ALTER payload DROP DEFAULT,
                ALTER payload TYPE label USING CASE WHEN {BAD} THEN 'bad' ELSE 'good' END::label;
            CREATE CAST (label AS text) WITH FUNCTION render"""
    )
    drain = relay.run(
        "publish", "--drain", database=database, settings={"outbox": {"topic": topic}}, expect=3
    )
    assert "SQLSTATE 22P02" in drain.logs("parked")[0]["error"]
    assert SECRET not in drain.stderr
    assert SECRET in database.value("SELECT error FROM relay.outbox_holds")


@pytest.mark.long
def test_50000_parked_aggregates_can_be_listed_beside_a_daemon_and_a_drain_ends(
    relay, database, topics, topic
):
    # Retries that never run out, so that some are always due.
    settings = {"outbox": {"topic": topic}, "retry": {"attempts": 1000, "backoff": "1s", "max_backoff": "1s"}}
    insert_many(database, 50_000, prefix="bad-", topic="not legal")
    insert_many(database, 1000)
    publisher = relay.start("publish", database=database, settings=settings)
    publisher.wait_for(lambda: topics.count(topic) == 1000, timeout=180)
    publisher.wait_for(lambda: database.value("SELECT count(*) = 50000 FROM relay.outbox_holds"))
    listed = json.loads(relay.run("parked", "list", "--json", database=database).stdout)
    assert (len(listed), {entry["state"] for entry in listed}) == (50_000, {"parked"})
    publisher.stop()

    insert_many(database, 1000)
    drain = relay.run("publish", "--drain", database=database, settings=settings, expect=3, timeout=180)
    assert "50000 parked" in drain.logs("needs_attention")[0]["what"]
    assert topics.count(topic) == 2000


@pytest.mark.long
def test_50000_aggregates_that_an_outage_stops_are_not_parked_and_a_drain_waits(
    relay, database, topics, topic
):
    insert_many(database, 50_000, prefix="bad-")
    database.execute(FAULTS["check"][1])
    drain = relay.start("publish", "--drain", database=database, settings={"outbox": {"topic": topic}})
    drain.wait_for_log("outage", kind="database")
    wait_for_failures(drain, 8)
    assert relay.run("parked", "list", database=database).stdout == "Nothing is parked.\n"
    database.execute(FAULTS["check"][2])
    assert (drain.wait(180), pending(database), drain.logs("parked")) == (0, [], [])
