"""The causes and tracebacks of sinks that call out."""

from structlog.testing import capture_logs

from relay.ops.parked import causes_among
from tests.inbox.harness import record


def price_of(event):
    return event.payload["price"]


def charge(event):
    price_of(event)


def test_a_webhooks_statuses_are_causes_whatever_ids_its_answers_quote(calling_sink, endpoint):
    endpoint.answer = lambda r: (400 if r.id == "e0" else 422, {}, f"{r.aggregate} has no {r.id}".encode())
    sink = calling_sink()
    sink.take(*(record(f"e{n}", f"customer-{'abcdefghijkl'[n]}") for n in range(12)))
    with capture_logs() as lines:
        sink.call_until(lambda: len(sink.aside()) == 12)
    causes = causes_among(sink.entries())
    assert [(cause.count, cause.cause.partition("answered ")[2]) for cause in causes] == [
        (11, '422: "# has no #"'),
        (1, '400: "# has no #"'),
    ]
    named = [line["error"] for line in lines if line["event"] == "new_cause"]
    assert sorted(named) == sorted(cause.cause for cause in causes)
    assert [entry.event_id for entry in sink.parked.find(sink=sink.name, error=causes[1].cause)] == ["e0"]


def test_a_called_function_has_a_traceback(calling_sink):
    sink = calling_sink(call=f"{__name__}:charge")
    sink.take(record("1"))
    sink.call_until(sink.aside)
    [traceback] = sink.parked.tracebacks(sink.entries()).values()
    assert traceback.index("in charge") < traceback.index("in price_of")
