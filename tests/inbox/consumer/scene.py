"""One sink, its topic and its database, with a record of what was sent to it."""

import json
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from unittest import mock

from click.testing import CliRunner
from confluent_kafka import ConsumerGroupTopicPartitions, KafkaException, TopicPartition
from confluent_kafka.admin import NewPartitions

from relay.cli import main
from tests.support.checker import Written, check
from tests.support.runner import QUICK_SESSIONS, to_toml
from tests.support.topics import unique_name
from tests.support.waiting import wait_until

EFFECTS = """
    CREATE TABLE effects (
        place bigserial PRIMARY KEY, event_id text, aggregate text, worker text,
        batch xid8 DEFAULT pg_current_xact_id())"""


class Scene:
    def __init__(self, relay, database, topics, partitions=3):
        self.relay, self.database, self.topics = relay, database, topics
        self.name, self.topic = unique_name("sink"), topics.create(partitions=partitions)
        self.sink = {"topics": [self.topic], "python": "tests.inbox.consumer.handlers:record"}
        self.written = []
        self._numbers = Counter()
        database.execute(EFFECTS)

    def records(self, count, *, aggregates=20, prefix="A", payload=None, **extra):
        """Makes records that the sink is expected to apply, once they are produced."""
        records = []
        for place in range(count):
            aggregate = f"{prefix}{place % aggregates}"
            self._numbers[aggregate] += 1
            event = Written(f"{aggregate}-{self._numbers[aggregate]}", aggregate, self._numbers[aggregate])
            self.written.append(event)
            value = json.dumps(payload or {})
            records.append({"key": aggregate, "value": value, "headers": {"id": event.id}, **extra})
        return records

    def send(self, count, *, topic=None, **options):
        records = self.records(count, **options)
        self.topics.produce(topic or self.topic, records)
        return records

    def send_gate(self, **options):
        """Sends an event whose handler writes its row and then waits. Returns a Gate."""
        gate = Gate(self.relay.folder / unique_name("gate"))
        self.send(1, payload={"gate": str(gate.path)}, **options)
        return gate

    @contextmanager
    def load(self):
        """Keeps sending, and sends every fifth lot twice."""
        stop, failures = threading.Event(), []

        def keep_sending():
            lots = 0
            try:
                while not stop.wait(0.1):
                    records, lots = self.send(20), lots + 1
                    if lots % 5 == 0:
                        self.topics.produce(self.topic, records)
            except Exception as error:
                failures.append(error)

        thread = threading.Thread(target=keep_sending)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
        assert not failures

    def start(self, *, database=None, properties=None, settings=None, env=None, **sink):
        options = self._options(database, properties, settings, env, sink)
        return self.relay.start("sink", self.name, **options)

    def drain(self, *, expect=0, properties=None, **sink):
        options = self._options(None, properties, None, None, sink)
        return self.relay.run("sink", self.name, "--drain", expect=expect, **options)

    def offsets(self, command, *arguments, expect=0):
        """In this process, which saves a second each time."""
        file = self.relay.workspace.write("offsets.toml", f"sinks = {to_toml({self.name: self.sink})}")
        shared = ["--config", file, "--database-url", self.database.url, "--brokers", self.topics.brokers]
        with mock.patch("relay.cli.common.configure_logging"):
            result = CliRunner().invoke(
                main, [*map(str, shared), "offsets", command, self.name, *arguments], catch_exceptions=False
            )
        assert result.exit_code == expect, result.output
        return result

    def _options(self, database, properties, settings, env, own):
        sink = self.sink | own
        variables = {} if sink.get("protocol") == "consumer" else dict(QUICK_SESSIONS)
        for name, value in {"topic.metadata.refresh.interval.ms": 500, **(properties or {})}.items():
            variables["RELAY_KAFKA_PROPERTY_" + name.upper().replace(".", "_")] = value
        return {
            "database": database or self.database,
            "settings": {"sinks": {self.name: sink}, **(settings or {})},
            "env": variables | (env or {}),
        }

    def effects(self):
        return self.database.column("SELECT event_id FROM effects ORDER BY place")

    def count(self):
        return self.database.value("SELECT count(*) FROM effects")

    def stored(self):
        query = "SELECT partition, next_offset FROM relay.offsets WHERE sink = %s AND topic = %s"
        return dict(self.database.execute(query, [self.name, self.topic]))

    def committed(self):
        asked = self.topics.admin.list_consumer_group_offsets([ConsumerGroupTopicPartitions(self.name)])
        found = asked[self.name].result(60).topic_partitions
        return {p.partition: p.offset for p in found if p.topic == self.topic}

    def commit_as_operator(self, offsets):
        """The request that kafka-consumer-groups --reset-offsets --execute makes."""
        wanted = [TopicPartition(self.topic, number, offset) for number, offset in offsets.items()]
        request = [ConsumerGroupTopicPartitions(self.name, wanted)]
        answer = self.topics.admin.alter_consumer_group_offsets(request)[self.name].result(60)
        assert not any(partition.error for partition in answer.topic_partitions)

    def group(self):
        return self.topics.admin.describe_consumer_groups([self.name])[self.name].result(60)

    def add_partitions(self, total):
        self.topics.admin.create_partitions([NewPartitions(self.topic, total)])[self.topic].result(60)

        def led():
            with suppress(KafkaException):
                return len(self.topics.end_offsets(self.topic)) == total

        wait_until(led, what="the new partitions' leaders")
        vars(self.topics).pop("_producer", None)  # It knows only the old partitions.

    def wait_for_progress(self, events=1):
        before = self.count()
        wait_until(lambda: self.count() >= before + events, what="more effects", interval=0.1)

    def wait_caught_up(self, timeout=90):
        def caught_up():
            return self.stored() == self.topics.end_offsets(self.topic)

        wait_until(caught_up, timeout, "the stored offsets to reach the ends", interval=0.1)

    def assert_once_in_order(self):
        __tracebackhide__ = True
        check(self.written, self.effects()).assert_clean()
        assert self.database.value("SELECT count(*) FROM relay.sink_events") == 0

    def finish(self):
        __tracebackhide__ = True
        self.wait_caught_up()
        self.assert_once_in_order()


class Gate:
    def __init__(self, path):
        self.path = path

    def wait_reached(self):
        wait_until(self.path.with_suffix(".reached").exists, what="the handler to reach the gate")

    def open(self):
        self.path.with_suffix(".open").touch()


def assigned(process):
    """How many partitions a process with one worker holds, by its log."""
    changes = [line for line in process.logs() if line["event"] in ("assigned", "revoked", "lost")]
    return changes[-1]["total"] if changes else 0


def wait_shared(processes, partitions):
    def shared():
        counts = [assigned(process) for process in processes]
        return all(counts) and sum(counts) == partitions

    wait_until(shared, 90, f"{len(processes)} members to share {partitions} partitions", interval=0.1)


class HeldCommit:
    """Makes a batch's COMMIT wait in the server, after the sink has sent it."""

    def __init__(self, database):
        self._database, self._lock = database, database.connect(autocommit=True)
        self._lock.execute("""
            SELECT pg_advisory_lock(7);
            CREATE FUNCTION wait_for_test() RETURNS trigger LANGUAGE plpgsql SET lock_timeout = 0
                AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(7); RETURN NULL; END';
            CREATE CONSTRAINT TRIGGER wait_for_test AFTER UPDATE ON relay.offsets INITIALLY DEFERRED
                FOR EACH ROW WHEN (new.next_offset > old.next_offset) EXECUTE FUNCTION wait_for_test()""")

    def wait_reached(self):
        wait_until(lambda: waiting_queries(self._database) == ["COMMIT"], what="a COMMIT to wait")

    def release(self):
        self._lock.close()


def waiting_queries(database):
    return database.column(
        "SELECT query FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
    )
