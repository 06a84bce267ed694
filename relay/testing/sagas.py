"""Carries one saga's commands and replies between the real orchestrator and its participants."""

import json
from collections.abc import Callable, Mapping

from relay.config import Settings
from relay.errors import RelayError
from relay.event import Event
from relay.postgres.connection import Connection, opening
from relay.postgres.migrations import schema_of
from relay.postgres.queries import Queries
from relay.saga.contract import AGGREGATE_TYPE
from relay.saga.orchestrator import Orchestrator
from relay.saga.store import Instance
from relay.testing.handlers import handler_of
from relay.testing.outbox import OutboxReader, of_one_outbox
from relay.testing.results import SagaEnd
from relay.testing.sink import SinkWithoutKafka

_REPLIES = "testing.saga-replies"


def run_to_its_end(
    conn: Connection,
    settings: Settings,
    saga: str,
    saga_id: str,
    participants: Mapping[str, Callable[..., object] | None],
) -> SagaEnd:
    """The saga's timer fires only when no command or reply is left to deliver."""
    settings = of_one_outbox(conn, settings)
    orchestrator, key = Orchestrator(settings, _REPLIES), {"saga": saga, "saga_id": saga_id}
    sinks = {_REPLIES: SinkWithoutKafka(conn, settings, f"saga:{_REPLIES}", orchestrator)}

    def read() -> Instance:
        for instance in orchestrator.store.find(conn, saga_id, saga):
            return instance
        raise RelayError(f"No saga {saga} has the id {saga_id}.", fix="Call its start() first.")

    for topic in {step.topic for step in read().saga.steps}:
        if topic not in participants:
            raise RelayError(
                f"Saga {saga} sends commands to {topic}, which has no participant.",
                fix="Give its handler, or None for one that never answers.",
            )
        if handler := participants[topic]:
            sinks[topic] = SinkWithoutKafka(conn, settings, f"saga:{topic}", handler_of(handler))

    outbox = OutboxReader(conn, settings)
    make_due = Queries("testing", schema=schema_of(settings.database))["make_saga_due"]
    while True:
        if messages := [event for event in outbox.read() if event.topic in sinks and _is_of(event, key)]:
            for event in messages:
                if error := sinks[event.topic].deliver([event]).parked.get(event.id):
                    raise RelayError(f"The {event.type} in {event.topic} was parked: {error}")
        elif conn.run(make_due, **key).rowcount:
            with conn.atomic(opening(settings.database.timeout)):
                orchestrator.fire_timer(conn, read())
        else:
            state, data = read().state, conn.value(orchestrator.store.queries["data"], **key)
            return SagaEnd(state.status, json.loads(data), state.cause, state.error)


def _is_of(event: Event, key: dict[str, str]) -> bool:
    """Whether this is a command or a reply of that saga. Its outcome is neither, and has no step."""
    is_about_it = (event.aggregate_type, event.aggregate_id) == (AGGREGATE_TYPE, key["saga_id"])
    payload = event.payload if is_about_it else None
    return isinstance(payload, dict) and payload.get("saga") == key["saga"] and "step" in payload
