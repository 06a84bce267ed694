"""Makes a sink's handler of a test's function, and names its sink."""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from relay.inbox.consumer.records import Received
from relay.inbox.handlers.base import Handled
from relay.inbox.handlers.python import PythonHandler
from relay.postgres.connection import Connection

# Lambdas, partials and the closures of one factory share a name.
_NAMESAKES: defaultdict[str, list[Callable[..., object]]] = defaultdict(list)


class Interruptible(PythonHandler):
    """Lets Ctrl-C and `pytest.fail` end the test. A sink would park their event, as it does for any exception."""

    def __init__(self, handler: PythonHandler) -> None:
        self._interruption: BaseException | None = None
        self._call, self.takes_batch = partial(self._watch, handler._call), handler.takes_batch

    def _watch(self, call: Callable[..., None], *arguments: object) -> None:
        try:
            call(*arguments)
        except BaseException as raised:
            if not isinstance(raised, Exception | SystemExit):
                self._interruption = raised
            raise

    def apply(self, conn: Connection, events: list[Received], out_of_time: Callable[[], bool]) -> Handled:
        try:
            return super().apply(conn, events, out_of_time)
        finally:
            if self._interruption:
                raise self._interruption from None


def handler_of(function: Callable[..., object], *, takes_batch: bool = False) -> PythonHandler:
    if not callable(function):
        raise TypeError(f"a handler is a function of (event, conn), not a {type(function).__name__}")
    return Interruptible(PythonHandler(function, takes_batch=takes_batch))


def sink_name(function: Callable[..., object]) -> str:
    """A name that this function always gets in this process, and no other does."""
    inner = function.func if isinstance(function, partial) else function
    named = inner if hasattr(inner, "__qualname__") else type(inner)
    name = re.sub(r"[^\w.:-]", "", f"{named.__module__}:{named.__qualname__}")[-200:]
    if function not in (namesakes := _NAMESAKES[name]):
        namesakes.append(function)
    place = namesakes.index(function)
    return f"{name}-{place + 1}" if place else name
