"""Which errors are one cause, and when the log names one."""

import random
import uuid

import pytest
from structlog.testing import capture_logs

from relay.errors.causes import cause_of
from relay.runtime import new_causes
from relay.runtime.new_causes import log_new_causes
from tests.support.topics import unique_name

IDS = {
    "number": lambda r: str(r.randrange(10 ** r.randrange(1, 12))),
    "negative": lambda r: str(r.randrange(-5, 5)),
    "amount": lambda r: f"{r.random() * 10 ** r.randrange(7):,.2f}",
    "uuid": lambda r: str(uuid.UUID(int=r.getrandbits(128))),
    "hex": lambda r: r.choice([f"{r.getrandbits(32):08x}", "deadbeef", f"0x{r.getrandbits(48):X}"]),
    "prefixed": lambda r: f"{r.choice(['order-', 'ORD_', 'eu-west-order-', 'A'])}{r.randrange(1000)}",
    "short": lambda r: f"sku{r.randrange(20)}",
    "token": lambda r: "".join(r.sample("aB7" + "".join(r.choices("ghijkXYZ7_-", k=18)), 21)),
    "random": lambda r: "cus_N" + "".join(r.choices("abcdefgXYZ019", k=13)),
    "time": lambda r: f"2026-03-{r.randrange(10, 28)}T10:{r.randrange(10, 60)}:00.5+01:00",
    "email": lambda r: f"{r.choice(['ann', 'bo.b', 'c3'])}@example.org",
}


@pytest.mark.parametrize("kind", IDS)
@pytest.mark.parametrize(
    "message",
    [
        "ValueError: order {} has no total (at orders.py:12)",
        "KeyError: '{}' (at orders.py:404)",
        'the webhook at 127.0.0.1:8080 answered 404: "{{"missing": "{}"}}"',
        "HTTPError: 410 Client Error: Gone for url: /orders/{}/lines",
        "no stock for {}. (SQLSTATE P0001)",
    ],
)
def test_errors_that_differ_in_an_id_are_one_cause(kind, message):
    draw = random.Random(1)
    assert {cause_of(message.format(IDS[kind](draw))) for _ in range(200)} == {message.format("#")}


@pytest.mark.parametrize(
    ("message", "values"),
    [
        ("LookupError: no such customer '{}'", ["ann", "bob"]),
        ("LookupError: customer '{}' not found", ["ann", "bob"]),
        ("LookupError: unknown product code {}", [7, 101, 404]),
        ("Refused: customer_id='{}'", ["ann", "bob", "7"]),
        ("ValueError: could not convert string to float: '{}'", ["ten", "n/a"]),
        ("ValueError: invalid literal for int() with base 10: '{}'", ["ten", "1.5"]),
        ('invalid input syntax for type numeric: "{}" (SQLSTATE 22P02)', ["ten", "n/a"]),
        ('violates constraint "c1" DETAIL: Failing row contains ({}). (SQLSTATE 23514) (at h.py:3)', "ab"),
        ("ValueError: {} " + "long " * 200, ["1", "1000"]),
    ],
)
def test_errors_that_differ_in_a_value_are_one_cause(message, values):
    assert len({cause_of(message.format(value)[:900]) for value in values}) == 1


@pytest.mark.parametrize(
    ("message", "one", "other"),
    [
        ("KeyError: '{}'", "sku", "price"),
        ("KeyError: '{}'", "address1", "address2"),
        ("ValueError: missing '{}'", "sku", "price"),
        ("ValueError: unknown field '{}'", "sku", "price"),
        ("AttributeError: 'Order' object has no attribute '{}'", "line_1", "line_2"),
        ("RuntimeError: HTTP {}", 404, 410),
        ("HTTPError: HTTP Error {}: no", 404, 410),
        ("HTTPError: {}", 404, 410),
        ("ApiError: responded with {}", 404, 410),
        ("ApiError: status_code={}", 404, 410),
        ("ApiError: Error code: {}", 404, 410),
        ("ApiError: status code {}", 404, 410),
        ('ApiError: {{"code": {}}}', 404, 410),
        ('ApiError: {{"status": {}}}', 404, 410),
        ("HTTPError: {} Client Error", 404, 410),
        ("HTTPStatusError: Client error '{}'", "404 Not Found", "410 Gone"),
        ("the webhook at example.org answered {}", 404, 410),
        ("OSError: [Errno {}] failed", 2, 13),
        ("Http{}: no", 404, 410),
        ("refused (SQLSTATE {})", 23505, 23514),
        ('violates check constraint "{}" (SQLSTATE 23514)', "orders_check1", "orders_check2"),
        ('relation "orders_{}" is full', 2025, 2026),
        ("OSError: [Errno {}] failed", 10053, 10054),
        ("the webhook at example.org:{} gave no answer", 8080, 8081),
        ("ValueError: not {}", "utf-8", "base64"),
        ("KeyError: 'sku' (at orders.py:{})", 12, 13),
    ],
)
def test_errors_that_differ_in_a_name_or_a_code_stay_as_they_are(message, one, other):
    for error in (message.format(one), message.format(other)):
        assert cause_of(error, "404", "12") == error


@pytest.mark.parametrize("own", ["ann", "Ann Lee", "a.*(b", "é\x1b[2J", "orders", "17", "o", "a/b-1"])
def test_an_events_own_ids_are_ids_whatever_they_look_like(own):
    error = f"ValueError: no account for {own} in {own}:placed (at orders.py:17)"
    assert cause_of(error, own, f"{own}:placed") == "ValueError: no account for # in # (at orders.py:17)"


def test_a_cause_is_one_printable_line():
    assert cause_of("bad\n\x1b[H\u202e") == "bad \\x1b[H\\u202e"


def logged(name, *errors):
    with capture_logs() as lines:
        log_new_causes("sink", name, [(error, {"aggregate_id": None, "event_id": "e"}) for error in errors])
    return [(line["error"], line["in_batch"]) for line in lines]


def test_the_log_names_a_cause_once_for_each_sink_until_it_has_been_quiet(monkeypatch):
    name, flood = unique_name(), [f"KeyError: {n}" for n in range(500)]
    assert logged(name, *flood, "ValueError: no") == [("KeyError: #", 500), ("ValueError: no", 1)]
    assert logged(name, *flood, "TypeError: no") == [("TypeError: no", 1)]
    assert logged(unique_name(), *flood) == [("KeyError: #", 500)]
    monkeypatch.setattr(new_causes, "_FORGOTTEN_AFTER", -1)
    assert logged(name, *flood) == [("KeyError: #", 500)]


def test_errors_that_are_all_different_fill_neither_the_log_nor_the_memory(monkeypatch):
    monkeypatch.setattr(new_causes, "_MOST_CAUSES", 20)
    monkeypatch.setattr(new_causes, "_last_seen", type(new_causes._last_seen)())
    assert logged("s", "TypeError: steady")
    for batch in range(1, 20):
        flood = [f"ValueError: {'x' * batch} {'y' * n}" for n in range(1, 50)]
        lines = logged("s", *flood, "TypeError: steady", f"KeyError: {'z' * batch}")
        assert (len(lines), lines[-1]) == (6, (f"KeyError: {'z' * batch}", 1))
    assert len(new_causes._last_seen) == 20
