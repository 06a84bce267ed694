"""Helpers for an application's own tests. They need its PostgreSQL, and no Kafka.

`conn` is whatever `relay.emit` takes, or a URL. They join its transaction, so a test can roll everything back.
`settings` is the daemons' file or a dict of the same shape, and by default the file that RELAY_CONFIG names.
"""

# The relay's own code is imported when it is first needed, because it loads the Kafka client.

from collections.abc import Callable, Iterable, Mapping
from datetime import datetime, timedelta
from typing import Any
from uuid import UUID

from relay.event import Event
from relay.ops.given_settings import GivenSettings, load_given
from relay.saga import Saga
from relay.testing.events import make_event
from relay.testing.logs import plain_logs
from relay.testing.results import Delivered, SagaEnd

__all__ = ["Delivered", "SagaEnd", "clear", "deliver", "emitted", "fire_scheduled", "make_event", "run_saga"]


def emitted(conn: Any, *, settings: GivenSettings = None) -> list[Event]:
    """The events in the outbox, published or not: in their order, and as a handler would get them."""
    from relay.testing.connections import joined
    from relay.testing.outbox import OutboxReader

    with joined(conn) as own:
        return OutboxReader(own, load_given(settings)).read()


def deliver(
    handler: Callable[..., object] | str,
    events: Iterable[Event] | Event,
    conn: Any,
    *,
    sink: str | None = None,
    batch: bool = False,
    retry: bool = False,
    settings: GivenSettings = None,
) -> Delivered:
    """Gives events to a handler as a sink does: a repeat is dropped, and a failure is parked and holds its aggregate.

    `handler` is a function of (event, conn), or of (events, conn) with `batch`, or the name of a sink in the settings.
    Each function is a sink of its own, unless `sink` names one. `retry` first tries that sink's parked and waiting
    events again. A failure that a sink would take for an outage is raised.
    """
    from relay.testing.connections import for_handlers
    from relay.testing.sink import sink_for

    loaded = load_given(settings)
    with plain_logs(), for_handlers(conn) as own:
        local = sink_for(own, loaded, handler, sink, takes_batch=batch)
        return local.deliver([events] if isinstance(events, Event) else events, retry=retry)


def fire_scheduled(
    conn: Any, until: datetime | timedelta | None = None, *, settings: GivenSettings = None
) -> list[Event]:
    """Moves scheduled events to the outbox without waiting, and returns them.

    It takes those that are due by `until`, a time or a delay from now, or else all of them.
    """
    from relay.testing.connections import joined
    from relay.testing.outbox import fire

    with joined(conn) as own:
        return fire(own, load_given(settings), until)


def run_saga(
    conn: Any,
    saga: Saga | str,
    saga_id: str | int | UUID,
    participants: Mapping[str, Callable[..., object] | None],
    *,
    settings: GivenSettings = None,
) -> SagaEnd:
    """Runs a saga that has been started until it is completed, compensated or stuck. No timer is waited for.

    `participants` has a handler for each step's topic, or None for one that never answers.
    """
    from relay.testing.connections import for_handlers
    from relay.testing.sagas import run_to_its_end

    name, loaded = saga if isinstance(saga, str) else saga.name, load_given(settings)
    with plain_logs(), for_handlers(conn) as own:
        return run_to_its_end(own, loaded, name, str(saga_id), participants)


def clear(conn: Any, *, settings: GivenSettings = None) -> None:
    """Deletes every event, dedup record, hold, idempotency key and saga. What `relay migrate` set up stays."""
    from relay.testing.connections import joined
    from relay.testing.tables import empty_tables

    with joined(conn) as own:
        empty_tables(own, load_given(settings).database)
