"""From just before the INSERT to a consumer's hands, at a steady rate."""

import random
import statistics
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from confluent_kafka import TopicPartition

from bench import contenders
from bench.contenders import (
    ALLOWED_SLOWDOWN,
    CONTENDERS,
    DELETE,
    INTERVAL_DEBEZIUM,
    LEAVE,
    MARK,
    NEVER_REPEAT,
    ONCE_DEBEZIUM,
    READ_THE_LOG,
    RELEASED_DELETE,
    RELEASED_MARK,
    TRANSACTIONAL,
    TRANSACTIONAL_MARK,
    TUNED_DEBEZIUM,
)
from bench.lab import AGGREGATES, PATIENCE, PAYLOAD, SERIES, load
from bench.report import medians
from tests.support.waiting import wait_until

P50, P99 = "Latency p50, ms", "Latency p99, ms"
RATE = 500
WARM_SECONDS, SECONDS = 4, 10
# A JVM compiles for this long under a load that is new to it, on cores that the others need.
CONNECT_WARM_SECONDS, BROKER_WARM_SECONDS = 35, 60
WARM_EVENTS = 100_000
HELD_AGGREGATES, HELD_ROWS = 100, 100_000
BACKLOG_ONLY = (DELETE, RELEASED_DELETE, INTERVAL_DEBEZIUM)
INSERT = """INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload)
            VALUES ('order', %s, 'OrderChanged', %s) RETURNING id"""


def measure(lab, database, topic, label, warm_seconds=WARM_SECONDS):
    count = RATE * (warm_seconds + SECONDS)
    arrived, deadline = {}, time.monotonic() + 120
    ends = [TopicPartition(topic, *end) for end in lab.topics.end_offsets(topic).items()]
    with lab.consumer(topic) as consumer, ThreadPoolExecutor(1) as pool:
        consumer.assign(ends)
        writing = pool.submit(_write_steadily, database, count)
        while len(arrived) < count:
            assert time.monotonic() < deadline, f"{count - len(arrived)} events never arrived"
            if message := consumer.poll(0.5):
                now = time.perf_counter()
                arrived.setdefault(int(dict(message.headers())["sequence"]), now)
    times = [1000 * (arrived[order] - sent) for order, sent in writing.result()[RATE * warm_seconds :]]
    cuts = statistics.quantiles(times, n=100)
    lab.say(f"{label}: p50 {cuts[49]:.1f} ms, p99 {cuts[98]:.1f} ms")
    return {P50: cuts[49], P99: cuts[98]}


def _write_steadily(database, count):
    """One event a transaction, at random moments, so that no poll interval can fall in step."""
    chance, due, sent = random.Random(0), time.perf_counter(), []
    with database.connect(autocommit=True) as conn:
        shape = {"first": 1, "last": count, "aggregates": AGGREGATES, "prefix": "order-"}
        for event in conn.execute(f"SELECT aggregate, ({PAYLOAD})::text {SERIES}", shape).fetchall():
            due += chance.expovariate(RATE)
            time.sleep(max(due - time.perf_counter(), 0))
            before = time.perf_counter()
            sent.append((conn.execute(INSERT, event).fetchone()[0], before))
    return sent


def _pass_events(lab, database, topic, events):
    visible = lab.visible_events(topic)
    goal = visible.count() + events
    load(database, events)
    wait_until(lambda: time.sleep(0.2) or visible.count() >= goal, PATIENCE)


@cache
def warm_the_broker(lab, name=MARK):
    with lab.database() as database, lab.topic() as topic:
        contenders.prepare(lab, name, database)
        with CONTENDERS[name](lab, database, topic):
            measure(lab, database, topic, f"warming the broker ({name})", BROKER_WARM_SECONDS)


def compare(lab, report, names):
    warm_the_broker(lab)
    if set(names) & set(NEVER_REPEAT):
        warm_the_broker(lab, TRANSACTIONAL_MARK)
    names, runs = [name for name in names if name not in BACKLOG_ONLY], defaultdict(list)
    for name in contenders.in_turns(names, lab.runs):
        with lab.database() as database, lab.topic() as topic:
            contenders.prepare(lab, name, database)
            with CONTENDERS[name](lab, database, topic):
                _pass_events(lab, database, topic, WARM_EVENTS)
                lab.settle(database)
                warm_seconds = CONNECT_WARM_SECONDS if name in READ_THE_LOG else WARM_SECONDS
                runs[name].append(measure(lab, database, topic, name, warm_seconds))
    found = {name: medians(runs[name]) for name in names}
    for name in names:
        report.add(name, found[name])
    for name, heading, target in ((LEAVE, P50, 0.4), (LEAVE, P99, 0.5), (MARK, P50, 0.6), (MARK, P99, 0.8)):
        if name in found and TUNED_DEBEZIUM in found:
            what = f"{heading.removesuffix(', ms')} ({name}) against tuned Debezium"
            report.ratio(what, found[name][heading], found[TUNED_DEBEZIUM][heading], "ms", at_most=target)
    for name in TRANSACTIONAL:
        for peer, label, target in ((TUNED_DEBEZIUM, "tuned", 2), (ONCE_DEBEZIUM, "exactly-once", 1)):
            if name in found and peer in found:
                what = f"Latency p50 ({name}) against {label} Debezium"
                report.ratio(what, found[name][P50], found[peer][P50], "ms", at_most=target)
    if MARK in found and RELEASED_MARK in found:
        for heading in (P50, P99):
            what = f"{heading.removesuffix(', ms')} against the release"
            times = found[MARK][heading], found[RELEASED_MARK][heading]
            report.ratio(what, *times, "ms", at_most=1 + ALLOWED_SLOWDOWN)


def _before_and_after(lab, report, what, burden, config=None):
    warm_the_broker(lab)
    for name in [name for name in (LEAVE, MARK) if name in lab.contenders]:
        before, after = [], []
        for _ in range(lab.runs):
            with lab.database() as database, lab.topic(config=config) as topic:
                contenders.prepare(lab, name, database)
                with CONTENDERS[name](lab, database, topic):
                    before.append(measure(lab, database, topic, f"{name}, before"))
                    burden(lab, database, topic)
                    lab.checkpoint()
                    after.append(measure(lab, database, topic, f"{name}, with {what}"))
        times = medians(after)[P50], medians(before)[P50]
        report.ratio(f"Latency p50 ({name}) with {what}", *times, "ms", at_most=2)


def held_rows(lab, report):
    def hold(lab, database, topic):
        shape = {"aggregates": HELD_AGGREGATES, "prefix": "held-"}
        load(database, HELD_AGGREGATES, payload="to_jsonb(repeat('x', 30000))", **shape)
        load(database, HELD_ROWS, **shape)
        parked = "SELECT count(*) FROM relay.outbox_holds WHERE state = 'parked'"
        wait_until(lambda: database.value(parked) == HELD_AGGREGATES, PATIENCE)
        passed = """SELECT coalesce(NOT %s::bigint <@ (SELECT unpublished FROM relay.cursors), %s <= ALL (floors))
                    FROM relay.outboxes"""
        began = time.monotonic()
        newest = database.value("SELECT max(id) FROM outbox")
        wait_until(lambda: time.sleep(0.2) or database.value(passed, [newest - 1000] * 2), PATIENCE)
        lab.say(f"polls passed the held rows {time.monotonic() - began:.1f} s after the last was written")

    _before_and_after(lab, report, f"{HELD_ROWS:,} held rows", hold, {"max.message.bytes": 20_000})


def open_snapshot(lab, report):
    def pass_under_a_snapshot(lab, database, topic):
        conn = database.connect()
        conn.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        conn.execute("SELECT count(*) FROM outbox")
        _pass_events(lab, database, topic, lab.events)

    _before_and_after(lab, report, f"a snapshot open since {lab.events:,} events ago", pass_under_a_snapshot)
