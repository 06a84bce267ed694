"""The publisher: from the outbox table to Kafka."""
