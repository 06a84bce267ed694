"""Handlers that are not idempotent: each call adds a row. They run in the sink's process."""

import os
import threading
import time
from pathlib import Path

_INSERT = "INSERT INTO effects (event_id, aggregate, worker) VALUES (%s, %s, %s)"


def record(event, conn):
    conn.execute(_INSERT, [event.id, event.aggregate_id, f"{os.getpid()}-{threading.get_ident()}"])
    if gate := event.payload.get("gate"):
        Path(f"{gate}.reached").touch()
        while not Path(f"{gate}.open").exists():
            time.sleep(0.02)
    if seconds := event.payload.get("sleep"):
        time.sleep(seconds)
