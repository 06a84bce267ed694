"""Two hundred outboxes in one process: its footprint, a busy outbox's rate, and a quiet one's latency meanwhile."""

import contextlib
import random
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from confluent_kafka import OFFSET_END
from confluent_kafka.admin import NewTopic

from bench.lab import PARTITIONS, PATIENCE, load, peak_megabytes, processor_seconds, second_half
from bench.report import medians
from tests.support.topics import unique_name

SCHEMAS = [f"tenant_{number:03}" for number in range(200)]
BUSY, QUIET = SCHEMAS[:2]
QUIET_RATE = 20
# Upkeep follows a write for 15 s, and again once the statistics have shown it.
SETTLE_SECONDS, IDLE_SECONDS = 35, 15
INSERT = "INSERT INTO {}.outbox (aggregate_type, aggregate_id, event_type, payload) VALUES ('order', '1', 'Paid', '1') RETURNING id"
CONNECTIONS = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'outbox-relay'"


@contextlib.contextmanager
def _topics(lab):
    """A topic for each tenant. Yields the setting."""
    prefix = unique_name()
    wanted = [NewTopic(f"{prefix}.{s}", PARTITIONS if s in (BUSY, QUIET) else 1) for s in SCHEMAS]
    for creation in lab.topics.admin.create_topics(wanted).values():
        creation.result(120)
    yield prefix + ".{schema}"
    for deletion in lab.topics.admin.delete_topics([topic.topic for topic in wanted]).values():
        deletion.result(120)


def _start(lab, database, **outbox):
    return lab.relay.start("publish", database=database, settings={"outbox": outbox})


def _hold_back_backlog(lab, database):
    """Loads the busy outbox in a transaction that is left open, so that the whole backlog appears at once."""
    conn = database.connect()
    conn.execute(f"SET search_path = {BUSY}")
    load(database, lab.events, conn=conn)
    lab.checkpoint()
    return conn


def _rate(lab, topic, process, backlog):
    visible = lab.visible_events(topic)
    before = visible.count()
    backlog.commit()
    [rate] = second_half(lambda: visible.count() - before, lab.events, process)
    return rate


def _quiet_latencies(lab, database, topic, done):
    chance, sent, arrived = random.Random(0), {}, {}
    with lab.consumer(topic, OFFSET_END) as consumer, database.connect(autocommit=True) as conn:
        consumer.poll(1)
        yield
        due = time.perf_counter()
        while not done.is_set() or len(arrived) < len(sent):
            if not done.is_set() and (now := time.perf_counter()) >= due:
                sent[conn.execute(INSERT.format(QUIET)).fetchone()[0]] = now
                due += chance.expovariate(QUIET_RATE)
            if message := consumer.poll(max(due - time.perf_counter(), 0) if not done.is_set() else 0.1):
                arrived.setdefault(int(dict(message.headers())["sequence"]), time.perf_counter())
    yield [1000 * (arrived[order] - at) for order, at in sent.items()]


def _idle_percent(process, meanwhile):
    before, began = processor_seconds(process.pid), time.monotonic()
    while time.monotonic() - began < IDLE_SECONDS:
        meanwhile()
        time.sleep(0.05)
    return 100 * (processor_seconds(process.pid) - before) / (time.monotonic() - began)


def many_outboxes(lab, report):
    with lab.database() as database, _topics(lab) as template, database.connect(autocommit=True) as conn:
        for schema in SCHEMAS:
            conn.execute(f"CREATE SCHEMA {schema}")
        many, busy_topic = {"tables": ["tenant_*.outbox"], "topic": template}, template.format(schema=BUSY)
        lab.relay.run("migrate", database=database, settings={"outbox": many}, timeout=PATIENCE)
        runs, latencies, most_connections = [], [], 0
        for run in range(lab.runs):
            conn.execute(f"TRUNCATE {BUSY}.outbox")
            backlog, alone = (
                _hold_back_backlog(lab, database),
                _start(lab, database, table=f"{BUSY}.outbox", topic=template),
            )
            alone.wait_for_log("publishing")
            figures = {"alone": _rate(lab, busy_topic, alone, backlog)}
            assert alone.stop() == 0

            conn.execute(f"TRUNCATE {BUSY}.outbox")
            for schema in SCHEMAS:
                conn.execute(INSERT.format(schema))
            process = _start(lab, database, **many)
            process.wait_for(
                lambda p=process: time.sleep(0.5) or p.metric("relay_outbox_published_total") >= len(SCHEMAS)
            )
            if not run:
                time.sleep(SETTLE_SECONDS)
                idle = _idle_percent(process, lambda: None)
                beside_commits = _idle_percent(process, lambda: conn.execute("SELECT pg_current_xact_id()"))
            backlog, done = _hold_back_backlog(lab, database), threading.Event()
            quiet = _quiet_latencies(lab, database, template.format(schema=QUIET), done)
            next(quiet)
            with ThreadPoolExecutor(1) as pool:
                measuring = pool.submit(next, quiet)
                try:
                    figures["among"] = _rate(lab, busy_topic, process, backlog)
                finally:
                    done.set()
                latencies += measuring.result()
            most_connections = max(most_connections, conn.execute(CONNECTIONS).fetchone()[0])
            runs.append(figures | {"memory": peak_megabytes(process.pid)})
            assert process.stop() == 0
            lab.say(f"{len(SCHEMAS)} outboxes: {runs[-1]}")
    middle = medians(runs)
    report.limit("200 outboxes: connections", most_connections, 8, "connections")
    report.limit("Peak memory, with a backlog in one", middle["memory"], 150, "MB")
    report.limit("Idle", idle, 3, "% of a core")
    report.limit("Idle, while other transactions commit", beside_commits, 3, "% of a core")
    report.ratio(
        "A busy outbox, against a publisher of its own",
        middle["among"],
        middle["alone"],
        "events/s",
        at_least=0.8,
    )
    p99 = statistics.quantiles(latencies, n=100)[98]
    report.limit(f"A quiet outbox's p99 meanwhile, over {len(latencies):,} events", p99, 500, "ms")
