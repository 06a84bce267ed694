import asyncio
import contextlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from decimal import Decimal

import psycopg
import pytest

from relay.idempotency import KeyInUse, KeyReused, once, once_async
from tests.support.waiting import wait_until


@pytest.fixture
def conn(database):
    database.execute("CREATE TABLE effects (name text)")
    return database.connect(autocommit=True)


def writing(conn, response="done"):
    return lambda: conn.execute("INSERT INTO effects VALUES ('x')") and response


def effects(database):
    return database.value("SELECT count(*) FROM effects")


def test_a_repeat_gets_the_stored_response_and_another_request_is_refused(database, conn):
    stored = {"total": "0.10", "note": "é'%s"}
    first = once(conn, "s", "k", {"a": 1, "b": "\0"}, writing(conn, stored | {"total": Decimal("0.10")}))
    assert first == (stored, False)
    assert once(conn, "s", "k", {"b": "\0", "a": 1}, writing(conn)) == (stored, True)
    with pytest.raises(KeyReused):
        once(conn, "s", "k", {"a": 2, "b": "\0"}, writing(conn))
    assert effects(database) == 1

    assert once(conn, "other scope", "k", b"\xff", writing(conn, None)) == (None, False)
    assert once(conn, "other scope", "k", b"\xff", writing(conn)) == (None, True)
    with pytest.raises(KeyReused):
        once(conn, "other scope", "k", b"\xfe", writing(conn))


def test_a_key_is_in_use_until_its_transaction_commits_and_repeats_do_not_block_each_other(database, conn):
    first, second = database.connect(), database.connect()
    with first.transaction():
        once(first, "s", "k", 1, writing(first))
        with pytest.raises(KeyInUse):
            once(conn, "s", "k", 1, writing(conn))
        assert not once(conn, "s", "another", 1, lambda: None).repeated
    with first.transaction(), second.transaction():
        assert once(first, "s", "k", 1, writing(first)).repeated
        assert once(second, "s", "k", 1, writing(second)).repeated
    with pytest.raises(KeyInUse):
        once(conn, "s", "nested", 1, lambda: once(conn, "s", "nested", 1, writing(conn)))
    assert effects(database) == 1


def test_no_failure_leaves_a_key_stuck_or_a_write_behind(database, conn):
    def raising(error):
        raise error

    def swallowing():
        with pytest.raises(psycopg.errors.DivisionByZero):
            conn.execute("SELECT 1 / 0")

    failures = {
        ZeroDivisionError: lambda: 1 / 0,
        TypeError: object,
        RuntimeError: lambda: raising(psycopg.Rollback()),
        psycopg.errors.InFailedSqlTransaction: swallowing,
    }
    for kind, fail in failures.items():
        with pytest.raises(kind):
            once(conn, "s", "k", 1, lambda fail=fail: writing(conn)() and fail())
    with conn.transaction(force_rollback=True):
        once(conn, "s", "k", 1, writing(conn))
    assert effects(database) == 0
    other = database.connect(autocommit=True)
    assert once(other, "s", "k", "even another request", writing(other)) == ("done", False)


def test_sql_cannot_commit_a_key_without_its_response(database, conn):
    begin = "SELECT * FROM relay.idempotency_begin('s', 'k', 'request')"
    finish = "SELECT relay.idempotency_finish('s', 'k', jsonb_build_object('n', 1))"
    with pytest.raises(psycopg.errors.ForeignKeyViolation, match="call_idempotency_finish"):
        conn.execute(begin)
    with pytest.raises(psycopg.errors.InvalidParameterValue, match="has not begun"):
        conn.execute(finish)
    with conn.transaction():
        assert conn.execute(begin).fetchall() == [(False, None)]
        with pytest.raises(psycopg.Error) as in_use:
            database.execute(begin)
        conn.execute(finish)
    assert database.execute(begin) == [(True, {"n": 1})]
    with pytest.raises(psycopg.Error) as reused:
        conn.execute(begin.replace("request", "another"))
    assert (in_use.value.sqlstate, reused.value.sqlstate) == ("RL409", "RL422")

    for arguments in [
        "'', 'k', ''",
        "'s', NULL, ''",
        "'s', repeat('k', 1025), ''",
        "'s', 'k', NULL",
        "'s', 'k', '', '0'",
    ]:
        with pytest.raises(psycopg.errors.InvalidParameterValue, match="idempotency_begin: "):
            conn.execute(f"SELECT relay.idempotency_begin({arguments})")


def test_a_silent_caller_loses_its_key_to_a_timeout(database, conn):
    def timeout():
        return conn.execute("SHOW idle_in_transaction_session_timeout").fetchone()[0]

    assert once(conn, "s", "default", 1, timeout).response == "1min"
    assert timeout() == "0"

    silent = database.connect()
    silent.execute("SET idle_in_transaction_session_timeout = '300ms'")
    silent.execute("SELECT relay.idempotency_begin('s', 'k', '1')")
    wait_until(
        lambda: (
            not database.value(
                "SELECT count(*) FROM pg_stat_activity WHERE pid = %s", [silent.info.backend_pid]
            )
        )
    )
    assert once(conn, "s", "k", 1, writing(conn)) == ("done", False)


@pytest.mark.parametrize("isolation", list(psycopg.IsolationLevel)[1:], ids=lambda level: level.name)
def test_racing_copies_work_once_at_every_isolation_level(database, conn, isolation):
    def race(own):
        own.isolation_level, responses = isolation, []
        while len(responses) < 30:
            with contextlib.suppress(KeyInUse, psycopg.errors.SerializationFailure):
                work = writing(own, own.info.backend_pid)
                responses.append(once(own, "s", str(len(responses)), 1, work).response)
        return tuple(responses)

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(race, [database.connect() for _ in range(4)]))) == 1
    assert effects(database) == 30


def test_prune_forgets_only_expired_keys(relay, database, conn):
    keeps = {"expired": timedelta(microseconds=1), "fresh": timedelta(hours=1), "for ever": None}
    for key, keep in keeps.items():
        once(conn, "s", key, 1, writing(conn), keep=keep)
    relay.run("prune", database=database)
    repeated = {key: once(conn, "s", key, 1, writing(conn)).repeated for key in keeps}
    assert repeated == {"expired": False, "fresh": True, "for ever": True}


def test_the_asynchronous_helper(database, conn):
    async def scenario():
        async with await psycopg.AsyncConnection.connect(database.url) as own:

            async def work():
                await own.execute("INSERT INTO effects VALUES ('x')")
                return [1]

            results = [await once_async(own, "s", "k", 1, work) for _ in range(2)]
            with pytest.raises(KeyReused):
                await once_async(own, "s", "k", 2, work)
            return results

    assert asyncio.run(scenario()) == [([1], False), ([1], True)]
    assert effects(database) == 1


def test_applications_do_not_load_the_kafka_client():
    code = "import sys, relay.idempotency, relay.saga; sys.exit('confluent_kafka' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
