"""A saga and its two participants. To start one: python booking.py BOOKING_ID PRICE

All three share a database here, to keep the example short. docs/sagas.md walks through it.
"""

import os
import sys

import psycopg

from relay.saga import Declined, Saga, Step, participant

CARD_LIMIT = 500

booking = Saga(
    "booking",
    [
        Step("hold", topic="seats.commands", command="HoldSeat", compensation="FreeSeat"),
        Step("pay", topic="cards.commands", command="ChargeCard", pivot=True),
    ],
)


def hold_seat(command, conn):
    [(seat,)] = conn.execute("INSERT INTO held_seats (booking) VALUES (%s) RETURNING seat", [command.saga_id])
    return {"seat": seat}


def free_seat(command, conn):
    conn.execute("DELETE FROM held_seats WHERE seat = %s", [command.data["seat"]])


def charge_card(command, conn):
    if command.data["price"] > CARD_LIMIT:
        raise Declined("over the card's limit")
    conn.execute("INSERT INTO card_charges VALUES (%(seat)s, %(price)s)", command.data)


seats = participant({"HoldSeat": hold_seat, "FreeSeat": free_seat})
cards = participant({"ChargeCard": charge_card})

if __name__ == "__main__":
    booking_id, price = sys.argv[1:]
    with psycopg.connect(os.environ["RELAY_DATABASE_URL"]) as conn:
        started = booking.start(conn, booking_id, {"price": int(price)})
    print("Started." if started else "That booking has already started.")
