"""The rows that each hot query reads do not grow with the history, the backlog or the held rows."""

import contextlib

import pytest
from psycopg import sql

from relay.config import Settings
from relay.outbox.batch import Stop
from relay.outbox.store import SettlementHealth, horizon, open_store
from relay.outbox.store.lanes import BACKLOG_LANES
from relay.outbox.store.mapping import LANES
from relay.outbox.store.rows import address_columns
from relay.postgres.arrays import integers
from relay.postgres.connection import connect
from relay.postgres.pipeline import Statement
from tests.outbox.rig import insert_many
from tests.support.databases import Database

pytestmark = pytest.mark.xdist_group("publisher-plans")

HISTORY, HOLDS, HELD, BACKLOG, BATCH = 20_000, 2_000, 10_000, 24_000, 200
STALE = """
ALTER TABLE outbox SET (autovacuum_enabled = off);
ALTER TABLE relay.outbox_holds SET (autovacuum_enabled = off)
"""


def rows_read(plan):
    """From tables, whether or not a filter then dropped them. The lanes' own 32 rows aside."""
    own = 0
    if plan["Node Type"].endswith("Scan") and plan.get("Relation Name") in ("outbox", "outbox_holds"):
        own = (plan["Actual Rows"] + plan.get("Rows Removed by Filter", 0)) * plan["Actual Loops"]
    return own + sum(map(rows_read, plan.get("Plans", ())))


class Table:
    def __init__(self, database, conn, settings):
        self.database, self.conn = database, conn
        self.outbox = open_store(conn, settings)
        self.outbox.start_publishing(SettlementHealth(settings))
        self.outbox.health.most_rows = 10**9

    def explain(self, query, **parameters):
        """The generic plan, which is the one that a prepared statement keeps."""
        names = [name for name in parameters if f"%({name})s".encode() in query]
        numbered = query.decode() % {name: f"${place}" for place, name in enumerate(names, 1)}
        values = sql.SQL(", ").join(sql.Literal(parameters[name]) for name in names).as_string(self.conn)
        self.conn.run(self.outbox.begin)
        self.conn.execute("SET LOCAL relay.lanes = '{0,1,2,3}'")
        try:
            self.conn.execute(f"DEALLOCATE ALL; PREPARE explained AS {numbered}")
            execute = "EXECUTE explained" + (f"({values})" if names else "")
            [(explained,)] = self.conn.execute(
                f"EXPLAIN (ANALYZE, BUFFERS, TIMING OFF, FORMAT JSON) {execute}"
            )
        finally:
            self.conn.execute("ROLLBACK")
        return explained[0]["Plan"]

    def assert_reads(self, name, most, **parameters):
        """Pages too, since index entries that a scan passes over are not counted as rows."""
        __tracebackhide__ = True
        query = self.query(name) if isinstance(name, str) else name
        plan = self.explain(query, **parameters)
        assert rows_read(plan) <= most, plan
        assert plan["Shared Hit Blocks"] + plan["Shared Read Blocks"] <= 15 * most + 100, plan

    def query(self, name):
        store = self.outbox
        for queries in (store.queries, store.rows.queries, store.holds.queries, store.floors.queries):
            with contextlib.suppress(KeyError):
                return queries[name]
        raise KeyError(name)

    def claim(self, lanes):
        return self.outbox.queries["claim"].replace(b"%(lanes)s", b"(SELECT %d)" % lanes)

    def read(self, limit):
        with self.conn.atomic(None):
            return self.outbox.claim(LANES * limit, Statement(b"SELECT")).rows

    def raise_floors(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(horizon, "TRAIL", 0)
            self.outbox.floors.sweep.due = 0
            self.outbox.floors.raise_floors()


@contextlib.contextmanager
def open_table(database, **outbox):
    retry = {"backoff": "1d", "max_backoff": "1d"}
    settings = Settings.model_validate(
        {"database": {"url": database.url, "timeout": 120}, "retry": retry, "outbox": outbox}
    )
    with connect(settings.database) as conn:
        yield Table(database, conn, settings)


@pytest.fixture(
    scope="module", params=["never", "when empty", "when all was published", "when all was pending"]
)
def table(request, postgres_url, migrated_template):
    """The parameter says when the statistics were last taken."""
    with contextlib.ExitStack() as cleanup:
        database = Database(postgres_url, migrated_template)
        cleanup.callback(database.drop)
        table = cleanup.enter_context(open_table(database))

        def analyze(moment):
            if request.param == moment:
                database.execute("VACUUM ANALYZE outbox, relay.outbox_holds")

        database.execute(STALE)
        analyze("when empty")
        insert_many(database, HISTORY, aggregates=1)
        analyze("when all was pending")
        database.execute("UPDATE outbox SET published_at = now()")
        analyze("when all was published")
        insert_many(database, HOLDS, prefix="held-")
        stops = [Stop("parked", "bad"), Stop("waiting", "missing"), Stop("waiting", "no leader", 3)]
        rows = table.read(HOLDS)
        with table.conn.atomic(table.outbox.begin):
            table.outbox.holds.open([(row, stops[row.order % 3]) for row in rows], {})
        insert_many(database, HELD, aggregates=HOLDS, prefix="held-")
        table.raise_floors()
        insert_many(database, BACKLOG)
        yield table


def test_a_claim_reads_one_row_of_each_lane(table):
    for lanes in (BACKLOG_LANES, LANES):
        table.assert_reads(table.claim(lanes), LANES + 2)


def test_a_read_stops_at_its_limit(table):
    table.assert_reads("read", BATCH + 2, rows=BATCH)
    table.assert_reads("oldest", 3, lane=3)


@pytest.mark.parametrize("size", [1, BATCH, 4000])
def test_a_batch_is_addressed_row_by_row(table, size):
    rows = table.read(size // LANES + 1)[-size:]
    for name in ("mark", "delete", "unlocked", "untouched"):
        table.assert_reads(name, size, **address_columns(rows))
    table.assert_reads("read_heavy", size, **address_columns(rows), budget=10**9)
    stops = {"states": "parked", "partitions": -1, "errors": "bad", "attempts": 1, "delays": 1.0}
    table.assert_reads(
        "hold", 2 * size, **address_columns(rows), **{name: [value] * size for name, value in stops.items()}
    )


def test_the_retriers_poll_reads_one_hold_for_each_destination(table):
    table.assert_reads("due_lanes", 1)
    table.assert_reads("due_holds", 1, lane=3)
    table.assert_reads("destinations", 4)
    table.assert_reads("wake_orphans", 2 * 50, after=b"", limit=50)


def test_a_retry_reads_only_its_holds(table):
    chosen = table.database.column("SELECT hold FROM relay.outbox_holds ORDER BY head DESC LIMIT 5")
    table.assert_reads("heads", 10, holds=chosen)
    table.assert_reads("release", 5, holds=chosen)
    table.assert_reads("release_destination", 20, topic="outbox.event.order", partition=3, limit=10)


def test_raising_floors_reads_one_row_of_each_lane(table):
    table.assert_reads("possible_floors", LANES + 2, horizon=10**9, swept=None, rows=1000)


def test_a_sweep_reads_only_so_many_held_rows_at_a_time(table):
    bottom = integers([horizon.BOTTOM] * LANES)
    table.assert_reads("possible_floors", 2 * 20 * LANES + 2, horizon=10**9, swept=bottom, rows=20)


def test_the_metrics_read_a_sample(table):
    table.assert_reads("backlog", LANES * 501 + 1)
    table.assert_reads("held", 2 * 400, lanes=integers(range(4)), limit=100)


def test_a_floor_spares_a_poll_the_dead_rows_that_a_snapshot_keeps(database):
    with open_table(database) as table:
        snapshot = database.connect()
        snapshot.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT FROM relay.pins")
        insert_many(database, HISTORY)
        database.execute("UPDATE outbox SET published_at = now()")
        assert table.explain(table.claim(LANES))["Shared Hit Blocks"] > HISTORY / 10
        table.raise_floors()
        assert table.explain(table.claim(LANES))["Shared Hit Blocks"] < 5 * LANES


def test_a_table_that_is_emptied_as_it_is_published(relay, empty_database):
    database, outbox = empty_database, {"after_publish": "delete"}
    database.execute(
        """CREATE TABLE outbox (
             id bigserial PRIMARY KEY, aggregate_type text, aggregate_id text, event_type text, payload jsonb,
             event_id uuid DEFAULT gen_random_uuid(), topic text) WITH (autovacuum_enabled = off)"""
    )
    relay.run("migrate", database=database, settings={"outbox": outbox})
    # The last row keeps the pages from being cut off, so the planner takes the table to be nearly empty.
    insert_many(database, BACKLOG)
    database.execute("DELETE FROM outbox WHERE id < %s", [BACKLOG])
    database.execute("VACUUM ANALYZE outbox")
    insert_many(database, BACKLOG)
    with open_table(database, **outbox) as table:
        table.assert_reads(table.claim(LANES), LANES)
        table.assert_reads("read", BATCH, rows=BATCH)
        for size in (1, BATCH, 4000):
            addresses = address_columns(table.read(size // LANES + 1)[-size:])
            for name in ("delete", "unlocked", "read_heavy"):
                table.assert_reads(name, size, **addresses, budget=10**9)
