"""What the relay costs when it has nothing to do, and what its index costs the application."""

import contextlib
import re
import subprocess
import time

from bench import contenders
from bench.contenders import CONTENDERS, TRANSACTIONAL
from bench.lab import AGGREGATES, PAYLOAD, load, processor_seconds
from bench.report import medians

# PostgreSQL itself logs the running transactions once more, up to 15 s after the last write.
QUIET_SECONDS, IDLE_SECONDS = 17, 20
INTERNAL_TOPICS = ("__transaction_state", "__consumer_offsets")
WRITERS, WRITE_SECONDS = 32, 8

SCRIPT = f"""\\set n random(1, 1000000000)
INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload)
SELECT 'order', aggregate, 'OrderChanged', {PAYLOAD.replace("%%", "%")}
FROM (SELECT :n::bigint AS n) AS drawn, concat('order-', n % {AGGREGATES}) AS aggregate;
"""


def idle(lab, report):
    """WAL and ids are counted for the whole server, where autovacuum would tidy up after earlier parts."""
    with lab.without_autovacuum():
        _idle_by_default(lab, report)
        _idle_with_transactions(lab, report)


def _changes_while_idle(lab, readings):
    """How far each of `readings()` moved, in each run."""
    time.sleep(QUIET_SECONDS)
    runs = []
    for _ in range(lab.runs):
        before = readings()
        time.sleep(IDLE_SECONDS)
        runs.append({name: reading - before[name] for name, reading in readings().items()})
        lab.say(f"idle for {IDLE_SECONDS} s: {runs[-1]}")
    return runs


def _idle_by_default(lab, report):
    with lab.database() as database, lab.topic() as topic, contenders.relay(lab, database, topic) as process:
        load(database, 1000)
        process.wait_for(lambda: lab.topics.count(topic) >= 1000)
        time.sleep(5)
        lab.settle(database)

        def readings():
            used = {"relay": processor_seconds(process.pid), "database": lab.database_seconds()}
            return used | {"wal": lab.wal_bytes(), "ids": lab.next_transaction_id()}

        used = medians(_changes_while_idle(lab, readings))
    report.limit("Idle: the relay's processor time", 100 * used["relay"] / IDLE_SECONDS, 1, "% of a core")
    report.limit("Idle: PostgreSQL's processor time", 100 * used["database"] / IDLE_SECONDS, 1, "% of a core")
    report.limit("Idle: WAL", used["wal"], 0, "bytes")
    report.limit("Idle: transaction ids", used["ids"], 0, "ids")


def _idle_with_transactions(lab, report):
    """A publisher in each mode, all at once. The figures are sums over the runs, so that a rare write shows."""
    databases, topics = [], []
    with contextlib.ExitStack() as stack:
        for name in TRANSACTIONAL:
            database, topic = stack.enter_context(lab.database()), stack.enter_context(lab.topic())
            contenders.prepare(lab, name, database)
            process = stack.enter_context(CONTENDERS[name](lab, database, topic))
            load(database, 1000)
            process.wait_for(lambda topic=topic: lab.visible_events(topic).count() >= 1000)
            databases.append(database)
            topics.append(topic)
        time.sleep(5)
        for database in databases:
            lab.settle(database)

        def readings():
            return {
                ("WAL", "bytes"): lab.wal_bytes(),
                ("transaction ids", "ids"): lab.next_transaction_id(),
                ("the topic", "offsets"): sum(map(lab.topics.count, topics)),
                **{(f"`{topic}`", "offsets"): lab.topics.count(topic) for topic in INTERNAL_TOPICS},
            }

        runs = _changes_while_idle(lab, readings)
    for what, unit in runs[0]:
        report.limit(f"Idle, transactional: {what}", sum(run[what, unit] for run in runs), 0, unit)


def commit_rate(lab, report):
    """A relay on the writers' own outbox would not be idle, so it polls another on the same server."""
    runs = []
    for _ in range(lab.runs):
        with lab.database() as plain:
            contenders.use_plain_index(plain)
            runs.append({"plain": _commits_per_second(lab, plain)})
        with lab.database() as ours, lab.database() as empty, contenders.relay(lab, empty, "unused"):
            runs[-1]["relay"] = _commits_per_second(lab, ours)
        lab.say(f"commits a second: {runs[-1]}")
    rates = medians(runs)
    what = f"Commits of {WRITERS} writers against a plain partial index"
    report.ratio(what, rates["relay"], rates["plain"], "commits/s", at_least=0.9)


def _commits_per_second(lab, database):
    lab.checkpoint()
    options = ["-n", "-M", "prepared", "-c", str(WRITERS), "-T", str(WRITE_SECONDS), "-f", "-"]
    command = [lab.postgres.bin / "pgbench", *options, database.url]
    output = subprocess.run(command, input=SCRIPT, capture_output=True, text=True, check=True).stdout
    return float(re.search(r"tps = ([\d.]+)", output)[1])
