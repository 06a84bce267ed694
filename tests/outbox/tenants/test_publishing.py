"""One process for many outboxes, as real processes."""

import random
import threading

import pytest

from tests.outbox.tenants.scene import MODES
from tests.support.topics import unique_name
from tests.support.waiting import wait_until

HANGING_MARK = """
CREATE FUNCTION tenant_a.hang() RETURNS trigger LANGUAGE plpgsql SET lock_timeout = 0 AS $$
BEGIN PERFORM pg_advisory_xact_lock_shared(7); RETURN new; END $$;
CREATE TRIGGER hang BEFORE UPDATE ON tenant_a.outbox FOR EACH ROW EXECUTE FUNCTION tenant_a.hang();
"""
PARTITIONED = """
CREATE SCHEMA tenant_a;
CREATE TABLE tenant_a.outbox (
    id bigserial PRIMARY KEY, aggregate_type text, aggregate_id text, event_type text, payload jsonb,
    event_id uuid DEFAULT gen_random_uuid(), created_at timestamptz DEFAULT now()
) PARTITION BY RANGE (id);
CREATE TABLE tenant_a.first PARTITION OF tenant_a.outbox FOR VALUES FROM (0) TO (10);
CREATE TABLE tenant_a.second PARTITION OF tenant_a.outbox FOR VALUES FROM (10) TO (20);
CREATE TABLE tenant_a.third PARTITION OF tenant_a.outbox FOR VALUES FROM (20) TO (30);
"""


@pytest.mark.parametrize("mode", MODES)
def test_a_drain_publishes_every_outbox_once_and_names_it_in_a_header(tenants, mode):
    tenants.add("a", "b", "c", **MODES[mode], batch_size=100)
    tenants.load("a", 1000)
    tenants.load("b", 3)
    with tenants.connect("c") as conn:
        conn.execute("""SELECT relay.emit('order', '1', 'Paid', '{}', '{"outbox": "forged"}')""")
    tenants.run("publish", "--drain")
    assert tenants.published() == {
        "tenant_a.outbox": list(range(1, 1001)),
        "tenant_b.outbox": [1, 2, 3],
        "tenant_c.outbox": [1],
    }


@pytest.mark.parametrize("mode", ["mark", "transactional leave"])
def test_tenants_come_and_go_with_no_restart_and_no_more_connections_or_series(tenants, mode):
    tenants.add("a", "b", **MODES[mode])
    publisher = tenants.start()
    tenants.emit("a")
    publisher.wait_for(lambda: tenants.counts() == {"a": 1})
    series = {(s.name, *s.labels.values()) for s in publisher.metrics()}

    tenants.database.execute("DROP SCHEMA tenant_a CASCADE")
    names = [str(number) for number in range(10)]
    tenants.add(*names)
    for name in ("b", *names):
        tenants.emit(name)
    publisher.wait_for(lambda: tenants.counts() == dict.fromkeys(["a", "b", *names], 1))
    publisher.wait_for(lambda: publisher.metric("relay_outbox_tables", outbox="tenant_*.outbox") == 11)
    publisher.wait_for(
        lambda: publisher.metric("relay_outbox_published_total") == 12 and tenants.connections() <= 8
    )
    assert {(s.name, *s.labels.values()) for s in publisher.metrics()} == series

    tenants.add("a")  # its ids begin again
    tenants.load("a", 2)
    publisher.wait_for(lambda: tenants.published()["tenant_a.outbox"] == [1, 1, 2])
    assert publisher.stop() == 0


def test_the_schema_is_a_field_of_the_topic(tenants, topics):
    prefix = unique_name()
    own = {name: topics.create(f"{prefix}.tenant_{name}.order") for name in "ab"}
    tenants.add("a", "b", topic=prefix + ".{schema}.{aggregate_type}")
    ids = {name: tenants.emit(name) for name in "ab"}
    tenants.run("publish", "--drain")
    assert {name: [r.header("id") for r in topics.read(own[name])] for name in own} == {
        n: [ids[n]] for n in ids
    }


def test_a_broken_or_locked_outbox_stops_no_other_and_goes_on_once_it_is_mended(tenants):
    tenants.add("broken", "locked", "well")
    publisher = tenants.start()
    publisher.wait_for(lambda: len(publisher.logs("publishing")) == 3)
    with tenants.database.connect() as migration:
        with tenants.connect("broken") as conn:
            conn.execute("SELECT relay.emit('order', '1', 'Paid', '{}')")
            conn.execute("ALTER TABLE outbox RENAME payload TO body")
        migration.execute("LOCK tenant_locked.outbox; ALTER SEQUENCE tenant_locked.outbox_id_seq CACHE 1")
        migration.execute("SET search_path = tenant_locked; SELECT relay.emit('order', '1', 'Paid', '{}')")
        assert "payload" in publisher.wait_for_log("outbox_failing", outbox="tenant_broken.outbox")["error"]
        for count in (1, 2, 3):
            tenants.emit("well")
            publisher.wait_for(lambda count=count: tenants.counts() == {"well": count})
        assert (
            "has locked"
            in publisher.wait_for_log("outbox_failing", outbox="tenant_locked.outbox", work="lock")["error"]
        )
        publisher.wait_for(lambda: publisher.metric("relay_outbox_failing_tables") == 2)
        assert publisher.metric("relay_outage") == 0
    tenants.database.execute("ALTER TABLE tenant_broken.outbox RENAME body TO payload")
    publisher.wait_for(lambda: tenants.counts() == {"well": 3, "broken": 1, "locked": 1})
    publisher.wait_for(lambda: publisher.metric("relay_outbox_failing_tables") == 0)


def test_a_backlog_that_holds_every_other_worker_leaves_one_for_a_quiet_tenant(tenants):
    tenants.add("a", "quiet", batch_size=200)
    tenants.other_settings = {"database": {"timeout": 120}}
    tenants.database.execute(HANGING_MARK.replace("FOR EACH ROW", "FOR EACH ROW WHEN (new.id > 3000)"))
    gate = tenants.database.connect()
    gate.execute("SELECT pg_advisory_xact_lock(7)")
    tenants.load("a", 10_000)
    publisher = tenants.start()
    hanging = (
        "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory'"
    )
    publisher.wait_for(lambda: tenants.database.value(hanging) == 2)
    tenants.emit("quiet")
    publisher.wait_for(lambda: "quiet" in tenants.counts())
    assert tenants.database.value(hanging) == 2
    gate.commit()
    publisher.wait_for(lambda: tenants.counts() == {"a": 10_000, "quiet": 1})


def test_parked_events_and_missing_topics_are_each_outboxs_own(tenants, topics):
    tenants.add("a", "b", "c")
    missing = unique_name()
    for name in "ab":
        tenants.emit(name, topic="not a topic")
        tenants.emit(name, "2", topic=missing)
    tenants.emit("c")
    publisher = tenants.start()
    publisher.wait_for(lambda: publisher.metric("relay_parked_events") == 2 and tenants.counts() == {"c": 1})
    publisher.wait_for(lambda: publisher.metric("relay_outbox_waiting_destinations") == 2)
    topics.create(missing)
    tenants.database.execute(
        "UPDATE tenant_a.outbox SET topic = NULL WHERE id = 1; DROP SCHEMA tenant_b CASCADE"
    )
    publisher.wait_for(lambda: tenants.counts() == {"a": 1, "c": 1} and topics.count(missing))
    for gauge in ("relay_parked_events", "relay_outbox_waiting_destinations", "relay_outbox_backlog_events"):
        publisher.wait_for(lambda gauge=gauge: publisher.metric(gauge) == 0)


def test_settings_that_fit_no_outbox_exit_78_and_one_that_is_not_set_up_ends_a_drain_with_3(tenants):
    tenants.add("a")
    tenants.emit("a")
    tenants.outbox["after_publish"] = "leave"
    assert "outbox.after_publish" in tenants.run("publish", expect=78).stderr
    del tenants.outbox["after_publish"]
    tenants.database.execute("CREATE SCHEMA tenant_b; CREATE TABLE tenant_b.outbox (LIKE tenant_a.outbox)")
    [left] = tenants.run("publish", "--drain", expect=3).logs("needs_attention")
    assert "tenant_b.outbox" in left["what"] and "relay migrate" in left["what"]
    assert tenants.counts() == {"a": 1}


def test_a_drain_names_every_outbox_that_it_cannot_finish_and_waits_for_them_together(tenants):
    waiting, missing = [f"waiting{number}" for number in range(12)], unique_name()
    tenants.add("locked", "unmarkable", "well", *waiting)
    for name in waiting:
        tenants.emit(name, topic=missing)
    for name in ("locked", "unmarkable", "well"):
        tenants.emit(name)
    tenants.database.execute(
        "ALTER TABLE tenant_unmarkable.outbox ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;"
        "CREATE POLICY reads ON tenant_unmarkable.outbox FOR SELECT USING (true)"
    )
    with tenants.database.connect() as migration:
        migration.execute("LOCK tenant_locked.outbox")
        drain = tenants.run("publish", "--drain", "--timeout", "50s", expect=3)  # less than 5 s for each
    left = dict(line["what"].split(".outbox: ", 1) for line in drain.logs("needs_attention"))
    assert left.keys() == {f"tenant_{name}" for name in ("locked", "unmarkable", *waiting)}
    assert "lock" in left["tenant_locked"] and "policy" in left["tenant_unmarkable"].lower()
    assert "CREATE POLICY" in drain.logs("hidden_rows", outbox="tenant_unmarkable.outbox")[0]["fix"]
    assert "well" in tenants.counts()


def test_a_new_tenant_with_a_dropped_ones_name_inherits_nothing(tenants):
    tenants.add("a", after_publish="leave")
    discarded = tenants.emit("a", topic="not a topic")
    tenants.emit("a", "2", topic="not a topic")
    with tenants.connect("a") as conn:
        conn.execute("SELECT relay.emit_at(now() + '1h', 'order', '1', 'Due', '{}')")
    tenants.run("publish", "--drain", expect=3)
    tenants.run("parked", "discard", discarded, "--execute")

    tenants.database.execute("DROP SCHEMA tenant_a CASCADE; CREATE SCHEMA tenant_a")
    refusal = tenants.run("migrate", expect=78).stderr
    assert "1 scheduled event(s) of the dropped tenant_a.outbox" in refusal
    tenants.database.execute(refusal[refusal.index("DELETE") :])
    tenants.run("migrate")
    assert not tenants.database.column("TABLE relay.held_rows")
    tenants.emit("a", topic="not a topic")  # it has the id of the discarded one
    tenants.emit("a", "2")
    tenants.run("publish", "--drain", expect=3)
    assert tenants.published() == {"tenant_a.outbox": [2]}
    assert len(tenants.json("parked", "list")) == 1


@pytest.mark.parametrize("setting", ["table", "tables"])
def test_partitions_are_still_dropped_after_the_connection_was_lost(tenants, setting):
    database = tenants.database
    database.execute(PARTITIONED)
    if setting == "table":
        tenants.outbox = {"table": "tenant_a.outbox", "topic": tenants.topic}
    tenants.add(after_publish="leave", retention="100ms")
    publisher = tenants.start()

    def is_dropped(partition):
        return database.value("SELECT to_regclass(%s) IS NULL", [f"tenant_a.{partition}"])

    tenants.load("a", 15)
    publisher.wait_for(lambda: is_dropped("first"))
    database.execute(
        "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
        "WHERE datname = current_database() AND application_name = 'outbox-relay'"
    )
    tenants.load("a", 10)
    publisher.wait_for(lambda: is_dropped("second"))
    assert tenants.topics.count(tenants.topic) >= 25 and not is_dropped("third")


def test_retention_and_rows_that_give_no_sign_are_looked_after(tenants):
    tenants.add("cached", "explicit", retention="1s")
    tenants.database.execute("ALTER SEQUENCE tenant_cached.outbox_id_seq CACHE 50")
    publisher, conn = tenants.start(), tenants.connect("cached", autocommit=True)
    for count in (1, 2):
        conn.execute("SELECT relay.emit('order', '1', 'Paid', '{}')")
        publisher.wait_for(lambda count=count: tenants.counts() == {"cached": count})
    tenants.database.execute("INSERT INTO tenant_explicit.outbox VALUES (77, 'order', '1', 'Paid')")
    publisher.wait_for(lambda: tenants.counts() == {"cached": 2, "explicit": 1})
    left = "SELECT count(*) FROM (TABLE tenant_cached.outbox UNION ALL TABLE tenant_explicit.outbox) o"
    publisher.wait_for(lambda: not tenants.database.value(left))


def test_each_tenants_scheduled_events_go_to_its_own_outbox(tenants):
    tenants.add("a", "b")
    for name in "ab":
        with tenants.connect(name) as conn:
            conn.execute("SELECT relay.emit_at(now(), 'order', '1', 'Due', '{}', schedule_key => 'remind')")
    with tenants.connect("a") as conn:
        assert conn.execute("SELECT relay.cancel_scheduled('remind')").fetchone() == (True,)
    publisher = tenants.start()
    publisher.wait_for(lambda: tenants.counts() == {"b": 1})
    assert not tenants.database.column("TABLE relay.scheduled_events")


@pytest.mark.long
@pytest.mark.parametrize("mode", MODES)
def test_kills_and_lost_sessions_lose_and_overtake_nothing(tenants, mode):
    names, rng, done = list("abcdef"), random.Random(17), threading.Event()
    tenants.add(*names, **MODES[mode], produce_timeout=2)
    written = dict.fromkeys(names, 0)

    def write():
        conns, own = {name: tenants.connect(name) for name in names}, random.Random(3)
        while not done.wait(0.005):
            name, rows = own.choice(names), own.choice([1, 1, 40])
            emitting = (
                "SELECT relay.emit('order', (n %% 7)::text, 'Paid', '{}') FROM generate_series(1, %s) n"
            )
            conns[name].execute(emitting, [rows])
            if own.random() < 0.1:
                conns[name].rollback()
            else:
                conns[name].commit()
                written[name] += rows

    writer, publishers = threading.Thread(target=write), [tenants.start(), tenants.start()]
    writer.start()
    try:
        for _ in range(8):
            before = tenants.topics.count(tenants.topic)
            wait_until(lambda before=before: tenants.topics.count(tenants.topic) > before + 1500, 120)
            if rng.random() < 0.5:
                publishers.pop(rng.randrange(2)).kill()
                publishers.append(tenants.start())
            else:
                tenants.database.execute(
                    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = current_database() "
                    "AND application_name = 'outbox-relay' AND state <> 'idle'"
                )
    finally:
        done.set()
        writer.join()
    wait_until(lambda: tenants.counts() == written, 120, interval=1)
    if "transactional" in mode:
        assert sum(map(len, tenants.published().values())) == sum(written.values())
