"""Frees the clients that were dropped after a failure, with their threads and sockets."""

import gc
import time
from weakref import WeakSet

_INTERVAL = 3.0


class DroppedClients:
    """An error and its traceback often form a cycle, which keeps the client that raised it.

    A command that waits out an outage allocates too little to start the collector, and only daemons run it by the
    clock. Nor can the client be closed, since another thread may still be using it.
    """

    def __init__(self) -> None:
        self._clients: WeakSet[object] = WeakSet()
        self._next_collection = 0.0

    def add(self, client: object) -> None:
        self._clients.add(client)
        self._next_collection = 0.0

    def free(self) -> None:
        """Comes before each request. It costs nothing once all are gone."""
        if self._clients and time.monotonic() >= self._next_collection:
            self._next_collection = time.monotonic() + _INTERVAL
            gc.collect()
