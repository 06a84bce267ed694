"""The sink: from Kafka to a database."""
