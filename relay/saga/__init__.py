"""Sagas: the public API. Importing it does not load the Kafka client."""

from relay.saga.definition import Saga, Step
from relay.saga.participants import Command, Declined, participant

__all__ = ["Command", "Declined", "Saga", "Step", "participant"]
