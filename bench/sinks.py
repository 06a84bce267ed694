"""The sink against the database doing the same writes with nobody to feed it, and against a peer."""

import statistics
import time

from bench import contenders, jdbc_sink
from bench.lab import load, peak_megabytes, second_half
from bench.report import medians
from tests.support.topics import unique_name

LARGE_EVENTS = 2000
LARGE_PAYLOAD = "to_jsonb(repeat(md5(n::text), 16000))"

FAILING_EVENTS = 50_000
REFUSING_TABLE = "CREATE TABLE handled (aggregate_id text CHECK (aggregate_id NOT LIKE 'failing-%'))"
REFUSING_HANDLER = "INSERT INTO handled VALUES (%(aggregate_id)s)"

READ_MODEL = "CREATE TABLE orders (order_id text PRIMARY KEY, status text, total numeric, event_time bigint)"
UPSERT = {
    "table": "orders",
    "key": ["order_id"],
    "version": "event_time",
    "columns": {
        "order_id": "aggregate_id",
        "status": "payload.status",
        "total": "payload.total",
        "event_time": "payload.eventTime",
    },
}

_POSITION = """consumer_name, event_id, aggregate_type, aggregate_id, event_type,
               kafka_topic, kafka_partition, kafka_offset"""
# The rows that a storing sink wrote, in its order. Batches are as large as the sink's.
STAGE = """
CREATE TABLE staged AS SELECT * FROM inbox_events ORDER BY id;
CREATE INDEX ON staged (id)
"""
_BATCH = "FROM staged WHERE id > %(after)s AND id <= %(after)s + 5000"
COPIES = {
    "storing": [
        f"INSERT INTO inbox_events ({_POSITION}, payload, headers) "
        f"SELECT {_POSITION}, payload, headers {_BATCH} ON CONFLICT DO NOTHING"
    ],
    "upsert": [
        f"INSERT INTO inbox_events ({_POSITION}, processed_at) "
        f"SELECT {_POSITION}, now() {_BATCH} ON CONFLICT DO NOTHING",
        f"""INSERT INTO orders AS o
            SELECT DISTINCT ON (aggregate_id) aggregate_id, payload->>'status', (payload->>'total')::numeric,
                   (payload->>'eventTime')::bigint
            {_BATCH} ORDER BY aggregate_id, id DESC
            ON CONFLICT (order_id) DO UPDATE
            SET (status, total, event_time) = (excluded.status, excluded.total, excluded.event_time)
            WHERE excluded.event_time > o.event_time""",
    ],
}
SHARE_OF_DATABASE_ALONE = {"storing": 0.65, "upsert": 0.5}
JDBC = "JDBC connector"


def publish(lab, topic, events, **shape):
    """Returns the publisher's peak memory."""
    with lab.database() as source:
        load(source, events, **shape)
        with contenders.relay(lab, source, topic, after_publish="delete") as process:
            process.wait_for(lambda: time.sleep(0.2) or lab.topics.count(topic) >= events, 1800)
            return peak_megabytes(process.pid)


def run_sink(lab, database, topic, events, settings=None, **own):
    name = unique_name("bench")
    lab.checkpoint()
    settings = {"sinks": {name: {"topics": [topic], **own}}, **(settings or {})}
    process = lab.relay.start("sink", name, database=database, settings=settings)
    with database.connect(autocommit=True) as conn:
        stored = "SELECT coalesce(sum(next_offset), 0)::bigint FROM relay.offsets"
        [rate] = second_half(lambda: conn.execute(stored).fetchone()[0], events, process)
    figures = {"rate": rate, "memory": peak_megabytes(process.pid)}
    assert process.stop() == 0, process.describe()
    assert database.value("SELECT count(*) FROM inbox_events") == events
    return figures


def _copy(lab, database, statements, events):
    database.execute("TRUNCATE inbox_events, orders")
    lab.checkpoint()
    with database.connect() as conn:
        for after in range(0, events, 5000):
            if after <= events / 2:
                half = after, time.monotonic()
            for statement in statements:
                conn.execute(statement, {"after": after})
            conn.commit()
    rate = (events - half[0]) / (time.monotonic() - half[1])
    assert database.value("SELECT count(*) FROM inbox_events") == events
    return rate


def throughput(lab, report):
    events, runs = lab.events // 2, {kind: [] for kind in [*COPIES, JDBC]}
    with lab.topic() as topic, lab.database() as alone:
        publish(lab, topic, events)
        run_sink(lab, alone, topic, events)
        alone.execute(f"{READ_MODEL}; {STAGE}")
        lab.settle(alone)
        for kind in contenders.in_turns(list(runs), lab.runs):
            with lab.database() as target:
                target.execute(READ_MODEL)
                if kind == JDBC:
                    figures = jdbc_sink.upsert(lab, target, topic, events)
                else:
                    handler = {"upsert": UPSERT} if kind == "upsert" else {}
                    figures = run_sink(lab, target, topic, events, **handler)
                orders = target.execute("SELECT * FROM orders ORDER BY 1")
            copy_rate = _copy(lab, alone, COPIES["upsert" if kind == JDBC else kind], events)
            assert orders == alone.execute("SELECT * FROM orders ORDER BY 1")
            if kind in COPIES:
                figures["alone"] = copy_rate
            lab.say(
                f"sink, {kind}: " + ", ".join(f"{name} {figure:,.0f}" for name, figure in figures.items())
            )
            runs[kind].append(figures)
    found = {kind: medians(runs[kind]) for kind in runs}
    for kind, share in SHARE_OF_DATABASE_ALONE.items():
        what = f"Sink ({kind}) against the database alone"
        report.ratio(what, found[kind]["rate"], found[kind]["alone"], "events/s", at_least=share)
    what = "Sink (upsert) against Debezium's tuned JDBC sink"
    report.ratio(what, found["upsert"]["rate"], found[JDBC]["rate"], "events/s", at_least=1.5)
    report.limit("Sink's memory", max(found[kind]["memory"] for kind in COPIES), 200, "MB")


def parking(lab, report):
    """Each failing event is an aggregate of its own, so none is merely held behind another."""
    rates = []
    with lab.topic() as topic:
        publish(lab, topic, FAILING_EVENTS, aggregates=FAILING_EVENTS, prefix="failing-")
        with lab.database() as source:
            load(source, 1000)
            lab.relay.run("publish", "--drain", database=source, settings={"outbox": {"topic": topic}})
        for _ in range(lab.runs):
            with lab.database() as target:
                rates.append(_parking_rate(lab, target, topic))
                lab.say(f"parking: {rates[-1]:,.0f} a second")
    report.floor("Failing events that a sink parks", statistics.median(rates), 1000, "events/s")


def _parking_rate(lab, target, topic):
    name, handler = unique_name("bench"), lab.relay.workspace.write("refuse.sql", REFUSING_HANDLER)
    target.execute(REFUSING_TABLE)
    settings = {"sinks": {name: {"topics": [topic], "sql": str(handler)}}}
    process = lab.relay.start("sink", name, database=target, settings=settings)
    process.wait_for_log("assigned")
    began = time.monotonic()
    done = "SELECT (SELECT count(*) FROM handled) = 1000 AND (SELECT count(*) FROM relay.sink_holds) = %s"
    process.wait_for(lambda: time.sleep(0.2) or target.value(done, [FAILING_EVENTS]), 1800)
    rate = FAILING_EVENTS / (time.monotonic() - began)
    assert process.stop() == 0, process.describe()
    return rate


def large_events(lab, report):
    runs = []
    for _ in range(lab.runs):
        with lab.topic() as topic, lab.database() as target:
            publisher = publish(lab, topic, LARGE_EVENTS, payload=LARGE_PAYLOAD, rows=100)
            runs.append(
                {"Publisher": publisher, "Sink": run_sink(lab, target, topic, LARGE_EVENTS)["memory"]}
            )
            lab.say(f"large events: {runs[-1]}")
    for name, megabytes in medians(runs).items():
        report.limit(f"{name}'s memory on 500 KB events", megabytes, 400, "MB")
