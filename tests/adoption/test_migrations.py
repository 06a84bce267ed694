"""`relay.schema`, under the real Alembic and Django, with the code that docs/migrations.md shows."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest
import sqlalchemy as sa
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext

from relay import schema
from relay.errors import ConfigError, RelayError
from relay.ops import migrate
from tests.inbox.handlers.manual import block
from tests.support.clients import django_database, open_client, sqlalchemy_url
from tests.support.released import ReleasedRelay
from tests.support.waiting import wait_until

TABLES = "SELECT tablename FROM pg_tables WHERE schemaname IN ('public', 'relay') ORDER BY 1"
THEIRS = """
CREATE TABLE outbox (id bigserial PRIMARY KEY, event_id text, aggregate_type text, aggregate_id text, payload jsonb,
                     published_at timestamptz, note text);
INSERT INTO outbox (event_id) VALUES ('old')
"""
ENV = f"""
import asyncio
import sqlalchemy as sa
from alembic import context
from sqlalchemy.ext.asyncio import create_async_engine

def run(connection, target_metadata=sa.MetaData()):
    exec({block("migrations.md", "Autogenerate", "python")!r}, globals() | locals())
    with context.begin_transaction():
        context.run_migrations()

async def run_async():
    async with create_async_engine(url, poolclass=sa.NullPool).connect() as connection:
        await connection.run_sync(run)

url = context.config.attributes["url"]
if context.is_offline_mode():
    context.configure(url=url)
    context.run_migrations()
elif "asyncpg" in url:
    asyncio.run(run_async())
else:
    with sa.create_engine(url, poolclass=sa.NullPool).connect() as connection:
        run(connection)
"""


def alembic_project(folder, url):
    """Its one revision fails after the relay's part, unless the database has a table `ready`."""
    (folder / "versions").mkdir()
    (folder / "env.py").write_text(ENV)
    revision = block("migrations.md", "Alembic", "python") + '    op.execute("DROP TABLE ready")\n'
    (folder / "versions" / "1.py").write_text(revision + 'revision, down_revision = "1", None\n')
    config = Config(attributes={"url": url})
    config.set_main_option("script_location", str(folder))
    return config


def assert_complete(relay, database, settings=None):
    assert relay.run("migrate", database=database, settings=settings).stdout == "Already up to date.\n"


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2", "asyncpg"])
def test_alembic_installs_all_or_nothing_and_proposes_no_drop(relay, empty_database, tmp_path, driver):
    config = alembic_project(tmp_path, sqlalchemy_url(empty_database.url, driver))
    with pytest.raises(sa.exc.DBAPIError, match='"ready" does not exist'):
        command.upgrade(config, "head")
    assert empty_database.column(TABLES) == []
    assert empty_database.value("SELECT to_regnamespace('relay')") is None

    empty_database.execute("CREATE TABLE ready ()")
    command.upgrade(config, "head")
    assert_complete(relay, empty_database)
    command.check(config)
    empty_database.execute("CREATE TABLE unused ()")
    with pytest.raises(Exception, match=r"detected: \[\('remove_table', Table\('unused'"):
        command.check(config)


def test_alembics_offline_mode_is_told_what_to_use(tmp_path):
    with pytest.raises(RelayError, match="migrate --sql --no-commit"):
        command.upgrade(alembic_project(tmp_path, "postgresql+psycopg://"), "head", sql=True)


def proposed(database, metadata, settings=None, *, filtered=True):
    with open_client("sqlalchemy-core-psycopg", database.url) as client:
        filters = schema.autogenerate_filters(client.conn, settings) if filtered else {}
        context = MigrationContext.configure(client.conn, opts={"include_schemas": filtered, **filters})
        return {(change[0], change[-1].name) for change in compare_metadata(context, metadata)}


def test_an_adopted_table_is_still_compared_with_its_model(empty_database):
    with empty_database.connect() as conn:
        conn.execute(THEIRS)
        schema.upgrade(conn)
    metadata = sa.MetaData()
    sa.Table("outbox", metadata, sa.Column("id", sa.BigInteger, primary_key=True), sa.Column("new", sa.Text))
    assert proposed(empty_database, metadata) == {("add_column", "new"), ("remove_column", "note")}
    unfiltered = proposed(empty_database, metadata, filtered=False)
    assert {("remove_table", "inbox_events"), ("remove_column", "published_at")} <= unfiltered


def test_an_outboxs_partitions_are_hidden_with_it(empty_database):
    with empty_database.connect() as conn:
        conn.execute(THEIRS.partition(";")[0] + " PARTITION BY RANGE (id)")
        conn.execute("CREATE TABLE unused (id int) PARTITION BY RANGE (id)")
        for table in ("outbox", "unused"):
            conn.execute(f"CREATE TABLE {table}_1 PARTITION OF {table} DEFAULT")
        schema.upgrade(conn)
    assert proposed(empty_database, sa.MetaData()) == {
        ("remove_table", "unused"),
        ("remove_table", "unused_1"),
    }


@pytest.mark.parametrize("client", ["sqlalchemy-core-psycopg2"], indirect=True)
def test_an_upgrade_for_each_tenants_search_path_does_not_pass_in_silence(client):
    """`emit` would write every tenant's events to the first outbox."""
    client.execute("CREATE SCHEMA tenant_b; SET LOCAL search_path = tenant_b")
    with pytest.raises(ConfigError, match=r"has the outbox public\.outbox.* would add tenant_b\.outbox"):
        schema.upgrade(client.conn)
    assert schema.upgrade(client.conn, {"outbox": {"enabled": False}})
    with pytest.warns(RuntimeWarning, match=r"emit\(\) always writes to public\.outbox"):
        schema.upgrade(client.conn, {"outbox": {"table": "outbox"}})


def test_a_schema_that_is_shared_with_the_application_hides_only_the_relays_tables(empty_database):
    settings = {"database": {"schema": "public"}, "outbox": {"table": "events"}, "inbox": {"table": "seen"}}
    with empty_database.connect() as conn:
        schema.upgrade(conn, settings)
        conn.execute("CREATE TABLE unused ()")
    assert proposed(empty_database, sa.MetaData(), settings) == {("remove_table", "unused")}


def test_django_installs_all_or_nothing(relay, empty_database, tmp_path):
    (tmp_path / "shop" / "migrations").mkdir(parents=True)
    failing = '    operations += [migrations.RunSQL("DROP TABLE ready")]\n'
    files = {
        "project.py": f"INSTALLED_APPS = ['shop']\nDATABASES = {{'default': {django_database(empty_database.url)}}}",
        "shop/migrations/__init__.py": "",
        "shop/migrations/0001_relay.py": block("migrations.md", "Django", "python") + failing,
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)

    def manage():
        env = os.environ | {"DJANGO_SETTINGS_MODULE": "project"}
        arguments = [sys.executable, "-m", "django", "migrate"]
        return subprocess.run(arguments, cwd=tmp_path, env=env, capture_output=True, text=True)

    assert '"ready" does not exist' in manage().stderr
    assert empty_database.column(TABLES) == ["django_migrations"]
    empty_database.execute("CREATE TABLE ready ()")
    assert "0001_relay... OK" in manage().stdout
    assert_complete(relay, empty_database)


def test_the_released_schema_is_upgraded_with_its_rows(relay, empty_database):
    with closing(ReleasedRelay()) as released:
        released.run("migrate", database=empty_database)
    event_id = empty_database.value("SELECT relay.emit('order', '1', 'Paid', '{}')")
    with open_client("psycopg2-plain", empty_database.url) as client:
        assert "applied migration 0010_scheduled.sql" in schema.upgrade(client.conn)
        assert schema.upgrade(client.conn) == []
        client.end(commit=True)
    assert_complete(relay, empty_database)
    assert empty_database.column("SELECT event_id FROM outbox") == [event_id]


@pytest.mark.parametrize("client", ["sqlalchemy-core-psycopg2", "django-proxy"], indirect=True)
def test_modes_are_switched_and_the_transactions_settings_are_kept(client):
    timeout = "DO $$ BEGIN ASSERT current_setting('lock_timeout') = '7s'; END $$"
    client.execute("SET LOCAL lock_timeout = '7s'")
    there = schema.upgrade(client.conn, {"outbox": {"after_publish": "leave", "transactional": True}})
    back = schema.upgrade(client.conn, {"outbox": {"after_publish": "mark", "transactional": False}})
    assert "gave public.outbox a cursor" in there[0]
    assert "replaced the cursor of public.outbox with lanes" in back
    client.execute(timeout)


@pytest.mark.parametrize(
    "client", ["psycopg-plain", "psycopg2-plain", "sqlalchemy-session-psycopg2"], indirect=True
)
def test_a_wrong_setting_is_named_and_the_transaction_goes_on(client):
    with pytest.raises(ConfigError, match=r"outbox\.time_zone: .*Nowhere"):
        schema.upgrade(client.conn, {"outbox": {"time_zone": "Nowhere"}})
    with pytest.raises(ConfigError, match="tabel"):
        schema.upgrade(client.conn, {"outbox": {"tabel": "events"}})
    assert schema.upgrade(client.conn) == []


def test_a_transaction_that_cannot_hold_the_upgrade_is_refused(db):
    with pytest.raises(RelayError, match="autocommit"):
        schema.upgrade(db.connect(autocommit=True))
    conn = db.connect()
    conn.isolation_level = psycopg.IsolationLevel.SERIALIZABLE
    with pytest.raises(RelayError, match="READ COMMITTED"):
        schema.upgrade(conn, {"outbox": {"after_publish": "leave"}})


def test_a_large_table_is_indexed_only_on_request(empty_database, monkeypatch):
    monkeypatch.setattr(migrate, "_BLOCKING_BYTES", 4096)
    conn = empty_database.connect()
    conn.execute(THEIRS)
    with pytest.raises(RelayError, match="Run `relay migrate` first"):
        schema.upgrade(conn)
    assert conn.execute(TABLES).fetchall() == [("outbox",)]
    assert any(note.startswith("built index relay_lanes") for note in schema.upgrade(conn, block_writes=True))


def test_two_upgrades_take_turns_and_a_lock_is_waited_for(empty_database):
    empty_database.execute(THEIRS)
    writer, first, second = (empty_database.connect() for _ in range(3))
    writer.execute("INSERT INTO outbox (event_id) VALUES ('open')")
    with ThreadPoolExecutor() as pool:
        installing = pool.submit(schema.upgrade, first)
        wait_until(lambda: empty_database.value("SELECT pg_blocking_pids(%s)", [first.info.backend_pid]))
        following = pool.submit(schema.upgrade, second)
        empty_database.execute("INSERT INTO outbox (event_id) VALUES ('not kept waiting')")
        writer.commit()
        assert installing.result()
        assert not following.done()
        first.commit()
        assert following.result() == []


def test_the_script_without_commits_runs_in_one_transaction(relay, empty_database):
    empty_database.execute(THEIRS)
    script = relay.run("migrate", "--sql", "--no-commit", database=empty_database).stdout
    conn = empty_database.connect()
    conn.execute(script)
    conn.rollback()
    assert empty_database.column(TABLES) == ["outbox"]
    conn.execute(script)
    conn.commit()
    assert_complete(relay, empty_database)
    assert "goes with --sql" in relay.run("migrate", "--no-commit", database=empty_database, expect=2).stderr
