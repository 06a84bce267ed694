"""Where a handler's exception is reported, and the traceback that is kept with its event."""

import json
import runpy

import pytest

from relay.errors import secrets
from relay.errors.tracebacks import origin, traceback_below
from relay.inbox.handlers.usercode import HANDLER_CALL, call_function
from tests.inbox.harness import record

SECRET = "a-token-of-the-tracebacks"


def price_of(event):
    return event.payload["price"]


def handle(event, conn):
    if "text" in event.payload:
        json.loads(event.payload["text"])
    if "sql" in event.payload:
        conn.execute(event.payload["sql"])
    price_of(event)


def place(function, lines_below):
    return f" (at test_tracebacks.py:{function.__code__.co_firstlineno + lines_below})"


def traceback_of(sink, id):
    return next(iter(sink.parked.tracebacks(sink.entries(id)).values()), None)


def raised_by(function):
    with pytest.raises(Exception) as raised:
        call_function(function, None)
    return raised.value


@pytest.mark.parametrize("kind", ["function", "batch_function"])
def test_each_event_has_the_last_line_of_the_users_code_and_its_own_traceback(new_sink, kind):
    function = handle if kind == "function" else lambda events, conn: [handle(e, conn) for e in events]
    sink = new_sink(**{kind: function})
    sink.take(
        record("helper", "A"),
        record("held", "A"),
        record("library", "B", {"text": "{"}),
        record("sql", "C", {"sql": "SELECT 1 / 0"}),
    )
    assert sink.error_of("helper") == "KeyError: 'price'" + place(price_of, 1)
    assert sink.error_of("library").endswith(place(handle, 2))
    assert sink.error_of("sql").endswith("(SQLSTATE 22012)" + place(handle, 4))
    text = traceback_of(sink, "helper")
    assert text.index("in handle\n") < text.index("in price_of\n") and text.endswith("KeyError: 'price'")
    assert "usercode.py" not in text
    assert "decoder.py" in traceback_of(sink, "library")
    assert "DivisionByZero" in traceback_of(sink, "sql") and "KeyError" not in traceback_of(sink, "sql")
    assert traceback_of(sink, "held") is None


def test_a_traceback_follows_the_error_through_retries_and_discards(new_sink):
    sink = new_sink(function=handle)
    sink.take(record("1"), record("2", raw=b"{"))
    [first] = sink.entries("1")
    sink.parked.correct(first, b'{"text": "["}')
    sink.retry_due()
    [second] = sink.entries("1")
    assert "JSONDecodeError" in traceback_of(sink, "1") and "KeyError" not in traceback_of(sink, "1")
    assert second.since == first.since and second.failed_at > first.failed_at
    assert sink.parked.tracebacks([first]) == {}
    sink.parked.discard([second], None)
    sink.retry_due()
    assert "not JSON" in sink.error_of("2") and traceback_of(sink, "2") is None


def test_show_prints_no_secret_and_nothing_that_a_terminal_acts_on(new_sink, db, relay):
    def refuse(event, conn):
        try:
            raise OSError(secrets.remember(SECRET))
        except OSError as error:
            raise ValueError(event.aggregate_id + "\0\ud800") from error

    sink = new_sink(function=refuse)
    sink.take(record("1", "\x1b[2J\r\u202e\nstate: held"))
    shown = relay.run("parked", "show", "1", "--sink", sink.name, database=db).stdout
    assert "\ntraceback:\n  | Traceback" in shown and "  | OSError: ***\n" in shown
    assert "  | ValueError: \\x1b[2J\\r\\u202e\n  | state: held\\x00\\ud800\n" in shown
    assert shown.replace("\n", "").isprintable()
    [whole] = json.loads(relay.run("parked", "show", "--sink", sink.name, "--json", database=db).stdout)
    assert "in refuse" in whole["traceback"] and SECRET not in json.dumps(whole) + shown


def test_a_long_message_keeps_the_frames_and_no_half_of_a_secret():
    def refuse(_):
        raise ValueError(secrets.remember(SECRET) * 10_000)

    text = traceback_below(raised_by(refuse), HANDLER_CALL)
    assert len(text) < 3000 and "in refuse" in text
    assert set(text.partition("\nValueError: ")[2]) == set("*.\n")


def test_an_exception_that_cannot_be_printed_is_still_parked_with_its_frames(new_sink):
    class Odd(ValueError):
        def __getattr__(self, name):
            return {}[name] if name == "__notes__" else object.__getattribute__(self, name)

        def __str__(self):
            raise RuntimeError

        def __len__(self):
            return 0

    def refuse(event, conn):
        raise Odd

    sink = new_sink(function=refuse)
    sink.take(record("1"))
    assert sink.error_of("1") == "Odd: (no message)" + place(refuse, 1)
    assert "in refuse" in traceback_of(sink, "1")


@pytest.mark.parametrize("folder", ["site-packages", "dist-packages"])
def test_an_installed_handler_is_told_from_the_installed_libraries(tmp_path, folder):
    def install(module, source, **names):
        file = tmp_path / folder / f"{module}.py"
        file.parent.mkdir(exist_ok=True)
        file.write_text(source)
        return runpy.run_path(str(file), names, module)["run"]

    library = install("library", "def run(): raise ValueError")
    helper = install("shop.prices", "\ndef run(): library()", library=library)
    handler = install("shop.handlers", "def run(event): helper()", helper=helper)
    assert origin(raised_by(handler), HANDLER_CALL) == " (at shop.prices.py:2)"
