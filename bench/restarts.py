"""Restarts each of three members in turn, under load, in each way of belonging to a group."""

import sys
import threading
import time
from contextlib import closing
from datetime import datetime

from confluent_kafka import Producer

from relay.sandbox import Kafka, Postgres
from tests.support.databases import Database
from tests.support.runner import PYTHON_M_RELAY, Relay
from tests.support.topics import Topics, unique_name
from tests.support.waiting import wait_until

MEMBERS, PARTITIONS, RATE = 3, 12, 2000
DOWNTIME = 2.0  # between a member's exit and its replacement's start
HEARTBEAT_MS = 1000  # the same for every protocol, since it sets the pace of a rebalance

MODES = {
    "Eager": {"protocol": "eager"},
    "Cooperative": {"protocol": "cooperative"},
    "Cooperative, static": {"protocol": "cooperative", "static_membership": True},
    "KIP-848": {"protocol": "consumer"},
}
HEADINGS = (
    "Protocol",
    "Unassigned, mean (s)",
    "Longest gap (s)",
    "Rebalances",
    "Peak lag (events)",
    "Repeats",
)


class Load(threading.Thread):
    """Sends at a steady rate, and notes how far the stored offsets fall behind."""

    def __init__(self, brokers, topic, database):
        super().__init__(daemon=True)
        self.sent = self.peak_lag = 0
        self.ending = threading.Event()
        self._topic, self._conn = topic, database.connect(autocommit=True)
        self._producer = Producer({"bootstrap.servers": brokers, "enable.idempotence": True})

    def run(self):
        began, value = time.monotonic(), b'{"note": "' + b"x" * 200 + b'"}'
        while not self.ending.wait(0.05):
            self.peak_lag = max(self.peak_lag, self.lag())
            for number in range(self.sent, int((time.monotonic() - began) * RATE)):
                self._producer.produce(self._topic, value, f"{number % 1000}", headers={"id": f"{number}"})
                self.sent += 1
            self._producer.flush()

    def lag(self):
        stored = self._conn.execute("SELECT coalesce(sum(next_offset), 0) FROM relay.offsets").fetchone()[0]
        return self.sent - int(stored)


def changes(process):
    return [line for line in process.logs() if line["event"] in ("assigned", "revoked", "lost")]


def wait_balanced(processes):
    def balanced():
        latest = [changes(process)[-1:] for process in processes]
        return all(lines and lines[0]["total"] == PARTITIONS // MEMBERS for lines in latest)

    wait_until(balanced, 60, "an even assignment", interval=0.2)


def gaps(processes, since):
    """The seconds from each revocation of a partition to its next assignment."""
    found, revoked = [], {}
    for line in sorted((line for each in processes for line in changes(each)), key=when):
        for partition in line["partitions"] if when(line) >= since else ():
            if line["event"] == "assigned":
                found.append(when(line) - revoked.pop(partition))
            else:
                revoked[partition] = when(line)
    return found


def when(line):
    return datetime.fromisoformat(line["timestamp"]).timestamp()


def exercise(postgres, kafka, mode):
    database, sink = Database(postgres.superuser_url), unique_name()
    topic = Topics(kafka.bootstrap).create(partitions=PARTITIONS)
    properties = {} if mode["protocol"] == "consumer" else {"heartbeat.interval.ms": HEARTBEAT_MS}

    def start(number):
        settings = {
            "kafka": {"instance_id": f"member-{number}", "properties": properties},
            "sinks": {sink: {"topics": [topic], **mode}},
        }
        return relay.start("sink", sink, database=database, settings=settings)

    def repeats_of(process):
        return int(process.metric("relay_sink_duplicates_total"))

    with closing(Relay(kafka.bootstrap, PYTHON_M_RELAY)) as relay, closing(database):
        relay.run("migrate", database=database)
        members = [start(number) for number in range(MEMBERS)]
        wait_balanced(members)
        load, stopped = Load(kafka.bootstrap, topic, database), []
        load.start()
        time.sleep(2)
        load.peak_lag, began, repeats = 0, time.time(), 0
        for number in range(MEMBERS):
            stopped.append(members[number])
            repeats += repeats_of(members[number])
            assert members[number].stop() == 0
            time.sleep(DOWNTIME)
            members[number] = start(number)
            wait_balanced(members)
            time.sleep(1)
        load.ending.set()
        load.join()
        wait_until(lambda: load.lag() == 0, what="the sinks to catch up")
        assert database.value("SELECT count(*) FROM inbox_events") == load.sent
        repeats += sum(map(repeats_of, members))
        everyone = stopped + members
        waits = gaps(everyone, began)
        rebalances = sum(when(line) >= began for each in everyone for line in each.logs("assigned")[1:])
    return f"{sum(waits) / PARTITIONS:.1f}", f"{max(waits):.1f}", rebalances, f"{load.peak_lag:,}", repeats


def main():
    timing = {
        "group.consumer.heartbeat.interval.ms": HEARTBEAT_MS,
        "group.consumer.session.timeout.ms": 45_000,
    }
    rows = [HEADINGS, ("---", *["---:"] * (len(HEADINGS) - 1))]
    with Postgres() as postgres, Kafka(properties=timing) as kafka:
        for name, mode in MODES.items():
            print(f"Restarting under: {name}", file=sys.stderr)
            rows.append((name, *exercise(postgres, kafka, mode)))
    print("\n".join(f"| {' | '.join(map(str, row))} |" for row in rows))


if __name__ == "__main__":
    main()
