"""A daemon's background loops: retention, and the watch for outbox rows that the publisher cannot see."""
