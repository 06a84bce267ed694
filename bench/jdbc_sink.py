"""Debezium's JDBC sink connector, tuned, upserting the relay's topic into the `orders` read model."""

import json
import os
import shutil
import time

from psycopg.conninfo import conninfo_to_dict

from bench.contenders import TUNED_JVM
from bench.lab import AGGREGATES, peak_megabytes, second_half
from relay.sandbox import Workspace, maven_artifacts
from relay.sandbox.downloads import JAVA_AND_MAVEN, PLUGIN, conda_package, java_home
from relay.sandbox.kafka import VERSION as KAFKA
from tests.support.debezium import JSON_CONVERTER, WORKER_ARTIFACTS, Connect
from tests.support.topics import unique_name

VERSION, HIBERNATE = "3.6.0.Final", "7.2.19.Final"
CONNECTOR = f"io.debezium:debezium-connector-jdbc:{VERSION}"
# Named here since the connector's POM asks for five databases' drivers, and for a patch release of
# Hibernate's pool that not every mirror has.
LIBRARIES = (
    *(
        f"io.debezium:debezium-{module}:{VERSION}"
        for module in ("sink", "connector-common", "connect-plugins", "openlineage-api")
    ),
    f"org.hibernate.orm:hibernate-core:{HIBERNATE}",
    f"org.hibernate.orm:hibernate-agroal:{HIBERNATE}",
    "org.postgresql:postgresql:42.7.11",
    *WORKER_ARTIFACTS,
    f"org.apache.kafka:connect-api:{KAFKA}",  # Or Debezium's older one would win.
)

# The connector needs a schema. Given once to the converter, it is in no record, so the connector reads the
# same bytes as our sink, and converts only the fields that it writes.
FIELDS = {"orderId": "string", "status": "string", "total": "double", "eventTime": "int64"}
SCHEMA = {"type": "struct", "fields": [{"field": name, "type": kind} for name, kind in FIELDS.items()]}
READ_MODEL = {
    "connector.class": "io.debezium.connector.jdbc.JdbcSinkConnector",
    "tasks.max": 1,
    "collection.name.format": "orders",
    "insert.mode": "upsert",
    "primary.key.mode": "record_value",
    "primary.key.fields": "order_id",
    "value.converter": JSON_CONVERTER,
    "value.converter.schemas.enable": True,
    "value.converter.schema.content": json.dumps(SCHEMA),
    "transforms": "columns",
    "transforms.columns.type": "org.apache.kafka.connect.transforms.ReplaceField$Value",
    "transforms.columns.renames": "orderId:order_id,eventTime:event_time",
}
BATCH = 10_000
TUNED = {
    "batch.size": BATCH,
    # One statement a batch, with only each key's last row.
    "dialect.postgres.unnest.insert.enabled": True,
    "use.reduction.buffer": True,
    # The default converter tries to parse every header as a number, a date or a structure.
    "header.converter": "org.apache.kafka.connect.converters.ByteArrayConverter",
    "consumer.override.max.poll.records": BATCH,
    "consumer.override.max.partition.fetch.bytes": 4 << 20,
    "consumer.override.receive.buffer.bytes": 1 << 20,
}

# The connector keeps no offsets in the database. An event's time is its number in the load, which takes the
# aggregates in turn, so each row tells how many of its aggregate's events are applied.
APPLIED = f"SELECT coalesce(sum((event_time - 1) / {AGGREGATES} + 1), 0)::bigint FROM orders"


def upsert(lab, database, topic, events):
    """Returns the rate over the second half, and the worker's peak memory."""
    name, server = unique_name("bench"), conninfo_to_dict(database.url)
    address = f"{server['host']}:{server['port']}/{server['dbname']}"
    connection = {
        "connection.url": f"jdbc:postgresql://{address}?reWriteBatchedInserts=true",
        "connection.username": server["user"],
        "connection.password": server["password"],
    }
    with Workspace() as workspace:
        folders = [_fetch_connector(workspace), maven_artifacts(*LIBRARIES)]
        options = {"worker": {"offset.flush.interval.ms": 60_000}, "jvm_options": TUNED_JVM}
        with Connect(lab.brokers, folders, **options) as connect, database.connect(autocommit=True) as conn:
            lab.checkpoint()
            connect.configure(name, {"topics": topic, **connection, **READ_MODEL, **TUNED})
            applied, moved = 0, time.monotonic()

            def count():
                """A failed task leaves its worker running. Only a stall is worth the cost of asking."""
                nonlocal applied, moved
                before, applied = applied, conn.execute(APPLIED).fetchone()[0]
                if applied > before:
                    moved = time.monotonic()
                elif time.monotonic() > moved + 5:
                    connect.running_tasks(name)
                return applied

            [rate] = second_half(count, events, connect.process)
            return {"rate": rate, "memory": peak_megabytes(connect.pid)}


def _fetch_connector(workspace):
    """A folder with the connector's jar, and none of its dependencies."""
    folder = workspace.path / "connector"
    maven = shutil.which("mvn") or conda_package(*JAVA_AND_MAVEN) / "bin" / "mvn"
    goal = f"{PLUGIN}:copy"
    command = [maven, "--batch-mode", f"-Dartifact={CONNECTOR}", f"-DoutputDirectory={folder}", goal]
    process = workspace.start("Maven", command, env={**os.environ, "JAVA_HOME": str(java_home())})
    while process.returncode is None:
        time.sleep(0.2)
    process.check_success()
    return folder
