"""The `python` and `python_batch` handlers: the user's function, called for each event or each batch."""

import inspect
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from relay.config import import_callable
from relay.errors import ConfigError
from relay.formats import jsontext
from relay.inbox.consumer.records import Received
from relay.inbox.handlers.base import Handled
from relay.inbox.handlers.usercode import call_function, lend_connection, one_by_one
from relay.postgres.connection import Connection


def import_handler(name: str, setting: str, directory: Path, *parameters: str) -> Callable[..., Any]:
    """Raises ConfigError unless `name` is a plain function that takes these parameters."""
    function = import_callable(name, setting, directory)
    try:
        inspect.signature(function).bind(*parameters)
    except (TypeError, ValueError):
        raise ConfigError(f"{name} must take ({', '.join(parameters)}).", setting=setting) from None
    lazy = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    if any(test(function) for test in lazy):
        raise ConfigError(
            f"calling {name} would not run it.",
            setting=setting,
            fix="Write a plain function: no async, no yield.",
        )
    return function


def require_json(event: Received) -> None:
    """Raises BadEvent if the event's payload cannot be decoded."""
    try:
        _ = event.payload
    except (ValueError, RecursionError) as error:
        raise jsontext.not_json(error, event.raw) from None


class PythonHandler:
    """Calls a function with (event, conn), or with (events, conn) if it `takes_batch`."""

    def __init__(self, function: Callable[..., Any], *, takes_batch: bool = False) -> None:
        self._call, self.takes_batch = partial(call_function, function), takes_batch

    @classmethod
    def load(cls, name: str, setting: str, directory: Path, *, takes_batch: bool) -> "PythonHandler":
        parameters = ("events" if takes_batch else "event", "conn")
        return cls(import_handler(name, setting, directory, *parameters), takes_batch=takes_batch)

    def check(self, conn: Connection) -> None:
        pass

    def check_payload(self, event: Received) -> None:
        require_json(event)

    def apply(self, conn: Connection, events: list[Received], out_of_time: Callable[[], bool]) -> Handled:
        if not self.takes_batch:
            return one_by_one(conn, events, out_of_time, self._call)
        with lend_connection(conn, events[0] if len(events) == 1 else None):
            self._call(list(events), conn)
        return Handled(len(events))
