"""An application under load: concurrent transactions that change an order and write its event."""

import itertools
import random
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import psycopg

from tests.support.checker import Written

COMMON_OUTBOX = """
CREATE TABLE outbox (
  id bigserial PRIMARY KEY,
  aggregate_type text NOT NULL, aggregate_id text NOT NULL, event_type text NOT NULL,
  event_id text NOT NULL UNIQUE, payload jsonb NOT NULL,
  created_at timestamptz NOT NULL DEFAULT now(), published_at timestamptz)
"""
# The ledger commits with the event, so it knows the outcome even when the answer to COMMIT was lost.
TABLES = """
CREATE TABLE IF NOT EXISTS written_orders (id text PRIMARY KEY, events integer NOT NULL);
CREATE TABLE IF NOT EXISTS written_events (
  event_id text PRIMARY KEY,
  aggregate_type text NOT NULL, aggregate_id text NOT NULL, number integer NOT NULL)
"""
LOCK_ORDER = """
INSERT INTO written_orders AS o VALUES (%s, 1) ON CONFLICT (id) DO UPDATE SET events = o.events + 1
RETURNING events
"""
WRITE_EVENT = """
WITH ledger AS (INSERT INTO written_events VALUES (%(id)s, %(type)s, %(order)s, %(number)s))
INSERT INTO outbox (aggregate_type, aggregate_id, event_type, event_id, payload)
VALUES (%(type)s, %(order)s, 'OrderChanged', %(id)s,
        jsonb_build_object('number', %(number)s, 'padding', repeat('x', %(padding)s)))
"""


class Writers:
    """Write from `start` until `stop`, or until `transactions` were tried; they ride out database outages.

    `hot` is the share of transactions that go to the first aggregate. Each writer rests `pause` seconds
    between transactions, which leaves processor time for the code under test.
    """

    def __init__(
        self,
        database,
        *,
        aggregate_type="order",
        aggregates=50,
        threads=4,
        transactions=None,
        rollbacks=0.1,
        hot=0.2,
        padding=0,
        pause=0.002,
        seed=0,
    ):
        self.url = getattr(database, "url", database)
        self.aggregate_type, self.aggregates, self.padding = aggregate_type, aggregates, padding
        self.threads, self.transactions, self.pause, self.seed = threads, transactions, pause, seed
        self.rollbacks, self.hot = rollbacks, hot
        self.acknowledged, self.rolled_back = [], []  # Event ids so far, for progress.
        self._tried = itertools.count()
        self._stopping = threading.Event()
        self._work = []
        with psycopg.connect(self.url) as conn:
            conn.execute(TABLES)

    def start(self):
        pool = ThreadPoolExecutor(self.threads)
        self._work = [
            pool.submit(self._write, random.Random(f"{self.seed}/{n}")) for n in range(self.threads)
        ]
        pool.shutdown(wait=False)
        return self

    def wait(self):
        for work in self._work:
            work.result()

    def stop(self):
        self._stopping.set()
        self.wait()

    def run(self):
        """Tries all of `transactions`, and returns what committed."""
        assert self.transactions is not None
        with self:
            self.wait()
        return self.committed()

    def committed(self):
        query = "SELECT event_id, aggregate_id, number FROM written_events WHERE aggregate_type = %s"
        with psycopg.connect(self.url) as conn:
            return [Written(*row) for row in conn.execute(query + " ORDER BY 2, 3", [self.aggregate_type])]

    def _write(self, chance):
        while not self._stopping.is_set():
            try:
                with psycopg.connect(self.url, connect_timeout=5) as conn:
                    while not self._stopping.wait(self.pause):
                        if self.transactions is not None and next(self._tried) >= self.transactions:
                            return
                        self._transact(conn, chance)
            except (psycopg.OperationalError, psycopg.errors.ReadOnlySqlTransaction):
                self._stopping.wait(0.1)

    def _transact(self, conn, chance):
        order = f"order-{0 if chance.random() < self.hot else chance.randrange(self.aggregates)}"
        event = {"type": self.aggregate_type, "order": order, "padding": self.padding}
        ids = [str(uuid.uuid4()) for _ in range(chance.choice((1, 1, 1, 3)))]
        for event_id in ids:
            (number,) = conn.execute(LOCK_ORDER, [order]).fetchone()
            conn.execute(WRITE_EVENT, event | {"id": event_id, "number": number})
        if chance.random() < self.rollbacks:
            conn.rollback()
            self.rolled_back += ids
        else:
            conn.commit()
            self.acknowledged += ids

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()
