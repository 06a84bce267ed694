"""The one sandbox that every contender runs in, its events, and the instruments."""

import contextlib
import time
from functools import cached_property
from pathlib import Path

import psutil
import psycopg
from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition

from bench.visible import VisibleEvents
from relay.sandbox import Kafka, Postgres
from tests.support.databases import Database
from tests.support.released import ReleasedRelay
from tests.support.runner import PYTHON_M_RELAY, Relay
from tests.support.topics import Topics

PARTITIONS = 12
AGGREGATES = 10_000
TRANSACTION_ROWS = 1000
PATIENCE = 1800

POSTGRES = {
    "wal_level": "logical",
    "shared_buffers": "2GB",
    "max_wal_size": "16GB",
    "checkpoint_timeout": "1h",
    "max_replication_slots": 40,
    "max_connections": 250,  # the recovery scenes run side by side
}
BROKER = {
    "auto.create.topics.enable": False,
    "log.segment.delete.delay.ms": 1000,
    # While the last transaction's markers are being written, the broker retries for a Java producer, every 20 ms by
    # default. The relay's producer retries for itself, every 2 ms.
    "add.partitions.to.txn.retry.backoff.ms": 2,
}
# Left to size the young generation itself, the broker pauses for over 1% of the time, and that is everyone's p99.
BROKER_JVM = ("-Xms1g", "-Xmx1g", "-Xmn640m", "-XX:+UseG1GC", "-XX:+AlwaysPreTouch")

# About 250 bytes as JSON text, much of it incompressible.
PAYLOAD = """jsonb_build_object(
  'orderId', aggregate, 'status', (ARRAY['CREATED', 'PAID', 'PREPARING', 'SHIPPED', 'DELIVERED'])[n %% 5 + 1],
  'eventTime', n, 'total', (n %% 100000) / 100.0::real, 'currency', 'EUR', 'customerId', md5(aggregate),
  'paymentId', md5(n::text), 'shipmentId', md5((-n)::text))"""
SERIES = """
FROM generate_series(%(first)s::bigint, %(last)s) AS n, concat(%(prefix)s::text, n %% %(aggregates)s) AS aggregate
"""
LOAD = """
INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload)
SELECT 'order', aggregate, 'OrderChanged', {payload} {series}
"""


class Lab(contextlib.ExitStack):
    def __init__(self, events, runs, say, contenders=()):
        super().__init__()
        self.events, self.runs, self.say, self.contenders = events, runs, say, contenders

    def __enter__(self):
        self.postgres = self.enter_context(Postgres(POSTGRES))
        self.kafka = self.enter_context(Kafka(properties=BROKER, jvm_options=BROKER_JVM))
        self.brokers, self.topics = self.kafka.bootstrap, Topics(self.kafka.bootstrap, {"log_level": 0})
        self.relay = self.enter_context(contextlib.closing(Relay(self.brokers, PYTHON_M_RELAY)))
        self._empty = Database(self.postgres.superuser_url)
        self.relay.run("migrate", database=self._empty)
        self._empty.make_template()
        return self

    @cached_property
    def released(self):
        """The released commit's `relay`. It runs on the same databases as today's, so on today's schema."""
        return self.enter_context(contextlib.closing(ReleasedRelay(self.brokers)))

    @contextlib.contextmanager
    def database(self, template=None):
        """Migrated and empty, or a copy of `template`."""
        database = Database(self.postgres.superuser_url, template or self._empty)
        try:
            yield database
        finally:
            slots = "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE database = %s"
            database.execute(slots + " AND NOT active", [database.name], superuser=True)
            database.drop()

    @contextlib.contextmanager
    def backlog(self, events, **shape):
        """A database to make copies of."""
        with self.database() as database:
            load(database, events, **shape)
            self.settle(database)
            database.make_template()
            yield database

    @contextlib.contextmanager
    def topic(self, **options):
        name = self.topics.create(partitions=PARTITIONS, **options)
        yield name
        self.topics.admin.delete_topics([name])[name].result(60)

    def settle(self, database):
        """Leaves no work of a load to be done during a measurement."""
        database.execute("VACUUM ANALYZE", superuser=True)
        # Or the first query to read the new statistics would clean their pages, and write WAL.
        database.execute("VACUUM pg_statistic", superuser=True)
        self.checkpoint()

    def checkpoint(self):
        self._on_server("CHECKPOINT")

    @contextlib.contextmanager
    def without_autovacuum(self):
        self._on_server("ALTER SYSTEM SET autovacuum = off")
        self._on_server("SELECT pg_reload_conf()")
        yield
        self._on_server("ALTER SYSTEM RESET autovacuum")
        self._on_server("SELECT pg_reload_conf()")

    def wal_bytes(self):
        return int(self._on_server("SELECT pg_current_wal_insert_lsn() - '0/0'"))

    def next_transaction_id(self):
        return int(self._on_server("SELECT pg_snapshot_xmax(pg_current_snapshot())::text"))

    def _on_server(self, query):
        with psycopg.connect(self.postgres.superuser_url, autocommit=True) as conn:
            cursor = conn.execute(query)
            return cursor.description and cursor.fetchone()[0]

    def database_seconds(self):
        server = psutil.Process(self.postgres.process.pid)
        return sum(processor_seconds(process.pid) for process in [server, *server.children()])

    def broker_seconds(self):
        return processor_seconds(self.kafka.brokers[0].process.pid)

    def visible_events(self, topic):
        return VisibleEvents(self.kafka.brokers[0], topic, PARTITIONS)

    def consumer(self, topic, offset=OFFSET_BEGINNING):
        """The broker answers a waiting fetch at a commit's marker, as it does at a record outside a transaction."""
        options = {"group.id": "bench", "enable.auto.commit": False, "fetch.queue.backoff.ms": 5}
        options |= {"isolation.level": "read_committed", "fetch.min.bytes": 1}
        consumer = Consumer({"bootstrap.servers": self.brokers, "socket.nagle.disable": True, **options})
        consumer.assign([TopicPartition(topic, number, offset) for number in range(PARTITIONS)])
        return contextlib.closing(consumer)


def load(
    database,
    events,
    *,
    aggregates=AGGREGATES,
    prefix="order-",
    payload=PAYLOAD,
    rows=TRANSACTION_ROWS,
    conn=None,
):
    """With `conn`, in its transaction."""
    with contextlib.nullcontext(conn) if conn else database.connect(autocommit=True) as conn:
        conn.execute("SET synchronous_commit = off")
        for first in range(1, events + 1, rows):
            span = {"first": first, "last": min(first + rows - 1, events)}
            conn.execute(
                LOAD.format(payload=payload, series=SERIES),
                span | {"aggregates": aggregates, "prefix": prefix},
            )


def second_half(count, total, process, clocks=()):
    """Events a second, from the first reading of `count()` past half of `total` to the one that reaches it.

    After that come the microseconds that each of `clocks` took for an event.
    """
    half, deadline = None, time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        process.check_running()
        done, now = count(), time.monotonic()
        if done >= total:
            assert half, "The run was too short to measure: give more --events"
            events, ends = done - half[0], [clock() for clock in clocks]
            costs = [(end - start) / events * 1e6 for start, end in zip(half[2], ends, strict=True)]
            return [events / (now - half[1]), *costs]
        if half is None and done >= total / 2:
            half = done, now, [clock() for clock in clocks]
        time.sleep(0.05 if done > 0.9 * total else 0.2)
    raise AssertionError(f"Not finished after {PATIENCE} s")


def processor_seconds(pid):
    """With those of its children that have ended."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return sum(psutil.Process(pid).cpu_times()[:4])
    return 0


def idle_seconds():
    times = psutil.cpu_times()
    return times.idle + times.iowait


def peak_megabytes(pid):
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024 / 1e6
