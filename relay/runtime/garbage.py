"""Runs a daemon's garbage collector by the clock, and seldom by the count of objects."""

import gc
import threading
import time

_SHORTEST_INTERVAL = 3.0
_CPU_SHARE = 0.002


def pace_collector() -> None:
    """A batch is thousands of short-lived tuples without cycles, so scanning by their count is wasted.

    But an error and its traceback form a cycle, which keeps the whole batch that failed. Those must not pile up.
    """
    gc.collect()  # or what failed during the start would be kept for ever
    gc.freeze()
    gc.set_threshold(200_000, 10, 10)
    threading.Thread(target=_collect_for_ever, name="garbage", daemon=True).start()


def _collect_for_ever() -> None:
    took = 0.0
    while True:
        time.sleep(max(_SHORTEST_INTERVAL, took / _CPU_SHARE))
        before = time.thread_time()
        gc.collect()
        took = time.thread_time() - before
