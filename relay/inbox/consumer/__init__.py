"""A sink's side of Kafka: group membership, positions and records."""
