"""Handlers that cause the trouble which the alerts are for. A file in the working directory ends it."""

import time
from pathlib import Path

import relay

FIXED = Path("fixed")


def quick(event, conn):
    pass


def slow(event, conn):
    time.sleep(0.5)


def needing_a_service(event, conn):
    if event.aggregate_id == "needy" and not FIXED.exists():
        raise relay.Unavailable("its service is down")
