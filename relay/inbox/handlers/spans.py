"""OpenTelemetry spans around a sink's work. Where they go is up to the SDK that the process has set up."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from itertools import islice

from relay.errors import ConfigError
from relay.errors.text import describe
from relay.event import TRACE_HEADERS
from relay.inbox.consumer.records import Received

try:
    from opentelemetry import trace
    from opentelemetry.context import Context
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
except ImportError:
    raise ConfigError("spans = true needs OpenTelemetry:", fix="pip install 'outbox-relay[otel]'") from None

_MOST_LINKS = 128  # what the SDK keeps by default
_TRACER = trace.get_tracer("outbox-relay", version("outbox-relay"))
_PROPAGATOR = TraceContextTextMapPropagator()


@contextmanager
def span_of(events: list[Received]) -> Iterator[None]:
    """A span around these events' handling, with a link to each one's trace.

    They are links and not parents, because a batch has many causes and an event may wait longer than a trace lasts.
    """
    first, topics = events[0], {event.topic for event in events}
    attributes: dict[str, str | int] = {"messaging.system": "kafka", "messaging.operation.type": "process"}
    if len(topics) == 1:
        attributes["messaging.destination.name"] = first.topic
    if len(events) == 1:
        attributes["messaging.message.id"] = first.id
        attributes["messaging.destination.partition.id"] = str(first.partition)
        attributes["messaging.kafka.offset"] = first.offset
    else:
        attributes["messaging.batch.message_count"] = len(events)
    with _TRACER.start_as_current_span(
        f"process {first.topic}" if len(topics) == 1 else "process",
        kind=trace.SpanKind.CONSUMER,
        attributes=attributes,
        links=list(islice(_links(events), _MOST_LINKS)),
        # The SDK would record the error as it is, secrets included.
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        try:
            yield
        except Exception as error:
            span.set_status(trace.StatusCode.ERROR, describe(error))
            raise


def _links(events: list[Received]) -> Iterator[trace.Link]:
    for event in events:
        if carrier := {name: value for name in TRACE_HEADERS if (value := event.headers.get(name))}:
            cause = trace.get_current_span(_PROPAGATOR.extract(carrier, Context())).get_span_context()
            if cause.is_valid:
                yield trace.Link(cause, {"messaging.message.id": event.id})
