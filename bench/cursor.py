"""What could slow a cursor down: a long writer, a long history, and the death of its publisher or owner."""

import random
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from confluent_kafka import TopicPartition

from bench import contenders
from bench.backlog import RATE, drain
from bench.contenders import CONTENDERS, LEAVE, TRANSACTIONAL_LEAVE
from bench.lab import AGGREGATES, load
from bench.latency import INSERT, warm_the_broker
from tests.support.waiting import wait_until

COMMITS, ROLLED_BACK = 1000, 0.1
OPEN_SECONDS, MEASURED_SECONDS = 600, 15
PAYLOAD = '{"note": "%s"}' % ("x" * 240)
KILLS = 5
# The load writes to every partition in this time.
EVERY_PARTITION_SECONDS = 0.2


class Load:
    """Two writers of one event a transaction, at random moments, and a consumer that times each event."""

    def __init__(self, lab, database, topic, rolled_back=0.0):
        self._lab, self._database, self._topic, self._rolled_back = lab, database, topic, rolled_back
        self.written, self.arrived, self._stopping = {}, {}, threading.Event()

    def __enter__(self):
        self._pool = ThreadPoolExecutor(3)
        self._work = [self._pool.submit(self._write, seed) for seed in (0, 1)] + [
            self._pool.submit(self._read)
        ]
        return self

    def __exit__(self, *_):
        self._stopping.set()
        for work in self._work:
            work.result()
        self._pool.shutdown()

    def _write(self, seed):
        chance, due = random.Random(seed), time.perf_counter()
        with self._database.connect(autocommit=True) as conn:
            conn.execute("SET synchronous_commit = off")
            while not self._stopping.is_set():
                due += chance.expovariate(COMMITS / 2 / (1 - self._rolled_back))
                time.sleep(max(due - time.perf_counter(), 0))
                event, before = [f"order-{seed}-{chance.randrange(AGGREGATES)}", PAYLOAD], time.perf_counter()
                if chance.random() < self._rolled_back:
                    with conn.transaction(force_rollback=True):
                        conn.execute(INSERT, event)
                else:
                    self.written[conn.execute(INSERT, event).fetchone()[0]] = before

    def _read(self):
        ends = [
            TopicPartition(self._topic, *end) for end in self._lab.topics.end_offsets(self._topic).items()
        ]
        with self._lab.consumer(self._topic) as consumer:
            consumer.assign(ends)
            while not self._stopping.is_set():
                if message := consumer.poll(0.5):
                    self.arrived.setdefault(int(dict(message.headers())["sequence"]), time.perf_counter())

    def wait_for_written(self):
        """Returns the time by which every event that is written by now has arrived."""
        ids = self.written.copy().keys()
        wait_until(lambda: ids <= self.arrived.copy().keys(), 120, interval=0.5)
        return max(self.arrived[id] for id in ids)

    def latencies(self, seconds):
        """In milliseconds, of the events that are written from now on for this long."""
        began = time.perf_counter()
        time.sleep(seconds)
        ids = [id for id, at in self.written.copy().items() if at >= began]
        wait_until(lambda: all(id in self.arrived for id in ids), 120, interval=0.5)
        return [1000 * (self.arrived[id] - self.written[id]) for id in ids]


def long_writer(lab, report):
    """Once only, since it takes ten minutes."""
    warm_the_broker(lab)
    with lab.database() as database, lab.topic() as topic:
        contenders.prepare(lab, LEAVE, database)
        with CONTENDERS[LEAVE](lab, database, topic), Load(lab, database, topic, ROLLED_BACK) as writers:

            def p50(label):
                times = writers.latencies(MEASURED_SECONDS)
                lab.say(
                    f"{label}: p50 {statistics.median(times):.1f} ms, {len(times) / MEASURED_SECONDS:,.0f} commits/s"
                )
                return statistics.median(times)

            time.sleep(5)
            before, writer, opened = p50("before"), database.connect(), time.monotonic()
            [(late,)] = writer.execute(INSERT, ["order-late", PAYLOAD])
            for share in (0.1, 0.5, 1):
                time.sleep(max(opened + share * OPEN_SECONDS - time.monotonic(), 0))
                after = p50(f"a writer open for {share * OPEN_SECONDS:.0f} s")
            writer.commit()
            committed = time.perf_counter()
            wait_until(lambda: late in writers.arrived, 120)
            lab.say(f"its event arrived {writers.arrived[late] - committed:.2f} s after its commit")
    report.ratio(
        f"Latency p50 ({LEAVE}) with a writer open for {OPEN_SECONDS} s", after, before, "ms", at_most=2
    )


def rows_kept(lab, report):
    """The history is written without a payload, which no query of the publisher would read."""
    many, rates = 10 * lab.events, {"usual": [], "kept": []}
    with lab.database() as usual, lab.database() as large:
        for database in (usual, large):
            contenders.prepare(lab, LEAVE, database)
        with ThreadPoolExecutor() as pool:
            list(
                pool.map(lambda half: load(large, half, payload="NULL::jsonb", rows=50_000), [many // 2] * 2)
            )
        settings = {"outbox": {"after_publish": "leave"}}
        lab.relay.run("baseline", "--all", "--execute", database=large, settings=settings, timeout=600)
        for run in range(lab.runs):
            with ThreadPoolExecutor() as pool:
                list(pool.map(load, (usual, large), [lab.events] * 2))
            for database in (usual, large):
                lab.settle(database)
            for name, database, history in (("usual", usual, 0), ("kept", large, many))[
                :: -1 if run % 2 else 1
            ]:
                first = history + run * lab.events + 1
                rates[name].append(drain(lab, LEAVE, database, lab.events, first=first)[RATE])
    medians = (statistics.median(rates[name]) for name in ("kept", "usual"))
    report.ratio(f"Backlog ({LEAVE}) with {many:,} published rows kept", *medians, "events/s", at_least=0.9)


def standby(lab, report):
    for name, takeovers, target in (
        (LEAVE, _cursor_takeovers, 1),
        (TRANSACTIONAL_LEAVE, _owner_takeovers, 3),
    ):
        pauses = takeovers(lab)
        lab.say(f"standby ({name}): " + ", ".join(f"{pause:.2f} s" for pause in pauses))
        report.limit(f"The longest of {KILLS} takeovers by a standby ({name})", max(pauses), target, "s")


def _start_publisher(lab, name, database, topic):
    settings = {"outbox": {"topic": topic, **CONTENDERS[name].keywords}}
    process = lab.relay.start("publish", database=database, settings=settings)
    process.wait_for_log("publishing")
    return process


def _cursor_takeovers(lab):
    """The publisher that is killed has the cursor's lock: it is first frozen, again and again, until it does."""
    is_claimed = "SELECT count(*) < 2 FROM (SELECT FROM relay.lanes FOR UPDATE SKIP LOCKED) free"
    pauses = []
    with lab.database() as database, lab.topic() as topic:
        contenders.prepare(lab, LEAVE, database)

        start = partial(_start_publisher, lab, LEAVE, database, topic)

        def freeze_with_the_lock():
            active.thaw()
            time.sleep(0.05)
            active.freeze()
            return database.value(is_claimed)

        active = start()
        with Load(lab, database, topic) as writers:
            for _ in range(KILLS):
                wait_until(freeze_with_the_lock)
                waiting = start()
                time.sleep(2)  # so that the standby is at its slowest poll
                killed = time.perf_counter()
                active.kill()
                times = wait_until(
                    lambda killed=killed: [at for at in writers.arrived.copy().values() if at > killed]
                )
                pauses.append(min(times) - killed)
                active = waiting
        active.stop()
    return pauses


def _owner_takeovers(lab):
    """The owner that is killed has a transaction open: it is first frozen, again and again, until it does.

    That transaction blocks only its own partitions, so a pause lasts until events flow in all of them.
    """
    pauses = []
    with lab.database() as database, lab.topic() as topic:
        contenders.prepare(lab, TRANSACTIONAL_LEAVE, database)
        start = partial(_start_publisher, lab, TRANSACTIONAL_LEAVE, database, topic)
        visible = lab.visible_events(topic)

        def freeze_in_a_transaction():
            owner.thaw()
            time.sleep(0.05)
            owner.freeze()
            time.sleep(0.05)  # for a commit that is on its way
            return visible.has_open_transaction()

        owner = start()
        owner.wait_for_log("took_over")
        with Load(lab, database, topic) as writers:
            for _ in range(KILLS):
                waiting = start()
                waiting.wait_for_log("standing_by")
                time.sleep(2)  # so that the standby is at its slowest poll
                wait_until(freeze_in_a_transaction, interval=0)
                killed = time.perf_counter()
                owner.kill()
                time.sleep(EVERY_PARTITION_SECONDS)
                pauses.append(writers.wait_for_written() - killed)
                owner = waiting
        written = len(writers.written)
        wait_until(lambda: visible.count() >= written)
        owner.stop()
        assert visible.count() == written, f"{visible.count() - written:,} events were repeated"
    return pauses
