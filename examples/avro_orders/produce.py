"""Stands in for another team's service: writes a few orders to the topic with Confluent's Avro serializer."""

import os
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

from confluent_kafka import Producer
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

TOPIC = os.environ.get("RELAY_SINKS_ORDERS_TOPICS", "orders")
TEA = {"sku": "tea", "quantity": 2, "price": Decimal("4.50")}
POT = {"sku": "pot", "quantity": 1, "price": Decimal("19.99")}
EVENTS = [
    ("OrderPlaced", "A", 1, "PLACED", [TEA]),
    ("OrderPlaced", "B", 1, "PLACED", [POT]),
    ("OrderPaid", "A", 2, "PAID", [TEA, POT]),
    ("OrderDeleted", "B", 2, "DELETED", []),
]

registry = SchemaRegistryClient({"url": os.environ["RELAY_REGISTRY_URL"]})
serialize = AvroSerializer(registry, Path(__file__).with_name("order.avsc").read_text("utf-8"))
producer = Producer({"bootstrap.servers": os.environ["RELAY_KAFKA_BROKERS"], "enable.idempotence": True})
for event_type, order_id, version, status, items in EVENTS:
    order = {
        "id": order_id,
        "version": version,
        "status": status,
        "placed_at": datetime.now(UTC),
        "items": items,
    }
    value = serialize(order, SerializationContext(TOPIC, MessageField.VALUE))
    producer.produce(TOPIC, value, order_id, headers={"id": f"{order_id}-{version}", "eventType": event_type})
raise SystemExit(producer.flush(30))
