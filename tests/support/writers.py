"""An application under load: concurrent transactions that change an order and write its event."""

import itertools
import random
import threading
import time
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
# The events take their ids only after the order's row is locked, since they are selected from it.
WRITE_EVENTS = """
WITH turn AS (
  INSERT INTO written_orders AS o VALUES (%(order)s, %(count)s)
  ON CONFLICT (id) DO UPDATE SET events = o.events + excluded.events RETURNING events),
ledger AS (
  INSERT INTO written_events
  SELECT gen_random_uuid(), %(type)s, %(order)s, generate_series(events - %(count)s + 1, events) FROM turn
  RETURNING *)
INSERT INTO outbox (aggregate_type, aggregate_id, event_type, event_id, payload)
SELECT aggregate_type, aggregate_id, %(event_type)s, event_id,
       jsonb_build_object('number', number, 'padding', repeat('x', %(padding)s))
FROM ledger ORDER BY number
RETURNING event_id
"""


def write_events(conn, aggregate_type, order, count, *, event_type="OrderChanged", padding=0):
    """Returns their ids. The caller ends the transaction."""
    values = {"type": aggregate_type, "order": order, "count": count}
    rows = conn.execute(WRITE_EVENTS, values | {"event_type": event_type, "padding": padding})
    return [event_id for (event_id,) in rows]


class Writers:
    """Write from `start` until `stop`, or until `transactions` were tried; they ride out database outages.

    `hot` is the share of transactions that go to the first aggregate. Each writer rests `pause` seconds
    between transactions, which leaves processor time for the code under test, and longer while more than
    `rate` events a second have committed. A transaction's number of events is drawn from `sizes`.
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
        sizes=(1, 1, 1, 3),
        rate=float("inf"),
    ):
        self.url = getattr(database, "url", database)
        self.aggregate_type, self.aggregates, self.padding = aggregate_type, aggregates, padding
        self.threads, self.transactions, self.pause, self.seed = threads, transactions, pause, seed
        self.rollbacks, self.hot, self.sizes, self.rate = rollbacks, hot, sizes, rate
        self.acknowledged, self.rolled_back = [], []  # Event ids so far, for progress.
        self._tried = itertools.count()
        self._stopping = threading.Event()
        self._work = []
        with psycopg.connect(self.url) as conn:
            conn.execute(TABLES)

    def start(self):
        self._began = time.monotonic()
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
                    while not self._stopping.wait(self._rest()):
                        if self.transactions is not None and next(self._tried) >= self.transactions:
                            return
                        self._transact(conn, chance)
            except (psycopg.OperationalError, psycopg.errors.ReadOnlySqlTransaction):
                self._stopping.wait(0.1)

    def _rest(self):
        return max(self.pause, self._began + len(self.acknowledged) / self.rate - time.monotonic())

    def _transact(self, conn, chance):
        order = f"order-{0 if chance.random() < self.hot else chance.randrange(self.aggregates)}"
        ids = write_events(conn, self.aggregate_type, order, chance.choice(self.sizes), padding=self.padding)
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
