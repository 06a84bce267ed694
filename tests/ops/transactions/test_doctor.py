"""What `relay doctor` says about a transactional outbox."""

from types import SimpleNamespace

import pytest
from confluent_kafka import ConsumerGroupTopicPartitions
from confluent_kafka.admin import AclBinding

from relay.kafka.groups import BATCH_GROUP_PREFIX
from relay.ops.doctor import Report, examine
from relay.ops.doctor.transactions import check_broker_settings
from relay.sandbox import Kafka
from tests.ops.test_doctor import run_kafka_tool
from tests.outbox.rig import insert, pending
from tests.support.adoption import findings, load, migrate, publish
from tests.support.topics import Topics
from tests.support.waiting import wait_until

ON = "outbox.transactional = true\n"


def test_a_trial_beside_the_owner_fences_nobody_and_leaves_nothing(scene, topics, topic, brokers):
    owner = scene.start()
    scene.write()
    scene.assert_each_once_in_order()
    end = topics.count(topic)

    report = examine(load(f'{ON}outbox.topic = "{topic}"', scene.database, brokers))

    assert (report.needs_attention, "transactions" in report.checked, topics.count(topic)) == (
        False,
        True,
        end,
    )
    group = f"{BATCH_GROUP_PREFIX}doctor"
    asked = topics.admin.list_consumer_group_offsets([ConsumerGroupTopicPartitions(group)])
    assert [p for p in asked[group].result(60).topic_partitions if p.offset >= 0] == []
    scene.write()
    scene.assert_each_once_in_order()
    assert (owner.metric("relay_outbox_fenced_total"), owner.metric("relay_outbox_aborts_total")) == (0, 0)


def test_the_setting_must_match_and_compaction_is_no_risk(database, topics, brokers):
    off = f'outbox.topic = "{topics.create(config={"cleanup.policy": "compact"})}"\n'
    [finding] = findings(database, brokers, off + ON)
    assert (finding.check, finding.fix.text) == ("transactions", "relay migrate")
    migrate(database, off + ON)
    assert findings(database, brokers, off + ON) == []

    mismatch, compacted = findings(database, brokers, off)
    assert (mismatch.level, mismatch.fix.text) == ("error", "[outbox]\ntransactional = true")
    assert "late repeat" in compacted.problem
    keyless = findings(database, brokers, f'{off}{ON}outbox.columns.aggregate_id = ""')
    assert any(f.level == "error" and "without a key" in f.problem for f in keyless)


def test_a_timeout_that_the_brokers_refuse(database, topic, brokers):
    toml = f'{ON}outbox.topic = "{topic}"\n'
    migrate(database, toml)
    settings = load(toml, database, brokers)
    slow = settings.model_copy(update={"outbox": settings.outbox.model_copy(update={"produce_timeout": 451})})
    [finding] = [f for f in examine(slow).findings if f.level != "note"]
    assert "transaction.max.timeout.ms=900000" in finding.problem
    assert finding.fix.text == '[outbox]\nproduce_timeout = "450000ms"'


@pytest.mark.parametrize(
    ("brokers", "state", "least", "offsets", "existing", "expected"),
    [
        (3, 3, 2, 3, (), []),
        (1, 1, 1, 1, (), []),
        (1, 3, 2, 1, (), [("error", "log.replication.factor=1"), ("error", "min.isr=1")]),
        (2, 2, 1, 3, (), [("error", "offsets.topic.replication.factor=2")]),
        (5, 1, 1, 3, (), [("warning", "log.replication.factor=3")]),
        (3, 3, 1, 3, (), [("warning", "min.isr=2")]),
        (2, 3, 2, 3, ("__transaction_state", "__consumer_offsets"), []),
    ],
)
def test_the_settings_of_kafka_s_own_topics(brokers, state, least, offsets, existing, expected):
    config = {
        "transaction.state.log.replication.factor": str(state),
        "transaction.state.log.min.isr": str(least),
        "offsets.topic.replication.factor": str(offsets),
    }
    report, metadata = Report(), SimpleNamespace(brokers=range(brokers), topics=existing)
    assert check_broker_settings(report, load(ON), config, metadata) == (not expected)
    for finding, (level, change) in zip(report.findings, expected, strict=True):
        assert finding.level == level and f"{change} on every broker" in finding.problem


@pytest.mark.parametrize(
    "mode", ["mark", *(pytest.param(m, marks=pytest.mark.long) for m in ("delete", "leave"))]
)
def test_the_grants_suffice_to_publish_and_to_resolve_a_batch(
    new_scene, new_role, relay, brokers, monkeypatch, mode
):
    scene = new_scene(mode)
    toml = f'{ON}outbox.topic = "{scene.topic}"\noutbox.after_publish = "{mode}"'
    role, url = new_role(scene.database)
    [finding] = findings(scene.database, brokers, toml, role)
    scene.database.execute(finding.fix.text)
    assert [f for f in findings(url, brokers, toml) if f.level == "error"] == []
    scene.write()
    scene.leave_in_doubt(monkeypatch, committed=True)
    scene.write()
    assert publish(relay, url, toml).logs("batch_resolved", committed=True)
    scene.assert_each_once_in_order()


@pytest.mark.long
def test_each_missing_right_in_kafka_is_found_and_its_fix_works(relay, database):
    properties = {
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "allow.everyone.if.no.acl.found": True,
    }
    with Kafka(1, properties) as kafka:
        own, relay.brokers = Topics(kafka.bootstrap), kafka.bootstrap
        topic = own.create()
        toml = f'{ON}outbox.topic = "{topic}"'
        migrate(database, toml)
        rules = [
            AclBinding("topic", topic, "literal", "User:ANONYMOUS", "*", "write", "allow"),
            AclBinding("group", "outbox-relay.", "prefixed", "User:other", "*", "all", "allow"),
            AclBinding("transactional_id", "outbox-relay.", "prefixed", "User:other", "*", "all", "allow"),
        ]
        for created in own.admin.create_acls(rules).values():
            created.result(60)

        def found(text, toml=toml):
            return [f for f in findings(database, kafka.bootstrap, toml) if text in f.problem]

        for right in (
            "Write right on transactional ids",
            "Read right on groups",
            f"Read right on topic {topic}",
        ):
            [finding] = wait_until(lambda: found(right), interval=0.5, what=right)  # noqa: B023
            assert bool(found(right, ON)) == (topic not in right)  # also before the outbox has a topic
            run_kafka_tool(finding.fix)
        wait_until(lambda: not found(""), interval=0.5)
        insert(database, "A", "a1")
        publish(relay, database, toml)
        assert not pending(database)
        wait_until(lambda: len(own.read(topic)) == 1)
