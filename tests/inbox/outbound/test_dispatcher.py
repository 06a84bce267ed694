"""Order, isolation and blame of calls, with a real database and a real endpoint."""

import threading
import time

import pytest

import relay
from relay.inbox.apply.holds import count_holds
from relay.inbox.apply.table import sink_queries
from relay.inbox.outbound.endpoint import CallFailure, CallFault
from relay.inbox.outbound.function import FunctionEndpoint
from tests.inbox.harness import record

called, unblock = [], threading.Event()


def remember(event):
    called.append(event.id)
    if event.id == "hangs":
        unblock.wait(60)
    if event.id == "raises":
        look_up(event)


def look_up(event):
    return event.payload["customer"]


def orders(aggregates, each=1):
    return [record(f"{a}-{n}", str(a)) for n in range(each) for a in aggregates]


def in_order(aggregates, each=1):
    return {str(a): [f"{a}-{n}" for n in range(each)] for a in aggregates}


def counts(sink):
    return count_holds(sink.conn, sink_queries(sink.settings, sink.name))


def test_one_failing_order_repeats_and_delays_no_other(calling_sink, endpoint):
    endpoint.answer = lambda request: (422, {}, b"no such sku") if request.id == "7-1" else 200
    sink = calling_sink()
    sink.take(*orders(range(40), each=3))
    assert (counts(sink).queued, counts(sink).held, sink.aside()) == (120, 0, {})

    sink.call_until(lambda: len(sink.taken()) == 118 and sink.aside())
    assert endpoint.accepted() == in_order(range(40), 3) | {"7": ["7-0"]}
    assert len(endpoint.requests) == 119
    assert sink.aside() == {"7-1": "parked", "7-2": "held"}
    assert sink.error_of("7-1").endswith('answered 422: "no such sku"')
    assert (counts(sink).parked, counts(sink).held, counts(sink).queued) == (1, 1, 0)

    endpoint.answer = lambda _: 200
    sink.parked.correct(sink.entries("7-1")[0], b'{"sku": 1}')
    sink.call_until(lambda: len(sink.taken()) == 120)
    assert endpoint.accepted() == in_order(range(40), 3)
    assert endpoint.requests[-2].body == b'{"sku": 1}'
    assert sink.column("SELECT count(*) FROM relay.sink_holds WHERE sink = %s", sink.name) == [0]


def test_a_repeat_is_not_called_whether_its_event_is_queued_or_done(calling_sink, endpoint):
    sink = calling_sink(event_types=["Paid"])
    paid = record("1", eventType="Paid")
    sink.take(paid, paid, record("2", eventType="Viewed"))
    sink.take(paid)
    sink.call_until(sink.taken)
    sink.take(paid, record("3", eventType="Paid"))
    sink.call_until(lambda: "3" in sink.taken())
    assert endpoint.ids() == ["1", "3"]


def test_calls_overlap_up_to_the_limit_and_no_transaction_is_open_meanwhile(calling_sink, endpoint):
    released = threading.Event()
    endpoint.answer = lambda _: released.wait(60) and 200
    sink = calling_sink(concurrency=4)
    sink.take(*orders(range(9), each=2))
    sink.call_until(lambda: endpoint.open == 4)
    sink.dispatcher.step()
    busy = (
        "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND state LIKE 'idle in%'"
    )
    assert sink.column(busy) == [0]
    assert sorted(endpoint.ids()) == [f"{a}-0" for a in sorted(r.aggregate for r in endpoint.requests)]
    released.set()
    sink.call_until(lambda: len(sink.taken()) == 18)
    assert (endpoint.most_open, endpoint.accepted()) == (4, in_order(range(9), 2))


@pytest.mark.parametrize("status", [401, 404, 500, 503])
def test_an_endpoint_that_fails_for_everyone_parks_nothing_and_is_spared(calling_sink, endpoint, status):
    endpoint.answer = lambda _: status
    sink = calling_sink(concurrency=2)
    sink.take(*orders(range(60), each=2))
    sink.call_until(lambda: len(endpoint.requests) >= 16)
    assert sink.dispatcher._judge.is_outage and sink.dispatcher._judge.first_calls.is_on
    assert "parked" not in sink.aside().values()

    endpoint.answer = lambda _: 200
    sink.call_until(lambda: len(sink.taken()) == 120)
    assert endpoint.accepted() == in_order(range(60), 2)
    assert not sink.dispatcher._judge.is_outage


def test_a_long_run_of_refused_events_does_not_hide_the_good_ones(calling_sink, endpoint):
    endpoint.answer = lambda request: 200 if request.aggregate == "good" else 404
    sink = calling_sink()
    sink.take(*orders(range(300)))
    sink.take(*orders(["good"]))
    sink.call_until(sink.taken)
    assert len(endpoint.requests) < 150
    sink.call_until(lambda: "parked" in sink.aside().values())


@pytest.mark.parametrize(("status", "state"), [(500, "parked"), (429, "waiting")])
def test_an_event_that_keeps_failing_among_successes(calling_sink, endpoint, status, state):
    endpoint.answer = lambda request: status if request.aggregate == "bad" else 200
    sink, numbers = calling_sink(retry={"attempts": 2, "backoff": 0.05}), iter(range(10**6))
    sink.take(*orders(["bad"], each=2))
    sink.call_until(lambda: endpoint.ids().count("bad-0") == 3 and sink.aside())
    assert sink.aside() == {"bad-0": "waiting", "bad-1": "held"}, "alone, it may be an outage"

    def keep_others_flowing():
        sink.take(*orders([next(numbers)]))
        return endpoint.ids().count("bad-0") >= 7 or sink.aside()["bad-0"] == "parked"

    sink.call_until(keep_others_flowing)
    assert sink.aside() == {"bad-0": state, "bad-1": "held"}
    sink.parked.discard(sink.entries("bad-0"), "test")
    endpoint.answer = lambda _: 200
    sink.call_until(lambda: "bad-1" in sink.taken())


def test_retry_after_is_honoured(calling_sink, endpoint):
    endpoint.answer = lambda _: (503, {"retry-after": "900"}, b"")
    sink = calling_sink()
    sink.take(record("1"))
    sink.call_until(sink.aside)
    assert sink.entries()[0].retry_at.timestamp() - time.time() == pytest.approx(900, abs=60)


def test_an_answer_that_trickles_is_given_up(calling_sink, endpoint):
    def trickle(socket):
        socket.write(b"HTTP/1.1 200 OK\r\nX-Slow: ")
        while not done.wait(0.05):
            socket.write(b".")

    done, endpoint.answer = threading.Event(), lambda _: trickle
    sink = calling_sink(webhook={"timeout": 1})
    sink.take(record("1"))
    sink.call_until(sink.aside)
    done.set()
    assert sink.aside() == {"1": "waiting"} and "did not answer in 1 s" in sink.error_of("1")


def test_a_function_that_raises_or_hangs_stops_only_its_aggregate(calling_sink):
    called.clear()
    sink = calling_sink(call=f"{__name__}:remember", handler_timeout=1, concurrency=1)
    sink.take(
        record("hangs", "A"), record("raises", "B"), record("not-json", "C", raw=b"{"), record("ok", "D")
    )
    sink.call_until(lambda: sink.taken() and len(sink.aside()) == 3)
    unblock.set()
    assert sink.aside() == {"hangs": "waiting", "raises": "parked", "not-json": "parked"}
    assert (
        sink.error_of("raises")
        == f"KeyError: 'customer' (at test_dispatcher.py:{look_up.__code__.co_firstlineno + 1})"
    )
    assert "handler_timeout is 1 s (at test_dispatcher.py:" in sink.error_of("hangs")
    assert "not-json" not in called and called.count("ok") == 1


def caused(error, cause):
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "fault"),
    [
        (relay.Unavailable("down"), CallFault.UNAVAILABLE),
        (caused(RuntimeError(), ConnectionRefusedError()), CallFault.UNAVAILABLE),
        (TimeoutError(), CallFault.FAILED),
        (ValueError(), CallFault.BAD_EVENT),
        (RuntimeError(), CallFault.REFUSED),
        (SystemExit(1), CallFault.REFUSED),
    ],
)
def test_a_functions_exception_says_whose_fault_it_is(error, fault):
    def fail(_event):
        raise error

    with pytest.raises(CallFailure) as raised:
        FunctionEndpoint(fail, 1).call(relay.Event("1"))
    assert raised.value.fault is fault


def test_queued_events_follow_a_change_of_handler_and_parked_ones_a_change_back(
    calling_sink, new_sink, endpoint
):
    first = calling_sink()
    first.take(*orders(["A"], each=3))
    handled = []
    second = new_sink(
        name=first.name, function=lambda event, _: handled.append(event.id) or 1 / (event.id < "A-1")
    )
    second.retry_due()
    assert (second.taken(), second.aside()) == (["A-0"], {"A-1": "parked", "A-2": "held"})
    first.parked.retry(first.entries("A-1"))
    first.call_until(lambda: len(first.taken()) == 3)
    assert endpoint.ids() == ["A-1", "A-2"]


def test_a_batch_that_is_adding_events_neither_stops_calls_nor_loses_them(calling_sink, endpoint, db):
    sink = calling_sink()
    sink.take(record("1"))
    with db.connect() as batch, batch.transaction():
        batch.execute("SELECT FROM relay.sink_holds WHERE sink = %s FOR KEY SHARE", [sink.name])
        sink.call_until(sink.taken)
        assert sink.column("SELECT count(*) FROM relay.sink_holds WHERE sink = %s", sink.name) == [1]
    sink.take(record("2"))
    sink.call_until(lambda: sink.taken() == ["1", "2"])
    assert endpoint.ids() == ["1", "2"]
