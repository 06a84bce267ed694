"""A sink's handler for the guest. It does what handlers and their libraries do, and stores how each thing went."""

import asyncio
import ctypes
import getpass
import hashlib
import multiprocessing
import os
import shutil
import socket
import sqlite3
import ssl
import subprocess
import tempfile
import time
import uuid
import zoneinfo
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

from relay.inbox.handlers import hangs

TABLES = """
CREATE TABLE effects (id bigserial PRIMARY KEY, event_id text NOT NULL);
CREATE TABLE attempts (what text NOT NULL, error text)
"""
HANG_WHILE = Path("/etc/relay/hang")


def _use_temporary_files():
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy2(__file__, folder)
        sqlite3.connect(Path(folder, "cache")).execute("CREATE TABLE t (x)").connection.close()


def _use_pool(pool):
    with pool:
        assert pool.submit(abs, -1).result() == 1


def _call_back_from_c():
    assert ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 7)() == 7


def _load_authorities():
    assert ssl.create_default_context().get_ca_certs()


ALLOWED = {
    "temporary files": _use_temporary_files,
    "a state directory": lambda: Path(os.environ["STATE_DIRECTORY"], "file").write_text(""),
    "threads": lambda: _use_pool(ThreadPoolExecutor(1)),
    "a process pool": lambda: _use_pool(ProcessPoolExecutor(1, multiprocessing.get_context("fork"))),
    "a subprocess": lambda: subprocess.run(["date"], check=True, capture_output=True),
    "asyncio": lambda: asyncio.run(asyncio.sleep(0)),
    "a callback from C": _call_back_from_c,
    "a connection by name": lambda: socket.create_connection(("kafka", 9092)).close(),
    "the system's certificates": _load_authorities,
    "time zones": lambda: zoneinfo.ZoneInfo("Europe/Paris"),
    "random numbers": lambda: hashlib.sha256(os.urandom(16) + uuid.uuid4().bytes),
    "its user and home": lambda: (getpass.getuser(), Path.home()),
    "the machine's figures": lambda: (os.cpu_count(), Path("/proc/meminfo").read_text()),
}
# File modes allow all of these, so that only the unit's sandbox can refuse them.
REFUSED = {
    "writing outside /tmp": lambda: Path("/srv/public/file").write_text(""),
    "reading /home": lambda: Path("/home/public/file").read_text(),
    "reading the machine's /tmp": lambda: Path("/tmp/public/file").read_text(),
    "seeing other users' processes": lambda: Path("/proc/1/status").read_text(),
}
MAKE_PUBLIC = "for d in /srv /home /tmp; do install -D -m 666 /dev/null $d/public/file; done"


def _attempt(action):
    try:
        action()
    except Exception as error:
        return repr(error)
    return None


def handle(event, conn):
    if event.type == "TryEverything":
        for what, action in (ALLOWED | REFUSED).items():
            conn.execute("INSERT INTO attempts VALUES (%s, %s)", [what, _attempt(action)])
    if event.type == "Hang" and HANG_WHILE.exists():
        hangs._MOST_LOST_THREADS = 0  # as after many hangs: the handler is no longer interrupted
        print("hanging", flush=True)
        time.sleep(3600)
    conn.execute("INSERT INTO effects (event_id) VALUES (%s)", [event.id])
