"""The threads that make the calls, and the watch for one that hangs."""

import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from queue import SimpleQueue

from relay.errors.text import describe
from relay.inbox.consumer.records import Received
from relay.inbox.handlers import hangs
from relay.inbox.handlers.usercode import HandlerInterrupted
from relay.inbox.outbound.endpoint import CallFailure, CallFault, Endpoint
from relay.inbox.outbound.queue import Call


class CallThreads:
    """Runs calls on a pool that grows as needed. Its methods are for the dispatcher's thread.

    `on_end` is called from the call's own thread. `span` surrounds each call.
    """

    def __init__(
        self,
        name: str,
        endpoint: Endpoint,
        span: Callable[[list[Received]], AbstractContextManager[None]],
        on_end: Callable[[], None],
    ) -> None:
        self._name, self._endpoint, self._span, self._on_end = name, endpoint, span, on_end
        self._waiting: SimpleQueue[Call] = SimpleQueue()
        self._ended: SimpleQueue[Call] = SimpleQueue()
        # Whichever thread removes a call from here decides how it ended.
        self._threads: dict[Call, threading.Thread] = {}
        self._size = 0
        self.running: set[Call] = set()

    def start(self, call: Call) -> None:
        self.running.add(call)
        if self._size < len(self.running):
            threading.Thread(target=self._work, name=self._name, daemon=True).start()
            self._size += 1
        self._waiting.put(call)

    def ended(self) -> list[Call]:
        """The calls that have ended since it was last asked, including those that it gives up now."""
        calls = [self._ended.get() for _ in range(self._ended.qsize())]
        overdue = time.monotonic() - self._endpoint.timeout
        for call in self._threads.copy():
            if call.began < overdue and hangs.can_lose_thread() and (thread := self._threads.pop(call, None)):
                too_slow = self._endpoint.too_slow
                call.failure = CallFailure(CallFault.FAILED, too_slow + hangs.place_of(thread), too_slow)
                call.ended = time.monotonic()
                hangs.interrupt(thread)
                self._size -= 1
                calls.append(call)
        self.running.difference_update(calls)
        return calls

    def stuck_since(self) -> float | None:
        """When the oldest call began, if no more threads can be given up. Any thread may call it."""
        return None if hangs.can_lose_thread() else min((c.began for c in self._threads.copy()), default=None)

    def _work(self) -> None:
        with suppress(HandlerInterrupted):
            while True:
                call = self._waiting.get()
                call.began = time.monotonic()
                self._threads[call] = threading.current_thread()
                failure = self._make(call)
                if self._threads.pop(call, None) is None:
                    return
                call.failure, call.ended = failure, time.monotonic()
                self._ended.put(call)
                self._on_end()

    def _make(self, call: Call) -> CallFailure | None:
        try:
            with self._span([call.event]):
                self._endpoint.call(call.event)
        except CallFailure as failure:
            return failure
        except Exception as error:  # of the HTTP client or the tracer
            return CallFailure(CallFault.FAILED, describe(error))
        return None
