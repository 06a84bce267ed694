"""From rows to acknowledged records. Nothing outside this package knows the producer."""

from relay.outbox.delivery.routes import Routes
from relay.outbox.delivery.sender import Delivery, UnknownTopics

__all__ = ["Delivery", "Routes", "UnknownTopics"]
