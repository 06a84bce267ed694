"""PostgreSQL is down, silent, replaced or refusing. The publisher stays up, blames nothing, and resumes."""

import copy
import time

from relay.outbox.store import open_store
from relay.outbox.store.mapping import LANES
from relay.postgres.connection import connect
from relay.postgres.pipeline import Statement
from relay.sandbox import Postgres
from tests.outbox.rig import (
    assert_in_outbox_order,
    holds,
    ids,
    insert,
    insert_many,
    outages,
    pending,
    wait_for_failures,
)
from tests.support.checker import check_topic
from tests.support.databases import Database
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until
from tests.support.writers import Writers

FLOOR = "SELECT coalesce(floors[1], 0) FROM relay.outboxes"
CHECKPOINT = (
    "SELECT value -> 0, value -> 1 FROM relay.outboxes, jsonb_each(delete_checkpoint -> 'partitions')"
)


def test_a_server_that_is_down_at_start_and_crashes_later(relay, topics, topic):
    with Postgres() as postgres:
        database = Database(postgres.superuser_url)
        relay.run("migrate", database=database)
        writers = Writers(database, threads=2, pause=0.01)
        postgres.stop()
        publisher = relay.start("publish", database=database, settings={"outbox": {"topic": topic}})
        wait_for_failures(publisher, 12)
        assert (publisher.get("/healthz")[0], publisher.get("/readyz")[0]) == (200, 503)
        assert set(outages(publisher).values()) == {1}

        postgres.start()
        with writers:
            publisher.wait_for(lambda: topics.count(topic) > 100)
            postgres.crash()
            postgres.start()
            before = len(writers.acknowledged)
            wait_until(lambda: len(writers.acknowledged) > before + 50)
        publisher.wait_for(lambda: not pending(database))
        check_topic(writers.committed(), topics.read(topic)).assert_clean()
        publisher.wait_for(lambda: publisher.metric("relay_outage") == 0)
        assert holds(database) == {}


def test_failover_to_a_standby_whose_sequence_is_behind(relay, topics, topic):
    with Postgres() as primary:
        old = Database(primary.superuser_url)
        relay.run("migrate", database=old)
        standby = Postgres()
        try:
            standby.superuser_password = primary.superuser_password
            backup = ["--checkpoint=fast", "--no-sync", "--write-recovery-conf", "-D", standby.data]
            standby.run("pg_basebackup", "-d", primary.superuser_url, *backup)
            standby.start()
            hosts = f":{primary.port},127.0.0.1:{standby.port}/"
            url = old.url.replace(f":{primary.port}/", hosts)
            publisher = relay.start("publish", database=url, settings={"outbox": {"topic": topic}})
            new = copy_on(old, standby.port)
            insert_many(old, 400, aggregates=20)
            wait_until(lambda: new.value(FLOOR) == 400)

            standby.stop()
            insert_many(old, 400, prefix="lost-")
            wait_until(lambda: old.value(FLOOR) == 800)
            primary.crash()
            standby.start()
            wait_for_failures(publisher, 6)  # it finds only a server that cannot be written to
            new.execute("SELECT pg_promote()", superuser=True)
            insert_many(new, 1000, aggregates=20)
            assert new.value("SELECT min(id) FROM outbox WHERE id > 400") < 800
            publisher.wait_for(lambda: not pending(new))
            records = topics.read(topic)
            assert set(new.column("SELECT event_id FROM outbox")) <= set(ids(records))
            assert_in_outbox_order(records)
        finally:
            standby.close()


def copy_on(database, port):
    twin = copy.copy(database)
    twin.url = database.url_through(port)
    twin.superuser_url = database.superuser_url.replace(f":{database.port}/", f":{port}/")
    return twin


def test_an_idle_publisher_writes_no_wal_and_uses_no_transaction_id(relay, topic):
    # At this level the server writes nothing of its own accord.
    with Postgres({"wal_level": "minimal", "max_wal_senders": 0, "autovacuum": "off"}) as postgres:
        database = Database(postgres.superuser_url)
        relay.run("migrate", database=database)
        publisher = relay.start("publish", database=database, settings={"outbox": {"topic": topic}})
        insert_many(database, 300)
        wait_until(lambda: database.value(FLOOR) == 300, interval=0.5)
        # The watch for foreign deletes stores its checkpoint once the statistics show the inserts and marks.
        wait_until(lambda: database.execute(CHECKPOINT) == [(300, 300)], interval=0.5)
        database.execute("VACUUM", superuser=True)  # or a poll might prune a page
        watch = database.connect(autocommit=True)
        position = "SELECT pg_current_wal_insert_lsn(), pg_snapshot_xmax(pg_current_snapshot())"
        before, started = watch.execute(position).fetchone(), time.time()

        def every_loop_has_turned():
            turns = [s.value for s in publisher.metrics() if s.name == "relay_last_cycle_timestamp_seconds"]
            return min(turns) > started + 3

        wait_until(every_loop_has_turned, interval=0.5)
        assert watch.execute(position).fetchone() == before

        # An idle worker claims only once some transaction has ended, which may be one that began long before.
        early = database.connect()
        early.execute("SELECT relay.emit('order', 'A', 'Late', '{}')")
        watch.execute("SELECT pg_current_xact_id()")
        started = time.time()
        wait_until(every_loop_has_turned, interval=0.5)
        early.commit()
        publisher.wait_for(lambda: not pending(database))
        assert not outages(publisher)


def test_a_silent_link_is_given_up_and_its_lanes_are_freed(relay, database, topics, topic):
    settings = {"outbox": {"topic": topic, "produce_timeout": 1}, "database": {"timeout": 2}}
    with Proxy(database.port) as proxy, Writers(database, threads=2, pause=0.01) as writers:
        publisher = relay.start("publish", database=database.url_through(proxy.port), settings=settings)
        publisher.wait_for(lambda: topics.count(topic) > 50)
        proxy.silence(requests=False)  # so a COMMIT may happen without its answer
        publisher.wait_for(
            lambda: any("no answer" in line["error"] for line in publisher.logs("outage", level="error"))
        )
        writers.stop()
        proxy.restore()
        publisher.wait_for(lambda: not pending(database))
    check_topic(writers.committed(), topics.read(topic)).assert_clean()


def test_a_frozen_publisher_loses_its_lanes_and_reorders_nothing_when_it_wakes(
    relay, database, topics, topic
):
    options = {
        "database": database,
        "settings": {"outbox": {"topic": topic, "produce_timeout": 1, "batch_size": 20}},
    }
    watch = database.connect(autocommit=True)
    holds_a_lane = """SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()
                      AND state = 'idle in transaction' AND backend_xid IS NOT NULL"""

    def frozen_in_a_batch():
        if not pending(database):
            insert_many(database, 1000, aggregates=50)
        sleeper.freeze()
        time.sleep(0.1)  # for the server to finish what it was sent
        if watch.execute(holds_a_lane).fetchone()[0]:
            return True
        return sleeper.thaw()

    sleeper = relay.start("publish", **options).wait_ready()
    wait_until(frozen_in_a_batch)
    insert_many(database, 200, aggregates=50)
    other = relay.start("publish", **options)
    other.wait_for(lambda: not pending(database))
    assert other.stop() == 0
    sleeper.thaw()
    insert_many(database, 200, aggregates=50)
    sleeper.wait_for(lambda: not pending(database))
    records = topics.read(topic)
    assert len(ids(records)) == database.value("SELECT count(*) FROM outbox")
    assert_in_outbox_order(records)


def test_a_client_that_freezes_while_receiving_rows_loses_its_lanes(new_rig, database, topic):
    rig = new_rig(database, topic=topic, produce_timeout=1)
    insert(database, "A", "a1")
    with connect(rig.settings.database) as frozen:
        outbox = open_store(frozen, rig.settings)
        outbox.begin_and_fetch(Statement(outbox.queries["claim"], {"lanes": LANES}))
        # Far more than the sockets hold, and never read: the server stays active, blocked in a write.
        frozen.pgconn.send_query(b"SELECT repeat('x', 1000000) FROM generate_series(1, 200)")
        frozen.pgconn.flush()
        assert not rig.step()
        rig.run_until(lambda: not pending(database))
        frozen.pgconn.finish()


def test_a_revoked_right_a_renamed_table_and_a_read_only_database(relay, database, topics, topic):
    publisher = relay.start("publish", database=database, settings={"outbox": {"topic": topic}})
    insert(database, "A", "first")
    publisher.wait_for(lambda: not pending(database))
    wait_until(lambda: publisher.logs("publishing"))
    end_sessions = f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = '{database.name}'"
    faults = {
        "revoked": (
            f"REVOKE UPDATE ON outbox FROM {database.name}",
            f"GRANT UPDATE ON outbox TO {database.name}",
        ),
        "renamed": ("ALTER TABLE outbox RENAME TO moved", "ALTER TABLE moved RENAME TO outbox"),
        "read-only": (
            f"ALTER ROLE {database.name} SET default_transaction_read_only = on",
            f"ALTER ROLE {database.name} RESET ALL",
        ),
    }
    for name, (cause, cure) in faults.items():
        logged = outages(publisher)
        if name == "read-only":
            database.execute(cause, superuser=True)
            database.execute(end_sessions, superuser=True)
        with database.connect(superuser=True) as conn:
            insert(conn, "A", name)
            conn.execute(cause)
        wait_for_failures(publisher, 6)
        assert set((outages(publisher) - logged).values()) == {1}
        database.execute(cure, superuser=True)
        publisher.wait_for(lambda: not pending(database) and publisher.metric("relay_outage") == 0)
    records = topics.read(topic)
    assert ids(records) == ["first", *faults]
    assert len(records) <= 4 + 2, "each worker may repeat the event that it could not mark, once"
    assert holds(database) == {}
