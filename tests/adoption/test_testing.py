"""`relay.testing`. No test here has a broker."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import partial

import psycopg
import pytest
from psycopg.types.json import Jsonb

import relay
from relay import schema
from relay.errors import ConfigError, RelayError
from relay.idempotency import once
from relay.saga import Declined, Saga, Step, participant
from relay.testing import Delivered, clear, deliver, emitted, fire_scheduled, make_event, run_saga
from tests.inbox.handlers.manual import block
from tests.support.clients import SYNCHRONOUS, open_client, sqlalchemy_url

EFFECTS = "SELECT what FROM effects ORDER BY n"
ON_PSYCOPG2 = [name for name in SYNCHRONOUS if "psycopg2" in name]


def record(event, conn):
    conn.execute("INSERT INTO effects (what) VALUES (%s)", [event.id])
    if statement := event.payload.get("run"):
        conn.execute(statement)
    if event.payload.get("bad"):
        raise ValueError("no such product")


def events(*ids, **payloads):
    """Each id's first letter is its aggregate."""
    return [make_event(payloads.get(id, {}), id=id, aggregate_id=id[0]) for id in ids]


def effects(conn):
    return [what for (what,) in conn.execute(EFFECTS)]


@pytest.fixture(params=["autocommit", "transaction"])
def conn(request, db):
    return db.connect(autocommit=request.param == "autocommit")


def test_a_made_event_is_like_an_emitted_one(db):
    conn, payload = db.connect(), {"total": Decimal("1.50")}
    relay.emit(conn, "order", 7, "Paid", payload, event_id="e", headers={"x": "1"})
    [real] = emitted(conn)
    made = make_event(
        payload, id="e", type="Paid", aggregate_type="order", aggregate_id=7, headers={"x": "1"}
    )
    for name in ("id", "type", "aggregate_type", "aggregate_id", "payload", "topic"):
        assert getattr(made, name) == getattr(real, name)
    assert made.headers.keys() == real.headers.keys()
    assert type(real) is type(made) is relay.Event


def test_a_made_event_takes_the_values_that_emit_takes(db):
    conn, payload = db.connect(), Jsonb(0, lambda _: "1.10")
    given = {"event_id": 0, "headers": {"n": 1, "yes": True, "total": Decimal("1.50"), "none": None}}
    relay.emit(conn, "order", 7, "Paid", payload, **given)
    [real], made = emitted(conn), make_event(payload, **given)
    assert (made.id, made.raw) == (real.id, real.raw) == ("0", b"1.10")
    assert [made.headers[name] for name in given["headers"]] == [
        real.headers[name] for name in given["headers"]
    ]
    assert make_event(bytearray(b"\xff")).raw == b"\xff"


def test_sqlalchemys_url_is_taken(db):
    event_id = relay.emit(db.connect(autocommit=True), "order", 1, "Paid", {})
    assert [event.id for event in emitted(sqlalchemy_url(db.url, "asyncpg"))] == [event_id]


def test_made_events_differ_unless_told_otherwise():
    first, second, at = make_event(), make_event(), datetime(2026, 1, 2, tzinfo=UTC)
    assert first.payload == {}
    assert first.id != second.id and first.aggregate_id != second.aggregate_id
    assert first.sequence < second.sequence
    told = make_event(None, event_id="e", event_type="Gone", sequence=0, occurred_at=at)
    assert (told.id, told.type, told.raw, told.sequence, told.occurred_at) == ("e", "Gone", None, 0, at)


@pytest.mark.parametrize("client", SYNCHRONOUS, indirect=True)
def test_events_are_read_fired_and_cleared_inside_the_tests_transaction(db, client):
    conn, committed = client.conn, relay.emit(db.connect(autocommit=True), "order", 0, "Old", None)
    relay.emit(conn, "order", "é", "Placed", {"n": 1}, topic="own", headers={"n": "1"})
    for minutes in (30, 10, 20):
        relay.emit_at(conn, timedelta(minutes=minutes), "order", 1, f"After{minutes}", {})
    old, placed = emitted(conn)
    assert (old.id, old.raw, old.topic) == (committed, None, "outbox.event.order")
    assert (placed.aggregate_id, placed.payload, placed.topic, placed.headers["n"]) == (
        "é",
        {"n": 1},
        "own",
        "1",
    )

    assert fire_scheduled(conn, datetime.now(UTC)) == []
    assert [event.type for event in fire_scheduled(conn, timedelta(minutes=25))] == ["After10", "After20"]
    assert [event.type for event in fire_scheduled(conn)] == ["After30"]
    assert len(emitted(conn)) == 5
    clear(conn)
    assert emitted(conn) == []
    client.end(commit=False)
    assert [event.id for event in emitted(db.url)] == [committed]


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
def test_an_asynchronous_session_goes_through_run_sync(db, driver):
    with open_client(f"async_sqlalchemy-session-{driver}", db.url) as client:
        event_id = client.call(relay, "emit", "order", 1, "Paid", {})
        with pytest.raises(TypeError, match="run_sync"):
            emitted(client.conn)
        [event] = client.wait(client.conn.run_sync(emitted))
        client.end(commit=True)
        assert client.wait(client.conn.run_sync(lambda conn: deliver(record, event, conn))).applied == [
            event_id
        ]
        client.end(commit=True)
    assert db.column(EFFECTS) == [event_id]


def test_an_adopted_outbox_is_read_by_its_settings(db):
    conn = db.connect()
    conn.execute(
        "CREATE TABLE theirs (seq bigserial, key text, body text, tenant text, published_at timestamp)"
    )
    columns = {"id": "seq", "event_id": "seq", "aggregate_id": "key", "payload": "body"}
    outbox = {
        "table": "theirs",
        "columns": columns,
        "topic": "t.{tenant}",
        "header_columns": {"who": "tenant"},
    }
    settings = {"outbox": outbox | {"format": "connect-schema"}}
    schema.upgrade(conn, settings)
    conn.execute("INSERT INTO theirs (key, body, tenant) VALUES ('k', '[1]', 'eu')")
    [event] = emitted(conn, settings=settings)
    assert (event.id, event.aggregate_id, event.payload, event.topic) == ("1", "k", [1], "t.eu")
    assert event.headers["who"] == "eu"


@pytest.mark.parametrize("client", ["sqlalchemy-session-psycopg", "psycopg2-plain"], indirect=True)
def test_of_many_outboxes_the_one_on_the_search_path_is_read(client):
    conn, settings = client.conn, {"outbox": {"tables": ["tenant_*.outbox"]}}
    client.execute("CREATE SCHEMA tenant_a; CREATE SCHEMA tenant_b")
    schema.upgrade(conn, settings)
    with pytest.raises(RelayError, match="search_path has 0 of the outboxes"):
        emitted(conn, settings=settings)
    for tenant in ("tenant_a", "tenant_b"):
        client.execute(f"SET LOCAL search_path = {tenant}, public")
        relay.emit_at(conn, timedelta(1), "order", 1, tenant, {})
        assert [event.type for event in fire_scheduled(conn, settings=settings)] == [tenant]
        assert [event.type for event in emitted(conn, settings=settings)] == [tenant]
    clear(conn)
    client.execute("SET LOCAL search_path = tenant_a")
    assert emitted(conn) == []


def test_what_a_daemon_would_refuse_is_raised(db):
    conn = db.connect()
    relay.emit(conn, "order", 1, "Paid", {}, event_id="taken")
    relay.emit_at(conn, timedelta(1), "order", 1, "Late", {}, event_id="taken")
    with pytest.raises(RelayError, match="refused the scheduled event taken: duplicate key"):
        fire_scheduled(conn)
    conn.execute("UPDATE outbox SET headers = '[]'")
    with pytest.raises(RelayError, match=r"would park row .* must be a JSON object"):
        emitted(conn)


def test_repeats_are_dropped_and_a_failure_holds_only_its_aggregate(conn):
    first = deliver(record, events("a1", "b1", "a2", "a1", "a3", "b2", a2={"bad": True}), conn)
    assert (first.applied, first.duplicates, first.held) == (["a1", "b1", "b2"], 1, ["a3"])
    assert list(first.parked) == ["a2"]
    assert first.parked["a2"].startswith("ValueError: no such product (at test_testing.py:")

    second = deliver(record, events("b2", "a4", "b3"), conn)
    assert second == Delivered(["b3"], 1, first.parked, {}, ["a3", "a4"])
    assert effects(conn) == ["a1", "b1", "b2", "b3"]


def test_a_retry_releases_the_held_events_in_order(conn):
    def fixed(event, conn):
        conn.execute("INSERT INTO effects (what) VALUES (%s)", [event.id])

    deliver(record, events("a1", "a2", "a3", a1={"bad": True}), conn, sink="s")
    assert deliver(record, [], conn, sink="s", retry=True).held == ["a2", "a3"]
    assert deliver(fixed, events("a4"), conn, sink="s", retry=True) == Delivered(effects(conn), 0, {}, {}, [])
    assert effects(conn) == ["a1", "a2", "a3", "a4"]


def test_each_function_is_a_sink_of_its_own(conn):
    seen, [event] = [], events("a1")
    deliver(record, event, conn)
    deliver(lambda batch, conn: seen.append([e.id for e in batch]), [event, *events("b1")], conn, batch=True)
    assert seen == [["a1", "b1"]]


def test_so_are_functions_that_share_a_name(db):
    conn, seen, [event] = db.connect(), [], events("a1")

    def note(what, event, conn):
        seen.append(what)

    closures = [lambda event, conn, what=what: seen.append(what) for what in "ab"]
    for handler in 2 * [*closures, partial(note, "c"), partial(note, "d")]:
        deliver(handler, event, conn)
    assert seen == list("abcd")


@pytest.mark.parametrize("interruption", [KeyboardInterrupt, pytest.fail.Exception])
def test_what_ends_a_test_is_not_parked(conn, interruption):
    def handler(event, conn):
        record(event, conn)
        raise interruption("stop")

    with pytest.raises(interruption):
        deliver(handler, events("a1"), conn, sink="s")
    assert deliver(record, events("a1"), conn, sink="s") == Delivered(["a1"], 0, {}, {}, [])
    assert effects(conn) == ["a1"]
    with pytest.raises(TypeError, match="a handler is a function"):
        deliver(None, events("b1"), conn)


@pytest.mark.parametrize(
    ("misdeed", "why"),
    [
        (lambda conn: conn.commit(), "cannot commit"),
        (lambda conn: conn.rollback(), "cannot roll back"),
        (lambda conn: conn.close(), "cannot close"),
        (lambda conn: conn.execute("SELECT 1 / 0"), "division by zero"),
    ],
)
def test_a_handler_cannot_end_the_transaction(conn, misdeed, why):
    def handler(event, conn):
        record(event, conn)
        if event.id == "a1":
            misdeed(conn)

    conn.execute("INSERT INTO effects (what) VALUES ('set up')")
    assert why in deliver(handler, events("a1", "b1"), conn).parked["a1"]
    assert effects(conn) == ["set up", "b1"]


@pytest.mark.parametrize("statement", ["COMMIT", "ROLLBACK"])
def test_nor_can_it_with_sql_and_the_test_is_told_if_its_transaction_went(db, statement):
    given, conn = events("a1", "b1", a1={"run": statement}), db.connect()
    with pytest.warns(RuntimeWarning, match="the test's own transaction"):
        assert list(deliver(record, given, conn).parked) == ["a1"]
    assert effects(conn) == ["b1"]
    conn.rollback()
    assert db.column(EFFECTS) == []
    assert list(deliver(record, given, db.url).parked) == ["a1"]
    assert db.column(EFFECTS) == ["b1"]


def test_an_outage_is_raised_unless_another_aggregate_succeeds(conn):
    def handler(event, conn):
        if event.aggregate_id == "a":
            raise relay.Unavailable("the bank is down")
        record(event, conn)

    with pytest.raises(relay.Unavailable, match="the bank is down"):
        deliver(handler, events("a1"), conn)
    with pytest.raises(psycopg.errors.UndefinedTable):
        deliver(record, events("c1", c1={"run": "TABLE missing"}), conn)
    result = deliver(handler, events("a1", "a2", "b1"), conn)
    assert (result.applied, result.parked, list(result.waiting), result.held) == (["b1"], {}, ["a1"], ["a2"])


@pytest.mark.parametrize("client", [name for name in SYNCHRONOUS if name not in ON_PSYCOPG2], indirect=True)
def test_a_handler_runs_in_the_tests_transaction(db, client):
    def handler(event, conn):
        relay.emit(conn, "copy", 1, "Seen", effects(conn))

    assert deliver(handler, events("a1"), client.conn).applied == ["a1"]
    client.execute("INSERT INTO effects (what) VALUES ('uncommitted')")
    deliver(handler, events("a2"), client.conn)
    assert [event.payload for event in emitted(client.conn)] == [[], ["uncommitted"]]
    client.end(commit=False)
    assert db.value("SELECT count(*) FROM inbox_events") == 0


def test_the_tests_connection_is_left_as_it_was(db):
    conn, notices = db.connect(prepare_threshold=0), []
    conn.add_notice_handler(lambda notice: notices.append(notice.message_primary))
    conn.execute("SET LOCAL lock_timeout = '7s'")
    settings = "SELECT name, setting FROM pg_settings WHERE name !~ '^plpgsql'"
    before = conn.execute(settings).fetchall()
    deliver(record, events("a1", "b1", a1={"bad": True}), conn)
    assert conn.execute(settings).fetchall() == before
    conn.execute("DO $$ BEGIN RAISE NOTICE 'heard'; END $$")
    assert notices == ["heard"]


@pytest.mark.parametrize("client", ON_PSYCOPG2, indirect=True)
def test_on_psycopg2_a_handler_gets_a_connection_of_its_own(db, client):
    client.execute("INSERT INTO effects (what) VALUES ('set up')")
    with pytest.raises(RelayError, match="Commit first"):
        deliver(record, events("a1"), client.conn)
    client.end(commit=True)
    assert deliver(record, events("a1"), client.conn).applied == ["a1"]
    assert db.column(EFFECTS) == ["set up", "a1"]


def test_a_sink_of_the_settings_runs_with_its_own_rules(db):
    conn = db.connect()
    conn.execute("CREATE TABLE totals (id text PRIMARY KEY, total numeric)")
    upsert = {"table": "totals", "key": ["id"], "columns": {"id": "aggregate_id", "total": "payload.total"}}
    sinks = {
        "totals": {"upsert": upsert, "event_types": ["Paid"], "format": "debezium"},
        "files": {"format": "bytes", "event_id": "payload.id"},
        "hooks": {"call": "builtins:print"},
    }
    given = [make_event({"total": n}, type=kind, aggregate_id=1) for n, kind in enumerate(["Paid", "Other"])]
    settings = {"sinks": sinks}
    deliver("totals", given, conn, settings=settings)
    assert conn.execute("TABLE totals").fetchall() == [("1", 0)]
    assert deliver("files", make_event(b'{"id": "f"}'), conn, settings=settings).applied == ["f"]
    for name, why in {"hooks": "calls out", "other": "They have: totals, files, hooks"}.items():
        with pytest.raises(ConfigError, match=why):
            deliver(name, given, conn, settings=settings)


CHECKOUT = Saga(
    "checkout",
    [
        Step("reserve", topic="stock", command="Reserve", compensation="Release", compensation_retries=1),
        Step("charge", topic="cards", command="Charge", compensation="Refund", retries=2, timeout=3600),
    ],
    outcome_topic="cards",
)


def working(*kinds, **faults):
    def work(kind):
        def run(command, conn):
            conn.execute("INSERT INTO effects (what) VALUES (%s)", [kind])
            if kind in faults:
                raise faults[kind]
            return {kind: command.saga_id}

        return run

    return participant({kind: work(kind) for kind in kinds})


STOCK, CARDS = working("Reserve", "Release"), working("Charge", "Refund")
DECLINING = working("Charge", Charge=Declined("no funds"))


@pytest.mark.parametrize(
    ("stock", "cards", "status", "done"),
    [
        (STOCK, CARDS, "completed", ["Reserve", "Charge"]),
        (STOCK, DECLINING, "compensated", ["Reserve", "Release"]),
        (STOCK, working("Charge", "Refund", Charge=KeyError()), "compensated", ["Reserve", "Release"]),
        (working("Reserve", "Release", Release=KeyError()), DECLINING, "stuck", ["Reserve"]),
        (STOCK, None, "stuck", ["Reserve"]),
    ],
)
def test_a_saga_runs_to_its_end(conn, stock, cards, status, done):
    CHECKOUT.start(conn, 1, {"price": 5})
    CHECKOUT.start(conn, 2)
    end = run_saga(conn, CHECKOUT, 1, {"stock": stock, "cards": cards})
    assert (end.status, effects(conn)) == (status, done)
    assert end.data.items() >= {"price": 5, "Reserve": "1"}.items()
    assert (end.cause is None) == (status == "completed")
    assert run_saga(conn, "checkout", 1, {"stock": stock, "cards": cards}) == end
    assert {event.aggregate_id for event in emitted(conn)} == {"1"}


def test_a_saga_that_cannot_be_run_says_why(conn):
    with pytest.raises(RelayError, match="start"):
        run_saga(conn, CHECKOUT, 1, {})
    CHECKOUT.start(conn, 1)
    with pytest.raises(RelayError, match="cards, which has no participant"):
        run_saga(conn, CHECKOUT, 1, {"stock": STOCK})
    with pytest.raises(RelayError, match="parked: this participant has no function for Charge"):
        run_saga(conn, CHECKOUT, 1, {"stock": STOCK, "cards": STOCK})


def test_clearing_leaves_what_a_migration_made_and_nothing_else(db):
    def counts():
        tables = "SELECT format('%I.%I', schemaname, tablename) FROM pg_tables WHERE schemaname IN ('relay', 'public')"
        return {
            name: conn.execute(f"SELECT count(*) FROM {name}").fetchone()[0] for name in db.column(tables)
        }

    conn = db.connect(autocommit=True)
    before = counts()
    CHECKOUT.start(conn, 1)
    run_saga(conn, CHECKOUT, 1, {"stock": STOCK, "cards": CARDS})
    relay.emit_at(conn, timedelta(1), "order", 1, "Late", {})
    once(conn, "scope", "key", None, dict)
    ordered = {"sinks": {"s": {"check_order": True}}}
    deliver(record, events("a1", "a2", "b1", a1={"bad": True}), conn, sink="s", settings=ordered)
    assert sum(count > before[name] for name, count in counts().items()) == 10
    clear(conn)
    assert counts() == before | {"public.effects": 3}


def test_the_manuals_tests_pass(db):
    conn, page = db.connect(), {}
    conn.execute("CREATE TABLE balances (account text PRIMARY KEY, cents bigint CHECK (cents >= 0))")
    for heading in ("Handlers", "Events that your code writes"):
        exec(block("testing.md", heading, "python"), page)
    tests = [test for name, test in page.items() if name.startswith("test_")]
    assert len(tests) == 2
    for test in tests:
        test(conn)
