"""A Kafka Connect worker on loopback, and the real Debezium outbox router in one."""

import json
import os
import urllib.error
import urllib.request

import psycopg
from psycopg.conninfo import conninfo_to_dict

from relay.sandbox import Workspace, free_port, maven_artifacts
from relay.sandbox.downloads import java_home
from relay.sandbox.kafka import QUICK_START_JVM, VERSION
from relay.sandbox.process import LOOPBACK
from tests.support.topics import unique_name

WORKER_ARTIFACTS = (f"org.apache.kafka:connect-runtime:{VERSION}", "org.slf4j:slf4j-simple:1.7.36")
ARTIFACTS = ("io.debezium:debezium-connector-postgres:3.7.1.Final", *WORKER_ARTIFACTS)
STRING_CONVERTER = "org.apache.kafka.connect.storage.StringConverter"
JSON_CONVERTER = "org.apache.kafka.connect.json.JsonConverter"

# The table that the router expects unless told otherwise.
DEBEZIUM_TABLE = """
CREATE TABLE outbox (
  id uuid PRIMARY KEY, aggregatetype varchar(255) NOT NULL, aggregateid varchar(255) NOT NULL,
  type varchar(255) NOT NULL, payload jsonb)
"""
# A connector's properties for the table that `relay migrate` creates, with the relay's five headers.
RELAY_TABLE = {
    "transforms.outbox.table.field.event.id": "event_id",
    "transforms.outbox.table.field.event.key": "aggregate_id",
    "transforms.outbox.route.by.field": "aggregate_type",
    "transforms.outbox.table.fields.additional.placement": "event_type:header:eventType,"
    "aggregate_type:header:aggregateType,id:header:sequence,created_at:header:occurredAt",
}
_STREAMS = """
SELECT FROM pg_replication_slots s JOIN pg_stat_replication r ON r.pid = s.active_pid
WHERE slot_name = %s AND state IN ('catchup', 'streaming')
"""


def distributed_worker():
    """A worker's properties for a cluster of its own, on one broker. Exactly-once sources need such a worker."""
    name = unique_name("connect")
    properties = {"group.id": name, "offset.storage.partitions": 1, "status.storage.partitions": 1}
    for store in ("config", "offset", "status"):
        properties |= {f"{store}.storage.topic": f"{name}-{store}", f"{store}.storage.replication.factor": 1}
    return properties


def routed_to(topic):
    """A connector's property for its topic, in which ${routedByValue} is the aggregate type."""
    return {"transforms.outbox.route.topic.replacement": topic}


class Connect:
    """Entered once the worker answers. `folders` hold its jars and its connectors'.

    It is standalone, unless `worker` has the properties of `distributed_worker()`.
    """

    def __init__(self, brokers, folders, *, worker=None, jvm_options=QUICK_START_JVM):
        self.port, self._jvm_options = free_port(), jvm_options
        self._class_path = os.pathsep.join(str(folder / "*") for folder in folders)
        self.workspace = Workspace()
        self._worker = {
            "bootstrap.servers": brokers,
            "listeners": f"http://{LOOPBACK}:{self.port}",
            "key.converter": STRING_CONVERTER,
            "value.converter": STRING_CONVERTER,
            "offset.flush.interval.ms": 1000,
            "plugin.discovery": "service_load",  # Scanning every class takes several seconds.
            **(worker or {}),
        }
        self._is_distributed = "group.id" in self._worker
        if (
            not self._is_distributed
        ):  # a distributed worker would take this for a setting of its offsets topic
            self._worker.setdefault("offset.storage.file.filename", self.workspace.path / "offsets")

    @property
    def pid(self):
        return self.process.pid

    def request(self, method, path, body=None):
        """One call to Connect's REST interface; returns the JSON answer."""
        request = urllib.request.Request(
            f"http://{LOOPBACK}:{self.port}{path}",
            None if body is None else json.dumps(body).encode(),
            {"Content-Type": "application/json"},
            method=method,
        )
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(request, timeout=120) as response:
                return json.loads(response.read() or "null")
        except urllib.error.HTTPError as error:
            error.add_note(error.read().decode())
            raise

    def configure(self, name, properties):
        self.request("PUT", f"/connectors/{name}/config", {k: _text(v) for k, v in properties.items()})

    def running_tasks(self, name):
        """How many of a connector's tasks run. Fails with the trace of one that has failed."""
        try:
            tasks = self.request("GET", f"/connectors/{name}/status")["tasks"]
        except urllib.error.HTTPError as error:
            if error.code == 404 and self._is_distributed:  # the status has yet to pass through its topic
                return 0
            raise
        for task in tasks:
            assert task["state"] != "FAILED", task["trace"]
        return sum(task["state"] == "RUNNING" for task in tasks)

    def _answers(self):
        try:
            return self.request("GET", "/health")["status"] == "healthy"
        except OSError:
            return False

    def _start_connectors(self):
        """For a subclass that is entered with connectors of its own."""

    def __enter__(self):
        properties = "".join(f"{key}={_text(value)}\n" for key, value in self._worker.items())
        main_class = "ConnectDistributed" if self._is_distributed else "ConnectStandalone"
        command = [
            java_home() / "bin" / "java",
            *self._jvm_options,
            "-XX:-UsePerfData",
            f"-Djava.io.tmpdir={self.workspace.path}",
            "-Djava.net.preferIPv4Stack=true",
            "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
            *("-cp", self._class_path, f"org.apache.kafka.connect.cli.{main_class}"),
            self.workspace.write("worker.properties", properties),
        ]
        try:
            self.process = self.workspace.start("connect", command)
            self.process.wait_ready(self._answers)
            self._start_connectors()
        except BaseException:
            self.workspace.close()
            raise
        return self

    def __exit__(self, *_):
        self.workspace.close()


class Debezium(Connect):
    """Entered once every connector streams. It sends no row that was there before.

    `url` is a superuser's, on a server with wal_level = logical. Each of `connectors` is one connector's
    properties, over those for public.outbox in the shape of DEBEZIUM_TABLE under string converters.
    With none given there is one. `names` lists them. Their topics must exist unless the broker creates them.
    The slots outlive the worker, and hold back the server's WAL until their database is dropped.
    """

    def __init__(self, url, brokers, *connectors, worker=None, jvm_options=QUICK_START_JVM):
        super().__init__(brokers, [maven_artifacts(*ARTIFACTS)], worker=worker, jvm_options=jvm_options)
        self.url, self.names, self._connectors = url, [], connectors or [{}]

    def _start_connectors(self):
        self.add(*self._connectors)

    def add(self, *connectors):
        """Returns their names once they stream. A connector's slot and publication have its name."""
        server, names = conninfo_to_dict(self.url), []
        for extra in connectors:
            name = extra.get("name") or unique_name("outbox").replace("-", "_")
            properties = {
                "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
                "database.hostname": server["host"],
                **{f"database.{key}": server[key] for key in ("port", "user", "password", "dbname")},
                "plugin.name": "pgoutput",
                **dict.fromkeys(("name", "topic.prefix", "slot.name", "publication.name"), name),
                "publication.autocreate.mode": "filtered",
                "table.include.list": "public.outbox",
                "snapshot.mode": "no_data",
                "transforms": "outbox",
                "transforms.outbox.type": "io.debezium.transforms.outbox.EventRouter",
                **extra,
            }
            self.configure(name, properties)
            names.append(name)
        for name in names:
            self.wait_streaming(name)
        self.names += names
        return names

    def wait_streaming(self, name):
        def streams():
            if conn.execute(_STREAMS, [name]).rowcount:
                return True
            self.running_tasks(name)
            return False

        with psycopg.connect(self.url, autocommit=True) as conn:
            self.process.wait_ready(streams)


def _text(value):
    return str(value).lower() if isinstance(value, bool) else str(value)
