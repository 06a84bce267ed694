"""Kafka: clients, cluster metadata, consumer groups and reading a topic."""
