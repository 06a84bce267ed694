"""Each contender is a context manager that publishes a database's outbox to a topic, and yields its process."""

import contextlib
import sys
from functools import partial

from bench import poller
from bench.lab import PATIENCE
from relay.sandbox import Workspace
from tests.support.debezium import RELAY_TABLE, Debezium, distributed_worker, routed_to
from tests.support.runner import ROOT
from tests.support.topics import unique_name
from tests.support.waiting import wait_until

# What Kafka's connect-standalone.sh passes.
CONNECT_JVM = ("-Xms256M", "-Xmx2G", "-XX:+UseG1GC", "-XX:MaxGCPauseMillis=20")
# A collector for throughput, and no work on what the router throws away.
TUNED_JVM = ("-Xms256M", "-Xmx2G", "-XX:+UseParallelGC")
TUNED = {
    "max.batch.size": 8192,
    "max.queue.size": 32768,
    "poll.interval.ms": 5,
    "producer.override.batch.size": 262144,
    "producer.override.linger.ms": 5,
    "producer.override.compression.type": "lz4",
}
# The relay's transactional producer has the same backoff.
EXACTLY_ONCE = {"exactly.once.support": "required", "producer.override.retry.backoff.ms": 2}
# A commit after each poll makes an event visible soonest. On a backlog, fewer commits may be faster.
EACH_POLL = {"transaction.boundary": "poll"}
BY_INTERVAL = {"transaction.boundary": "interval", "transaction.boundary.interval.ms": 250}
SAME_HEADERS = RELAY_TABLE | {"extended.headers.enabled": False}


@contextlib.contextmanager
def relay(lab, database, topic, *, released=False, **outbox):
    version = lab.released if released else lab.relay
    process = version.start("publish", database=database, settings={"outbox": {"topic": topic, **outbox}})
    process.wait_for_log("publishing")
    yield process
    assert process.stop() == 0, process.describe()


@contextlib.contextmanager
def row_poller(lab, database, topic):
    with Workspace() as workspace:
        command = [sys.executable, "-m", "bench.poller", database.url, lab.brokers, topic]
        yield workspace.start("poller", command, cwd=ROOT)


def prepare(lab, name, database):
    """Makes a database that was migrated for the default mode into the one that this contender would have."""
    if name == LEAVE or name in TRANSACTIONAL:
        settings = {"outbox": CONTENDERS[name].keywords}
        lab.relay.run("migrate", database=database, settings=settings, timeout=PATIENCE)
    if name in (LEAVE, TRANSACTIONAL_LEAVE, POLLER):
        _drop_lane_index(database)
    if name == POLLER:
        database.execute(poller.INDEX)


def use_plain_index(database):
    _drop_lane_index(database)
    database.execute(poller.INDEX)


def _drop_lane_index(database):
    for index in database.column(
        "SELECT indexrelid::regclass::text FROM pg_index WHERE indrelid = 'outbox'::regclass AND indpred IS NOT NULL"
    ):
        database.execute(f"DROP INDEX {index}")


def new_slot(database):
    """A connector with this name starts at this moment in the log."""
    name = unique_name("bench").replace("-", "_")
    database.execute(f"CREATE PUBLICATION {name} FOR TABLE outbox", superuser=True)
    database.execute("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [name], superuser=True)
    return name


@contextlib.contextmanager
def debezium(lab, database, topic, *, tuned, boundary=None, slot=None):
    """With a transaction `boundary`, it is in its exactly-once mode."""
    name = slot or new_slot(database)
    connector = {"name": name, **SAME_HEADERS, **routed_to(topic), **(TUNED if tuned else {})}
    options = {
        "jvm_options": TUNED_JVM if tuned else CONNECT_JVM,
        "worker": {"offset.flush.interval.ms": 60_000},
    }
    if boundary:
        connector |= EXACTLY_ONCE | boundary
        options["worker"] |= distributed_worker() | {"exactly.once.source.support": "enabled"}
    with Debezium(database.superuser_url, lab.brokers, connector, **options) as connect:
        yield connect.process
    active = "SELECT active FROM pg_replication_slots WHERE slot_name = %s"
    wait_until(lambda: not database.value(active, [name]))
    database.execute("SELECT pg_drop_replication_slot(%s)", [name], superuser=True)


def in_turns(names, runs):
    """The order of the runs. Every second pass goes backwards, so that a drift in speed favours nobody."""
    return [name for run in range(runs) for name in (reversed(names) if run % 2 else names)]


MARK, DELETE, TUNED_DEBEZIUM = "relay, mark", "relay, delete", "Debezium, tuned"
DEFAULT_DEBEZIUM, POLLER = "Debezium, defaults", "row poller"
LEAVE = "relay, leave"
RELEASED_MARK, RELEASED_DELETE = "released, mark", "released, delete"
TRANSACTIONAL_LEAVE = "relay, leave, transactional"
TRANSACTIONAL_MARK = "relay, mark, transactional"
TRANSACTIONAL_DELETE = "relay, delete, transactional"
ONCE_DEBEZIUM, INTERVAL_DEBEZIUM = "Debezium, exactly once", "Debezium, exactly once, by interval"

CONTENDERS = {
    LEAVE: partial(relay, after_publish="leave"),
    TRANSACTIONAL_LEAVE: partial(relay, after_publish="leave", transactional=True),
    MARK: relay,
    RELEASED_MARK: partial(relay, released=True),
    TRANSACTIONAL_MARK: partial(relay, transactional=True),
    DELETE: partial(relay, after_publish="delete"),
    RELEASED_DELETE: partial(relay, released=True, after_publish="delete"),
    TRANSACTIONAL_DELETE: partial(relay, after_publish="delete", transactional=True),
    TUNED_DEBEZIUM: partial(debezium, tuned=True),
    ONCE_DEBEZIUM: partial(debezium, tuned=True, boundary=EACH_POLL),
    INTERVAL_DEBEZIUM: partial(debezium, tuned=True, boundary=BY_INTERVAL),
    DEFAULT_DEBEZIUM: partial(debezium, tuned=False),
    POLLER: row_poller,
}
READ_THE_LOG = (TUNED_DEBEZIUM, ONCE_DEBEZIUM, INTERVAL_DEBEZIUM, DEFAULT_DEBEZIUM)
# Each transactional relay, and the same mode without transactions.
TRANSACTIONAL = {TRANSACTIONAL_LEAVE: LEAVE, TRANSACTIONAL_MARK: MARK, TRANSACTIONAL_DELETE: DELETE}
NEVER_REPEAT = (*TRANSACTIONAL, ONCE_DEBEZIUM, INTERVAL_DEBEZIUM)
# Each of today's contenders, and the same from the released commit. Today's may be this much slower.
RELEASED = {MARK: RELEASED_MARK, DELETE: RELEASED_DELETE}
ALLOWED_SLOWDOWN = 0.05
BY_DEFAULT = [name for name in CONTENDERS if name not in RELEASED.values()]
