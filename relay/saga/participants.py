"""Builds the handler of a saga participant, which runs each command once and replies to it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import psycopg
import structlog

from relay.emitter import emit
from relay.errors import BadEvent, Unavailable
from relay.errors.text import describe
from relay.event import Event
from relay.idempotency import KeyInUse, once
from relay.postgres.errors import is_outage
from relay.saga.contract import AGGREGATE_TYPE, REPLY_TYPE, CommandAddress, Request

log = structlog.get_logger()

_SCOPE = "saga"
_OVERTAKEN = {"outcome": "declined", "error": "its compensation came first"}


class Declined(Exception):
    """Raised by a command's function to refuse for good. Its writes are rolled back, and the saga compensates."""


@dataclass(frozen=True)
class Command:
    """What a participant's function is given.

    A compensation's `data` includes what its command returned, even if that reply never reached the saga.
    """

    saga_id: str
    key: str
    data: dict[str, Any]


Work = Callable[[Command, psycopg.Connection[Any]], Mapping[str, Any] | None]
Answer = dict[str, Any]


def participant(
    commands: Mapping[str, Work],
    *,
    keep: timedelta | None = None,
    schema: str = "relay",
    function: str | None = None,
) -> Callable[[Event, psycopg.Connection[Any]], None]:
    """Returns a handler for `sinks.NAME.python`. `commands` has a function for each event type.

    Each takes (command, conn), and returns a dict to add to the saga's data, or None. Replies are stored for
    `keep`, or for ever. `function` is as for `relay.emit`.
    """

    def answer(request: Request, work: Work, conn: psycopg.Connection[Any]) -> Answer:
        def stored(key: str, make: Callable[[], Answer]) -> Answer:
            return dict(once(conn, _SCOPE, key, None, make, keep=keep, schema=schema).response)

        def undo(command_key: str) -> Answer:
            # If the command has not run, this takes its key, so that it never will.
            command = stored(command_key, lambda: _OVERTAKEN)
            if command["outcome"] != "succeeded":
                return {"outcome": "succeeded"}
            return _run(work, request, request.data | command["data"], conn)

        if undoes := request.undoes:
            return stored(request.key, lambda: undo(undoes))
        return stored(request.key, lambda: _run(work, request, request.data, conn))

    def handle(event: Event, conn: psycopg.Connection[Any]) -> None:
        request = Request.read(event.payload)
        work = commands.get(event.type or "")
        if work is None:
            raise BadEvent(
                f"this participant has no function for {event.type}. It has: {', '.join(commands)}"
            )
        with structlog.contextvars.bound_contextvars(saga=request.saga, saga_id=request.saga_id):
            try:
                reply = answer(request, work, conn)
            except KeyInUse:
                raise Unavailable(f"another transaction is handling {request.key}") from None
            except Exception as error:
                if is_outage(error):
                    raise
                log.warning("saga_command_failed", step=request.step, action=request.action, exc_info=error)
                reply = {"outcome": "failed", "error": describe(error)}
        payload = request.model_dump(include=set(CommandAddress.model_fields)) | reply
        emit(
            conn,
            AGGREGATE_TYPE,
            request.saga_id,
            REPLY_TYPE,
            payload,
            topic=request.reply_to,
            function=function or f"{schema}.emit",
        )

    return handle


def _run(work: Work, request: Request, data: dict[str, Any], conn: psycopg.Connection[Any]) -> Answer:
    try:
        with conn.transaction():
            added = work(Command(request.saga_id, request.key, data), conn)
            if not isinstance(added, Mapping | None):
                raise TypeError(f"a command's function returns a dict or None, not a {type(added).__name__}")
            return {"outcome": "succeeded", "data": dict(added or {})}
    except Declined as refusal:
        if not request.may_decline:
            raise  # as a failure, since a stored decline would answer every retry too
        return {"outcome": "declined", "error": describe(BadEvent(refusal))}
    raise RuntimeError("the function rolled back. To say no, raise Declined")
