"""Interrupts a Python handler that does not return.

Python cannot kill a thread. So the handler's session is cut, which frees its locks, and its thread is told to end
at its next instruction. A thread that is blocked in a system call stays until that returns.
"""

import ctypes
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

from relay.inbox.consumer.records import Received
from relay.inbox.handlers.usercode import CALLS, HANDLER_CALL, HandlerInterrupted
from relay.postgres.connection import Connection

# With this many threads blocked, no more are given up: the health check fails, and the process is restarted.
_MOST_LOST_THREADS = 256
# The limit on a call that keeps running statements, unless three timeouts are longer.
_LONGEST_CALL = 90.0

_lost_threads: list[threading.Thread] = []


class Hang(NamedTuple):
    """An interrupted call. `culprit` is None if the handler had several events."""

    culprit: Received | None
    description: str


def can_interrupt(conn: Connection) -> bool:
    """Whether a handler has this connection now, and would be interrupted if it hung."""
    return conn in CALLS and can_lose_thread()


def can_lose_thread() -> bool:
    return sum(thread.is_alive() for thread in _lost_threads) < _MOST_LOST_THREADS


def interrupt(thread: threading.Thread) -> None:
    """Gives a thread up, and raises HandlerInterrupted in it."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(
        ctypes.c_ulong(thread.ident or 0), ctypes.py_object(HandlerInterrupted)
    )
    _lost_threads[:] = [*filter(threading.Thread.is_alive, _lost_threads), thread]


def interrupt_if_hung(conn: Connection, timeout: float) -> Hang | None:
    """Interrupts the connection's handler if it has hung. Must be called from a thread other than the handler's."""
    call, idle_since, now = CALLS.get(conn), conn.idle_since, time.monotonic()
    if call is None:
        return None
    # The server ends a transaction that idles for `timeout`, so a handler that is silent for longer has lost it.
    silent = idle_since is not None and now - max(idle_since, call.began) > timeout + 1
    if not (silent or now - call.began > max(_LONGEST_CALL, 3 * timeout)) or not can_interrupt(conn):
        return None
    # The handler may return just now. Whichever thread removes the call from CALLS carries on with the batch.
    if (call := CALLS.pop(conn, None)) is None:
        return None
    description = (
        f"the handler did not return in time: handler_timeout is {timeout:g} s{place_of(call.thread)}"
    )
    conn.cut_off()
    interrupt(call.thread)
    return Hang(call.culprit, description)


def place_of(thread: threading.Thread) -> str:
    """The line that the handler's own function has got to."""
    frame = sys._current_frames().get(thread.ident or 0)
    while frame and frame.f_back and frame.f_back.f_code is not HANDLER_CALL:
        frame = frame.f_back
    return f" (at {Path(frame.f_code.co_filename).name}:{frame.f_lineno})" if frame and frame.f_back else ""
