import pytest
from confluent_kafka import ConsumerGroupTopicPartitions, TopicPartition

from relay.kafka.cluster import Cluster
from relay.maintenance.pruning import PAGES, OutboxPruner, SinkBehind, SinkPruner
from relay.maintenance.retention import Schedule
from tests.support.states import answer, record, set_offset, take, write
from tests.support.topics import unique_name
from tests.support.waiting import wait_until

DAY = 86400
HISTORY = """INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload, created_at, published_at)
             SELECT 'order', 'h', 'Made', jsonb_build_object('pad', repeat('x', 1500)), at, at
             FROM generate_series(1, %s), (SELECT now() - %s::interval AS at) t"""
KEYS_AT_ONCE = """INSERT INTO relay.idempotency_keys (scope, key, request_hash, status, expires_at)
          SELECT 's', %s || n, '', 'finished', now() + %s::interval FROM generate_series(1, %s) n"""


def run_due(schedule, now):
    """The rows deleted by each step, until none is due."""
    return list(iter(lambda: schedule.step(now), None))


def test_prune_deletes_only_what_is_finished_and_old(relay, database, topics, topic):
    sink, behind = unique_name(), unique_name()
    database.execute(HISTORY, [800, "9d"])
    write(database, topic, "a-old-unpublished", age="9d")
    write(database, topic, "b-young", published=True, age="6d")
    write(database, topic, "c-published-late", age="9d")
    database.execute("UPDATE outbox SET published_at = now() WHERE aggregate_id = 'c'")
    topics.produce(topic, [record(f"a{n}") for n in range(4)])
    for name, offset in ((sink, 4), (behind, 3)):
        set_offset(database, topics, name, topic, offset)
        take(database, name, topic, "a0", 0, age="9d", processed=False)
        take(database, name, topic, "a1", 1, age="9d")
        take(database, name, topic, "a2", 2, age="1d")
    database.execute(KEYS_AT_ONCE, ["old", "-1s", 1500])
    database.execute(KEYS_AT_ONCE, ["live", "1h", 1])
    database.execute(KEYS_AT_ONCE, ["forever", None, 1])
    options = {
        "database": database,
        "settings": {"outbox": {"retention": "7d"}, "sinks": {sink: {"retention": "7d"}}},
    }

    counted = answer(relay.run("prune", "--dry-run", "--json", **options))
    assert [part["rows"] for part in counted["pruned"]] == [800, 1, 1500]
    assert database.value("SELECT count(*) FROM outbox") == 803

    assert "1,500" in relay.run("prune", **options).stdout
    assert database.column("SELECT aggregate_id FROM outbox ORDER BY 1") == ["a", "b", "c"]
    assert database.column("SELECT key FROM relay.idempotency_keys ORDER BY 1") == ["forever1", "live1"]
    kept = "SELECT event_id FROM inbox_events WHERE consumer_name = %s ORDER BY 1"
    assert database.column(kept, [sink]) == ["a0", "a2"]
    assert database.value("SELECT count(*) FROM relay.audit WHERE action = 'prune'") == 3

    refused = relay.run("prune", "--sink", behind, "--older-than", "7d", database=database, expect=3)
    assert "has not read 1 record(s)" in refused.stdout
    assert database.column(kept, [behind]) == ["a0", "a1", "a2"]
    assert dict(database.execute("SELECT sink, pruned_below FROM relay.offsets")) == {sink: 2, behind: 0}


def test_a_daemon_prunes_as_events_age(relay, database, topics, topic):
    sink = unique_name()
    database.execute(KEYS_AT_ONCE, ["old", "-1s", 1])
    settings = {
        "outbox": {"retention": "1s"},
        "sinks": {sink: {"topics": [topic], "retention": "1s"}},
    }
    daemon = relay.start("run", database=database, settings=settings)
    write(database, topic, "a1", "a2", "a3")
    daemon.wait_for(lambda: database.value("SELECT count(*) FROM inbox_events") == 3)
    database.execute("UPDATE inbox_events SET processed_at = now() WHERE event_id <> 'a3'")

    daemon.wait_for(lambda: database.column("SELECT event_id FROM inbox_events") == ["a3"])
    assert database.value("SELECT pruned_below FROM relay.offsets") == 2
    wait_until(lambda: not database.value("SELECT count(*) FROM outbox"))
    wait_until(lambda: not database.value("SELECT count(*) FROM relay.idempotency_keys"))
    assert daemon.stop() == 0
    assert {line["what"] for line in daemon.logs("pruned")} == {"outbox public.outbox", f"sink {sink}"}


def test_a_drain_does_not_wait_for_pruning(relay, database, topics, topic):
    write(database, topic, "a1", published=True, age="9d")
    write(database, topic, "b1")
    database.connect().execute("SELECT FROM outbox WHERE event_id = 'a1' FOR UPDATE")
    relay.run("publish", "--drain", database=database, settings={"outbox": {"retention": "7d"}})
    assert topics.count(topic) == 1
    assert database.value("SELECT count(*) FROM outbox") == 2


def test_pages_are_read_again_only_when_a_row_falls_due(database, open_db):
    per_range = 5 * PAGES
    for ranges, age in ((2, "8d"), (1, "6d"), (5, "1h")):
        database.execute(HISTORY, [ranges * per_range, age])
    db = open_db(database)
    schedule = Schedule(OutboxPruner(db, db.outbox, 7 * DAY))

    first_pass = run_due(schedule, 0)
    assert sum(first_pass) == 2 * per_range
    assert len(first_pass) >= 8 and max(first_pass) <= per_range
    assert run_due(schedule, 0.9 * DAY) == []

    schedule.pruner.retention = 5 * DAY  # stands in for the passing of two days
    second_pass = run_due(schedule, 2 * DAY)
    assert sum(second_pass) == per_range and len(second_pass) <= 2

    database.execute("VACUUM FULL outbox")
    assert len(run_due(schedule, 2.1 * DAY)) >= 5


def test_a_sweep_reads_only_its_pages_whatever_the_indexes(database, open_db):
    database.execute(HISTORY, [20 * PAGES, "8d"])
    database.execute("CREATE INDEX ON outbox (published_at); ANALYZE outbox")
    db = open_db(database)
    pruner = OutboxPruner(db, db.outbox, 7 * DAY)
    where = {"first": "(0,0)", "end": f"({PAGES},0)", "cutoff": "2100-01-01"}
    for query in ("survey", "delete"):
        with db.conn.atomic(pruner._begin):
            plan = "\n".join(line for (line,) in db.conn.run(b"EXPLAIN " + pruner._queries[query], **where))
        assert "Tid Range Scan" in plan


def test_a_partitioned_outbox_is_pruned(relay, empty_database, open_db):
    empty_database.execute(
        """CREATE TABLE outbox (id bigserial, aggregate_type text, aggregate_id text, event_type text, event_id text,
                                payload jsonb, created_at timestamptz, published_at timestamptz)
           PARTITION BY HASH (id);
           CREATE TABLE even PARTITION OF outbox FOR VALUES WITH (MODULUS 2, REMAINDER 0);
           CREATE TABLE odd PARTITION OF outbox FOR VALUES WITH (MODULUS 2, REMAINDER 1)"""
    )
    relay.run("migrate", database=empty_database)
    empty_database.execute(HISTORY, [500, "8d"])
    empty_database.execute(HISTORY, [7, "1d"])
    db = open_db(empty_database)
    assert sum(run_due(Schedule(OutboxPruner(db, db.outbox, 7 * DAY)), 0)) == 500
    assert empty_database.value("SELECT count(*) FROM outbox") == 7


def test_dedup_records_stay_while_a_redelivery_is_to_come(database, topics, topic, open_db):
    sink = unique_name()
    topics.produce(topic, [record("a0"), record("a1")])
    set_offset(database, topics, sink, topic, 2)
    take(database, sink, topic, "a0", 0, age="9d")
    db = open_db(database)

    def sweep():
        return SinkPruner(db, sink, DAY, Cluster(db.settings)).sweep(0, PAGES).rows

    def set_group(offset):
        wanted = [ConsumerGroupTopicPartitions(sink, [TopicPartition(topic, 0, offset)])]
        topics.admin.alter_consumer_group_offsets(wanted)[sink].result(60)

    set_group(0)
    with pytest.raises(SinkBehind, match="set back"):
        sweep()
    set_group(2)

    # A rewind that commits between the first look and the delete.
    pruner = SinkPruner(db, sink, DAY, Cluster(db.settings))
    looked = pruner._now()
    pruner._now = lambda: looked
    set_offset(database, topics, sink, topic, 0)
    with pytest.raises(SinkBehind, match="has not read 2"):
        pruner.sweep(0, PAGES)

    set_offset(database, topics, sink, topic, 2)
    assert sweep() == 1
    assert database.value("SELECT pruned_below FROM relay.offsets") == 1

    take(database, sink, None, "from-before-the-relay", None, age="9d")
    assert sweep() == 1
    assert database.value("SELECT pruned_below FROM relay.offsets") == 2
