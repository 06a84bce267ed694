"""How fast a backlog leaves, and what it costs."""

import contextlib
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from bench import contenders
from bench.contenders import CONTENDERS, DELETE, MARK, POLLER, READ_THE_LOG, TUNED_DEBEZIUM
from bench.lab import load, peak_megabytes, second_half_rate
from bench.report import medians

RATE, MEMORY = "Backlog, events/s", "Peak memory, MB"


def drain(lab, name, database, events, *, first=1, **options):
    with lab.topic() as topic:
        lab.checkpoint()
        wal, seconds = lab.wal_bytes(), lab.database_seconds()
        with CONTENDERS[name](lab, database, topic, **options) as process:
            figures = {
                RATE: second_half_rate(lambda: lab.topics.count(topic), events, process),
                MEMORY: peak_megabytes(process.pid),
                "WAL, bytes/event": round((lab.wal_bytes() - wal) / events),
                "Database CPU, µs/event": (lab.database_seconds() - seconds) / events * 1e6,
            }
        check_delivery(lab, topic, first, events)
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
        for name in names * lab.runs:
            with contextlib.nullcontext(source) if name in logged else lab.database(source) as database:
                if name == POLLER:
                    contenders.use_plain_index(database)
                options = {"slot": slots.pop()} if name in logged else {}
                runs[name].append(drain(lab, name, database, lab.events, **options))
    found = {name: medians(runs[name]) for name in names}
    for name in names:
        report.add(name, found[name])
    for name, target in ((MARK, 1.2), (DELETE, 2)):
        if name in found and TUNED_DEBEZIUM in found:
            what = f"Backlog ({name}) against tuned Debezium"
            report.ratio(what, found[name][RATE], found[TUNED_DEBEZIUM][RATE], "events/s", at_least=target)
    if MARK in found:
        report.limit("Publisher's memory", found[MARK][MEMORY], 120, "MB")


def _marking_rate(lab, events, **shape):
    runs = []
    with lab.backlog(events, **shape) as backlog:
        for _ in range(lab.runs):
            with lab.database(backlog) as database:
                runs.append(drain(lab, MARK, database, events))
    return medians(runs)[RATE]


def _usual_rate(lab, report):
    if RATE not in report.contenders.get(MARK, {}):
        report.add(MARK, {RATE: _marking_rate(lab, lab.events)})
    return report.contenders[MARK][RATE]


def hot_aggregate(lab, report):
    rate = _marking_rate(lab, lab.events, aggregates=1)
    report.ratio("One hot aggregate against 10,000", rate, _usual_rate(lab, report), "events/s", at_least=0.5)


def large_table(lab, report):
    """The large backlog is run once. It leaves the history for the runs after it."""
    usual, many, runs = _usual_rate(lab, report), 10 * lab.events, []
    with lab.database() as database:
        with ThreadPoolExecutor() as pool:
            list(pool.map(load, [database] * 2, [many // 2] * 2))
        lab.settle(database)
        rate = drain(lab, MARK, database, many)[RATE]
        report.ratio(f"A backlog of {many:,}", rate, usual, "events/s", at_least=0.8)
        for run in range(lab.runs):
            # The contender was stopped right after its last acknowledgement.
            assert not database.value("SELECT EXISTS (SELECT FROM outbox WHERE published_at IS NULL)")
            load(database, lab.events)
            lab.settle(database)
            runs.append(drain(lab, MARK, database, lab.events, first=many + run * lab.events + 1))
    report.ratio(f"{many:,} published rows kept", medians(runs)[RATE], usual, "events/s", at_least=0.8)
