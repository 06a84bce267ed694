"""examples/kafka_to_kafka, from its own files."""

import contextlib
import itertools
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.chaos.transactions import freeze_in_doubt
from tests.support.checker import Written, check
from tests.support.runner import QUICK_SESSIONS, ROOT
from tests.support.topics import unique_name
from tests.support.waiting import wait_until

CONFIG = "--config", ROOT / "examples/kafka_to_kafka/relay.toml"
ACCOUNTS = 20
KILLS = 6


@contextlib.contextmanager
def payments(topics, topic):
    """Yields the distinct payments so far. Each is known by its amount, since a fifth have no id header.

    Of the others some are sent again, at once or long after.
    """
    sent, with_ids, stopping, chance = [], [], threading.Event(), random.Random(1)

    def send():
        while not stopping.wait(0.02):
            records = []
            for cents in range(len(sent), len(sent) + 5):
                account = f"account-{chance.randrange(ACCOUNTS)}"
                sent.append(Written(str(cents), account, cents))
                records.append({"key": account, "value": json.dumps({"cents": cents})})
                if cents % 5:
                    records[-1]["headers"] = {"id": f"payment-{cents}"}
                    with_ids.append(records[-1])
            topics.produce(topic, [*records, with_ids[-1], chance.choice(with_ids)])

    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(send)
        try:
            yield sent
        finally:
            stopping.set()
        sending.result()


def test_each_input_event_becomes_one_output_record_under_kills(relay, database, topics):
    received, priced = topics.create(partitions=4), topics.create()
    relay.env |= QUICK_SESSIONS | {
        "RELAY_OUTBOX_TOPIC": priced,
        "RELAY_SINKS_PRICING_TOPICS": received,
        "RELAY_SINKS_PRICING_GROUP": unique_name(),
    }
    relay.run(*CONFIG, "migrate", database=database)
    running = [relay.start(*CONFIG, "run", database=database) for _ in range(2)]

    def count(query):
        assert [process.returncode for process in running] == [None, None]
        return database.value(f"SELECT count(*) FROM {query}")

    def wait_for_output():
        """Of events that are emitted from now on, so both the sink and the publisher are at work."""
        last = database.value("SELECT coalesce(max(id), 0) FROM outbox")
        wait_until(lambda: count(f"outbox WHERE id > {last} AND published_at IS NOT NULL"), what="output")

    with payments(topics, received) as sent:
        for kills in itertools.count():
            wait_for_output()
            if kills >= KILLS and any(process.logs("batch_resolved") for process in relay.processes):
                break
            owner = database.value("SELECT publisher FROM relay.owners")
            running.sort(key=lambda process: not owner.endswith(f"process {process.pid}"))
            if kills % 3 == 2:
                running.pop().kill()  # the standby, whose sink works all the same
            else:
                freeze_in_doubt(running[0], database)
                running.pop(0).kill()
            running.append(relay.start(*CONFIG, "run", database=database))

    ends = topics.end_offsets(received)
    assert sum(ends.values()) > len(sent), "the input has no repeats"
    stored = "SELECT partition, next_offset FROM relay.offsets"
    wait_until(lambda: dict(database.execute(stored)) == ends, what="the sink to reach the end")
    wait_until(lambda: not count("outbox WHERE published_at IS NULL"), what="an empty outbox")
    for process in running:
        assert process.stop() == 0
    # Markers are written after a commit has returned.
    wait_until(lambda: len(topics.read(priced)) >= len(sent), what="every output record")

    records = topics.read(priced)
    outputs = [json.loads(record.value) for record in records]
    check(sent, [str(output["cents"]) for output in outputs]).assert_clean()
    assert len({(record.key, record.partition) for record in records}) == len({r.key for r in records})
    for record, output in zip(records, outputs, strict=True):
        cents = output["cents"]
        assert (record.key.decode(), output["fee_cents"]) == (sent[cents].aggregate, 25 + cents // 100)
        assert (
            output["payment"] == f"payment-{cents}"
            if cents % 5
            else output["payment"].startswith(f"{received}:")
        )
