"""A schema registry as other programs use it: through Confluent's client and serializers."""

import json

from confluent_kafka.schema_registry import Schema, SchemaReference, SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.serialization import SerializationContext

from tests.support.topics import unique_name

DECIMAL = {"type": "bytes", "logicalType": "decimal", "precision": 24, "scale": 2}


def avro_record(name="Order", /, **fields):
    """A field's value is its type, or a tuple of its type and its default."""
    listed = [
        {"name": field, "type": kind[0], "default": kind[1]}
        if isinstance(kind, tuple)
        else {"name": field, "type": kind}
        for field, kind in fields.items()
    ]
    return {"type": "record", "name": name, "fields": listed}


class RegistryUser:
    def __init__(self, url):
        self.url, self.client = url, SchemaRegistryClient({"url": url})
        self.settings = {"registry": {"url": url}}

    def schema(self, schema, kind="AVRO", references=None):
        """Registers each of `references`, which are by name."""
        listed, schema = [], {"type": schema} if schema in ("string", "long", "bytes") else schema
        for name, other in (references or {}).items():
            self.register(subject := unique_name(), other, kind)
            listed.append(SchemaReference(name, subject, 1))
        return Schema(schema if kind == "PROTOBUF" else json.dumps(schema), kind, listed)

    def register(self, subject, schema, kind="AVRO", references=None):
        return self.client.register_schema(subject, self.schema(schema, kind, references))

    def avro(self, schema, value, references=None):
        serialize = AvroSerializer(self.client, self.schema(schema, references=references))
        return serialize(value, SerializationContext(unique_name(), "value"))

    def from_avro(self, framed):
        return AvroDeserializer(self.client)(framed, SerializationContext("any", "value"))
