"""An application that uses only the public API, so that it runs on either version.

As a command: python -m tests.released.application DATABASE_URL FUNCTION [ARGUMENTS]
"""

import json
import sys

import psycopg

from relay.idempotency import once
from relay.saga import Declined, Saga, Step, participant

TABLES = """
CREATE TABLE effects (id bigint GENERATED ALWAYS AS IDENTITY, event_id text NOT NULL);
CREATE TABLE refused (event_id text PRIMARY KEY);
CREATE TABLE bookings (id bigint GENERATED ALWAYS AS IDENTITY, saga_id text NOT NULL, action text NOT NULL);
CREATE TABLE orders (id bigint GENERATED ALWAYS AS IDENTITY)
"""
REQUESTS = {"json": {"quantity": 2, "item": "lämp"}, "bytes": b"\x00\xff"}


def apply(event, conn):
    """A handler that is not idempotent, so an event that is applied twice shows."""
    if conn.execute("SELECT 1 FROM refused WHERE event_id = %s", [event.id]).fetchone():
        raise ValueError("this event is refused")
    conn.execute("INSERT INTO effects (event_id) VALUES (%s)", [event.id])


def _book(command, conn, action):
    conn.execute("INSERT INTO bookings (saga_id, action) VALUES (%s, %s)", [command.saga_id, action])


def _hold_seat(command, conn):
    _book(command, conn, "hold")
    return {"seat": "7A"}


def _free_seat(command, conn):
    _book(command, conn, f"free {command.data['seat']}")


def _charge_card(command, conn):
    if command.saga_id == "declined":
        raise Declined("over the card's limit")
    _book(command, conn, f"charge {command.data['seat']}")


seats = participant({"HoldSeat": _hold_seat, "FreeSeat": _free_seat})
cards = participant({"ChargeCard": _charge_card})


def start_bookings(conn, seats_topic, cards_topic):
    """Starts a saga that will complete and one that will be compensated."""
    steps = [
        Step("hold", topic=seats_topic, command="HoldSeat", compensation="FreeSeat", timeout=600),
        Step("pay", topic=cards_topic, command="ChargeCard", pivot=True, timeout=600),
    ]
    return [Saga("booking", steps).start(conn, saga_id) for saga_id in ("paid", "declined")]


def place_orders(conn):
    """Places an order under an idempotency key for each of REQUESTS."""

    def place():
        return {"order": conn.execute("INSERT INTO orders DEFAULT VALUES RETURNING id").fetchone()[0]}

    return [once(conn, "orders", key, request, place) for key, request in REQUESTS.items()]


if __name__ == "__main__":
    url, function, *arguments = sys.argv[1:]
    with psycopg.connect(url) as conn:
        print(json.dumps(globals()[function](conn, *arguments)))
