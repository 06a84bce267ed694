"""The sinks' handler. It is not idempotent: every call leaves a row. Some event types make it fail until cured."""

import os
import threading
from contextlib import closing
from functools import partial

import psycopg

import relay

TABLES = "CREATE TABLE effects (id bigserial PRIMARY KEY, event_id text NOT NULL)"
CRASH_STATUS = 42
REFUSAL = "no antidote yet"
# A sink with this variable is watched for growth. It raises in place of the failures that cost a process or a thread.
SPARED = "CHAOS_SPARED"
COSTLY = ("handler hangs", "handler exits")


def _refuse(conn):
    raise ValueError(REFUSAL)


def _be_unavailable(conn):
    raise relay.Unavailable("this order's warehouse does not answer")


def _deadlock(conn):
    """The rival begins to wait last, so the handler's session finds the cycle first and is the victim."""
    with closing(psycopg.connect(os.environ["RELAY_DATABASE_URL"], autocommit=True)) as rival:
        own, other = conn.execute("SELECT pg_backend_pid()").fetchone()[0], rival.info.backend_pid
        conn.execute("SELECT pg_advisory_xact_lock(0, %s)", [own])
        rival.execute("SELECT pg_advisory_lock(0, %s)", [other])
        rival.pgconn.send_query(b"SELECT pg_sleep(0.15), pg_advisory_lock(0, %d)" % own)
        conn.execute("SELECT pg_advisory_xact_lock(0, %s)", [other])
    raise ValueError("the rival was the victim, but the event must still fail")


def _execute(statement, conn):
    conn.execute(statement)


# By event type.
FAILURES = {
    "handler raises": _refuse,
    "handler runs pg_sleep": partial(_execute, "SELECT pg_sleep(60)"),
    "handler hangs": lambda _: threading.Event().wait(),
    "handler exits": lambda _: os._exit(CRASH_STATUS),
    "handler deadlocks": _deadlock,
    "handler unavailable": _be_unavailable,
    **{
        f"handler gets {state}": partial(_execute, f"DO $$ BEGIN RAISE SQLSTATE '{state}'; END $$")
        for state in ("42601", "42501", "XX000")
    },
}
if SPARED in os.environ:
    FAILURES |= dict.fromkeys(COSTLY, _refuse)


def apply(events, conn):
    conn.execute("SELECT fail_in_an_outage()")
    for event in events:
        fail = FAILURES.get(event.type)
        if fail and not conn.execute("SELECT FROM antidotes WHERE event_id = %s", [event.id]).rowcount:
            fail(conn)
    conn.execute("INSERT INTO effects (event_id) SELECT unnest(%s::text[])", [[e.id for e in events]])
