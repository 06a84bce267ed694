"""Runs the user's Python or SQL on the batch's connection, and turns what goes wrong into an AttemptFailure."""

import inspect
import json
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus

from relay.errors import BadEvent, Unavailable
from relay.errors.text import describe
from relay.errors.tracebacks import origin, traceback_below
from relay.event import TRACE_HEADERS, Event
from relay.inbox.apply.blame import AttemptFailure
from relay.inbox.consumer.records import Received
from relay.inbox.handlers.base import Handled
from relay.postgres.connection import Connection
from relay.postgres.errors import is_about_data
from relay.postgres.queries import Queries

_SET_TRACE = Queries("inbox/inbox")["set_trace"]


class HandlerInterrupted(BaseException):
    """Ends the work of a thread whose handler hung. Another thread has taken over, so nothing may catch it."""


@dataclass
class RunningCall:
    """A call of the user's code that has not returned yet. The polling thread watches it for a hang."""

    culprit: Received | None  # None for a list of events
    thread: threading.Thread = field(default_factory=threading.current_thread)
    began: float = field(default_factory=time.monotonic)


CALLS: dict[Connection, RunningCall] = {}


@contextmanager
def lend_connection(conn: Connection, culprit: Received | None) -> Iterator[None]:
    """Lets the user's code use the connection. Raises AttemptFailure if it raises, or ends or fails the transaction."""
    conn.lent, conn.last_error = True, None
    CALLS[conn] = RunningCall(culprit)
    error: BaseException | None = None
    try:
        yield
    except BaseException as raised:  # a handler's sys.exit() must not end the loop
        error = raised
    conn.lent = False
    if CALLS.pop(conn, None) is None:
        raise HandlerInterrupted
    if error is not None or conn.pgconn.transaction_status != TransactionStatus.INTRANS:
        failure = _failure(conn, error, culprit)
        failure.traceback = error and traceback_below(error, HANDLER_CALL)
        raise failure


def _failure(conn: Connection, error: BaseException | None, culprit: Received | None) -> AttemptFailure:
    status = conn.pgconn.transaction_status
    if conn.closed or status == TransactionStatus.ACTIVE:
        why = describe(error or conn.last_error or Unavailable("the connection was lost"))
        conn.close()
        return AttemptFailure(Unavailable(why), culprit, why)
    # An error that failed the transaction is the cause, whatever the handler made of it.
    swallowed = conn.last_error if status != TransactionStatus.INTRANS else None
    for cause in (error, swallowed):
        if isinstance(cause, Exception) and not is_about_data(cause):
            return AttemptFailure(cause, culprit, describe(cause) + origin(cause, HANDLER_CALL))
    if status == TransactionStatus.IDLE:
        why = "a handler cannot commit or roll back: the sink ends the batch's transaction"
    elif error is None or isinstance(error, psycopg.errors.InFailedSqlTransaction):
        why = describe(swallowed) if swallowed else "unknown"
        why = f"the handler caught an SQL error, which failed its transaction: {why}"
    else:
        why = describe(error) + origin(error, HANDLER_CALL)
    return AttemptFailure(BadEvent(why), culprit, why)


def one_by_one(
    conn: Connection,
    events: list[Received],
    out_of_time: Callable[[], bool],
    call: Callable[[Received, Connection], object],
) -> Handled:
    """Calls the user's code for each event in turn, with that event's trace context set for `emit`."""
    trace, count = "", 0
    for event in events:
        if count and out_of_time():
            break
        own = _trace_of(event)
        if own != trace:  # for emit(), which passes it on
            conn.run(_SET_TRACE, trace=(trace := own))
        with lend_connection(conn, event):
            call(event, conn)
        count += 1
    if trace:
        conn.run(_SET_TRACE, trace="")
    return Handled(count)


def _trace_of(event: Event) -> str:
    if not event.headers.get("traceparent"):
        return ""
    return json.dumps({name: event.headers[name] for name in TRACE_HEADERS if event.headers.get(name)})


def call_function(function: Callable[..., Any], given: Event | Sequence[Event], *conn: Connection) -> None:
    """Calls a Python handler. In a traceback, the user's frames are those below this one."""
    result = function(given, *conn)
    if inspect.isawaitable(result) or inspect.isgenerator(result):
        raise TypeError(
            "the handler returned without running: write a plain function, with no async or yield"
        )


HANDLER_CALL = call_function.__code__
