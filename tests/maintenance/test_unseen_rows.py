"""Rows that the publisher never sees: deleted before they were sent, or hidden by row security."""

import json
import tomllib

import pytest

from relay.maintenance.pruning import OutboxPruner
from relay.outbox.store.baseline import Baseline
from relay.outbox.store.deletes import Deletes
from relay.outbox.store.row_security import find_restriction
from relay.postgres.connection import connect
from relay.postgres.queries import SQL_DIRECTORY
from tests.support.adoption import findings, load, migrate, publish
from tests.support.waiting import wait_until

INSERT = """INSERT INTO outbox (aggregate_type, aggregate_id, event_type, event_id, payload)
            SELECT 'order', 'k' || n, 'Made', gen_random_uuid(), '1' FROM generate_series(1, {}) n;"""
PARTITIONED = """
CREATE TABLE outbox (id bigserial, aggregate_type text, aggregate_id text, event_type text, event_id text,
                     payload jsonb, created_at timestamptz DEFAULT now(), published_at timestamptz)
PARTITION BY HASH (id);
CREATE TABLE outbox_0 PARTITION OF outbox FOR VALUES WITH (MODULUS 2, REMAINDER 0)"""
LATER_PARTITION = "CREATE TABLE outbox_1 PARTITION OF outbox FOR VALUES WITH (MODULUS 2, REMAINDER 1)"
FORCE = "ALTER TABLE outbox ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;"
SETTLED = "SELECT n_tup_upd + n_tup_del FROM pg_stat_user_tables WHERE relname = 'outbox'"
RELAY_BACKENDS = """SELECT 1 FROM pg_stat_activity
                    WHERE datname = current_database() AND application_name = 'outbox-relay'"""
MODES = pytest.mark.parametrize("mode", ["mark", "delete"])


def write(database, statements):
    """Returns once the backend has gone, and so has reported its statistics."""
    with database.connect(autocommit=True) as conn:
        pid = conn.info.backend_pid
        conn.execute(statements)
    wait_until(lambda: not database.column("SELECT 1 FROM pg_stat_activity WHERE pid = %s", [pid]))


def like_debezium(database, rows):
    write(
        database,
        INSERT.format(rows).replace("'Made'", "'Gone'") + "DELETE FROM outbox WHERE event_type = 'Gone'",
    )


def roll_back(database, rows):
    write(database, f"BEGIN; {INSERT.format(rows)} ROLLBACK")


def wait_for_deletes(database, rows):
    total = (
        "SELECT sum(n_tup_del) FROM pg_stat_user_tables WHERE schemaname = 'public' AND relname ~ '^outbox'"
    )
    wait_until(lambda: database.value(total) >= rows)


def attention(relay, database, toml, *more, expect):
    status = relay.run(
        "status", "--json", *more, database=database, settings=tomllib.loads(toml), expect=expect
    )
    return {finding["kind"]: finding for finding in json.loads(status.stdout)["attention"]}


@pytest.fixture
def deletes(open_db):
    def opened(database, **outbox):
        db = open_db(database, outbox={"table": "outbox", **outbox})
        return Deletes(db.outbox)

    return opened


@pytest.mark.parametrize(("mode", "partitioned"), [("mark", True), ("delete", False)])
def test_rows_deleted_before_any_daemon_ran_are_reported_until_cleared(
    relay, empty_database, brokers, topic, mode, partitioned
):
    database, toml = empty_database, f'outbox = {{topic = "{topic}", after_publish = "{mode}"}}'
    if partitioned:
        database.execute(f"{PARTITIONED}; {LATER_PARTITION}")
    migrate(database, toml)
    like_debezium(database, 500)
    write(database, "VACUUM ANALYZE outbox")

    [finding] = findings(database, brokers, toml)
    assert "about 500 row(s)" in finding.problem
    assert publish(relay, database, toml, expect=3).logs("foreign_deletes", rows=500)
    database.execute("SELECT pg_stat_reset()", superuser=True)
    assert attention(relay, database, toml, expect=3)["foreign_deletes"]["fix"].endswith("--clear-deletes")

    assert attention(relay, database, toml, "--clear-deletes", expect=0) == {}
    assert database.value("SELECT detail FROM relay.audit") == {"rows": 500}
    publish(relay, database, toml)


@MODES
def test_two_publishers_count_a_loss_once_and_then_write_nothing(relay, database, topic, deletes, mode):
    settings = {"outbox": {"topic": topic, "after_publish": mode}}
    write(database, INSERT.format(20))
    # Under "delete", reads of these rows would lower the count of a loss in the same span.
    relay.run("publish", "--drain", database=database, settings=settings)
    wait_until(lambda: database.value(SETTLED) == 20 and not database.column(RELAY_BACKENDS))
    watch = deletes(database, after_publish=mode)
    assert watch.record() == 0
    daemons = [relay.start("publish", database=database, settings=settings) for _ in range(2)]
    for daemon in daemons:
        daemon.wait_for_log("publishing")
    like_debezium(database, 500)

    for daemon in daemons:
        daemon.wait_for_log("foreign_deletes")
        assert daemon.metric("relay_outbox_foreign_deletes", outbox="outbox") == 500
        daemon.kill()

    watch.record()
    version = database.value("SELECT xmin::text FROM relay.outboxes")
    assert watch.record() == 500
    assert database.value("SELECT xmin::text FROM relay.outboxes") == version


@MODES
def test_publishing_discarding_and_a_reset_are_no_loss(relay, empty_database, topic, deletes, mode):
    database, toml = (
        empty_database,
        f'retry.attempts = 1\noutbox = {{topic = "{topic}", after_publish = "{mode}"}}',
    )
    database.execute(PARTITIONED)
    migrate(database, toml)
    database.execute(LATER_PARTITION)
    write(database, INSERT.format(300) + INSERT.format(1).replace("gen_random_uuid()", "repeat('x', 2000)"))
    roll_back(database, 50)
    publish(relay, database, toml, expect=3)
    discard = ("parked", "discard", "--outbox", "--all", "--reason", "test", "--execute")
    relay.run(*discard, database=database, settings=tomllib.loads(toml))
    wait_for_deletes(database, 301 if mode == "delete" else 0)
    watch = deletes(database, after_publish=mode)
    assert watch.record() == 0

    database.execute("SELECT pg_stat_reset()", superuser=True)
    write(database, INSERT.format(20))
    publish(relay, database, toml)
    assert watch.record() == 0
    like_debezium(database, 200)
    assert watch.record() > 100


def test_retention_is_no_loss_even_where_rollbacks_cannot_be_told(database, open_db, deletes):
    write(database, INSERT.format(100) + "UPDATE outbox SET published_at = now() - interval '2 days'")
    roll_back(database, 100)
    write(database, "VACUUM ANALYZE outbox")
    db = open_db(database, outbox={"table": "outbox"})
    assert OutboxPruner(db, db.outbox, 60).sweep(0, 64).rows == 100
    db.close()
    wait_for_deletes(database, 100)
    assert deletes(database).count() == 0


def test_a_baseline_that_deletes_is_no_loss(database, open_db, deletes):
    write(database, INSERT.format(100))
    db = open_db(database, outbox={"after_publish": "delete"})
    assert Baseline(db.conn, db.settings).execute(None, 1, lambda _: None).rows == 100
    db.close()
    wait_for_deletes(database, 100)
    assert deletes(database, after_publish="delete").count() == 0


@pytest.mark.parametrize(("rollbacks", "vacuum"), [(300, "SELECT"), (30, "VACUUM ANALYZE outbox")])
def test_a_job_that_deletes_published_rows_is_no_loss(database, deletes, rollbacks, vacuum):
    write(database, INSERT.format(200) + "UPDATE outbox SET published_at = now();" + INSERT.format(150))
    roll_back(database, rollbacks)
    write(database, "DELETE FROM outbox WHERE published_at IS NOT NULL")
    write(database, vacuum)
    watch = deletes(database)
    assert watch.record() == 0
    like_debezium(database, 1)
    assert watch.count() == 1


def test_statistics_that_arrive_out_of_step_neither_make_a_loss_nor_hide_one(database, deletes):
    watch, mark = deletes(database), "UPDATE outbox SET published_at = now() WHERE published_at IS NULL;"

    def reported_late(statement):
        """A backend reports nothing while it is in a transaction."""
        conn = database.connect(autocommit=True)
        conn.execute(f"BEGIN; {statement} COMMIT; BEGIN")
        return conn

    def reported(column):
        return database.value(f"SELECT {column} FROM pg_stat_user_tables WHERE relname = 'outbox'")

    with reported_late(INSERT.format(100)):
        write(database, mark)
        assert (watch.record(), reported("n_tup_ins")) == (0, 0)
    write(database, "DELETE FROM outbox")
    wait_until(lambda: reported("n_tup_ins") == 100)
    assert watch.record() == 0

    write(database, INSERT.format(100))
    with reported_late(mark):
        assert (watch.record(), reported("n_tup_upd")) == (0, 100)
    like_debezium(database, 10)
    wait_until(lambda: reported("n_tup_upd") == 200)
    assert watch.record() == 10


def test_a_table_that_was_served_before_the_upgrade_is_judged_from_then_on(database, deletes):
    write(database, INSERT.format(100) + "UPDATE outbox SET published_at = now(); DELETE FROM outbox")
    roll_back(database, 100)
    write(database, "VACUUM ANALYZE outbox")
    database.execute(
        "ALTER TABLE relay.outboxes DROP own_deletes, DROP foreign_deletes, DROP delete_checkpoint;"
        "ALTER TABLE relay.saga_instance DROP timer_error"
    )
    database.execute(
        (SQL_DIRECTORY / "migrations/0006_deletes_and_timers.sql").read_text().format(schema="relay")
    )

    assert (deletes(database).count(), deletes(database, after_publish="delete").count()) == (0, 0)
    like_debezium(database, 7)
    assert deletes(database).count() == 7


def test_forced_row_security_needs_attention_everywhere_until_its_fix(
    relay, database, brokers, topics, topic
):
    toml = f'outbox.topic = "{topic}"'
    write(database, INSERT.format(20) + FORCE)

    [finding] = findings(database, brokers, toml)
    assert attention(relay, database, toml, expect=3)["hidden_rows"]["fix"] == finding.fix.text
    assert publish(relay, database, toml, expect=3).logs("hidden_rows", rows=20, fix=finding.fix.text)
    daemon = relay.start("publish", database=database, settings=tomllib.loads(toml))
    daemon.wait_for_log("hidden_rows")
    assert daemon.metric("relay_outbox_hidden_rows", outbox="outbox") == 20

    database.execute(finding.fix.text)
    daemon.wait_for(lambda: daemon.metric("relay_outbox_hidden_rows", outbox="outbox") == 0)
    assert (topics.count(topic), findings(database, brokers, toml)) == (20, [])


def test_a_drain_ends_when_rows_can_be_read_and_not_marked(relay, database, topic):
    write(database, INSERT.format(3) + FORCE + "CREATE POLICY reads ON outbox FOR SELECT USING (true)")
    assert "CREATE POLICY relay" in publish(relay, database, f'outbox.topic = "{topic}"', expect=3).stderr


def test_which_policies_stand_in_the_way(database, open_db, new_role):
    other, other_url = new_role(database)
    db = open_db(database, outbox={"table": "outbox"})
    conn, table = db.conn, db.outbox.mapping.table
    every, some = "USING (true)", "USING (aggregate_id = 'a OR (b')"
    reads, updates = f"FOR SELECT {every}", f"FOR UPDATE {every}"
    cases = [
        ([every], "", None),
        ([reads, updates], "", None),
        ([some, every], "", None),
        (["USING (aggregate_id = 'a' OR current_setting('port') <> '' OR id > 0)"], "", None),
        (
            [every, f"AS RESTRICTIVE TO {other} {some}", "AS RESTRICTIVE FOR INSERT WITH CHECK (id > 0)"],
            "",
            None,
        ),
        ([], "", "SELECT or UPDATE"),
        ([some], "", "SELECT or UPDATE"),
        (["USING (published_at IS NULL)"], "", "SELECT or UPDATE"),
        (["USING (aggregate_id LIKE current_setting('app.tenant') || '%')"], "", "SELECT or UPDATE"),
        (["USING (id > 0 AND (true OR id > 1))"], "", "SELECT or UPDATE"),
        ([f"TO {other} {every}"], "", "SELECT or UPDATE"),
        ([every, f"AS RESTRICTIVE {some}"], "", "SELECT or UPDATE"),
        ([reads], "", "UPDATE"),
        ([f"{every} WITH CHECK (published_at IS NULL)"], "", "UPDATE"),
        ([reads, updates], 'outbox.after_publish = "delete"', "DELETE"),
        ([every, f"AS RESTRICTIVE FOR DELETE {some}"], 'outbox.retention = "1d"', "DELETE"),
    ]
    conn.execute(FORCE)
    for policies, toml, blocked in cases:
        for number, policy in enumerate(policies):
            conn.execute(f"CREATE POLICY relay{number or ''} ON outbox {policy}")
        found = find_restriction(conn, load(toml), table)
        assert bool(found) == bool(blocked), policies
        if found:
            assert f'" {blocked} every row' in found.problem
            conn.execute(found.fix)
            assert find_restriction(conn, load(toml), table) is None, found.fix
        for (name,) in conn.execute("SELECT polname FROM pg_policy").fetchall():
            conn.execute(f"DROP POLICY {name} ON outbox")

    conn.execute(
        f"ALTER TABLE outbox NO FORCE ROW LEVEL SECURITY; CREATE POLICY p ON outbox AS RESTRICTIVE {some}"
    )
    with connect(load(database=other_url).database) as as_other:
        assert find_restriction(conn, load(), table) is None
        found = find_restriction(as_other, load(), table)
        assert found == find_restriction(conn, load(), table, other)
        conn.execute(found.fix)
        assert find_restriction(as_other, load(), table) is None
        assert find_restriction(conn, load(), table, other) is None
