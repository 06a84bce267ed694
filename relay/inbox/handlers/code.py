"""The user's Python or SQL, run inside the batch's transaction."""

import inspect
import json
import re
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import dropwhile
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import psycopg
from psycopg.pq import ExecStatus, TransactionStatus

from relay.config import import_callable
from relay.errors import BadEvent, ConfigError, Unavailable
from relay.errors.text import describe
from relay.event import TRACE_HEADERS, Event
from relay.formats import jsontext
from relay.inbox.apply.blame import Failure
from relay.inbox.consumer.records import Received
from relay.postgres.connection import Connection
from relay.postgres.errors import is_about_data, is_outage
from relay.postgres.queries import Queries

_SET_TRACE = Queries("inbox/inbox")["set_trace"]


class Handled(NamedTuple):
    done: int  # fewer than given, if time ran out
    stale: int = 0


class HandlerInterrupted(BaseException):
    """Ends the work of a thread whose handler hung. Another thread has taken over, so nothing may catch it."""


@dataclass
class Call:
    """A call of the user's code that has not returned yet. Other threads look at it."""

    culprit: Received | None  # None for a list of events
    thread: threading.Thread = field(default_factory=threading.current_thread)
    began: float = field(default_factory=time.monotonic)


CALLS: dict[Connection, Call] = {}


class Handler(Protocol):
    def check(self, conn: Connection) -> None:
        """Raises ConfigError if the handler cannot work on this database."""

    def check_payload(self, event: Received) -> None:
        """Raises BadEvent for a payload that the handler cannot be given."""

    def apply(self, conn: Connection, events: list[Received], out_of_time: Callable[[], bool]) -> Handled: ...


@contextmanager
def _lending(conn: Connection, culprit: Received | None) -> Iterator[None]:
    """Gives the user's code the batch's connection. Raises Failure unless the transaction comes back sound."""
    conn.lent, conn.last_error = True, None
    CALLS[conn] = Call(culprit)
    error: BaseException | None = None
    try:
        yield
    except BaseException as raised:  # a handler's sys.exit() must not end the loop
        error = raised
    conn.lent = False
    if CALLS.pop(conn, None) is None:
        raise HandlerInterrupted
    if error is not None or conn.pgconn.transaction_status != TransactionStatus.INTRANS:
        raise _failure(conn, error, culprit)


def _failure(conn: Connection, error: BaseException | None, culprit: Received | None) -> Failure:
    status = conn.pgconn.transaction_status
    if conn.closed or status == TransactionStatus.ACTIVE:
        why = describe(error or conn.last_error or Unavailable("the connection was lost"))
        conn.close()
        return Failure(Unavailable(why), culprit, why)
    # An error that failed the transaction is the cause, whatever the handler made of it.
    swallowed = conn.last_error if status != TransactionStatus.INTRANS else None
    for cause in (error, swallowed):
        if isinstance(cause, Exception) and not is_about_data(cause):
            return Failure(cause, culprit, describe(cause) + _origin(cause))
    if status == TransactionStatus.IDLE:
        why = "a handler cannot commit or roll back: the sink ends the batch's transaction"
    elif error is None or isinstance(error, psycopg.errors.InFailedSqlTransaction):
        why = describe(swallowed) if swallowed else "unknown"
        why = f"the handler caught an SQL error, which failed its transaction: {why}"
    else:
        why = describe(error) + _origin(error)
    return Failure(BadEvent(why), culprit, why)


def _origin(error: BaseException) -> str:
    """The last line that ran in the handler's own file."""
    frames = dropwhile(
        lambda entry: entry[0].f_code is not HANDLER_CALL, traceback.walk_tb(error.__traceback__)
    )
    places = [(frame.f_code.co_filename, line) for frame, line in frames][1:]
    own = [f" (at {Path(file).name}:{line})" for file, line in places if file == places[0][0]]
    return own[-1] if own else ""


def _one_by_one(
    conn: Connection,
    events: list[Received],
    out_of_time: Callable[[], bool],
    call: Callable[[Received, Connection], object],
) -> Handled:
    trace, count = "", 0
    for event in events:
        if count and out_of_time():
            break
        own = _trace_of(event)
        if own != trace:  # for emit(), which passes it on
            conn.run(_SET_TRACE, trace=(trace := own))
        with _lending(conn, event):
            call(event, conn)
        count += 1
    if trace:
        conn.run(_SET_TRACE, trace="")
    return Handled(count)


def _trace_of(event: Event) -> str:
    if not event.headers.get("traceparent"):
        return ""
    return json.dumps({name: event.headers[name] for name in TRACE_HEADERS if event.headers.get(name)})


class PythonHandler:
    def __init__(self, function: Callable[..., Any], *, takes_batch: bool = False) -> None:
        self._function, self.takes_batch = function, takes_batch

    @classmethod
    def load(cls, name: str, setting: str, directory: Path, *, takes_batch: bool) -> "PythonHandler":
        function = import_callable(name, setting, directory)
        try:
            inspect.signature(function).bind(None, None)
        except (TypeError, ValueError):
            raise ConfigError(f"{setting}: {name} must take (event{'s' * takes_batch}, conn).") from None
        lazy = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
        if any(test(function) for test in lazy):
            raise ConfigError(
                f"{setting}: calling {name} would not run it. Write a plain function: no async, no yield."
            )
        return cls(function, takes_batch=takes_batch)

    def check(self, conn: Connection) -> None:
        pass

    def check_payload(self, event: Received) -> None:
        try:
            _ = event.payload
        except (ValueError, RecursionError) as error:
            raise jsontext.not_json(error) from None

    def apply(self, conn: Connection, events: list[Received], out_of_time: Callable[[], bool]) -> Handled:
        if not self.takes_batch:
            return _one_by_one(conn, events, out_of_time, self._call)
        with _lending(conn, events[0] if len(events) == 1 else None):
            self._call(list(events), conn)
        return Handled(len(events))

    def _call(self, given: Event | Sequence[Event], conn: Connection) -> None:
        result = self._function(given, conn)
        if inspect.isawaitable(result) or inspect.isgenerator(result):
            raise TypeError(
                "the handler returned without running: write a plain function, with no async or yield"
            )


HANDLER_CALL = PythonHandler._call.__code__


# Text parameters are left untyped, so that they fit a uuid or an enum column as a literal would.
_PARAMETERS: dict[str, tuple[str, Callable[[Received], object]]] = {
    "event_id": ("", lambda event: event.id),
    "event_type": ("", lambda event: event.type),
    "aggregate_type": ("", lambda event: event.aggregate_type),
    "aggregate_id": ("", lambda event: event.aggregate_id),
    "sequence": ("::bigint", lambda event: event.sequence),
    "occurred_at": ("::timestamptz", lambda event: event.occurred_at),
    "payload": ("::jsonb", lambda event: None if event.raw is None else event.raw.decode()),
    "raw": ("::bytea", lambda event: event.raw),
    "headers": ("::jsonb", lambda event: json.dumps(event.headers)),
    "topic": ("", lambda event: event.topic),
    "partition": ("::integer", lambda event: event.partition),
    "offset": ("::bigint", lambda event: event.offset),
}
_TOKEN = re.compile(r"""--[^\n]*|/\*.*?\*/|'[^']*'|"[^"]*"|%\((\w+)\)s|%%""", re.DOTALL)


class SqlHandler:
    def __init__(self, path: Path, setting: str, *, as_bytes: bool) -> None:
        self._where = f"{setting}: {path}"
        self._getters: list[Callable[[Received], object]] = []
        self._known = {
            name: kind for name, kind in _PARAMETERS.items() if not (as_bytes and name == "payload")
        }
        try:
            self._statement = _TOKEN.sub(self._number, path.read_text("utf-8-sig")).encode()
        except OSError as error:
            raise ConfigError(f"{self._where} cannot be read: {error.strerror}") from None
        except UnicodeError:
            raise ConfigError(f"{self._where} is not UTF-8 text. Save it as UTF-8.") from None
        code = _TOKEN.sub(" ", self._statement.decode())
        if not re.match(r"[\s(]*(select|insert|update|delete|merge|with|call)\b", code, re.IGNORECASE):
            raise ConfigError(f"{self._where} must hold one SELECT, INSERT, UPDATE, DELETE, MERGE or CALL.")

    def _number(self, token: re.Match[str]) -> str:
        """A lone % is left as typed. Each use of a name gets its own number, and so its own type."""
        if token[1] is None:
            return token[0].replace("%%", "%")
        if token[1] not in self._known:
            raise ConfigError(
                f"{self._where}: there is no parameter {token[0]}. There are: {', '.join(self._known)}."
            )
        cast, getter = self._known[token[1]]
        self._getters.append(getter)
        return f"(${len(self._getters)}{cast})" if cast else f"${len(self._getters)}"

    def check(self, conn: Connection) -> None:
        result = conn.pgconn.prepare(b"", self._statement)
        if result.status != ExecStatus.COMMAND_OK:
            error = psycopg.errors.error_from_result(result)
            is_wrong = (error.sqlstate or "").startswith(("42", "3F"))  # a missing table, schema or right
            if conn.closed or (is_outage(error) and not is_wrong):
                raise error
            hints = {
                "42P18": " Give the parameter a type, as in %(event_id)s::text.",
                "42601": " The file holds one statement.",
            }
            raise ConfigError(f"{self._where}: {describe(error)}.{hints.get(error.sqlstate or '', '')}")

    def check_payload(self, event: Received) -> None:
        if event.raw is not None and "payload" in self._known:
            jsontext.check_jsonb(event.raw)

    def apply(self, conn: Connection, events: list[Received], out_of_time: Callable[[], bool]) -> Handled:
        cursor = psycopg.RawCursor(conn)

        def call(event: Received, _conn: Connection) -> None:
            cursor.execute(self._statement, [get(event) for get in self._getters])

        return _one_by_one(conn, events, out_of_time, call)
