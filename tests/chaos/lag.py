"""How far the sinks are behind the writers, so that faults can wait for events to flow again."""

import contextlib
import threading

import psycopg

# In seconds of writing.
_TOO_FAR, _CAUGHT_UP = 25, 12
_INTERVAL = 2


class Lag(contextlib.AbstractContextManager):
    """`is_high` is true from when the sinks fall too far behind until they have nearly caught up.

    `written` and `applied` count events. The second may fail or block, as its server has faults too.
    """

    def __init__(self, written, applied, rate):
        self.is_high = False
        self._written, self._applied, self._rate = written, applied, rate
        self._stopping = threading.Event()

    def __enter__(self):
        threading.Thread(target=self._run, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._stopping.set()

    def measure(self):
        seconds = (self._written() - self._applied()) / self._rate
        self.is_high = seconds > (_CAUGHT_UP if self.is_high else _TOO_FAR)

    def _run(self):
        while not self._stopping.wait(_INTERVAL):
            with contextlib.suppress(psycopg.Error):
                self.measure()
