"""How fast a backlog leaves, and what it costs."""

import contextlib
import statistics
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial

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
    RELEASED,
    TRANSACTIONAL,
    TRANSACTIONAL_LEAVE,
    TUNED_DEBEZIUM,
)
from bench.lab import idle_seconds, load, peak_megabytes, processor_seconds, second_half
from bench.report import medians

RATE, MEMORY = "Backlog, events/s", "Peak memory, MB"
WAL, DATABASE_CPU = "WAL, bytes/event", "Database CPU, µs/event"


def drain(lab, name, database, events, *, first=1, **options):
    with lab.topic() as topic:
        lab.checkpoint()
        wal = lab.wal_bytes()
        with CONTENDERS[name](lab, database, topic, **options) as process:
            clocks = {
                DATABASE_CPU: lab.database_seconds,
                "Own CPU, µs/event": partial(processor_seconds, process.pid),
                "Broker CPU, µs/event": lab.broker_seconds,
                "Idle CPU, µs/event": idle_seconds,
            }
            rate, *costs = second_half(lab.visible_events(topic).count, events, process, clocks.values())
            figures = {
                RATE: rate,
                MEMORY: peak_megabytes(process.pid),
                WAL: round((lab.wal_bytes() - wal) / events, 1),
                **dict(zip(clocks, costs, strict=True)),
            }
        check_delivery(lab, topic, first, events)
        if name in NEVER_REPEAT:
            assert (count := lab.visible_events(topic).count()) == events, f"{name} sent {count:,} events"
    lab.say(f"{name}: " + ", ".join(f"{heading} {figure:,.0f}" for heading, figure in figures.items()))
    return figures


def check_delivery(lab, topic, first, events):
    """Every event, with all five headers, and each aggregate's in order."""
    seen, newest, missing, progress = bytearray(events), {}, events, time.monotonic()
    with lab.consumer(topic) as consumer:
        while missing:
            assert time.monotonic() - progress < 30, f"{missing:,} events never arrived"
            for message in consumer.consume(min(missing, 10_000), 0.1):
                headers, key, progress = dict(message.headers()), message.key(), time.monotonic()
                place = int(headers["sequence"]) - first
                if not seen[place]:
                    assert len(headers) == 5, headers
                    assert place > newest.get(key, -1), f"An event of {key} was overtaken"
                    seen[place], newest[key] = 1, place
                    missing -= 1


def compare(lab, report, names):
    """One load serves every run: Debezium reads it through slots made before it, the others from copies."""
    runs = defaultdict(list)
    with lab.database() as source:
        logged = [name for name in names if name in READ_THE_LOG]
        slots = [contenders.new_slot(source) for _ in logged * lab.runs]
        load(source, lab.events)
        lab.settle(source)
        source.make_template()
        lab.say("warming the broker")  # or the first contender would meet a cold one
        for name in (LEAVE, TRANSACTIONAL_LEAVE) if set(names) & set(NEVER_REPEAT) else (LEAVE,):
            with lab.database(source) as database:
                contenders.prepare(lab, name, database)
                drain(lab, name, database, lab.events)
        for name in contenders.in_turns(names, lab.runs):
            with contextlib.nullcontext(source) if name in logged else lab.database(source) as database:
                contenders.prepare(lab, name, database)
                options = {"slot": slots.pop()} if name in logged else {}
                runs[name].append(drain(lab, name, database, lab.events, **options))
    found = {name: medians(runs[name]) for name in names}
    for name in names:
        report.add(name, found[name])
    for name, target in ((LEAVE, 2.5), (MARK, 1.2), (DELETE, 2)):
        if name in found and TUNED_DEBEZIUM in found:
            what = f"Backlog ({name}) against tuned Debezium"
            report.ratio(what, found[name][RATE], found[TUNED_DEBEZIUM][RATE], "events/s", at_least=target)
    for name, released in RELEASED.items():
        if name in found and released in found:
            what, rates = f"Backlog ({name}) against the release", (found[name][RATE], found[released][RATE])
            report.ratio(what, *rates, "events/s", at_least=1 - ALLOWED_SLOWDOWN)
    _compare_transactional(report, {name: figures[RATE] for name, figures in found.items()})
    if MARK in found:
        report.limit("Memory (relay, mark)", found[MARK][MEMORY], 120, "MB")
    if LEAVE in found and TUNED_DEBEZIUM in found:
        ours, theirs = found[LEAVE], found[TUNED_DEBEZIUM]
        report.limit(f"WAL on a backlog ({LEAVE})", ours[WAL], 5, "bytes/event")
        what = f"PostgreSQL's processor time ({LEAVE}) against tuned Debezium"
        report.ratio(what, ours[DATABASE_CPU], theirs[DATABASE_CPU], "µs/event", at_most=0.5)
        report.limit(f"Memory ({LEAVE})", ours[MEMORY], max(round(theirs[MEMORY] / 10), 90), "MB")


def _compare_transactional(report, rates):
    """Debezium counts with the transaction boundary that gave it the higher rate."""
    theirs = [rates[name] for name in (ONCE_DEBEZIUM, INTERVAL_DEBEZIUM) if name in rates]
    for name, plain in TRANSACTIONAL.items():
        if name in rates and plain in rates:
            what = f"Backlog ({name}) against the same without transactions"
            report.ratio(what, rates[name], rates[plain], "events/s", at_least=0.8)
        if name in rates and theirs:
            what = f"Backlog ({name}) against exactly-once Debezium"
            report.ratio(what, rates[name], max(theirs), "events/s", at_least=1)


def _marking_rate(lab, backlog):
    with lab.database(backlog) as database:
        return drain(lab, MARK, database, lab.events)[RATE]


def hot_aggregate(lab, report):
    with lab.backlog(lab.events, aggregates=1) as hot, lab.backlog(lab.events) as spread:
        runs = [(_marking_rate(lab, hot), _marking_rate(lab, spread)) for _ in range(lab.runs)]
    rates = map(statistics.median, zip(*runs, strict=True))
    report.ratio("One hot aggregate against 10,000", *rates, "events/s", at_least=0.5)


def large_table(lab, report):
    """The large backlog is run once. It leaves the history for the runs after it.

    The usual backlog runs between them, because the machine's speed drifts in the time that they take.
    """
    many, kept = 10 * lab.events, []
    with lab.backlog(lab.events) as reference, lab.database() as database:
        with ThreadPoolExecutor() as pool:
            list(pool.map(load, [database] * 2, [many // 2] * 2))
        lab.settle(database)
        usual = [_marking_rate(lab, reference)]
        rate = drain(lab, MARK, database, many)[RATE]
        for run in range(lab.runs):
            usual.append(_marking_rate(lab, reference))
            # The contender was stopped right after its last acknowledgement.
            assert not database.value("SELECT EXISTS (SELECT FROM outbox WHERE published_at IS NULL)")
            load(database, lab.events)
            lab.settle(database)
            kept.append(drain(lab, MARK, database, lab.events, first=many + run * lab.events + 1)[RATE])
    median = statistics.median
    report.ratio(f"A backlog of {many:,}", rate, median(usual[:2]), "events/s", at_least=0.8)
    report.ratio(f"{many:,} published rows kept", median(kept), median(usual[1:]), "events/s", at_least=0.8)
