"""The usual hand-made relay: row-level SKIP LOCKED, produce, flush, mark. Several at once break order."""

import sys
import time

import psycopg
from confluent_kafka import Producer

INDEX = "CREATE INDEX ON outbox (id) WHERE published_at IS NULL"
CLAIM = """
SELECT id, aggregate_id, payload::text, event_id, event_type, aggregate_type, to_json(created_at) #>> '{}'
FROM outbox WHERE published_at IS NULL ORDER BY id LIMIT 1000 FOR UPDATE SKIP LOCKED
"""
MARK = "UPDATE outbox SET published_at = now() WHERE id = ANY (%s)"
IDLE_SECONDS = 0.005


def poll(url, brokers, topic):
    options = {"enable.idempotence": True, "partitioner": "murmur2", "socket.nagle.disable": True}
    producer, failures = Producer({"bootstrap.servers": brokers, **options}), []

    def report(error, _):
        if error:
            failures.append(error)

    with psycopg.connect(url, prepare_threshold=None) as conn:
        while True:
            rows = conn.execute(CLAIM).fetchall()
            for order, key, value, event_id, event_type, aggregate_type, created in rows:
                headers = {"id": event_id, "eventType": event_type, "aggregateType": aggregate_type}
                headers |= {"sequence": str(order), "occurredAt": created}
                producer.produce(topic, value, key, headers=headers, on_delivery=report)
            producer.flush()
            assert not failures, failures[0]
            if rows:
                conn.execute(MARK, [[row[0] for row in rows]])
            conn.commit()
            if not rows:
                time.sleep(IDLE_SECONDS)


if __name__ == "__main__":
    poll(*sys.argv[1:])
