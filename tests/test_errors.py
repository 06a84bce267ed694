import psycopg
import pytest

from relay.errors.text import describe, without_row_data, without_values


@pytest.mark.parametrize(
    "value",
    ["card-1", 'card-"1"', "card-1" * 1000, 'a"b' + "card-1" * 1000],
    ids=["plain", "quoted", "long", "both"],
)
@pytest.mark.parametrize("kind", ["integer", "uuid", "integer[]", "date"])
def test_a_value_that_a_type_refuses_stays_out_of_the_log(database, kind, value):
    with database.connect() as conn, pytest.raises(psycopg.DataError) as raised:
        conn.execute(f"SELECT %s::text::{kind}", [value])
    logged = without_row_data(describe(raised.value))
    assert "card" in describe(raised.value)
    assert "card" not in logged
    assert f"SQLSTATE {raised.value.sqlstate}" in logged


@pytest.mark.parametrize(
    ("error", "logged"),
    [
        (
            'syntax error in tsquery: "a card" (SQLSTATE 42601)',
            'syntax error in tsquery: "..." (SQLSTATE 42601)',
        ),
        (
            "ValueError: invalid literal: 'a card' (at h.py:3)",
            "ValueError: invalid literal: '...' (at h.py:3)",
        ),
        ("Invalid [input_value={'v': 'a card'}] (at h.py:3)", "Invalid [input_value={'...'}] (at h.py:3)"),
        ("ValueError: cut short: 'a car (at h.py:3)", "ValueError: cut short: '...' (at h.py:3)"),
        ("raise the topic's limit, or the broker's", "raise the topic's limit, or the broker's"),
        (
            'violates constraint "positive" (SQLSTATE 23514)',
            'violates constraint "positive" (SQLSTATE 23514)',
        ),
    ],
)
def test_what_an_events_error_quotes_stays_out_of_the_log(error, logged):
    assert without_values(error) == logged
