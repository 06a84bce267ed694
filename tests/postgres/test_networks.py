"""A pooler, TLS, several hosts, and passwords that change."""

import shlex
from urllib.parse import urlsplit

import psycopg
import pytest
from psycopg import sql

from relay.sandbox import Postgres, free_port
from tests.support.certificates import issue
from tests.support.checker import check, check_inbox
from tests.support.databases import Database
from tests.support.flow import Flow
from tests.support.pgbouncer import PgBouncer
from tests.support.topics import unique_name
from tests.support.writers import Writers

SESSION_SETTINGS = "SELECT name FROM pg_settings WHERE source = 'session' AND name <> 'application_name'"


@pytest.mark.parametrize("mode", ["mark", "leave"])
def test_everything_works_through_pgbouncer_and_leaves_no_session_state(relay, empty_database, topic, mode):
    database, stored, handled = empty_database, unique_name(), unique_name()
    database.execute("CREATE TABLE effects (place bigserial, event_id text)")
    handler = relay.workspace.write("effect.sql", "INSERT INTO effects (event_id) VALUES (%(event_id)s)")
    sinks = {stored: {"topics": [topic]}, handled: {"topics": [topic], "sql": handler}}
    # Far fewer server connections than the relay has, and no help with prepared statements.
    with PgBouncer(database, {"default_pool_size": 3}) as pooler:
        outbox = {"topic": topic, "after_publish": mode}
        options = {"database": pooler.url, "settings": {"outbox": outbox, "sinks": sinks}}
        relay.run("migrate", **options)
        daemon = relay.start("run", **options)
        with Writers(database, threads=2, pause=0.01) as writers:
            daemon.wait_for(lambda: database.value("SELECT count(*) FROM effects") > 100)
            assert not daemon.logs("outage")
            pooler.process.kill()
            daemon.wait_for_log("outage", kind="database")
            pooler.start()
        committed = writers.committed()
        daemon.wait_for(lambda: database.value("SELECT count(*) FROM inbox_events") >= 2 * len(committed))
        assert daemon.stop() == 0
        relay.run("status", **options)
        relay.run("migrate", **options)

        check_inbox(committed, database, stored).assert_clean()
        check(committed, database.column("SELECT event_id FROM effects ORDER BY place")).assert_clean()
        locks = "SELECT FROM pg_locks l JOIN pg_database d ON d.oid = l.database WHERE datname = %s"
        assert not database.execute(locks + " AND locktype = 'advisory'", [database.name])
        with psycopg.connect(pooler.url, autocommit=True, prepare_threshold=None) as conn:
            for _ in range(3):  # each server connection in turn
                assert not conn.execute(SESSION_SETTINGS).fetchall()
                assert not conn.execute("SELECT name FROM pg_prepared_statements").fetchall()


def test_tls_and_a_multi_host_url_follow_a_failover(relay, topic):
    authority = issue(relay.folder, "authority")
    own, client = issue(relay.folder, "server", authority), issue(relay.folder, "client", authority)
    hba = [
        "hostssl all all 127.0.0.1/32 scram-sha-256 clientcert=verify-ca",
        "hostnossl all postgres 127.0.0.1/32 scram-sha-256",
    ]
    primary, standby = Postgres(hba=hba), Postgres(hba=hba)
    for server in (primary, standby):
        files = {
            "ssl_cert_file": own.certificate,
            "ssl_key_file": own.key,
            "ssl_ca_file": authority.certificate,
        }
        copies = {name: server.workspace.write(name, file.read_text()) for name, file in files.items()}
        server.settings |= {"ssl": "on", "fsync": "off", **copies}
    with primary:
        database = Database(primary.superuser_url)
        relay.run("migrate", database=database)
        standby.superuser_password = primary.superuser_password
        standby.run(
            "pg_basebackup", "-d", primary.superuser_url, "-D", standby.data, "-R", "-N", "-c", "fast"
        )
        with standby:
            trusted = issue(relay.folder, "other-authority").certificate
            hosts = ",".join(f"127.0.0.1:{port}" for port in (free_port(), standby.port, primary.port))
            tls = (
                f"sslmode=verify-full&sslrootcert={trusted}&sslcert={client.certificate}&sslkey={client.key}"
            )
            password = urlsplit(database.url).password
            flow = Flow(relay, database, topic)
            flow.start(f"postgresql://{database.name}:{password}@{hosts}/{database.name}?{tls}")
            flow.shows("certificate verify failed")
            trusted.write_text(authority.certificate.read_text())
            flow.carries()

            primary.stop()  # a clean stop hands over all of its log
            with psycopg.connect(standby.superuser_url, autocommit=True) as conn:
                conn.execute("SELECT pg_promote()")
            database.url = database.url_through(standby.port)
            flow.carries()
            flow.ends_without_showing(password)


def change_password(database, password):
    change = sql.SQL("ALTER ROLE {} PASSWORD {}").format(sql.Identifier(database.name), password)
    database.execute(change, superuser=True)
    database.url = database.superuser_url
    end = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = %s"
    database.execute(end, [database.name])


def test_a_password_is_read_again_from_its_file_and_from_its_command(relay, new_database, topics):
    flows = {}
    for setting in ("password_file", "password_command", "url_file"):
        database = new_database()
        url, old = database.url, urlsplit(database.url).password
        file = relay.workspace.write(setting, (url if setting == "url_file" else old) + "\n")
        value = shlex.join(["cat", str(file)]) if setting == "password_command" else file
        flow = Flow(relay, database, topics.create())
        flow.start(None if setting == "url_file" else url.replace(f":{old}@", "@"), database={setting: value})
        flows[setting] = flow, file, old

    for setting, (flow, file, old) in flows.items():
        flow.carries()
        new = unique_name("secret") if setting == "url_file" else unique_name("p@ss/w%rd: 'é")
        change_password(flow.database, new)
        flow.daemon.wait_for_log("outage", kind="database")
        flow.write()
        before = file.read_text()
        file.unlink()  # as while a mounted secret is swapped
        flow.shows("exited with 1" if setting == "password_command" else "cannot read")
        relay.workspace.write("next", before.replace(old, new)).rename(file)
        flow.carries()
        flow.ends_without_showing(old, new[-10:])
