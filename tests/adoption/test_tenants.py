"""The Python API and `relay.testing` under `outbox.tables`."""

from datetime import timedelta

import pytest

import relay
from relay import schema
from relay.saga import Saga, Step, participant
from relay.testing import clear, deliver, emitted, fire_scheduled, run_saga
from tests.inbox.handlers.manual import block
from tests.support.clients import open_client
from tests.support.databases import Database

SETTINGS = {"outbox": {"tables": ["tenant_*.events"], "topic": "{schema}.{aggregate_type}"}}
TENANTS = ("tenant_a", "tenant_b")


@pytest.fixture(scope="module")
def _tenants(postgres_url):
    database = Database(postgres_url)
    with database.connect() as conn:
        conn.execute("CREATE SCHEMA tenant_a; CREATE SCHEMA tenant_b")
        schema.upgrade(conn, SETTINGS)
    yield database
    database.drop()


@pytest.fixture
def db(_tenants):
    yield _tenants
    _tenants.close()
    clear(_tenants.url)


@pytest.mark.parametrize(
    "name", ["psycopg-plain", "django-proxy", "sqlalchemy-session-psycopg2", "async_sqlalchemy-core-asyncpg"]
)
def test_each_call_goes_to_the_tenant_on_the_search_path(db, name):
    with open_client(name, db.url) as client:
        for tenant in 4 * TENANTS:  # often enough for a driver to prepare the statement
            client.wait(client.execute(f"SET LOCAL search_path = {tenant}"))
            client.call(relay, "emit", "order", 1, tenant, {})
            client.call(relay, "emit_at", timedelta(1), "order", 1, tenant, {}, schedule_key="key")
        assert client.call(relay, "cancel_scheduled", "key")
        client.end(commit=True)
        with pytest.raises(Exception, match="has no outbox"):
            client.call(relay, "emit", "order", 1, "Lost", {})
    for tenant in TENANTS:
        assert db.column(f"SELECT event_type FROM {tenant}.events") == 4 * [tenant]
    assert db.column("SELECT outbox FROM relay.scheduled_events") == ["tenant_a.events"]


def test_the_manuals_handler_emits_for_each_events_own_tenant(db):
    conn, page, placed = db.connect(), {}, []
    exec(block("writing-events.md", "A schema for each tenant", "python"), page)
    for tenant in TENANTS:
        conn.execute(f"SET LOCAL search_path = {tenant}, public")
        relay.emit_at(conn, timedelta(1), "order", tenant, "OrderPlaced", {})
        placed += fire_scheduled(conn, settings=SETTINGS)
    assert [(event.topic, event.headers["outbox"]) for event in placed] == [
        (f"{tenant}.order", f"{tenant}.events") for tenant in TENANTS
    ]
    assert len(deliver(page["confirm"], placed, conn, settings=SETTINGS).applied) == 2
    for tenant in TENANTS:
        conn.execute(f"SET LOCAL search_path = {tenant}")
        assert [event.aggregate_id for event in emitted(conn, settings=SETTINGS)] == [tenant, tenant]


def test_a_saga_runs_on_the_outbox_of_the_search_path(db):
    conn, saga = db.connect(), Saga("booking", [Step("hold", topic="seats", command="Hold")])
    conn.execute("SET LOCAL search_path = tenant_b, public")
    saga.start(conn, 1)
    seats = participant({"Hold": lambda command, conn: None})
    assert run_saga(conn, saga, 1, {"seats": seats}, settings=SETTINGS).status == "completed"
