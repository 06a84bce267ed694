"""Runs a sink's own transactions on events that a test gives it, in place of Kafka's records."""

from collections.abc import Callable, Iterable

from relay.config import Settings, SinkSettings
from relay.errors import ConfigError
from relay.event import Event
from relay.formats import load_format
from relay.inbox.apply.outcome import BatchOutcome
from relay.inbox.apply.transactions import Transactions, Undecided
from relay.inbox.batch import FetchedBatch
from relay.inbox.consumer.records import Received
from relay.inbox.handlers.base import Handler
from relay.inbox.handlers.python import PythonHandler
from relay.inbox.service import build_handler
from relay.kafka.cluster import Cluster
from relay.ops.parked import Parked
from relay.postgres.connection import Connection
from relay.postgres.migrations import schema_of
from relay.postgres.queries import Queries
from relay.testing.handlers import Interruptible, handler_of, sink_name
from relay.testing.results import Delivered


class SinkWithoutKafka:
    """One sink on one connection. It stores no offsets, and retries nothing until asked."""

    def __init__(self, conn: Connection, settings: Settings, name: str, handler: Handler | None) -> None:
        self._conn, self._name = conn, name
        self._settings = settings = _with_sink(settings, name)
        self._batch_size = settings.sinks[name].batch_size
        self._transactions = Transactions(settings, name, handler, Cluster(settings))
        self._transactions.prepare(conn)

    def deliver(self, events: Iterable[Event], *, retry: bool = False) -> Delivered:
        left = [self._receive(event) for event in events]
        outcomes = self._retry() if retry else []
        while left:
            try:
                batch = FetchedBatch(left, {}, {})
                outcomes.append(self._transactions.write(self._conn, batch, self._batch_size, _never))
            except Undecided as outage:
                outage.cause.add_note(
                    f"A sink would take this for an outage, and try {outage.suspect.id} again."
                )
                raise outage.cause from outage.cause.__cause__
            left = left[outcomes[-1].count :]
        entries = sorted(
            Parked(self._conn, self._settings).find(sink=self._name), key=lambda entry: entry.row
        )
        aside = {
            state: {entry.event_id or "": entry.error or "" for entry in entries if entry.state == state}
            for state in ("parked", "waiting", "held")
        }
        return Delivered(
            applied=[event.id for outcome in outcomes for event in outcome.applied],
            duplicates=sum(outcome.duplicates for outcome in outcomes),
            parked=aside["parked"],
            waiting=aside["waiting"],
            held=list(aside["held"]),
        )

    def _retry(self) -> list[BatchOutcome]:
        """Tries each hold's oldest event once, and then whatever that releases."""
        make_due = Queries("testing", schema=schema_of(self._settings.database))["make_holds_due"]
        outcomes: list[BatchOutcome] = []
        while self._conn.run(make_due, sink=self._name, stopped_too=not outcomes).rowcount:
            outcome = self._transactions.retry(self._conn, self._batch_size, _never)
            if not (outcome and outcome.count):
                break
            outcomes.append(outcome)
        return outcomes

    def _receive(self, event: Event) -> Received:
        if not isinstance(event, Event):
            raise TypeError(
                f"deliver takes events from make_event() or emitted(), not a {type(event).__name__}"
            )
        own = {"id": event.id, "eventType": event.type, "aggregateType": event.aggregate_type}
        headers = event.headers | {name: value for name, value in own.items() if value is not None}
        pairs = [(name, None if value is None else value.encode()) for name, value in headers.items()]
        key = None if event.aggregate_id is None else event.aggregate_id.encode()
        return self._transactions.reader.read(
            event.topic, event.partition, event.offset, 0, key, event.raw, pairs
        )


def sink_for(
    conn: Connection,
    settings: Settings,
    handler: Callable[..., object] | str,
    name: str | None,
    *,
    takes_batch: bool,
) -> SinkWithoutKafka:
    """The sink that runs a function, or the one in the settings that `handler` names."""
    if not isinstance(handler, str):
        wrapped = handler_of(handler, takes_batch=takes_batch)
        return SinkWithoutKafka(conn, settings, name or sink_name(handler), wrapped)
    own = settings.sinks.get(handler)
    if own is None:
        known = (
            f"They have: {', '.join(settings.sinks)}." if settings.sinks else "Pass the file as settings=."
        )
        raise ConfigError(f"The settings have no sink {handler!r}.", fix=known)
    if own.sagas:
        raise ConfigError(f"Sink {handler} is the orchestrator of sagas.", fix="Use run_saga().")
    built = build_handler(_with_sink(settings, handler), handler)
    return SinkWithoutKafka(
        conn, settings, handler, Interruptible(built) if isinstance(built, PythonHandler) else built
    )


def _with_sink(settings: Settings, name: str) -> Settings:
    """A test's events are already decoded, and no topic has earlier ones to look at."""
    own = settings.sinks.get(name) or SinkSettings()
    if own.calls_out:
        raise ConfigError(
            f"Sink {name} calls out, which happens outside the transactions that deliver() runs.",
            fix="Call its function with an event from make_event() or emitted().",
        )
    wire_format = "json" if load_format(own.format).is_json else "bytes"
    decoded = own.model_copy(update={"format": wire_format, "decode_types": False, "start": "latest"})
    return settings.model_copy(update={"sinks": {name: decoded}})


def _never() -> bool:
    return False
