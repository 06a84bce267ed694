"""Outbox tables in the shapes that teams already have.

Each insert takes n, which counts up, and writes the key k0 to k4 with the payload {"n": n}.
"""

from typing import NamedTuple


class Shape(NamedTuple):
    table: str
    create: str
    insert: str
    pending: str  # counts the rows that are not marked in full


PRISMA = Shape(
    '"OutboxEvent"',
    """CREATE TYPE "OutboxStatus" AS ENUM ('PENDING', 'SENT', 'FAILED');
       CREATE TABLE "OutboxEvent" (
         "id" uuid PRIMARY KEY, "aggregateType" text NOT NULL, "aggregateId" text NOT NULL,
         "eventType" text NOT NULL, "payload" jsonb NOT NULL,
         "status" "OutboxStatus" NOT NULL DEFAULT 'PENDING', "retryCount" integer NOT NULL DEFAULT 0,
         "createdAt" timestamp(3) NOT NULL DEFAULT CURRENT_TIMESTAMP, "sentAt" timestamp(3))""",
    """INSERT INTO "OutboxEvent" ("id", "aggregateType", "aggregateId", "eventType", "payload")
       SELECT gen_random_uuid(), %(name)s, 'k' || n %% 5, 'Changed', jsonb_build_object('n', n)""",
    """SELECT count(*) FROM "OutboxEvent" WHERE status <> 'SENT' OR "sentAt" IS NULL""",
)
DEBEZIUM = Shape(
    "outboxevent",
    """CREATE TABLE outboxevent (
         id uuid PRIMARY KEY, aggregatetype varchar(255) NOT NULL, aggregateid varchar(255) NOT NULL,
         type varchar(255) NOT NULL, payload jsonb)""",
    """INSERT INTO outboxevent (id, aggregatetype, aggregateid, type, payload)
       SELECT gen_random_uuid(), %(name)s, 'k' || n %% 5, 'Changed', jsonb_build_object('n', n)""",
    "SELECT count(*) FROM outboxevent WHERE published_at IS NULL",
)
PROCESSED = Shape(
    "shop.outbox_messages",
    """CREATE SCHEMA shop;
       CREATE TABLE shop.outbox_messages (
         id serial PRIMARY KEY, entity_type varchar(50) NOT NULL, entity_id varchar(50) NOT NULL,
         type varchar(50) NOT NULL, body text NOT NULL, occurred_on timestamptz NOT NULL DEFAULT now(),
         processed boolean NOT NULL DEFAULT false, processed_at timestamptz)""",
    """INSERT INTO shop.outbox_messages (entity_type, entity_id, type, body)
       SELECT %(name)s, 'k' || n %% 5, 'Changed', jsonb_build_object('n', n)""",
    "SELECT count(*) FROM shop.outbox_messages WHERE NOT processed OR processed_at IS NULL",
)
RECORDS = Shape(
    "kafka_outbox",
    """CREATE TABLE kafka_outbox (
         id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, topic text NOT NULL, key bytea, value bytea,
         headers json, state text NOT NULL DEFAULT 'new')""",
    """INSERT INTO kafka_outbox (topic, key, value)
       SELECT 'outbox.event.' || %(name)s, convert_to('k' || n %% 5, 'UTF8'),
              convert_to(jsonb_build_object('n', n)::text, 'UTF8')""",
    "SELECT count(*) FROM kafka_outbox WHERE state <> 'sent'",
)
WATERMILL = """CREATE TABLE watermill_outbox (
    "offset" bigserial, uuid varchar(36) NOT NULL, created_at timestamp NOT NULL DEFAULT CURRENT_TIMESTAMP,
    payload json, metadata json, transaction_id xid8 NOT NULL, PRIMARY KEY (transaction_id, "offset"))"""
CAP = """CREATE SCHEMA cap;
    CREATE TABLE cap.published (
      "Id" bigint PRIMARY KEY, "Version" varchar(20) NOT NULL, "Name" varchar(200) NOT NULL, "Content" text,
      "Retries" int NOT NULL, "Added" timestamp NOT NULL, "ExpiresAt" timestamp, "StatusName" varchar(50) NOT NULL)"""
SHAPES = {"prisma": PRISMA, "debezium": DEBEZIUM, "processed": PROCESSED, "records": RECORDS}


def write(conn, shape, name, first, last):
    query = shape.insert + " FROM generate_series(%(first)s::int, %(last)s::int) n"
    conn.execute(query, {"name": name, "first": first, "last": last})
