"""A handler that fails as the `faults` table says: for one aggregate, or for all ('*'). It runs in the sink."""

import os
import threading

import psycopg

import relay
from tests.inbox.consumer.handlers import record

SCHEMA = """
CREATE EXTENSION ltree;
CREATE TABLE faults (aggregate text, kind text);
CREATE TABLE checked (secret text CHECK (secret <> 'refused'));
CREATE TABLE guarded (secret text);
ALTER TABLE guarded ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
CREATE POLICY not_theirs ON guarded WITH CHECK (secret <> 'theirs')"""
_LOCK_ONCE_BLOCKING = """
DO $$ BEGIN
    FOR attempt IN 1..100 LOOP
        PERFORM pg_sleep(0.2);
        EXIT WHEN EXISTS (SELECT FROM pg_locks WHERE NOT granted AND pg_backend_pid() = ANY (pg_blocking_pids(pid)));
    END LOOP;
    PERFORM pg_advisory_xact_lock(1);
END $$"""


def _deadlock(conn):
    """The handler's connection waits first, so it is the one that PostgreSQL picks."""
    with psycopg.connect(os.environ["RELAY_DATABASE_URL"]) as other:
        other.execute("SELECT pg_advisory_xact_lock(2)")
        waiter = threading.Thread(target=other.execute, args=[_LOCK_ONCE_BLOCKING])
        try:
            with conn.transaction():
                conn.execute("SET LOCAL lock_timeout = 0; SELECT pg_advisory_xact_lock(1)")
                waiter.start()
                conn.execute("SELECT pg_advisory_xact_lock(2)")
        finally:
            waiter.join()


def _unavailable(_conn):
    raise relay.Unavailable("the price list is down")


def _raising(sqlstate):
    return lambda conn: conn.execute(f"DO $$ BEGIN RAISE SQLSTATE '{sqlstate}'; END $$")


FAULTS = {
    "slow_statement": lambda conn: conn.execute("SELECT pg_sleep(60)"),
    "hang": lambda _conn: threading.Event().wait(),
    "exit": lambda _conn: os._exit(9),
    "deadlock": _deadlock,
    "unavailable": _unavailable,
    "ltree": lambda conn: conn.execute("SELECT 'a..b'::ltree"),
    "policy": lambda conn: conn.execute("INSERT INTO guarded VALUES ('theirs')"),
    "internal": _raising("XX000"),
    "foreign_server": _raising("HV00N"),
    "check": lambda conn: conn.execute("INSERT INTO checked VALUES ('refused')"),
}


def handle(event, conn):
    query = "SELECT kind FROM faults WHERE aggregate IN (%s, '*')"
    for (kind,) in conn.execute(query, [event.aggregate_id]).fetchall():
        FAULTS[kind](conn)
    record(event, conn)
