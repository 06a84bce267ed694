"""The shop's command line, which stands in for a web application."""

import argparse
import uuid
from datetime import timedelta
from decimal import Decimal

from sqlalchemy.orm import Session

from shop import orders
from shop.database import make_engine

parser = argparse.ArgumentParser(prog="python -m shop")
commands = parser.add_subparsers(dest="command", required=True)
place = commands.add_parser("place", help="place an order")
place.add_argument("customer")
place.add_argument("total", type=Decimal)
place.add_argument("--key", default=str(uuid.uuid4()), help="an idempotency key")
place.add_argument(
    "--remind-after", type=float, default=orders.REMIND_AFTER.total_seconds(), metavar="SECONDS"
)
commands.add_parser("pay", help="pay for an order").add_argument("order", type=int)
given = parser.parse_args()

with Session(make_engine()) as session, session.begin():
    if given.command == "place":
        delay = timedelta(seconds=given.remind_after)
        answer = f"Order {orders.place(session, given.key, given.customer, given.total, delay)} is placed."
    else:
        answer = "Paid." if orders.pay(session, given.order) else "It was already paid."
print(answer)
