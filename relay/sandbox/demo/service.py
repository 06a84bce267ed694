"""The order service: an ordinary application that knows the outbox table and nothing of Kafka."""

import itertools
import random
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import psycopg
from psycopg.types.json import Jsonb

from relay.sandbox.demo.runner import Connection

STATUSES = ("CREATED", "PAID", "PREPARING", "SHIPPED", "DELIVERED")
OPEN_ORDERS = 25
ROLLBACK_SHARE = 0.1
PAUSE_SECONDS = 0.001

TABLES = """
CREATE TABLE orders (id text PRIMARY KEY, status text NOT NULL);
CREATE TABLE order_history (event_id text PRIMARY KEY, order_id text NOT NULL, status text NOT NULL)
"""
CHANGE_ORDER = "INSERT INTO orders VALUES (%s, %s) ON CONFLICT (id) DO UPDATE SET status = excluded.status"
ADD_HISTORY = "INSERT INTO order_history VALUES (%s, %s, %s)"
ADD_EVENT = """
INSERT INTO outbox (aggregate_type, aggregate_id, event_type, event_id, payload)
VALUES ('order', %s, %s, %s, %s)
"""


class OrderService:
    """Takes new orders until `close`, then sees the open ones through to DELIVERED."""

    def __init__(self, conn: Connection) -> None:
        self.rolled_back = 0
        self._conn = conn
        self._closed = threading.Event()
        self._pool = ThreadPoolExecutor(1)
        conn.execute(TABLES)

    def close(self) -> None:
        self._closed.set()
        self._work.result()

    def _serve(self) -> None:
        chance, numbers = random.Random(0), itertools.count(1)
        steps: dict[str, int] = {}
        while not self._closed.wait(PAUSE_SECONDS) or steps:
            if len(steps) < OPEN_ORDERS and not self._closed.is_set():
                steps[f"order-{next(numbers)}"] = 0
            if not steps:
                continue
            order = chance.choice(list(steps))
            fails = chance.random() < ROLLBACK_SHARE
            self._change(order, STATUSES[steps[order]], fails)
            if fails:
                self.rolled_back += 1
            elif steps[order] + 1 < len(STATUSES):
                steps[order] += 1
            else:
                del steps[order]

    def _change(self, order: str, status: str, fails: bool) -> None:
        event_id, payload = str(uuid.uuid4()), Jsonb({"orderId": order, "status": status})
        with self._conn.transaction():
            self._conn.execute(CHANGE_ORDER, [order, status])
            self._conn.execute(ADD_HISTORY, [event_id, order, status])
            self._conn.execute(ADD_EVENT, [order, f"Order{status.title()}", event_id, payload])
            if fails:
                raise psycopg.Rollback

    def __enter__(self) -> Self:
        self._work = self._pool.submit(self._serve)
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
        self._pool.shutdown()
