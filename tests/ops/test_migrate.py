import subprocess
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from relay.errors import ConfigError
from relay.sandbox.postgres import find_binaries
from tests.support.adoption import COMMON_INBOX, COMMON_OUTBOX, file_of, migrate
from tests.support.waiting import wait_until

INSERT = """INSERT INTO outbox (aggregate_type, aggregate_id, event_type, event_id, payload)
            VALUES ('order', 'a', 'Made', gen_random_uuid(), '{}')"""
LANE_INDEXES = "SELECT indisvalid FROM pg_index WHERE indexrelid::regclass::text ^@ 'relay_lanes'"
SESSIONS = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND query ^@ "
BUILDER = f"{SESSIONS} 'CREATE INDEX CONCURRENTLY' AND wait_event_type = 'Lock'"
SHAPE = """
SELECT concat_ws(' ', table_schema, table_name, column_name, data_type, is_nullable, column_default)
FROM information_schema.columns WHERE table_schema IN ('public', 'relay')
UNION ALL SELECT indexdef FROM pg_indexes WHERE schemaname IN ('public', 'relay')
UNION ALL SELECT pg_get_functiondef(oid) FROM pg_proc WHERE pronamespace = 'relay'::regnamespace
UNION ALL SELECT name FROM relay.migrations
UNION ALL SELECT outbox || lane FROM relay.lanes
ORDER BY 1"""


def test_creates_both_tables_and_then_has_nothing_to_do(relay, empty_database):
    first = relay.run("migrate", database=empty_database).stdout
    assert "created table public.outbox" in first
    assert "created table public.inbox_events" in first
    empty_database.execute(
        "INSERT INTO outbox (aggregate_type, aggregate_id, event_type) VALUES ('a', 'b', 'c')"
    )
    assert empty_database.value("SELECT event_id::uuid IS NOT NULL AND payload IS NULL FROM outbox")
    assert relay.run("migrate", database=empty_database).stdout == "Already up to date.\n"


def test_adopts_the_common_tables_without_rewriting_them_or_locking_their_writers_out(
    empty_database, new_role
):
    database = empty_database
    role, url = new_role(database)
    database.execute(f"{COMMON_OUTBOX}; {COMMON_INBOX}; {INSERT}; GRANT INSERT ON inbox_events TO {role}")
    database.execute("INSERT INTO inbox_events VALUES ('billing', 'old')")
    before = file_of(database, "outbox"), file_of(database, "inbox_events"), database.execute("TABLE outbox")

    notes = migrate(database)

    assert {"adopted table public.outbox", "adopted table public.inbox_events"} <= set(notes)
    assert (
        file_of(database, "outbox"),
        file_of(database, "inbox_events"),
        database.execute("TABLE outbox"),
    ) == before
    assert database.value("SELECT processed_at IS NOT NULL FROM inbox_events")
    with psycopg.connect(url) as conn:
        conn.execute("INSERT INTO inbox_events VALUES ('billing', 'new')")
    assert migrate(database) == []


def test_migrates_that_wait_do_not_hold_up_the_index_build(empty_database):
    database = empty_database
    database.execute(COMMON_OUTBOX)
    writer = database.connect()
    writer.execute(INSERT)
    waiting = f"{SESSIONS} 'SELECT pg_try_advisory'"

    with ThreadPoolExecutor() as pool:
        try:
            runs = [pool.submit(migrate, database) for _ in range(3)]
            wait_until(lambda: database.column(BUILDER) and len(database.column(waiting)) == 3)
            database.execute(f"SET lock_timeout = '20s'; {INSERT}")
        finally:
            writer.commit()
        assert sorted(bool(run.result(60)) for run in runs) == [False, False, True]
    assert database.column(LANE_INDEXES) == [True]


def test_an_interrupted_index_is_built_again(empty_database):
    database = empty_database
    database.execute(COMMON_OUTBOX)
    writer = database.connect()
    writer.execute(INSERT)
    with ThreadPoolExecutor() as pool:
        try:
            run = pool.submit(migrate, database)
            database.execute("SELECT pg_cancel_backend(%s)", wait_until(lambda: database.column(BUILDER)))
            assert isinstance(run.exception(60), psycopg.errors.QueryCanceled)
        finally:
            writer.commit()
    assert database.column(LANE_INDEXES) == [False]

    migrate(database)

    assert database.column(LANE_INDEXES) == [True]


@pytest.mark.parametrize("existing", ["", f"{COMMON_OUTBOX}; {COMMON_INBOX}"], ids=["offline", "adopting"])
def test_the_printed_sql_does_in_psql_what_migrate_does(relay, new_database, existing):
    by_hand, by_relay = new_database(migrated=False), new_database(migrated=False)
    by_hand.execute(existing)
    by_relay.execute(existing)
    script = relay.run("migrate", "--sql", database=by_hand if existing else None).stdout
    assert by_hand.value("SELECT to_regnamespace('relay')") is None

    psql = [find_binaries() / "psql", "-Xq", "-v", "ON_ERROR_STOP=1", by_hand.url]
    subprocess.run(psql, input=script, text=True, check=True)
    migrate(by_relay)

    assert by_hand.column(SHAPE) == by_relay.column(SHAPE)
    assert migrate(by_hand) == []


@pytest.mark.parametrize(
    "command", [["publish"], ["sink", "unmigrated", "--topic", "orders"]], ids=["publish", "sink"]
)
def test_a_daemon_on_an_unmigrated_database_exits_78(relay, empty_database, command):
    assert "Run `relay migrate`" in relay.run(*command, database=empty_database, expect=78).stderr


@pytest.mark.parametrize(
    ("table", "toml", "message"),
    [
        ("", 'columns.aggregate_id = "aggregateId"', "there is no table outbox"),
        ("", 'table = "OutboxEvent"\ncolumns.id = "seq"', "need double quotes"),
        ("", 'table = "a.b.c"', "as in SQL"),
        ("", 'topic = "events.{agregate_type}"', "Did you mean 'aggregate_type'"),
        ("", 'time_zone = "Mars/Olympus"', "outbox.time_zone"),
        ("", 'time_zone = "+02:00"', "opposite sign"),
        (COMMON_OUTBOX, 'columns.payload = "Payload"', "Did you mean 'payload'"),
        (COMMON_OUTBOX, 'columns.id = "created_at"', r"now\(\) ties"),
        (COMMON_OUTBOX, 'pending.event_type = "A"\npublished.event_type = "A"', "sent for ever"),
        (COMMON_OUTBOX, 'published.created_at = "soon"', "outbox.published.*soon"),
        (COMMON_OUTBOX.replace("aggregate_id text", "aggregate_id point"), "", "cannot hash the type point"),
        ("CREATE TABLE inbox_events (consumer_name text, event_id text)", "", "needs a primary key"),
    ],
    ids=lambda value: "table" if "CREATE" in value else value,
)
def test_what_does_not_fit_is_refused_before_anything_changes(empty_database, table, toml, message):
    empty_database.execute(table)
    with pytest.raises(ConfigError, match=message):
        migrate(empty_database, f"[outbox]\n{toml}")
    assert empty_database.value("SELECT to_regnamespace('relay')") is None
