"""The Python API on every kind of connection and session."""

import asyncio
import subprocess
import sys
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from enum import StrEnum
from uuid import UUID

import asyncpg
import psycopg2.pool
import pytest
import sqlalchemy
from psycopg.types.json import Jsonb
from sqlalchemy import orm
from sqlalchemy.ext.asyncio import create_async_engine

import relay
from relay import idempotency, schema
from relay.idempotency import KeyInUse, KeyReused, once, once_async
from relay.saga import Saga, Step
from tests.support.clients import ASYNCHRONOUS, SYNCHRONOUS, open_client, point_django_at, sqlalchemy_url

every_client = pytest.mark.parametrize("client", SYNCHRONOUS + ASYNCHRONOUS, indirect=True)

AWKWARD = "'%s %(a)s %% :name $1 \\ é 😀"
SAGA = Saga("booking", [Step("hold", topic="seats", command="Hold")])
WRITTEN = """
SELECT (SELECT count(*) FROM outbox), (SELECT count(*) FROM relay.scheduled_events),
       (SELECT count(*) FROM relay.saga_instance), (SELECT count(*) FROM relay.idempotency_keys)
"""


class Kind(StrEnum):
    PAID = "Paid"


def work_for(client, answer, what="work"):
    """Writes a row, and returns `answer` or raises it."""

    def finish():
        if isinstance(answer, Exception):
            raise answer
        return answer

    def work():
        client.execute(f"INSERT INTO effects (what) VALUES ('{what}')")
        return finish()

    async def work_async():
        await client.execute(f"INSERT INTO effects (what) VALUES ('{what}')")
        return finish()

    return work_async if client.runner else work


@every_client
def test_each_call_joins_the_transaction_even_as_its_first_statement(db, client):
    calls = [
        (relay, "emit", "order", 1, "Paid", {}),
        (relay, "emit_at", timedelta(hours=1), "order", 1, "Late", {}),
        (SAGA, "start", 1),
        (idempotency, "once", "scope", "key", None, work_for(client, 1)),
    ]
    # On an idle psycopg connection, `once` has a transaction of its own, like any `with conn.transaction()`.
    for call in calls[:3] if hasattr(client.conn, "pgconn") else calls:
        client.call(*call)
        client.end(commit=False)
        assert db.execute(WRITTEN) == [(0, 0, 0, 0)]
    for call in calls:
        client.call(*call)
    assert db.execute(WRITTEN) == [(0, 0, 0, 0)]
    client.end(commit=True)
    assert db.execute(WRITTEN) == [(1, 1, 1, 1)]


@every_client
def test_values_are_encoded_alike(db, client):
    payload = {"total": Decimal("12.50"), "day": date(2026, 1, 2), "ref": UUID(int=1), "note": AWKWARD}
    options = {"headers": {"x": AWKWARD}, "topic": "t", "event_id": AWKWARD}
    assert client.call(relay, "emit", "order", AWKWARD, Kind.PAID, payload, **options) == AWKWARD
    for other in (None, "text", [1, 2.5], Jsonb(None), Jsonb(0, lambda _: "1.10")):
        assert UUID(client.call(relay, "emit", "order", 7, "Other", other))
    assert client.call(SAGA, "start", UUID(int=2), payload, traceparent="00-a-b-01") is True
    assert client.call(SAGA, "start", UUID(int=2)) is False
    client.end(commit=True)

    stored = {"total": "12.50", "day": "2026-01-02", "ref": str(UUID(int=1)), "note": AWKWARD}
    first = db.execute("SELECT aggregate_id, event_type, payload, headers, topic FROM outbox ORDER BY id")[0]
    assert first == (AWKWARD, "Paid", stored, {"x": AWKWARD}, "t")
    others = db.column("SELECT payload::text FROM outbox ORDER BY id")[1:]
    assert others == [None, '"text"', "[1, 2.5]", "null", "1.10"]
    assert db.execute("SELECT data, trace FROM relay.saga_instance") == [
        (stored, {"traceparent": "00-a-b-01"})
    ]


@pytest.fixture(scope="module")
def _bytes_outbox(_module_database):
    conn = _module_database.connect()
    conn.execute(
        'CREATE TABLE "b%s:x" (LIKE outbox INCLUDING ALL); ALTER TABLE "b%s:x" DROP payload, ADD payload bytea'
    )
    schema.upgrade(conn, {"outbox": {"table": '"b%s:x"'}})
    conn.commit()


@every_client
@pytest.mark.usefixtures("_bytes_outbox")
def test_bytes_go_to_an_outbox_that_takes_them(db, client):
    for payload in (b"\0\xff'", memoryview(b"view")):
        client.call(relay, "emit", "file", 1, "Sent", payload, function="relay.emit_b%s:x")
    client.call(relay, "emit_at", timedelta(1), "file", 1, "Sent", b"\0", function="relay.emit_at_b%s:x")
    client.end(commit=True)
    assert db.column('SELECT payload FROM "b%s:x" ORDER BY id') == [b"\0\xff'", b"view"]
    assert db.column("SELECT payload_bytes FROM relay.scheduled_events") == [b"\0"]
    with pytest.raises(TypeError, match=r"relay\.emit takes no bytes"):
        client.call(relay, "emit", "file", 1, "Sent", b"x")


@every_client
def test_events_are_scheduled_replaced_and_cancelled(db, client):
    due = datetime(2040, 1, 2, 3, 4, 5, 6, timezone(timedelta(hours=5, minutes=30)))
    client.call(relay, "emit_at", timedelta(0), "order", 1, "Early", {}, schedule_key=AWKWARD)
    kept = client.call(relay, "emit_at", due, "order", 1, "Late", {"n": Decimal("1.0")}, schedule_key=AWKWARD)
    client.call(relay, "emit_at", timedelta(days=400), "order", 2, "Later", None, schedule_key="other")
    client.end(commit=True)
    rows = "SELECT event_id, due, payload FROM relay.scheduled_events WHERE aggregate_id = '1'"
    assert db.execute(rows) == [(kept, due, {"n": "1.0"})]
    delay = db.value("SELECT due - scheduled_at FROM relay.scheduled_events WHERE aggregate_id = '2'")
    assert timedelta(days=400) <= delay < timedelta(days=400, minutes=5)

    assert client.call(relay, "cancel_scheduled", AWKWARD) is True
    client.end(commit=False)
    assert [client.call(relay, "cancel_scheduled", AWKWARD) for _ in range(2)] == [True, False]
    client.end(commit=True)
    assert db.execute(rows) == []


@pytest.mark.parametrize(
    ("due", "error", "why"),
    [
        (datetime(2040, 1, 1), ValueError, "due has no time zone"),
        (date(2040, 1, 1), TypeError, "not a date"),
        (1800, TypeError, "a datetime or a timedelta"),
    ],
)
def test_a_due_time_that_could_mean_two_things_is_refused(db, due, error, why):
    conn = db.connect()
    with pytest.raises(error, match=why):
        relay.emit_at(conn, due, "order", 1, "Late", {})
    assert relay.emit_at(conn, datetime.now(UTC), "order", 1, "Late", {})


@every_client
def test_a_key_runs_its_work_once_and_a_refusal_spares_the_transaction(db, client):
    def request(key, body, answer):
        return client.call(
            idempotency, "once", "scope", key, body, work_for(client, answer), keep=timedelta(2)
        )

    client.wait(client.execute("INSERT INTO effects (what) VALUES ('before')"))
    with pytest.raises(ZeroDivisionError):
        request("k", {"a": 1}, ZeroDivisionError())
    assert request("k", {"a": 1}, {"total": Decimal("1.50")}) == ({"total": "1.50"}, False)
    assert request("k", {"a": 1}, "unused") == ({"total": "1.50"}, True)
    with pytest.raises(KeyReused, match=r"^this idempotency key was used with another request$"):
        request("k", {"a": 2}, "unused")
    other = db.connect()
    other.execute("SELECT relay.idempotency_begin('scope', %s, '')", [str(UUID(int=1))])
    with pytest.raises(KeyInUse, match=r"^the first request .* running$"):
        request(UUID(int=1), None, "unused")
    client.end(commit=True)
    assert db.column("SELECT what FROM effects ORDER BY n") == ["before", "work"]
    assert db.value("SELECT expires_at - created_at FROM relay.idempotency_keys") == timedelta(2)


def test_in_autocommit_a_key_gets_a_transaction_of_its_own(db):
    def fail(cursor):
        cursor.execute("INSERT INTO effects (what) VALUES ('failed')")
        raise ZeroDivisionError

    async def with_asyncpg():
        conn = await asyncpg.connect(db.url)
        await once_async(conn, "scope", "asyncpg", None, lambda: conn.fetchval("SELECT 1"))
        await conn.close()

    plain, django = psycopg2.connect(db.url), point_django_at(db.url)
    plain.autocommit = True
    for key, conn in {"psycopg2": plain, "django": django}.items():
        with pytest.raises(ZeroDivisionError):
            once(conn, "scope", key, None, lambda conn=conn: fail(conn.cursor()))
        once(conn, "scope", key, None, lambda: 1)
    with pytest.raises(ZeroDivisionError), plain:  # a transaction, in spite of autocommit
        once(plain, "scope", "rolled back", None, lambda: 1)
        raise ZeroDivisionError
    asyncio.run(with_asyncpg())
    assert db.column("SELECT key FROM relay.idempotency_keys ORDER BY key") == [
        "asyncpg",
        "django",
        "psycopg2",
    ]
    assert db.column("SELECT what FROM effects") == []
    plain.close()
    django.close()


class Base(orm.DeclarativeBase):
    pass


class Effect(Base):
    __tablename__ = "effects"
    n: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    what: orm.Mapped[str]


@pytest.mark.parametrize("client", ["sqlalchemy-session-psycopg2"], indirect=True)
def test_a_session_writes_its_rows_before_the_aggregate_is_locked(client):
    client.conn.add(effect := Effect(what="pending"))
    with client.conn.no_autoflush:
        relay.emit(client.conn, "order", 1, "Paid", {})
    assert effect.n is None
    relay.emit(client.conn, "order", 1, "Paid", {})
    assert effect.n is not None


@pytest.mark.parametrize("hook", ["before_flush", "after_flush", "before_commit"])
@pytest.mark.parametrize("client", ["sqlalchemy-session-psycopg"], indirect=True)
def test_a_sessions_hook_can_emit(db, client, hook):
    sqlalchemy.event.listen(client.conn, hook, lambda session, *_: relay.emit(session, "order", 1, hook, {}))
    client.conn.add(Effect(what="pending"))
    client.end(commit=True)
    assert db.column("SELECT event_type FROM outbox") == [hook]


@pytest.mark.parametrize(
    ("client", "error"),
    [("async_sqlalchemy-session-asyncpg", "sqlalchemy.exc"), ("django-proxy", "django.db.utils")],
    indirect=["client"],
)
def test_an_error_is_the_librarys_own(client, error):
    with pytest.raises(Exception, match="event_id is empty") as raised:
        client.call(relay, "emit", "order", 1, "Paid", {}, event_id="")
    assert type(raised.value).__module__ == error


@every_client
def test_the_wrong_one_of_sync_and_async_is_refused(client):
    calls = [
        (relay, "emit", "order", 1, "Paid", {}),
        (relay, "emit_at", timedelta(1), "order", 1, "Late", {}),
        (relay, "cancel_scheduled", "key"),
        (SAGA, "start", 1),
        (idempotency, "once", "scope", "key", None, dict),
    ]
    for owner, name, *arguments in calls:
        if client.runner:
            with pytest.raises(TypeError, match=f"is asynchronous. Use `await {name}_async"):
                getattr(owner, name)(client.conn, *arguments)
        else:
            with pytest.raises(TypeError, match=rf"is synchronous. Use `{name}\("):
                asyncio.run(getattr(owner, f"{name}_async")(client.conn, *arguments))


def test_what_has_no_transaction_is_refused_without_showing_its_password(db):
    from django.db import connections

    async def with_pool():
        async with asyncpg.create_pool(db.url, min_size=0) as pool:
            await relay.emit_async(pool, "order", 1, "Paid", {})

    engine = sqlalchemy.create_engine(sqlalchemy_url(db.url, "psycopg"))
    async_engine = create_async_engine(sqlalchemy_url(db.url, "asyncpg"))
    pool = psycopg2.pool.SimpleConnectionPool(0, 1, db.url)
    for wrong in (engine, engine.pool, orm.sessionmaker(engine), async_engine, pool, connections):
        with pytest.raises(TypeError, match=r"^\w+'s \w+ has no transaction to join\. Pass "):
            relay.emit(wrong, "order", 1, "Paid", {})
    with pytest.raises(TypeError, match="asyncpg's Pool has no transaction"):
        asyncio.run(with_pool())
    for wrong in (db.url, None, db.connect().cursor()):
        with pytest.raises(TypeError, match=r"^[\w' ]+ is not a connection or a session"):
            relay.emit(wrong, "order", 1, "Paid", {})
    with (
        orm.Session(sqlalchemy.create_engine("sqlite://")) as lite,
        pytest.raises(TypeError, match="to sqlite"),
    ):
        relay.emit(lite, "order", 1, "Paid", {})


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_an_engines_raw_connection_is_taken(db, driver):
    with open_client(f"sqlalchemy-core-{driver}", db.url) as client:
        raw = client.conn.connection
        event_id = relay.emit(raw, "order", 1, "Paid", {})
        raw.commit()
    assert db.column("SELECT event_id FROM outbox") == [event_id]


def test_but_not_asyncpgs_which_would_commit_by_itself(db):
    with open_client("async_sqlalchemy-core-asyncpg", db.url) as client:
        client.wait(client.conn.begin())
        raw = client.wait(client.conn.get_raw_connection())
        with pytest.raises(TypeError, match="outside SQLAlchemy's transaction"):
            client.wait(relay.emit_async(raw, "order", 1, "Paid", {}))
    assert db.column("SELECT event_id FROM outbox") == []


@pytest.mark.parametrize("client", ["sqlalchemy-core-psycopg", "sqlalchemy-core-psycopg2"], indirect=True)
def test_a_connection_that_streams_its_results_is_taken(client):
    assert SAGA.start(client.conn.execution_options(stream_results=True), 1)


@pytest.mark.parametrize("function", ["relay.missing", "missing.cancel_scheduled"])
@pytest.mark.parametrize("client", ["sqlalchemy-session-psycopg2", "asyncpg-plain"], indirect=True)
def test_a_missing_function_is_told_to_migrate(client, function):
    with pytest.raises(Exception, match="run `relay migrate`"):
        client.call(relay, "cancel_scheduled", "key", function=function)


def test_a_call_works_in_psycopgs_pipeline_mode(db):
    conn = db.connect()
    with conn.pipeline():
        event_id = relay.emit(conn, "order", 1, "Paid", {})
        assert SAGA.start(conn, 1)
    assert conn.execute("SELECT event_id FROM outbox").fetchall() == [(event_id,)]


def test_no_other_library_is_loaded(db):
    code = f"""
import sys, psycopg, relay.saga, relay.idempotency, relay.testing
relay.emit(psycopg.connect({db.url!r}), "order", 1, "Paid", relay.testing.make_event().payload)
print(*sys.modules)"""
    loaded = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    assert "psycopg" in loaded.split()
    assert {"sqlalchemy", "django", "psycopg2", "asyncpg", "confluent_kafka"}.isdisjoint(loaded.split())
