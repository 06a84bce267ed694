"""`relay.emit`, and the code that docs/writing-events.md shows."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from decimal import Decimal
from uuid import UUID

import psycopg
import pytest
from psycopg import sql
from psycopg.rows import dict_row

import relay
from relay.config import limits
from tests.inbox.handlers.manual import block
from tests.support.clients import point_django_at
from tests.support.waiting import wait_until

EVENTS = "SELECT event_id, aggregate_type, aggregate_id, event_type, payload FROM outbox ORDER BY id"


def test_the_wrapper_writes_every_argument(db):
    conn = db.connect(row_factory=dict_row, cursor_factory=psycopg.RawCursor)
    payload = {"total": Decimal("12.50"), "day": date(2026, 1, 2), "ref": UUID(int=1), "note": "'%s é"}
    assert relay.emit(conn, "order", 7, "Paid", payload, headers={"x": "1"}, topic="t", event_id="e1") == "e1"
    tombstone = relay.emit(conn, "order", UUID(int=2), "Gone", None)
    assert db.execute(EVENTS) == []
    conn.commit()

    written = {"total": "12.50", "day": "2026-01-02", "ref": str(UUID(int=1)), "note": "'%s é"}
    assert db.execute(EVENTS) == [
        ("e1", "order", "7", "Paid", written),
        (tombstone, "order", str(UUID(int=2)), "Gone", None),
    ]
    rest = db.execute("SELECT headers, topic, payload IS NULL FROM outbox ORDER BY id")
    assert rest == [({"x": "1"}, "t", False), (None, None, True)]
    assert UUID(tombstone).version == 7


def test_writers_of_one_aggregate_take_turns_before_they_draw_an_id(db):
    first, second, other = db.connect(), db.connect(), db.connect(autocommit=True)
    relay.emit(first, "order", "A", "first", {})
    with ThreadPoolExecutor() as pool:
        pool.submit(relay.emit, second, "order", "A", "second", {})
        wait_until(lambda: db.value("SELECT pg_blocking_pids(%s)", [second.info.backend_pid]))
        relay.emit(other, "order", "B", "other", {})
        relay.emit(first, "order", "A", "first again", {})
        first.commit()
    second.commit()
    assert db.column("SELECT event_type FROM outbox ORDER BY id") == [
        "first",
        "other",
        "first again",
        "second",
    ]


@pytest.mark.parametrize(
    ("argument", "value", "limit"),
    [
        ("aggregate_id", "repeat('x', %s)", limits.ID_BYTES),
        ("event_id", "repeat('x', %s)", limits.ID_BYTES),
        ("headers", "jsonb_build_object('h', repeat('x', %s - 9))", limits.HEADER_BYTES),
        ("payload", "to_jsonb(repeat('x', %s - 2))", limits.EVENT_BYTES),
    ],
)
def test_a_call_past_a_limit_is_refused_by_name(db, argument, value, limit):
    arguments = {"aggregate_id": "'A'", "event_type": "'Paid'", "payload": "'{}'", argument: value}
    call = f"SELECT relay.emit('order', {', '.join(f'{name} => {v}' for name, v in arguments.items())})"
    db.execute(call, [limit])
    with pytest.raises(psycopg.errors.InvalidParameterValue, match=f"emit: {argument} .* {limit:,} bytes"):
        db.execute(call, [limit + 1])


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        ("NULL, 'Paid', '{}'", "needs an aggregate_id"),
        ("'A', 'Paid', '{}', headers => '[]'", "headers must be a JSON object"),
        ("'A', 'Paid', '{}', event_id => ''", "event_id is empty"),
    ],
)
def test_a_wrong_argument_is_refused_by_name(db, arguments, why):
    with pytest.raises(psycopg.errors.InvalidParameterValue, match=why):
        db.execute(f"SELECT relay.emit('order', {arguments})")


@pytest.mark.parametrize(
    ("payload", "error"), [({1, 2}, TypeError), (b"x", TypeError), (float("nan"), ValueError)]
)
def test_a_payload_that_is_not_json_is_refused_before_the_transaction_suffers(db, payload, error):
    conn = db.connect()
    with pytest.raises(error):
        relay.emit(conn, "order", "A", "Paid", {"x": payload})
    assert conn.info.transaction_status != psycopg.pq.TransactionStatus.INERROR
    relay.emit(conn, "order", "A", "Paid", {})
    assert conn.execute("SELECT payload FROM outbox").fetchall() == [({},)]


def test_importing_the_package_does_not_load_the_kafka_client():
    code = "import sys, relay; relay.emit; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    assert "psycopg" in loaded.split()
    assert "confluent_kafka" not in loaded.split()


def test_the_manuals_sql_runs_with_the_rights_that_it_names(db):
    conn = db.connect(superuser=True)
    grants = """
        CREATE ROLE {role}; GRANT USAGE ON SCHEMA relay TO {role}; GRANT USAGE ON outbox_id_seq TO {role};
        GRANT INSERT, SELECT (event_id) ON outbox TO {role}; SET ROLE {role}
    """
    conn.execute(sql.SQL(grants).format(role=sql.Identifier(f"{db.name}_writer")))
    conn.execute(block("writing-events.md", "From SQL", "sql"))
    conn.execute("RESET ROLE")
    assert conn.execute("SELECT topic FROM outbox ORDER BY id").fetchall() == [(None,), ("shipments",)]
    conn.rollback()


def psycopg_recipe(db, recipe):
    exec(block("writing-events.md", "From Python", "python"), recipe)
    conn = db.connect(autocommit=True)
    yield lambda order_id: recipe["pay"](conn, order_id)


def async_recipe(db, recipe):
    exec(block("writing-events.md", "From Python", "python"), recipe)

    async def pay(order_id):
        async with await psycopg.AsyncConnection.connect(db.url, autocommit=True) as conn:
            return await recipe["pay_async"](conn, order_id)

    yield lambda order_id: asyncio.run(pay(order_id))


def sqlalchemy_recipe(db, recipe):
    from sqlalchemy import create_engine, orm

    class Base(orm.DeclarativeBase):
        pass

    class Order(Base):
        __tablename__ = "orders"
        id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
        status: orm.Mapped[str]

    engine = create_engine(db.url.replace("postgresql:", "postgresql+psycopg:"))
    recipe |= {"Order": Order, "Session": orm.sessionmaker(engine)}
    exec(block("writing-events.md", "SQLAlchemy", "python"), recipe)
    yield recipe["pay"]
    engine.dispose()


def django_recipe(db, recipe):
    from django.db import connections, models

    point_django_at(db.url)

    class Order(models.Model):
        status = models.TextField()

        class Meta:
            app_label, db_table = "shop", "orders"

    recipe["Order"] = Order
    exec(block("writing-events.md", "Django", "python"), recipe)
    yield recipe["pay"]
    connections.close_all()


@pytest.mark.parametrize("recipe", [psycopg_recipe, async_recipe, sqlalchemy_recipe, django_recipe])
def test_a_recipe_commits_the_change_and_its_event_together(db, recipe):
    # Order 2 fails at the commit, when its event has been written.
    db.execute("""
        DROP TABLE IF EXISTS orders;
        CREATE TABLE orders (id int PRIMARY KEY, status text UNIQUE DEFERRABLE INITIALLY DEFERRED);
        INSERT INTO orders VALUES (1, 'new'), (2, 'also new')
    """)
    for pay in recipe(db, {}):
        event_id = pay(1)
        with pytest.raises(Exception, match="orders_status_key"):
            pay(2)
    assert db.execute(EVENTS) == [(event_id, "order", "1", "OrderPaid", {"status": "paid"})]
    assert db.column("SELECT status FROM orders ORDER BY id") == ["paid", "also new"]
