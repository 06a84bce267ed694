"""Which successes count as evidence against an event, with the sink's transactions stepped by the test."""

import pytest

from relay import Unavailable
from tests.inbox.harness import record


def time_out(conn):
    conn.execute("DO $$ BEGIN RAISE query_canceled; END $$")


def retry_now(db, sink):
    db.execute("UPDATE relay.sink_holds SET retry_at = now() WHERE sink = %s", [sink.name])
    sink.retry_once()


def test_an_outage_that_begins_while_aggregates_wait_parks_none_of_them(db, new_sink):
    outage = False

    def handler(event, conn):
        if outage:
            time_out(conn)
        if event.id.startswith("waits"):
            raise Unavailable("down")
        conn.execute("SELECT")

    sink = new_sink(function=handler)
    sink.take(record("waits", "A"), record("good-1", "B"))
    retry_now(db, sink)
    sink.take(record("good-2", "B"))
    outage = True
    for _ in range(3):
        retry_now(db, sink)
    assert sink.aside() == {"waits": "waiting"}


@pytest.mark.parametrize("witness_uses_the_database", [False, True])
def test_an_event_that_the_handler_ignores_does_not_get_another_parked(new_sink, witness_uses_the_database):
    def handler(event, conn):
        if event.id == "paid":
            time_out(conn)
        elif witness_uses_the_database:
            conn.execute("SELECT")

    sink = new_sink(function=handler)
    sink.take(record("paid", "A"), record("viewed", "B"))
    assert sink.aside() == {"paid": "parked" if witness_uses_the_database else "waiting"}
    assert sink.taken() == ["viewed"]
