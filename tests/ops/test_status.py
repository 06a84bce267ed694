import json
import signal

from confluent_kafka.admin import NewPartitions

from relay.kafka.cluster import Cluster
from relay.ops.findings import findings
from relay.ops.status import read_status
from tests.support.proxy import Proxy
from tests.support.states import answer, expire, record, relay_database, set_offset, write
from tests.support.topics import unique_name
from tests.support.waiting import wait_until


def look(db, max_age=60):
    status = read_status(db, Cluster(db.settings), max_age)
    return status, {finding.kind: finding for finding in findings(db, status, max_age)}


def test_status_names_each_trouble_of_a_running_relay(relay, database, topics, topic, open_db):
    sink, absent = unique_name(), unique_name()
    settings = {"sinks": {sink: {"topics": [topic]}}, "retry": {"attempts": 1}}
    daemon = relay.start("run", database=database, settings=settings)
    db = open_db(database)
    write(database, topic, "a1")
    daemon.wait_for(lambda: database.value("SELECT count(*) FROM inbox_events"))

    healthy = answer(relay.run("status", "--json", database=database))
    assert (healthy["ok"], healthy["attention"], healthy["outbox"]["backlog"]) == (True, [], 0)
    [shown] = healthy["sinks"]
    assert (
        shown.items()
        >= {"name": sink, "topics": [topic], "members": 1, "lag": 0, "configured": False}.items()
    )

    write(database, "[red]no\x1b good", "b1", "b2", age="1h")
    write(database, absent, "c1")
    topics.produce(topic, [record("d1", value="{not json"), record("d2"), record("d3")])
    topics.admin.create_partitions([NewPartitions(topic, 2)])[topic].result(60)

    def troubled():
        status, found = look(db)
        return (
            {"waiting", "pin_mismatch"} <= found.keys() and status.sinks[0].held == 2 and status.outbox.parked
        )

    daemon.wait_for(troubled)
    status, found = look(db)
    assert (status.outbox.backlog, status.outbox.parked, status.outbox.held) == (3, 1, 1)
    assert status.outbox.oldest_age >= 3600 and "backlog" not in found
    text = relay.run("status", database=database, expect=3).stdout
    for command in (
        "relay parked list --outbox",
        f"relay parked list --sink {sink}",
        f"--create --topic {absent}",
        f"relay topic repartition {topic}",
    ):
        assert command in text
    assert "1 parked event(s), which hold 2 more" in text and "\x1b" not in text


def test_status_explains_what_waits_when_nothing_runs(database, topics, topic, open_db):
    sink = unique_name()
    db = open_db(database)
    write(database, topic, "a1", age="10s")
    assert look(db)[1] == {}

    topics.produce(topic, [record(f"a{n}") for n in range(5)])
    set_offset(database, topics, sink, topic, 1)
    expire(topics, topic, 3)
    database.execute(
        """INSERT INTO relay.saga_instance (saga_id, saga, definition, data, status, due_at)
           VALUES ('1', 'order', '{}', '{}', 'stuck', NULL), ('2', 'order', '{}', '{}', 'running', '2020-01-01')"""
    )
    status, found = look(db, max_age=5)
    assert {kind: finding.fix for kind, finding in found.items()} == {
        "backlog": "relay publish",
        "gap": f"relay offsets reset {sink} --to-earliest --topic {topic} --partition 0",
        "no_members": f"relay sink {sink}  # with its own settings: --topic alone would run it without its handler",
        "stuck_saga": "relay saga list --status stuck",
        "overdue_saga": "relay run",
    }
    assert "offsets 1 to 2 were deleted" in found["gap"].why
    assert (status.sinks[0].lag, status.sinks[0].members) == (2, 0)


def test_status_shows_one_server_while_the_other_is_down(relay, database, topics, topic, brokers):
    sink = unique_name()
    write(database, topic, "a1")
    topics.produce(topic, [record("b1"), record("b2")])
    settings = {"sinks": {sink: {"topics": [topic]}}}
    with Proxy(database.port) as dead:
        dead.cut()
        env = {"RELAY_KAFKA_BROKERS": f"127.0.0.1:{dead.port}"}
        without_kafka = relay.start("status", "--json", database=database, settings=settings, env=env)
        watch = relay.start(
            "status", "--json", "--watch", "--interval", "100ms", database=database.url_through(dead.port),
            settings=settings,
        )  # fmt: skip

        def last():
            lines = watch.stdout.split("\n")[:-1]
            return json.loads(lines[-1]) if lines else None

        # A broker that has just started may miss the first look.
        shown = watch.wait_for(lambda: (look := last()) and len(look["unreached"]) < 2 and look)
        assert [missed["server"] for missed in shown["unreached"]] == ["database"]
        assert (shown["outbox"], shown["sinks"][0]["lag"], shown["sinks"][0]["parked"]) == (None, 2, None)

        assert without_kafka.wait(60) == 3
        shown = answer(without_kafka)
        assert [missed["server"] for missed in shown["unreached"]] == ["kafka"]
        assert (shown["outbox"]["backlog"], shown["sinks"][0]["lag"]) == (1, None)

        dead.restore()
        assert watch.wait_for(lambda: last()["outbox"])["backlog"] == 1
        watch.signal(signal.SIGINT)
        assert watch.wait(60) == 0


def test_status_needs_neither_an_outbox_nor_an_inbox(new_database, open_db):
    only_sinks, only_outbox = new_database(), new_database()
    only_sinks.execute("DROP TABLE outbox")
    only_outbox.execute("DROP TABLE inbox_events")
    status, found = look(open_db(only_sinks))
    assert (status.outbox, found) == (None, {})
    status, found = look(open_db(only_outbox))
    assert (status.outbox.backlog, found) == (0, {})


def test_an_outbox_that_the_defaults_do_not_fit_hides_no_sink(database, topics, topic, open_db):
    database.execute("ALTER TABLE outbox RENAME payload TO body")
    set_offset(database, topics, unique_name(), topic, 0)
    status, found = look(open_db(database))
    assert (status.sinks[0].lag, status.other_outboxes) == (0, ["public.outbox"])
    assert "its publisher's settings" in found["unreachable"].why


def test_status_reads_none_of_the_history(database, brokers):
    database.execute(
        """INSERT INTO outbox (aggregate_type, aggregate_id, event_type, published_at)
           SELECT 'order', n::text, 'Made', CASE WHEN n > 3 THEN now() END FROM generate_series(1, 10000) n;
           INSERT INTO inbox_events (consumer_name, event_id) SELECT 's', n FROM generate_series(1, 10000) n;
           INSERT INTO relay.offsets VALUES ('s', 'gone', 0, '', 10000)"""
    )
    counters = """SELECT sum(seq_tup_read + idx_tup_fetch), sum(idx_scan) FROM pg_stat_user_tables
                  WHERE relname IN ('outbox', 'inbox_events')"""
    db = relay_database(database, brokers)
    assert look(db)[0].outbox.backlog == 3
    db.close()
    wait_until(lambda: database.execute(counters)[0][1] >= 32)
    assert database.execute(counters)[0][0] < 100


def test_status_finds_an_offset_past_the_end_as_the_sink_does(database, topics, topic, open_db):
    topics.produce(topic, [record("a1"), record("a2")])
    set_offset(database, topics, "view", topic, 2)
    assert look(open_db(database))[1] == {}
    set_offset(database, topics, "view", topic, 3)
    assert "offset 3 is past the partition's end at 2" in look(open_db(database))[1]["gap"].why
