"""Python and SQL handlers inside the batch's transaction."""

import contextlib
import sys
from datetime import UTC, datetime

import psycopg
import pytest

import relay
from relay.errors import ConfigError
from relay.inbox.apply.transactions import Undecided
from relay.postgres.errors import is_outage
from relay.sandbox import Postgres
from tests.inbox.harness import LocalSink, record
from tests.support.databases import Database
from tests.support.runner import Relay

TRACE = {"traceparent": "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01", "tracestate": "a=1,b=2"}
FIVE = [record("a1", "A"), record("b1", "B"), record("bad", "A"), record("a3", "A"), record("b2", "B")]


def note(event, conn):
    conn.execute("INSERT INTO effects (what) VALUES (%s)", [event.id])


def effects(sink):
    return sink.column("SELECT what FROM effects ORDER BY n")


def either_form(form, function):
    if form == "one":
        return {"function": function}
    return {"batch_function": lambda events, conn: [function(event, conn) for event in events]}


@pytest.fixture
def sql_sink(new_sink, tmp_path):
    def create(statement, **options):
        (tmp_path / "handler.sql").write_text(statement, "utf-8-sig")
        return new_sink(sql=tmp_path / "handler.sql", **options)

    return create


def test_a_handler_gets_every_field_and_a_repeat_is_dropped(new_sink):
    seen = []
    sink = new_sink(function=lambda event, conn: seen.append((event, event.payload)))
    headers = {
        "eventType": "Paid",
        "aggregateType": "order",
        "sequence": 7,
        "occurredAt": "2026-01-02T03:04:05Z",
    }
    first = record("e1", "ORD-1", {"total": 5}, **headers)
    assert sink.take(first, first, record("e2", "ORD-1", None)).duplicates == 1
    assert sink.take(first).duplicates == 1

    (event, payload), (tombstone, nothing) = seen
    assert isinstance(event, relay.Event)
    assert (event.id, event.type, event.aggregate_type, event.aggregate_id) == (
        "e1",
        "Paid",
        "order",
        "ORD-1",
    )
    assert (event.sequence, event.occurred_at) == (7, datetime(2026, 1, 2, 3, 4, 5, tzinfo=UTC))
    assert (payload, event.raw, event.headers["eventType"]) == ({"total": 5}, b'{"total": 5}', "Paid")
    assert (event.topic, event.partition, event.offset) == ("orders", 0, 0)
    assert (tombstone.raw, nothing, tombstone.sequence, tombstone.occurred_at) == (None,) * 4
    query = "SELECT processed_at IS NOT NULL, payload, headers FROM inbox_events WHERE consumer_name = %s"
    assert sink.rows(query, sink.name) == [(True, None, None)] * 2


def swallows(conn):
    with contextlib.suppress(psycopg.Error):
        conn.execute("SELECT 1 / 0")


def swallows_and_goes_on(conn):
    swallows(conn)
    conn.execute("SELECT 1")


def hides_its_commit(conn):
    with contextlib.suppress(psycopg.Error):
        conn.execute("COMMIT")


def writes_after_rolling_back(conn):
    conn.execute("ROLLBACK")
    conn.execute("INSERT INTO effects (what) VALUES ('escaped')")


def uses_with(conn):
    with conn:
        pass


MISDEEDS = {
    "raises": (lambda conn: {}["total"], "KeyError: 'total' (at test_code_handlers.py:"),
    "exits": (lambda conn: sys.exit(3), "SystemExit"),
    "sql error": (lambda conn: conn.execute("SELECT 1 / 0"), "division by zero"),
    "swallows": (swallows, "caught an SQL error"),
    "swallows and goes on": (swallows_and_goes_on, "division by zero"),
    "commit()": (lambda conn: conn.commit(), "cannot commit"),
    "rollback()": (lambda conn: conn.rollback(), "cannot roll back"),
    "close()": (lambda conn: conn.close(), "cannot close"),
    "with conn": (uses_with, "cannot commit"),
    "COMMIT": (lambda conn: conn.execute("COMMIT"), "cannot commit"),
    "hidden COMMIT": (hides_its_commit, "cannot commit"),
    "ROLLBACK": (writes_after_rolling_back, "roll back"),
    "ROLLBACK AND CHAIN": (lambda conn: conn.execute("ROLLBACK AND CHAIN"), "roll back"),
}


@pytest.mark.parametrize("form", ["one", "batch"])
@pytest.mark.parametrize("misdeed", MISDEEDS)
def test_a_failing_handler_parks_its_event_alone_and_leaves_no_trace(new_sink, form, misdeed):
    act, why = MISDEEDS[misdeed]
    mended = False

    def handler(event, conn):
        note(event, conn)
        if event.id == "bad" and not mended:
            act(conn)

    sink = new_sink(**either_form(form, handler))
    sink.take(*FIVE)
    for _ in range(2):  # as it arrives, and when it is tried again
        assert effects(sink) == sink.taken() == ["a1", "b1", "b2"]
        assert sink.aside() == {"bad": "parked", "a3": "held"}
        assert why in sink.error_of("bad")
        sink.retry_all()

    mended = True
    sink.retry_all()
    assert effects(sink) == ["a1", "b1", "b2", "bad", "a3"]
    assert sink.aside() == {}


def test_a_handler_may_catch_an_sql_error_inside_a_savepoint(new_sink):
    def handler(event, conn):
        with contextlib.suppress(psycopg.errors.DivisionByZero), conn.transaction():
            conn.execute("INSERT INTO effects (what) VALUES ('undone')")
            conn.execute("SELECT 1 / 0")
        note(event, conn)

    sink = new_sink(function=handler)
    sink.take(record("e1"))
    assert effects(sink) == ["e1"]


def unavailable(conn):
    raise relay.Unavailable("the tax service is down")


def wraps(conn):
    try:
        conn.execute("TABLE no_such_table")
    except psycopg.Error as error:
        raise RuntimeError("as an ORM would") from error


def swallows_an_outage(conn):
    with contextlib.suppress(psycopg.Error):
        conn.execute("DO $$ BEGIN RAISE disk_full; END $$")


@pytest.mark.parametrize("form", ["one", "batch"])
@pytest.mark.parametrize("act", [unavailable, wraps, swallows_an_outage])
def test_an_outage_blames_no_event_and_the_payload_is_fresh_afterwards(new_sink, form, act):
    down = True

    def handler(event, conn):
        event.payload.pop("once")
        note(event, conn)
        if down:
            act(conn)

    sink = new_sink(**either_form(form, handler))
    events = sink.read([record(id, key, {"once": 1}) for id, key in (("e1", "A"), ("e2", "B"))])
    with pytest.raises(Undecided) as raised:
        sink.write(events)
    assert is_outage(raised.value.cause)
    assert (effects(sink), sink.taken(), sink.aside()) == ([], [], {})
    down = False
    while events:
        events = events[sink.write(events).count :]
    assert effects(sink) == ["e1", "e2"]


def test_a_deferred_constraint_blames_its_event(db, new_sink):
    db.execute("ALTER TABLE effects ADD UNIQUE (what) DEFERRABLE INITIALLY DEFERRED")
    sink = new_sink(
        function=lambda e, conn: conn.execute("INSERT INTO effects (what) VALUES (%s)", [e.payload])
    )
    sink.take(record("e1", "A", "x"), record("e2", "B", "x"), record("e3", "C", "y"))
    assert (effects(sink), sink.aside()) == (["x", "y"], {"e2": "parked"})


@pytest.mark.parametrize("spans", [False, True])
def test_a_batch_ends_when_its_time_is_up_and_the_rest_is_still_new(new_sink, spans):
    sink = new_sink(function=note, spans=spans)
    events = sink.read([record("e1"), record("junk", "B", raw=b"{"), record("e2"), record("e3")])
    assert sink.write(events, out_of_time=lambda: True).count == 2
    assert (sink.taken(), sink.aside()) == (["e1"], {"junk": "parked"})
    sink.write(events[2:])
    assert effects(sink) == ["e1", "e2", "e3"]


def test_emitted_events_commit_with_the_batch_and_carry_their_causes_trace(new_sink):
    def handler(event, conn):
        relay.emit(conn, "invoice", event.id, "Due", {}, headers=event.payload)
        assert event.id != "bad"

    sink = new_sink(function=handler)
    own = {"traceparent": "00-own"}
    sink.take(
        record("traced", "A", {"x": "1"}, **TRACE),
        record("bad", "B", **TRACE),
        record("plain", "C"),
        record("own", "D", own, **TRACE),
    )
    emitted = sink.rows("SELECT aggregate_id, headers FROM outbox ORDER BY id")
    assert emitted == [("traced", {**TRACE, "x": "1"}), ("plain", None), ("own", own)]


def test_a_batch_handler_names_the_cause_of_what_it_emits(new_sink):
    def handler(events, conn):
        for event in events:
            relay.emit(conn, "invoice", event.id, "Due", {}, headers=event.payload, cause=event)

    sink = new_sink(batch_function=handler)
    own = {"traceparent": "00-own"}
    sink.take(record("traced", **TRACE), record("plain"), record("own", "A", own, **TRACE))
    assert sink.column("SELECT headers FROM outbox ORDER BY id") == [TRACE, None, own]


def test_a_batch_shrinks_when_the_server_has_no_room_for_its_locks():
    def handler(events, conn):
        query = "SELECT relay.emit('invoice', id, 'Due', '{}') FROM unnest(%s::text[]) id"
        conn.execute(query, [[event.id for event in events]])

    with Postgres({"max_connections": 10, "max_locks_per_transaction": 10}) as postgres:
        database = Database(postgres.superuser_url)
        with contextlib.closing(Relay()) as runner:
            runner.run("migrate", database=database)
        ids = [f"e{n}" for n in range(5000)]
        with contextlib.closing(LocalSink(database, batch_function=handler)) as sink:
            assert sink.take(*map(record, ids)).count < len(ids)
            assert (sink.column("SELECT aggregate_id FROM outbox ORDER BY id"), sink.aside()) == (ids, {})


def test_sql_gets_every_parameter_in_the_type_that_its_place_needs(db, sql_sink):
    db.execute("""CREATE TABLE view (id uuid, key bigint, type text, kind text, sequence bigint, at timestamptz,
                  total numeric, raw bytea, note text, topic text, place bigint, share text)""")
    sink = sql_sink("""
        -- It's 100% literal here: %(nothing)s
        INSERT INTO view
        VALUES (%(event_id)s, %(aggregate_id)s, %(event_type)s, %(aggregate_type)s, %(sequence)s, %(occurred_at)s,
                (%(payload)s ->> 'total')::numeric, %(raw)s, %(headers)s ->> 'note', %(topic)s,
                %(partition)s + %(offset)s + 7 % 4, '50%');
    """)
    id, raw = "0e4ad2b2-6f0e-4d7a-9a39-1d5f3c7e8a10", b'{"total": 12345678901234567890.10}'
    hostile = "'); DROP TABLE view; --"
    headers = {"eventType": hostile, "aggregateType": "order", "sequence": 9, "note": "é"}
    sink.take(record(id, "42", raw=raw, occurredAt="2026-01-02T03:04:05Z", **headers))
    at = datetime(2026, 1, 2, 3, 4, 5, tzinfo=UTC)
    assert sink.rows("SELECT id::text, key, type, kind, sequence, at, total::text, raw FROM view") == [
        (id, 42, hostile, "order", 9, at, "12345678901234567890.10", raw)
    ]
    assert sink.rows("SELECT note, topic, place, share FROM view") == [("é", "orders", 3, "50%")]


def test_sql_runs_in_order_parks_a_bad_event_and_emits_with_the_trace(sql_sink):
    sink = sql_sink("""
        WITH noted AS (INSERT INTO effects (what) VALUES (%(event_id)s))
        SELECT relay.emit('invoice', %(aggregate_id)s, 'Due', to_jsonb(10 / (%(payload)s)::int))
    """)
    sink.take(record("a1", "A", 5, **TRACE), record("a2", "A", 0), record("a3", "A", 1), record("b1", "B", 2))
    assert (effects(sink), sink.aside()) == (["a1", "b1"], {"a2": "parked", "a3": "held"})
    assert sink.rows("SELECT payload, headers FROM outbox ORDER BY id") == [(2, TRACE), (5, None)]


def test_a_column_that_sql_has_lost_is_not_the_events_fault(db, sql_sink):
    sink = sql_sink("INSERT INTO effects (what) VALUES (%(event_id)s)")
    db.execute("ALTER TABLE effects RENAME what TO other")
    with pytest.raises(Undecided) as raised:
        sink.take(record("e1"), record("e2", "B"))
    assert isinstance(raised.value.cause, psycopg.errors.UndefinedColumn)
    assert sink.aside() == {}


@pytest.mark.parametrize(
    ("statement", "why"),
    [
        ("INSERT INTO nowhere VALUES (1)", '"nowhere" does not exist'),
        ("INSERT INTO effects (whta) VALUES (%(event_id)s)", '"whta"'),
        ("SELECT %(order_id)s", "no parameter %(order_id)s. There are: event_id"),
        ("SELECT 1; SELECT 2", "one statement"),
        ("SELECT %(event_id)s IS NULL", "Give the parameter a type"),
        ("COMMIT", "must hold one SELECT"),
        ("-- nothing yet\n", "must hold one SELECT"),
    ],
)
def test_wrong_sql_is_refused_at_start(sql_sink, statement, why):
    with pytest.raises(ConfigError) as raised:
        sql_sink(statement)
    assert why in str(raised.value)
    assert "handler.sql" in str(raised.value)


async def asynchronous(event, conn):
    pass


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("no_such_module:handle", "cannot import"),
        (f"{__name__}:absent", "cannot import"),
        (f"{__name__}:FIVE", "not a function"),
        (f"{__name__}:swallows", r"must take \(event, conn\)"),
        (f"{__name__}:asynchronous", "no async"),
    ],
)
def test_a_wrong_function_is_refused_at_start(new_sink, name, why):
    with pytest.raises(ConfigError, match=why):
        new_sink(python=name)
