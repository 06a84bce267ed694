"""Each alert is quiet, fires on its real cause, and clears after the runbook's fix, on a real Prometheus.

The rules are those of alerts.yaml with a second for each minute, and objectives of 3 s.
"""

import contextlib
import re
import threading

import pytest
from confluent_kafka import ConsumerGroupTopicPartitions, TopicPartition
from confluent_kafka.admin import NewPartitions

from relay.saga import Saga, Step
from relay.sandbox import free_port
from tests.deploy import handlers
from tests.deploy.prometheus import Prometheus
from tests.deploy.support import ALERTS, emit, metrics_in, unpublished
from tests.support.databases import Database
from tests.support.endpoint import Endpoint
from tests.support.proxy import Proxy
from tests.support.runner import QUICK_SESSIONS
from tests.support.topics import unique_name
from tests.support.waiting import wait_until
from tests.support.writers import Writers

pytestmark = pytest.mark.timeout(600)

SCENES = []


def quicker(rules):
    rules = re.sub(r"(for: |\[|offset )(\d+)m\b", r"\1\2s", rules)
    rules = rules.replace("[1h]", "[1m]").replace("[1d]", "[24m]").replace("< 1800", "< 30")
    return re.sub(r"\d+ # (publish|sink) objective", "3", rules)


class Scene:
    """A daemon, the Prometheus that scrapes it, and the one alert that is watched."""

    def __init__(self, name, relay, database, topics):
        self.name, self.relay, self.database, self.topics = name, relay, database, topics
        self.topic, self.sink, self.port = topics.create(partitions=1), unique_name(), free_port()
        self.settings = {"outbox": {"topic": self.topic}}
        rules = quicker(ALERTS.read_text())
        self.prometheus = Prometheus(relay.workspace, f"127.0.0.1:{self.port}", rules=rules, interval="500ms")

    def add_sink(self, handler=None, **settings):
        python = {"python": f"{handlers.__name__}:{handler.__name__}"} if handler else {}
        self.settings["sinks"] = {self.sink: {"topics": [self.topic], **python, **settings}}

    def start(self, url=None):
        settings = self.settings | {"http": {"listen": f"127.0.0.1:{self.port}"}}
        self.daemon = self.relay.start(
            "run", database=url or self.database, settings=settings, env=QUICK_SESSIONS
        )
        self.daemon.port = self.port
        self.daemon.wait_ready()

    def stop(self):
        assert self.daemon.stop() == 0

    def run(self, *arguments, **options):
        return self.relay.run(*arguments, database=self.database, settings=self.settings, **options)

    def fix_handler(self):
        (self.relay.folder / handlers.FIXED).touch()

    def produce(self, event_id, sequence, value="{}"):
        headers = {"id": event_id, "sequence": str(sequence)}
        self.topics.produce(self.topic, [{"key": "ORD-1", "value": value, "headers": headers}])

    def wait_applied(self, count):
        self.daemon.wait_for(lambda: self.daemon.metric("relay_sink_applied_total") == count)

    def _rule(self):
        [group] = self.prometheus.get("rules")["groups"]
        [rule] = [each for each in group["rules"] if each["name"] == self.name]
        assert rule["health"] != "err", rule
        return rule

    def is_quiet(self):
        """Only an evaluation after a scrape of the running daemon counts, since most alerts also end with it."""

        def scraped():
            return all(map(self.prometheus.query, ["up == 1", *metrics_in(self._rule()["query"])]))

        def quiet():
            if not scraped():
                return False
            for _ in range(2):
                last = self._rule()["lastEvaluation"]
                wait_until(lambda last=last: self._rule()["lastEvaluation"] != last, interval=0.2)
            return self._rule()["state"] == "inactive" and scraped()

        self.daemon.wait_for(quiet, 120, f"{self.name} to be quiet")

    def is_firing(self):
        return [alert for alert in self._rule()["alerts"] if alert["state"] == "firing"]

    def fires(self, saying, timeout=120):
        [alert] = wait_until(self.is_firing, timeout, f"{self.name} to fire", interval=0.5)
        assert alert["labels"]["job"] == "orders"
        assert re.match(f"orders: .*{saying}", alert["annotations"]["summary"])


def alert(name):
    def register(test):
        SCENES.append(name)
        return pytest.mark.deployed(pytest.mark.parametrize("scene", [name], indirect=True)(test))

    return register


@pytest.fixture
def scene(request, relay, database, topics):
    return Scene(request.param, relay, database, topics)


def test_every_alert_has_its_scene():
    assert sorted(SCENES) == sorted(re.findall(r"alert: (\w+)", ALERTS.read_text()))


@alert("RelayOutboxBehind")
def test_a_missing_topic(scene):
    scene.start()
    scene.is_quiet()
    emit(scene.database, topic=(missing := unique_name()))
    scene.fires(r"has been in outbox for \d")
    scene.topics.create(missing)
    scene.is_quiet()


@alert("RelayScheduledOverdue")
def test_a_scheduled_event_that_the_outbox_refuses(scene):
    scene.start()
    scene.is_quiet()
    scene.database.execute("ALTER TABLE outbox ADD CONSTRAINT no_reminders CHECK (event_type <> 'Reminder')")
    scene.database.execute("SELECT relay.emit_at(now(), 'order', '1', 'Reminder', '{}', schedule_key => 'k')")
    scene.fires(r"of outbox is \d.* overdue")
    scene.run("scheduled", "cancel", "k", "--execute")
    scene.is_quiet()


@alert("RelayEventsParked")
def test_an_illegal_topic_name(scene):
    scene.start()
    scene.is_quiet()
    event_id = scene.database.value(
        "INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload, topic) "
        "VALUES ('order', '1', 'OrderPaid', '{}', 'not a topic') RETURNING event_id"
    )
    scene.fires("outbox outbox has 1 parked")
    scene.run("parked", "discard", event_id, "--reason", "a test", "--execute")
    scene.is_quiet()


@alert("RelayForeignDeletes")
def test_an_application_that_deletes_its_rows(scene):
    scene.start()
    scene.is_quiet()
    scene.database.execute(
        "SELECT relay.emit('order', '1', 'Gone', '{}') FROM generate_series(1, 500); DELETE FROM outbox"
    )
    scene.fires("others delete rows from outbox")
    scene.run("status", "--clear-deletes")
    scene.is_quiet()


@alert("RelayHiddenRows")
def test_row_security(scene):
    scene.start()
    scene.is_quiet()
    scene.database.execute(
        "SELECT relay.emit('order', '1', 'Hidden', '{}') FROM generate_series(1, 20); "
        "ALTER TABLE outbox ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY"
    )
    scene.fires(r"hides about \d+ row")
    scene.database.execute(scene.daemon.wait_for_log("hidden_rows")["fix"])
    scene.is_quiet()


@alert("RelaySequenceWentBack")
def test_a_truncate_that_restarts_the_ids(scene):
    scene.settings["outbox"]["after_publish"] = "leave"
    scene.run("migrate")
    emit(scene.database, 5)
    scene.start()
    scene.daemon.wait_for(lambda: scene.daemon.metric("relay_outbox_published_total") == 5)
    scene.is_quiet()
    scene.database.execute("TRUNCATE outbox RESTART IDENTITY")
    emit(scene.database)
    scene.fires("the ids of outbox have gone back")
    scene.run("baseline", "--restart", "--execute")
    scene.is_quiet()


@alert("RelayTransactionsStopped")
def test_a_copy_of_a_transactional_database(scene, postgres_url):
    scene.settings["outbox"]["transactional"] = True
    scene.run("migrate")
    emit(scene.database)
    scene.start()
    scene.daemon.wait_for(lambda: not unpublished(scene.database))
    scene.is_quiet()
    scene.stop()
    scene.database.make_template()
    scene.database = Database(postgres_url, scene.database)
    try:
        scene.start()
        scene.fires("publishing of outbox has stopped")
        scene.run("transactions", "reset", "--reason", "restored", "--execute")
        scene.is_quiet()
    finally:
        scene.database.drop()


@alert("RelayPinMismatch")
def test_added_partitions(scene):
    emit(scene.database)
    scene.start()
    scene.daemon.wait_for(lambda: not unpublished(scene.database))
    scene.is_quiet()
    scene.topics.admin.create_partitions([NewPartitions(scene.topic, 2)])[scene.topic].result(60)
    scene.fires(r"1 topic\(s\)")
    scene.run("topic", "repartition", scene.topic, "--execute")
    scene.is_quiet()


@alert("RelayAbsent")
def test_a_killed_daemon(scene):
    scene.start()
    scene.is_quiet()
    scene.daemon.kill()
    scene.fires("no relay reports for outbox outbox")
    scene.start()
    scene.is_quiet()


@alert("RelayOutage")
def test_a_database_that_cannot_be_reached(scene):
    with Proxy(scene.database.port) as proxy:
        scene.start(scene.database.url_through(proxy.port))
        scene.is_quiet()
        proxy.cut()
        scene.fires("waiting for PostgreSQL")
        proxy.restore()
        scene.is_quiet()


@alert("RelayStalled")
def test_a_silent_database_and_a_long_timeout(scene):
    # This takes the rule's whole 180 s, because a healthy loop may rest for a minute.
    scene.settings["database"] = {"timeout": "10m"}
    with Proxy(scene.database.port) as proxy:
        scene.start(scene.database.url_through(proxy.port))
        scene.is_quiet()
        proxy.silence()
        scene.fires("has not finished a step for 3m", timeout=240)
        proxy.cut()
        proxy.restore()
        scene.is_quiet()


@alert("RelayOutboxesFailing")
def test_a_tenant_whose_table_is_broken(scene):
    scene.settings["outbox"]["tables"] = ["tenant_*.outbox"]
    scene.database.execute("CREATE SCHEMA tenant_a; CREATE SCHEMA tenant_b")
    scene.run("migrate")
    scene.start()
    scene.is_quiet()
    scene.database.execute("""
        ALTER TABLE tenant_a.outbox RENAME payload TO body;
        INSERT INTO tenant_a.outbox (aggregate_type, aggregate_id, event_type, body) VALUES ('o', '1', 'T', '{}')""")
    scene.fires(r"failing on 1 table\(s\) of tenant_\*.outbox")
    scene.database.execute("ALTER TABLE tenant_a.outbox RENAME body TO payload")
    scene.is_quiet()


@alert("RelaySinkBehind")
def test_a_locked_inbox(scene):
    scene.add_sink()
    scene.start()
    scene.is_quiet()
    with scene.database.connect() as conn:
        conn.execute("LOCK inbox_events IN SHARE MODE")
        emit(scene.database)
        scene.fires(rf"sink {scene.sink} is \d.* behind")
    scene.is_quiet()


@alert("RelayCallsBehind")
def test_a_slow_webhook(scene):
    recovered = threading.Event()
    with contextlib.closing(Endpoint()) as endpoint:
        endpoint.answer = lambda _: (recovered.wait(2), 204)[1]
        scene.add_sink(webhook={"url": endpoint.url})
        scene.start()
        scene.is_quiet()
        emit(scene.database, 100)
        scene.fires(rf"sink {scene.sink} has waited \d")
        recovered.set()
        scene.is_quiet()


@alert("RelayStateRegression")
def test_an_event_that_was_overtaken(scene):
    scene.add_sink(check_order=True)
    scene.produce("second", 2)
    scene.start()
    scene.wait_applied(1)
    scene.is_quiet()
    scene.produce("first", 1)
    scene.fires(f"sink {scene.sink} applied an event after a later one")
    scene.is_quiet()


@alert("RelayIdCollision")
def test_two_events_with_one_id(scene):
    scene.add_sink()
    scene.produce("same", 1)
    scene.start()
    scene.wait_applied(1)
    scene.is_quiet()
    scene.produce("same", 2, '{"other": "content"}')
    scene.fires(f"sink {scene.sink} got a known event id")
    scene.is_quiet()


def miss_two_records(scene):
    """Leaves the sink stopped at offset 1 of 3."""
    scene.add_sink()
    scene.produce("read", 1)
    scene.start()
    scene.wait_applied(1)
    scene.is_quiet()
    scene.stop()
    scene.produce("missed", 2)
    scene.produce("missed too", 3)


def reset_offsets(scene, *how):
    scene.stop()
    scene.run("offsets", "reset", scene.sink, "--topic", scene.topic, "--partition", 0, *how, "--execute")
    scene.start()
    scene.daemon.wait_for_log("assigned")


@alert("RelayRetentionGap")
def test_records_that_kafka_deleted_unread(scene):
    miss_two_records(scene)
    for deletion in scene.topics.admin.delete_records([TopicPartition(scene.topic, 0, 2)]).values():
        deletion.result(60)
    scene.start()
    scene.fires(f"sink {scene.sink} has not read")
    reset_offsets(scene, "--to-earliest")
    scene.wait_applied(1)
    scene.is_quiet()


@alert("RelayRecordsSkipped")
def test_group_offsets_that_were_moved_forward(scene):
    miss_two_records(scene)
    moved = ConsumerGroupTopicPartitions(scene.sink, [TopicPartition(scene.topic, 0, 3)])
    scene.topics.admin.alter_consumer_group_offsets([moved])[scene.sink].result(60)
    scene.start()
    scene.fires("moved past 2 record")
    reset_offsets(scene, "--to-offset", 1)
    scene.wait_applied(2)
    scene.is_quiet()


@alert("RelayAggregatesWaiting")
def test_a_service_that_is_down_for_one_aggregate(scene):
    scene.add_sink(handlers.needing_a_service)
    scene.start()
    scene.is_quiet()
    with Writers(scene.database, threads=1, rate=5):
        emit(scene.database, aggregate="needy")
        scene.fires(rf"1 aggregate\(s\) of sink {scene.sink}")
        scene.fix_handler()
        scene.is_quiet()


@alert("RelaySinkUnassigned")
def test_a_sink_that_is_deployed_before_its_topic(scene):
    scene.add_sink()
    scene.start()
    scene.is_quiet()
    scene.stop()
    scene.add_sink(topics=[missing := unique_name()])
    scene.start()
    scene.fires(f"no replica of sink {scene.sink}")
    scene.topics.create(missing)
    scene.is_quiet()


@alert("RelayRebalanceStorm")
def test_a_replica_that_keeps_restarting(scene):
    scene.add_sink(handlers.slow, topics=[topic := scene.topics.create(partitions=4)], protocol="eager")
    scene.settings["outbox"]["topic"] = topic
    scene.start()
    scene.is_quiet()

    def restart():
        options = {"database": scene.database, "settings": scene.settings, "env": QUICK_SESSIONS}
        replica = scene.relay.start("sink", scene.sink, **options)
        replica.wait_for_log("assigned")
        replica.stop()
        return scene.is_firing()

    with Writers(scene.database, threads=1, rate=10):
        wait_until(restart, 120)
        scene.fires(f"sink {scene.sink} keeps rebalancing")
        scene.is_quiet()


def deploy_something_slower(scene, change, saying):
    scene.start()
    with Writers(scene.database, threads=1, rate=10):
        earlier = "relay_start_timestamp_seconds < time() - 45"
        wait_until(lambda: scene.prometheus.query(earlier), 120, interval=1)
        scene.is_quiet()
        scene.stop()
        change()
        scene.start()
        scene.fires(saying)
        scene.is_quiet()  # By itself, once the deploy is no longer recent.


@alert("RelayPublisherSlowerAfterDeploy")
def test_a_deploy_with_a_slow_trigger_and_tiny_batches(scene):
    def change():
        scene.settings["outbox"] |= {"batch_size": 1, "workers": 1}
        scene.database.execute(
            "CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql "
            "AS 'BEGIN PERFORM pg_sleep(0.3); RETURN NEW; END'; "
            "CREATE TRIGGER slow BEFORE UPDATE ON outbox FOR EACH ROW EXECUTE FUNCTION slow()"
        )

    deploy_something_slower(scene, change, "from insert to Kafka has doubled")


@alert("RelaySinkSlowerAfterDeploy")
def test_a_deploy_with_a_slow_handler(scene):
    scene.add_sink(handlers.quick)
    deploy_something_slower(scene, lambda: scene.add_sink(handlers.slow), f"sink {scene.sink} has doubled")


@alert("RelaySagaStuck")
def test_a_compensation_that_nobody_answers(scene):
    def begin(saga_id, **limits):
        step = Step("charge", topic=commands, command="Charge", compensation="Refund", **limits)
        with scene.database.connect() as conn:
            Saga("order", [step]).start(conn, saga_id)

    commands = scene.topics.create()
    scene.add_sink(sagas=True)
    begin("patient", timeout=3600)
    scene.start()
    scene.is_quiet()
    begin("hasty", timeout=0.05, backoff=0.01, retries=0, compensation_retries=0)
    scene.fires(r"1 saga\(s\) of order")
    scene.run("saga", "resolve", "hasty", "--as", "succeeded", "--reason", "refunded by hand", "--execute")
    scene.is_quiet()
