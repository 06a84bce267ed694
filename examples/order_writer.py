"""An order service in miniature: each change to an order commits together with its event.

RELAY_DATABASE_URL=postgresql://... python examples/order_writer.py [--orders N] [--pause SECONDS]
"""

import argparse
import itertools
import os
import random
import signal
import sys
import time
from decimal import Decimal

import psycopg
from psycopg.rows import dict_row

import relay

TABLE = """
CREATE TABLE IF NOT EXISTS orders (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    customer text NOT NULL,
    total numeric(12, 2) NOT NULL,
    status text NOT NULL DEFAULT 'placed'
)"""


def place(conn):
    customer, total = f"customer-{random.randint(1, 5)}", Decimal(random.randint(500, 20_000)) / 100
    with conn.transaction():
        order = conn.execute(
            "INSERT INTO orders (customer, total) VALUES (%s, %s) RETURNING *", [customer, total]
        ).fetchone()
        relay.emit(conn, "order", order["id"], "OrderPlaced", order)
    return order["id"]


def advance(conn, order_id, status):
    with conn.transaction():
        order = conn.execute(
            "UPDATE orders SET status = %s WHERE id = %s RETURNING *", [status, order_id]
        ).fetchone()
        relay.emit(conn, "order", order_id, f"Order{status.title()}", order)


def main():
    parser = argparse.ArgumentParser(description="Places, pays and ships orders.")
    parser.add_argument("--orders", type=int, help="how many; without it, runs until stopped")
    parser.add_argument("--pause", type=float, default=1.0, help="seconds between orders")
    options = parser.parse_args()
    url = os.environ.get("RELAY_DATABASE_URL") or parser.error("set RELAY_DATABASE_URL")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # a container's first process has no default

    with psycopg.connect(url, autocommit=True, row_factory=dict_row) as conn:
        conn.execute(TABLE)
        for _ in itertools.islice(itertools.count(), options.orders):
            order_id = place(conn)
            advance(conn, order_id, "paid")
            advance(conn, order_id, "shipped")
            print(f"order {order_id} placed, paid and shipped", flush=True)
            time.sleep(options.pause)


if __name__ == "__main__":
    main()
