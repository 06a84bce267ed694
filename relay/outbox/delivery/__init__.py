"""From rows to acknowledged records. Nothing outside this package knows the producer."""

from relay.outbox.delivery.routes import Routes
from relay.outbox.delivery.sender import BatchAborted, Delivery, UnknownTopics
from relay.outbox.delivery.term import Ownership
from relay.outbox.delivery.transactions import TransactionalDelivery

__all__ = ["BatchAborted", "Delivery", "Ownership", "Routes", "TransactionalDelivery", "UnknownTopics"]
