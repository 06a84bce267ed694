import psycopg
import pytest

from relay.config import DatabaseSettings
from relay.postgres.connection import connect
from relay.postgres.errors import is_outage
from relay.postgres.pipeline import Statement

PREPARED = Statement(b"SELECT count(*) FROM pg_prepared_statements")


def share(parts):
    return Statement(b"SELECT 12 / %(parts)s::int", {"parts": parts})


@pytest.fixture(params=["prepared", "unprepared"])
def conn(request, database):
    with connect(DatabaseSettings(url=database.url, timeout=20)) as conn:
        if request.param == "prepared":
            conn.pipelined.keep_plans()
        yield conn


def test_values_and_percent_signs_stay_text(conn):
    text = "100% ü'; %(b)s $2"
    query = b"SELECT %(a)s::text, '%%(a)s %%', %(b)s::int, %(a)s::text"
    [rows] = conn.pipelined.run(Statement(query, {"b": 7, "a": text}))
    assert rows == [(text.encode(), b"%(a)s %", 7, text.encode())]


def test_nothing_runs_after_an_error_and_the_same_statements_work_later(conn):
    conn.execute("CREATE SEQUENCE calls")
    call = Statement(b"SELECT nextval('calls')")
    with pytest.raises(psycopg.errors.DivisionByZero), conn.atomic(None):
        conn.pipelined.run(Statement(b"BEGIN"), share(0), call)
    assert conn.pipelined.run(share(3), call, share(4)) == [[(4,)], [(1,)], [(3,)]]


def test_plans_outlive_a_rollback(database):
    with connect(DatabaseSettings(url=database.url)) as conn:
        conn.pipelined.keep_plans()
        for _ in range(8):
            with conn.transaction(force_rollback=True):
                assert conn.value(b"SELECT %(one)s::int", one=1) == 1
                assert conn.pipelined.run(share(2), PREPARED) == [[(6,)], [(2,)]]


def test_more_than_the_sockets_hold_goes_both_ways(conn):
    echo = Statement(b"SELECT %(text)s::text", {"text": "x" * 20_000_000})
    assert [len(text) for [(text,)] in conn.pipelined.run(echo, echo)] == [20_000_000] * 2


def test_a_terminated_backend_is_an_outage(conn):
    with pytest.raises(psycopg.OperationalError) as raised:
        conn.pipelined.run(share(1), Statement(b"SELECT pg_terminate_backend(pg_backend_pid())"), share(2))
    assert is_outage(raised.value)


def test_a_silent_server_is_given_up(conn):
    conn.deadline = 0.2
    with pytest.raises(psycopg.OperationalError, match="no answer"):
        conn.pipelined.run(Statement(b"SELECT pg_sleep(3)::text"))
    assert conn.closed
