"""Puts databases and topics into a given state without running a daemon."""

import json

from confluent_kafka import TopicCollection, TopicPartition

from relay import config
from relay.ops.database import RelayDatabase

ADOPTED_TABLE = """
CREATE SCHEMA "Shop";
CREATE TABLE "Shop"."Out%box" (
  "Seq" bigserial, "Id" uuid PRIMARY KEY DEFAULT gen_random_uuid(), "Order" integer NOT NULL, "Body" json,
  "State" text NOT NULL DEFAULT 'NEW', "Made" timestamp NOT NULL DEFAULT (now() AT TIME ZONE 'Asia/Tokyo'))
"""


def adopted(topic):
    columns = {
        "id": "Seq",
        "event_id": "Id",
        "aggregate_id": "Order",
        "payload": "Body",
        "created_at": "Made",
    }
    return {
        "table": '"Shop"."Out%box"',
        "topic": topic,
        "columns": columns,
        "pending": {"State": "NEW"},
        "published": {"State": "SENT"},
        "time_zone": "Asia/Tokyo",
    }


def relay_database(database, brokers="", **sections):
    flags = {(section, key): value for section, values in sections.items() for key, value in values.items()}
    flags |= {("database", "url"): getattr(database, "url", database), ("kafka", "brokers"): brokers}
    return RelayDatabase(config.load(None, flags, environment={}))


def write(database, topic, *events, published=False, age="0s"):
    """An event is "ID", whose aggregate is its first letter."""
    for event in events:
        database.execute(
            """INSERT INTO outbox (aggregate_type, aggregate_id, event_type, event_id, payload, topic, created_at,
                                   published_at)
               SELECT 'order', %s, 'Changed', %s, '{}', %s, at, CASE WHEN %s THEN at END
               FROM (SELECT now() - %s::interval AS at) t""",
            [event[0], event, topic, published, age],
        )


def record(event, sequence=None, value="{}", **more):
    headers = {"id": event, "eventType": "Changed"} | ({"sequence": str(sequence)} if sequence else {})
    return {"key": event[0], "value": value, "headers": headers, "partition": 0, **more}


def set_offset(database, topics, sink, topic, offset, partition=0):
    topic_id = str(topics.admin.describe_topics(TopicCollection([topic]))[topic].result(60).topic_id)
    database.execute(
        """INSERT INTO relay.offsets (sink, topic, partition, topic_id, next_offset) VALUES (%s, %s, %s, %s, %s)
           ON CONFLICT (sink, topic, partition) DO UPDATE SET next_offset = excluded.next_offset""",
        [sink, topic, partition, topic_id, offset],
    )


def take(database, sink, topic, event, offset, *, age="0s", processed=True):
    database.execute(
        """INSERT INTO inbox_events (consumer_name, event_id, aggregate_id, kafka_topic, kafka_partition,
                                     kafka_offset, received_at, processed_at)
           VALUES (%s, %s, %s, %s, 0, %s, now() - %s::interval, CASE WHEN %s THEN now() END)""",
        [sink, event, event[0], topic, offset, age, processed],
    )


def expire(topics, topic, below):
    for future in topics.admin.delete_records([TopicPartition(topic, 0, below)]).values():
        future.result(60)


def settings_file(relay, name, database, text=""):
    return relay.workspace.write(name, f"[database]\nurl = {json.dumps(database.url)}\n{text}")


def answer(process):
    return json.loads(process.stdout)
