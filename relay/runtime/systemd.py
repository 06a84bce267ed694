"""sd_notify(3): readiness and the watchdog, for a unit of Type=notify."""

import os
import socket
import time
from contextlib import suppress


class Notifier:
    """Sends sd_notify messages. It does nothing unless NOTIFY_SOCKET is set."""

    def __init__(self) -> None:
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._interval = int(os.environ.get("WATCHDOG_USEC") or 0) / 3e6
        self._next_ping = 0.0

    def send(self, message: str) -> None:
        if self._address:
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
                channel.sendto(message.encode(), socket.MSG_DONTWAIT, self._address)

    def stopping(self, within: float) -> None:
        """Tells systemd that the stop may take `within` seconds, whatever the unit's TimeoutStopSec."""
        self.send(f"STOPPING=1\nEXTEND_TIMEOUT_USEC={int(within * 1e6)}")

    def alive(self) -> None:
        if self._interval and time.monotonic() >= self._next_ping:
            self._next_ping = time.monotonic() + self._interval
            self.send("WATCHDOG=1")
