"""`relay parked` and `--drain` among many holds: the work grows in step with their number, whatever the statistics."""

import json

import pytest

from relay.config import Settings
from relay.kafka.cluster import Cluster
from relay.ops.causes import read_failures
from relay.ops.parked import Parked
from relay.outbox.service import OutboxService
from relay.postgres.connection import Connection, connect, opening
from relay.postgres.migrations import schema_of
from tests.outbox.rig import Rig, insert_many

HOLDS = 3000
TABLES = "outbox", "relay.outbox_holds", "relay.sink_holds", "relay.sink_events"
ROWS_READ = """
SELECT (SELECT sum(seq_tup_read) FROM pg_stat_user_tables WHERE relid = ANY (%(tables)s::regclass[]))
     + (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes WHERE relid = ANY (%(tables)s::regclass[]))
"""
SINK_HOLDS = """
WITH holds AS (
    INSERT INTO relay.sink_holds (sink, hold, error, attempts)
    SELECT 'orders', sha256(int4send(n)), 'bad', %(attempts)s FROM generate_series(1, %(count)s) n)
INSERT INTO relay.sink_events
    (sink, event_id, hold, aggregate_id, topic, partition, kafka_offset, kafka_timestamp, value)
SELECT 'orders', place || n, sha256(int4send(n)), n, 't', 0, n, 0, '{}'
FROM unnest('{first-,second-}'::text[]) place, generate_series(1, %(count)s) n ORDER BY place, n
"""


def park_in_outbox(database, brokers):
    insert_many(database, 2 * HOLDS, aggregates=HOLDS)
    rig = Rig(database, brokers, topic="t")
    database.execute("UPDATE outbox SET topic = 'not legal'")
    rig.publish()
    rig.close()


@pytest.mark.parametrize("analyzed", ["never", "when empty", "when full"])
@pytest.mark.parametrize("side", ["outbox", "sink"])
def test_each_command_reads_a_few_rows_for_each_hold(database, brokers, monkeypatch, side, analyzed):
    for table in TABLES:
        database.execute(f"ALTER TABLE {table} SET (autovacuum_enabled = off)")
    if analyzed == "when empty":
        database.execute("VACUUM ANALYZE " + ", ".join(TABLES))
    if side == "outbox":
        park_in_outbox(database, brokers)
    else:
        database.execute(SINK_HOLDS, {"count": HOLDS, "attempts": 1})
    if analyzed == "when full":
        database.execute("ANALYZE " + ", ".join(TABLES))
    statements, run = [], Connection.run
    monkeypatch.setattr(Connection, "run", lambda s, q, /, **p: statements.append(q) or run(s, q, **p))
    settings = Settings.model_validate({"database": {"url": database.url, "timeout": 120}})

    with connect(settings.database) as conn:

        def rows_read():
            conn.execute("SELECT pg_stat_force_next_flush()")
            return conn.execute(ROWS_READ, {"tables": list(TABLES)}).fetchone()[0]

        def bounded(command, *arguments):
            before = rows_read()
            statements.clear()
            result = command(*arguments)
            assert 0 < rows_read() - before < 20 * HOLDS
            assert len(statements) < HOLDS / 5
            return result

        def failures():
            with conn.atomic(opening(120, index_plans=True)):
                return len(read_failures(conn, schema_of(settings.database)))

        store = Parked(conn, settings)
        entries = bounded(store.find)
        assert [entry.state for entry in entries] == ["parked", "held"] * HOLDS
        assert bounded(failures) == HOLDS
        if side == "sink":
            assert bounded(store.tracebacks, entries) == {}
        assert bounded(store.retry, entries[::2]) == HOLDS
        assert bounded(store.discard, entries[::2], None) == HOLDS
        assert {entry.state for entry in store.find()} == ({"held"} if side == "sink" else set())
    audited = database.column("SELECT subject FROM relay.audit WHERE detail ->> 'event_id' = subject")
    assert sorted(audited) == sorted(entry.event_id for entry in entries[::2])


def test_a_drain_waits_only_for_the_retries_that_were_due_at_its_start(database, brokers):
    insert_many(database, 2, topic="not legal")
    rig = Rig(database, brokers)
    rig.publish()
    retry = "UPDATE relay.outbox_holds SET retry_at = now()"
    database.execute(retry)
    service = OutboxService(rig.settings, Cluster(rig.settings))
    assert service.leftovers() is None
    rig.retrier.step()
    database.execute(retry)
    assert "2 parked" in service.leftovers()[0]
    service._drain.close()
    rig.close()


def test_an_event_that_waits_in_a_sink_is_not_called_parked_and_can_be_freed(relay, database, tmp_path):
    database.execute(SINK_HOLDS, {"count": 2, "attempts": 0})

    def parked(*arguments):
        return relay.run("parked", *arguments, database=database).stdout

    listed = json.loads(parked("list", "--json"))
    assert [(e["state"], e["blocked_by"]) for e in listed[:2]] == [("waiting", None), ("held", "first-1")]
    assert "bad [not parked;" in parked("list")
    assert "state: waiting" in parked("show", "first-1")
    assert "2 event(s)" in parked("retry", "--all")
    (tmp_path / "fixed.json").write_text("1")
    parked("retry", "--aggregate", "1", "--payload", tmp_path / "fixed.json")
    assert database.value("SELECT corrected_value FROM relay.sink_events WHERE event_id = 'first-1'") == b"1"
    assert "Discarded 2" in parked("discard", "--all", "--execute")
    assert database.column("SELECT error FROM relay.sink_holds") == [None, None]
