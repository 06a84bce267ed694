"""Scheduled events: what many waiting ones cost the publisher, and how late they fire."""

import statistics
import time

from bench import contenders
from bench.backlog import RATE, drain
from bench.contenders import MARK
from bench.lab import AGGREGATES, PAYLOAD, SERIES, load
from tests.support.waiting import wait_until

FIRED_A_SECOND, SECONDS, BURST = 200, 10, 10_000
WAITING = f"""
INSERT INTO relay.scheduled_events
  (outbox, schedule_key, due, aggregate_type, aggregate_id, event_type, event_id, payload)
SELECT 'public.outbox', n, now() + '1 day' + n * interval '1 s', 'order', aggregate, 'Reminder', n, {PAYLOAD} {SERIES}
"""
# Each event's payload is its due time.
SCHEDULE = """
SELECT count(relay.emit_at(due, 'order', 'order-' || n, 'Reminder', to_jsonb(date_part('epoch', due))))
FROM generate_series(1, %(events)s) n, LATERAL (SELECT now() + (%(notice)s + n * %(apart)s) * interval '1 s') t(due)
"""


def waiting_events(lab, report):
    """As many wait as `--events` says. The backlog is a third of that, to keep the run short."""
    backlog, rates = lab.events // 3, {"none": [], "many": []}
    with lab.database() as none, lab.database() as many:
        many.execute(WAITING, {"first": 1, "last": lab.events, "prefix": "order-", "aggregates": AGGREGATES})
        for run in range(lab.runs):
            for name, database in (("none", none), ("many", many))[:: -1 if run % 2 else 1]:
                database.execute("TRUNCATE outbox")
                load(database, backlog)
                lab.settle(database)
                rates[name].append(drain(lab, MARK, database, backlog, first=run * backlog + 1)[RATE])
        with lab.topic() as topic, contenders.relay(lab, many, topic):
            _lateness(lab, many, topic, 1, notice=0, apart=0)  # until the publisher is at work
            steady = _lateness(lab, many, topic, FIRED_A_SECOND * SECONDS, notice=1, apart=1 / FIRED_A_SECOND)
            burst = _lateness(lab, many, topic, BURST, notice=5, apart=0)
    beside = f"with {lab.events:,} scheduled events waiting"
    medians = (statistics.median(rates[name]) for name in ("many", "none"))
    report.ratio(f"Backlog {beside}", *medians, "events/s", at_least=0.9)
    lab.say(f"from due to a consumer: p50 {1000 * statistics.median(steady):.0f} ms")
    report.limit(f"The latest of {FIRED_A_SECOND} due a second, at a consumer, {beside}", max(steady), 1, "s")
    report.floor(f"{BURST:,} scheduled events due at one instant", BURST / max(burst), 1000, "events/s")


def _lateness(lab, database, topic, events, **spacing):
    """Seconds from each event's due time to its arrival at a consumer."""
    ends, late = lab.topics.end_offsets(topic), []

    def all_arrived():
        for message in consumer.consume(1000, 0.005):
            if message.offset() >= ends[message.partition()]:
                late.append(time.time() - float(message.value()))
        return len(late) >= events

    with lab.consumer(topic) as consumer:
        database.execute(SCHEDULE, {"events": events, **spacing})
        wait_until(all_arrived, 120, interval=0)
    assert min(late) >= 0, "An event came early"
    return late
