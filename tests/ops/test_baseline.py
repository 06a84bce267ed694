import json

import pytest

from relay.errors import ConfigError
from relay.outbox.store.baseline import BATCH, Baseline
from relay.postgres.connection import connect
from relay.sandbox import Postgres
from tests.support.adoption import COMMON_OUTBOX, load, migrate
from tests.support.databases import Database
from tests.support.waiting import wait_until

INSERT = """INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload, created_at)
            SELECT 'order', 'a' || n %% 7, 'Made', '{}', '2024-01-01 00:00Z'::timestamptz + n * interval '1 minute'
            FROM generate_series(1, %s) n"""
PENDING = "SELECT id FROM outbox WHERE published_at IS NULL ORDER BY id"


def test_history_is_previewed_then_marked_audited_and_never_sent(relay, database, topics, topic):
    total = 2 * BATCH + 10
    database.execute(INSERT, [total])
    options = {"database": database, "settings": {"outbox": {"topic": topic}}}

    preview = relay.run("baseline", "--up-to", total - 3, **options).stdout
    assert f"{total - 3:,} row(s) of public.outbox would be marked" in preview
    assert len(database.column(PENDING)) == total
    assert database.value("SELECT count(*) FROM relay.audit") == 0

    done = relay.run("baseline", "--up-to", total - 3, "--reason", "old", "--execute", "--json", **options)
    assert json.loads(done.stdout).items() >= {"rows": total - 3, "left": 3, "executed": True}.items()
    assert database.value("SELECT count(DISTINCT xmin::text) FROM outbox WHERE published_at IS NOT NULL") == 3
    assert database.execute("SELECT action, subject, reason, detail['rows'] FROM relay.audit") == [
        ("baseline", "public.outbox", "old", total - 3)
    ]

    relay.run("publish", "--drain", **options)
    assert sorted(int(r.header("sequence")) for r in topics.read(topic)) == [total - 2, total - 1, total]


def test_a_time_without_a_zone_is_in_the_outboxs_zone(relay, database):
    database.execute(INSERT, [5])
    settings = {"outbox": {"time_zone": "Europe/Berlin", "after_publish": "delete"}}
    done = relay.run(
        "baseline", "--before", "2024-01-01 01:03", "--execute", database=database, settings=settings
    )
    assert "2 row(s) of public.outbox were deleted" in done.stdout
    assert database.column("SELECT id FROM outbox ORDER BY id") == [3, 4, 5]


@pytest.mark.parametrize(
    ("arguments", "message"), [([], "Say which rows"), (["--before", "01/02/2024"], "01/02/2024")]
)
def test_a_missing_or_ambiguous_bound_is_refused(relay, arguments, message):
    assert message in relay.run("baseline", "--execute", *arguments, expect=2).stderr


def test_a_lower_id_that_commits_during_the_marking_stays_pending(database):
    database.execute(INSERT, [BATCH + 5])
    late = database.connect()
    late.execute(INSERT, [1])
    database.execute(INSERT, [5])
    settings = load(database=database)

    with connect(settings.database) as conn:
        done = Baseline(conn, settings, up_to=BATCH + 11).execute(None, 0, lambda _: late.commit())

    assert done.rows == BATCH + 10
    assert database.column(PENDING) == [BATCH + 6]


def test_history_from_before_the_order_column_is_below_every_bound(empty_database):
    database, toml = empty_database, 'outbox.columns.id = "seq"'
    database.execute(COMMON_OUTBOX.replace("NOT NULL UNIQUE", "DEFAULT gen_random_uuid()"))
    database.execute(INSERT, [3])
    database.execute("ALTER TABLE outbox ADD seq bigint; ALTER TABLE outbox ALTER seq SET DEFAULT 7")
    database.execute(INSERT, [1])
    with pytest.raises(ConfigError, match="have no seq"):
        migrate(database, toml)
    settings = load(toml, database)

    with connect(settings.database) as conn:
        Baseline(conn, settings, up_to=0).execute(None, 0, lambda _: None)

    assert database.column(PENDING) == [4]
    assert migrate(database, toml) == []


def test_nothing_is_marked_until_the_slot_has_confirmed_it(relay):
    with Postgres({"wal_level": "logical", "fsync": "off"}) as postgres:
        database = Database(postgres.superuser_url)
        migrate(database)
        database.execute("SELECT pg_create_logical_replication_slot('cdc', 'pgoutput')", superuser=True)
        database.execute(INSERT, [5])

        stalled = relay.run(
            "baseline", "--slot", "cdc", "--timeout", 0, "--execute", database=database, expect=1
        )
        assert "did not confirm" in stalled.stderr
        assert len(database.column(PENDING)) == 5

        command = relay.start("baseline", "--slot", "cdc", "--execute", database=database, http=False)
        waiting = "SELECT count(*) FROM pg_stat_activity WHERE query LIKE 'SELECT coalesce(confirmed_flush%'"
        command.wait_for(lambda: database.value(waiting))
        database.execute(INSERT, [2])
        advance = "SELECT pg_replication_slot_advance('cdc', pg_current_wal_lsn())"
        wait_until(lambda: database.execute(advance, superuser=True) and command.returncode is not None)
        assert command.returncode == 0
        assert database.column(PENDING) == [6, 7]
