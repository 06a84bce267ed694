"""`spans = true`."""

import functools
import sys

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from relay.errors import ConfigError
from tests.inbox.harness import record


@functools.cache
def _exporter():
    """A process can set its provider only once."""
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    return exporter


@pytest.fixture
def spans():
    _exporter().clear()
    return _exporter().get_finished_spans


def traced(number):
    return record(
        f"e{number}", str(number), traceparent=f"00-{number:032x}-{number:016x}-01", tracestate="a=1"
    )


def links(span):
    return [
        (link.context.trace_id, link.context.span_id, link.context.trace_state["a"]) for link in span.links
    ]


def test_each_call_of_a_handler_runs_in_a_span_that_links_to_its_event(new_sink, spans):
    def handler(event, conn):
        with trace.get_tracer("shop").start_as_current_span("own"):
            if event.id == "bad":
                raise ValueError("no such order")

    sink = new_sink(function=handler, spans=True)
    sink.take(traced(1), traced(2), record("odd", "B", traceparent="nonsense"))
    sink.take(record("bad", "C"))

    own, ours = spans()[0::2], spans()[1::2]
    assert [span.parent.span_id for span in own] == [span.context.span_id for span in ours]
    assert [span.attributes["messaging.message.id"] for span in ours] == ["e1", "e2", "odd", "bad"]
    assert [links(span) for span in ours] == [[(1, 1, "1")], [(2, 2, "1")], [], []]
    assert {(span.name, span.kind) for span in ours} == {("process orders", trace.SpanKind.CONSUMER)}
    assert [span.status.is_ok for span in ours] == [True, True, True, False]
    assert "no such order" in ours[3].status.description


@pytest.mark.parametrize("handler", [{}, {"batch_function": lambda events, conn: None}])
def test_a_batch_has_one_span_with_a_link_for_each_event(new_sink, spans, handler):
    new_sink(**handler).take(traced(1))
    assert spans() == ()
    new_sink(**handler, spans=True).take(traced(1), record("plain"), traced(2))
    (span,) = spans()
    assert (links(span), span.attributes["messaging.batch.message_count"]) == ([(1, 1, "1"), (2, 2, "1")], 3)


def test_without_the_extra_the_setting_is_refused_with_the_fix(new_sink, monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry", None)
    monkeypatch.delitem(sys.modules, "relay.inbox.handlers.spans", raising=False)
    with pytest.raises(ConfigError, match=r"outbox-relay\[otel\]"):
        new_sink(spans=True)
