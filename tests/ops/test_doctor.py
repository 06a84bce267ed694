"""Each fix is applied as it is printed, and must end its finding."""

import contextlib
import json
import shlex
import subprocess
import tomllib
import zlib

import psycopg
import pytest
from confluent_kafka.admin import AclBinding, NewPartitions

from relay.ops.doctor import Report
from relay.ops.doctor.topics import Topic, check_replication
from relay.saga import Saga, Step
from relay.sandbox import Kafka, free_port
from tests.support.adoption import COMMON_OUTBOX, findings, migrate, publish
from tests.support.pgbouncer import PgBouncer
from tests.support.topics import Topics, unique_name
from tests.support.waiting import wait_until

EMIT = "SELECT relay.emit('order', %s, 'Made', %s)"
KAFKA_TOOLS = {
    "kafka-topics.sh": "org.apache.kafka.tools.TopicCommand",
    "kafka-configs.sh": "org.apache.kafka.tools.ConfigCommand",
    "kafka-acls.sh": "org.apache.kafka.tools.AclCommand",
    "kafka-reassign-partitions.sh": "org.apache.kafka.tools.reassign.ReassignPartitionsCommand",
}


def run_kafka_tool(fix):
    """In a shell in which each script's name stands for the class that it starts."""
    with contextlib.closing(Kafka()) as unstarted:
        tools = [
            f'{name}() {{ {shlex.join(unstarted.java(main))} "$@"; }}' for name, main in KAFKA_TOOLS.items()
        ]
        subprocess.run(
            ["bash", "-ec", "\n".join([*tools, fix.text])], check=True, cwd=unstarted.workspace.path
        )


def test_from_an_empty_database_to_all_is_well(relay, empty_database, topic):
    options = {"database": empty_database, "settings": {"outbox": {"topic": topic}}}
    env = {"RELAY_OUTBOX_BATCHSIZE": "5", "RELAY_SERVICE_HOST": "injected"}

    report = json.loads(relay.run("doctor", "--json", **options, env=env, expect=3).stdout)

    assert report["ok"] is False
    assert [(f["level"], f["check"], f["fix"]) for f in report["findings"] if f["level"] != "note"] == [
        ("error", "table", "relay migrate"),
        ("error", "schema", "relay migrate"),
        (
            "warning",
            "settings",
            'export RELAY_OUTBOX_BATCH_SIZE="$RELAY_OUTBOX_BATCHSIZE"; unset RELAY_OUTBOX_BATCHSIZE',
        ),
    ]
    assert empty_database.value("SELECT to_regnamespace('relay')") is None
    migrate(empty_database)
    well = relay.run("doctor", "--sink", unique_name(), "--topic", topic, **options).stdout
    passed = (
        "settings, sinks, database, pooler, table, rights, schema, index, sequence, kafka, topics, pins, keys"
    )
    assert well.endswith(f"Passed: {passed}.\nAll is well.\n")


def test_bad_settings_and_refused_logins_are_findings_without_secrets(relay, database, topic):
    misspelt = relay.run("doctor", "--json", settings={"kafka": {"sasl_password": "hunter2"}}, expect=78)
    assert "kafka.sasl_password: unknown setting" in json.loads(misspelt.stdout)["findings"][0]["problem"]
    url = f"postgresql://{database.name}:hunter2@127.0.0.1:{database.port}/{database.name}"
    refused = relay.run("doctor", database=url, expect=3)
    assert "ERROR database: Cannot connect" in refused.stdout
    assert "hunter2" not in misspelt.stdout + misspelt.stderr + refused.stdout + refused.stderr

    toml = '[kafka.properties]\nacks = 1\n"sasl.password" = "hunter2"'
    problems = [f.problem for f in findings(url.replace("hunter2", "hun@ter2"), relay.brokers, toml)]
    assert ["not a PostgreSQL URL" in problems[0], "acks is refused" in problems[1]] == [True, True]
    assert "ter2" not in str(problems)


def test_an_unreachable_cluster_leaves_the_databases_checks_standing(database):
    database.execute("ALTER SEQUENCE outbox_id_seq CACHE 5")
    assert [f.check for f in findings(database, f"127.0.0.1:{free_port()}")] == ["kafka", "sequence"]


@pytest.mark.parametrize(
    ("harm", "problem"),
    [
        ("ALTER SEQUENCE outbox_id_seq CACHE 20", "has CACHE 20"),
        ("ALTER SEQUENCE outbox_id_seq CYCLE", "cycles"),
        ("ALTER TABLE outbox ALTER id TYPE int; SELECT setval('outbox_id_seq', 2000000000)", "near its end"),
        ("ALTER TABLE outbox SET UNLOGGED", "unlogged"),
        ("CREATE INDEX relay_lanes_0badf00d ON outbox (id)", "other settings"),
        (
            "ALTER TABLE outbox DROP CONSTRAINT outbox_pkey; CREATE PUBLICATION cdc FOR TABLE outbox",
            "replica identity",
        ),
        (
            "ALTER TABLE outbox DROP CONSTRAINT outbox_pkey, ALTER id DROP NOT NULL;"
            "INSERT INTO outbox VALUES (NULL, 'a', 'b', 'c')",
            "have no id",
        ),
    ],
    ids=lambda value: "" if value[0].isupper() else value,
)
def test_a_fault_of_the_table_and_its_sql(database, brokers, topic, harm, problem):
    toml = f'outbox.topic = "{topic}"'
    database.execute(harm)
    [finding] = findings(database, brokers, toml)
    assert problem in finding.problem
    database.execute(finding.fix.text)
    assert findings(database, brokers, toml) == []


@pytest.mark.parametrize(
    ("harm", "problem"),
    [
        ("ALTER TABLE outbox ALTER id SET DEFAULT (extract(epoch FROM now()) * 1000)::bigint", "now() ties"),
        ("ALTER SEQUENCE outbox_id_seq INCREMENT 50", "steps by 50"),
    ],
    ids=["clock", "blocks"],
)
def test_an_order_that_cannot_be_trusted_gets_a_column_of_its_own(empty_database, brokers, harm, problem):
    empty_database.execute(f"{COMMON_OUTBOX}; {harm}")
    found = {finding.check: finding for finding in findings(empty_database, brokers)}
    assert problem in found["sequence"].problem
    assert found["index"].fix.text == "relay migrate"

    empty_database.execute(found["sequence"].fix.text)
    migrate(empty_database, 'outbox.columns.id = "relay_seq"')
    assert findings(empty_database, brokers, 'outbox.columns.id = "relay_seq"') == []


@pytest.mark.parametrize("after_publish", ["mark", "delete"])
def test_the_printed_grants_are_enough_to_publish_park_retry_and_apply(
    relay, empty_database, new_role, topics, brokers, after_publish
):
    database, topic, stored, applied = empty_database, topics.create(), unique_name(), unique_name()
    role, url = new_role(database)
    database.execute(
        "CREATE SCHEMA shop; CREATE TABLE shop.totals (n serial, id text PRIMARY KEY, total int CHECK (total > 0))"
    )
    toml = f"""
        outbox = {{table = "shop.outbox", topic = "{topic}", after_publish = "{after_publish}"}}
        retry.attempts = 1
        sinks.{stored} = {{topics = ["{topic}"], check_order = true}}
        sinks.{applied}.topics = ["{topic}"]
        [sinks.{applied}.upsert]
        table = "shop.totals"
        key = "id"
        columns = {{id = "aggregate_id", total = "payload"}}"""
    migrate(database, toml)

    [finding] = findings(url, brokers, toml)
    assert findings(database, brokers, toml, role=role) == [finding]
    database.execute(finding.fix.text)
    assert findings(url, brokers, toml) == []

    for key, total in [("good", "1"), ("refused", "-1"), ("refused", "-2"), ("astray", "3")]:
        database.execute(EMIT, [key, total])
    database.execute("UPDATE shop.outbox SET topic = 'no such!' WHERE aggregate_id = 'astray'")
    daemon = relay.start("run", database=url, settings=tomllib.loads(toml))
    holds = "SELECT (SELECT count(*) FROM relay.outbox_holds), (SELECT count(*) FROM relay.sink_events)"
    daemon.wait_for(lambda: database.execute(holds) == [(1, 2)])
    database.execute("""UPDATE shop.outbox SET topic = NULL; ALTER TABLE shop.totals DROP CONSTRAINT totals_total_check;
                        UPDATE relay.outbox_holds SET retry_at = now(); UPDATE relay.sink_holds SET retry_at = now()""")
    totals = {"good": 1, "refused": -2, "astray": 3}
    daemon.wait_for(lambda: dict(database.execute("SELECT id, total FROM shop.totals")) == totals)
    daemon.wait_for(lambda: database.value("SELECT count(*) FROM inbox_events") == 8)
    assert daemon.logs("publishing", floor=True)
    assert "permission denied" not in daemon.stderr

    with psycopg.connect(url, autocommit=True) as conn:
        for more in (
            "UPDATE shop.outbox SET payload = '0'",
            "SELECT nextval('shop.outbox_id_seq')",
            "TABLE relay.audit",
        ):
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                conn.execute(more)


def test_the_printed_grants_are_enough_for_sagas_and_retention(relay, database, new_role, topics, brokers):
    commands, replies, sink = topics.create(), topics.create(), unique_name()
    _, url = new_role(database)
    toml = f'outbox.retention = "1s"\nsinks.{sink} = {{topics = "{replies}", sagas = true, retention = "1s"}}'
    [finding] = findings(url, brokers, toml)
    database.execute(finding.fix.text)
    assert findings(url, brokers, toml) == []
    with database.connect() as conn:
        Saga("ship", [Step("pack", topic=commands, command="Pack")]).start(conn, "s1", {})

    daemon = relay.start("run", database=url, settings=tomllib.loads(toml))

    daemon.wait_for(lambda: topics.count(commands) and not database.value("SELECT count(*) FROM outbox"))
    assert "permission denied" not in daemon.stderr


@pytest.mark.parametrize(
    ("pool", "problem"),
    [({"pool_mode": "statement"}, "refuses transactions"), ({"default_pool_size": 1}, "no second")],
)
def test_a_pooler_that_cannot_carry_the_relay(database, brokers, pool, problem):
    with PgBouncer(database, pool) as pooler:
        [finding] = findings(pooler.url, brokers, "database.timeout = 6")
        assert problem in finding.problem
        with psycopg.connect(pooler.url, dbname="pgbouncer", autocommit=True) as console:
            console.execute(finding.fix.text)
        assert findings(pooler.url, brokers) == []


def test_a_missing_topic_is_created_by_its_fix(database, topics, brokers):
    near = topics.create()
    database.execute("SELECT relay.emit('order', 'a', 'Made', '1', topic => %s)", [f"{near}s"])
    [finding] = findings(database, brokers)
    assert f"Topic {near}s does not exist. There is {near}." == finding.problem
    try:
        run_kafka_tool(finding.fix)
        wait_until(lambda: findings(database, brokers) == [], interval=0.5)
    finally:
        topics.admin.delete_topics([f"{near}s"])[f"{near}s"].exception(60)


def test_a_topics_risky_settings_are_fixed_by_kafkas_tool(database, topics, brokers):
    risky = {"cleanup.policy": "compact", "max.message.bytes": 5000, "min.insync.replicas": 2}
    topic = topics.create(config={**risky, "unclean.leader.election.enable": "true"})
    toml = f'outbox.topic = "{topic}"'
    database.execute(EMIT, ["a", json.dumps("x" * 6000)])

    found = findings(database, brokers, toml)

    for finding, words in zip(found, ["can never meet", "behind to lead", "compacted", "6,002"], strict=True):
        assert words in finding.problem
    # One start of the tool for all four, which differ only in their last word.
    [command] = {finding.fix.text.rpartition(" ")[0] for finding in found}
    changes = ",".join(finding.fix.text.rpartition(" ")[2] for finding in found)
    run_kafka_tool(found[0].fix._replace(text=f"{command} {changes}"))
    wait_until(lambda: findings(database, brokers, toml) == [], interval=0.5)


@pytest.mark.parametrize(
    ("replicas", "in_sync", "least", "problem", "fix"),
    [
        ([2], 1, 1, "has 1 replica", '"replicas": [2, 1, 3]'),
        ([1, 2, 3], 3, 1, "one broker alone", "min.insync.replicas=2"),
        ([1, 2, 3], 3, 3, "every restart", "min.insync.replicas=2"),
        ([1, 2, 3], 1, 2, "only 1 in sync", "--describe"),
        ([1, 2, 3], 2, 2, None, None),
    ],
)
def test_replication_on_three_brokers(replicas, in_sync, least, problem, fix):
    report = Report()
    check_replication(
        report, Topic("t", "k:9092", [1, 2, 3], {0: replicas}, in_sync, {"min.insync.replicas": least})
    )
    assert [(problem in f.problem, fix in f.fix.text) for f in report.findings] == [(True, True)] * bool(
        problem
    )


@pytest.mark.long
def test_missing_replicas_and_a_forbidden_topic_are_fixed_by_kafkas_tools(database):
    properties = {
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "allow.everyone.if.no.acl.found": True,
        "min.insync.replicas": 1,
    }
    kafka = Kafka(2, properties)
    # A single controller: two would need a super user to find each other, and no ACL binds a super user.
    first, second = kafka.brokers
    kafka.properties["controller.quorum.voters"] = f"1@127.0.0.1:{first.ports['CONTROLLER']}"
    second.properties["process.roles"] = "broker"
    del second.ports["CONTROLLER"]
    with kafka:
        own = Topics(kafka.bootstrap)
        topic = own.create(replicas=1)

        def found():
            return findings(database, kafka.bootstrap, f'outbox.topic = "{topic}"')

        [finding] = found()
        assert "has 1 replica" in finding.problem
        run_kafka_tool(finding.fix)
        wait_until(lambda: not found(), interval=0.5)

        others_only = AclBinding("topic", topic, "literal", "User:other", "*", "all", "allow")
        own.admin.create_acls([others_only])[others_only].result(60)
        [finding] = wait_until(found, interval=0.5)
        assert "TOPIC_AUTHORIZATION_FAILED" in finding.problem
        run_kafka_tool(finding.fix)
        wait_until(lambda: not found(), interval=0.5)


def test_keys_from_before_a_topic_grew_are_pinned_where_they_are(relay, database, topics, brokers):
    topic = topics.create(partitions=3)
    toml, keys = f'outbox.topic = "{topic}"', [f"k{n}" for n in range(30)]
    topics.produce(topic, [{"key": key, "value": "old"} for key in keys])
    assert findings(database, brokers, toml) == []
    topics.admin.create_partitions([NewPartitions(topic, 7)])[topic].result(60)

    [finding] = wait_until(
        lambda: [f for f in findings(database, brokers, toml) if f.check == "keys"], interval=0.5
    )
    assert "They fit 3 partition(s)" in finding.problem
    database.execute(finding.fix.text)
    database.execute("SELECT relay.emit('order', key, 'Made', '1') FROM unnest(%s::text[]) key", [keys])
    publish(relay, database, toml)

    records = topics.read(topic)
    assert (len(records), len({(record.key, record.partition) for record in records})) == (60, 30)
    [finding] = findings(database, brokers, toml)
    assert (finding.check, finding.fix.text) == ("pins", f"relay topic repartition {topic} --execute")


def test_keys_of_another_partitioner_or_converter(database, topics, brokers):
    crc, quoted = topics.create(), topics.create()
    topics.produce(
        crc, [{"key": key, "partition": zlib.crc32(key) % 3} for key in map(str.encode, "abcdefghij")]
    )
    topics.produce(quoted, [{"key": f'"k{n}"'} for n in range(10)])

    [finding] = findings(database, brokers, f'outbox.topic = "{crc}"')
    assert "placed by CRC32" in finding.problem
    [finding] = findings(database, brokers, f'outbox.topic = "{quoted}"')
    assert findings(database, brokers, f'{finding.fix.text}\ntopic = "{quoted}"') == []


def test_sinks_handlers_and_time_budget(database, brokers, topic):
    database.execute("CREATE TABLE totals (id text)")
    sink = f"""[sinks.view]
        topics = ["{topic}"]
        handler_timeout = "10m"
        batch_time = "15s"
        upsert = {{table = "totals", key = "id", columns = {{id = "aggregate_id"}}}}
    """
    broken = f'[sinks.broken]\ntopics = ["{topic}"]\npython = "no_such_module:handle"'

    unloadable, keyless, slow, cut_short = findings(database, brokers, sink + broken)

    assert "cannot import 'no_such_module:handle'" in unloadable.problem
    assert "may take 615 s" in slow.problem
    database.execute(keyless.fix.text)
    assert findings(database, brokers, f"{sink}{slow.fix.text}\n{cut_short.fix.text}") == []


@pytest.mark.parametrize(
    ("column", "name"),
    [
        ("unused text", "id"),
        ("n serial", "n"),
        ("n bigint GENERATED ALWAYS AS IDENTITY", "n"),
        ("n text DEFAULT 'order-' || nextval('outbox_id_seq')", "n"),
        ("n text GENERATED ALWAYS AS (id::text) STORED", "n"),
    ],
)
def test_event_ids_from_a_sequence_get_a_column_of_random_ones(empty_database, brokers, column, name):
    empty_database.execute(f"{COMMON_OUTBOX}; ALTER TABLE outbox ADD {column}")
    toml = f'outbox.columns.event_id = "{name}"'
    migrate(empty_database, toml)

    [finding] = findings(empty_database, brokers, toml)
    assert 'sinks.NAME.on_id_collision = "park"' in finding.problem
    empty_database.execute(finding.fix.text)
    [finding] = findings(empty_database, brokers, toml)
    migrate(empty_database, finding.fix.text)
    assert findings(empty_database, brokers, finding.fix.text) == []
