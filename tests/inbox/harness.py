"""A sink's transactions on a real database, with records that a test makes in place of Kafka's."""

import itertools
import json
from pathlib import Path

from relay.config import Settings
from relay.inbox.apply.transactions import Transactions
from relay.inbox.batch import FetchedBatch
from relay.inbox.handlers.python import PythonHandler
from relay.inbox.service import build_handler
from relay.kafka.cluster import Cluster
from relay.ops.parked import Parked
from relay.postgres.connection import connect

_names = itertools.count(1)


def record(id, key="A", payload=..., *, raw=None, **headers):
    """As `Topics.produce` takes it. A payload of None is a tombstone."""
    if raw is None and payload is not None:
        raw = json.dumps({} if payload is ... else payload).encode()
    pairs = [(name, value) for name, value in {"id": id, **headers}.items() if value is not None]
    return {
        "key": key.encode() if isinstance(key, str) else key,
        "value": raw,
        "headers": [(n, v if isinstance(v, bytes) else str(v).encode()) for n, v in pairs],
    }


class LocalSink:
    """Nothing is retried until a test asks. `function` and `batch_function` stand for an imported handler."""

    def __init__(
        self, database, *, function=None, batch_function=None, name=None, retry=None, registry=None, **own
    ):
        self.name = name or f"sink-{next(_names)}"
        self.settings = settings = Settings.model_validate(
            {
                "database": {"url": database.url, "timeout": 120},
                "sinks": {self.name: {"handler_timeout": 120, **own}},
                "registry": {"url": registry} if registry else {},
                "retry": retry or {"attempts": 1},
            },
            context={"directory": Path()},
        )
        self.handler = build_handler(settings, self.name)
        if function or batch_function:
            self.handler = PythonHandler(function or batch_function, takes_batch=not function)
        self._transactions = Transactions(settings, self.name, self.handler, Cluster(settings))
        self.reader = self._transactions.reader
        self._offsets = itertools.count()
        self.connect()

    def connect(self):
        self.conn = connect(self.settings.database)
        try:
            self._transactions.prepare(self.conn)
            self.parked = Parked(self.conn, self.settings)
        except BaseException:
            self.conn.close()
            raise

    def read(self, records):
        return [
            self.reader.fetch_and_read(
                "orders", 0, next(self._offsets), 1, r["key"], r["value"], r["headers"]
            )
            for r in records
        ]

    def write(self, events, out_of_time=lambda: False):
        """One transaction, which may take only the first of the events."""
        return self._transactions.write(self.conn, FetchedBatch(events, {}, {}), len(events), out_of_time)

    def take(self, *records):
        """Takes them all, and returns the last transaction's outcome."""
        events = self.read(records)
        while events:
            outcome = self.write(events)
            events = events[outcome.count :]
        return outcome

    def retry_once(self, most=100):
        return self._transactions.retry(self.conn, most, lambda: False)

    def retry_due(self):
        while self.retry_once():
            pass

    def retry_all(self):
        self.parked.retry([entry for entry in self.entries() if entry.state == "parked"])
        self.retry_due()

    def entries(self, *ids):
        return self.parked.find(ids, sink=self.name)

    def aside(self):
        return {entry.event_id: entry.state for entry in self.entries()}

    def error_of(self, id):
        (entry,) = self.entries(id)
        return entry.error

    def taken(self):
        return self.column(
            "SELECT event_id FROM inbox_events WHERE consumer_name = %s ORDER BY id", self.name
        )

    def rows(self, query, *parameters):
        return self.conn.execute(query, parameters or None).fetchall()

    def column(self, query, *parameters):
        return [row[0] for row in self.rows(query, *parameters)]

    def close(self):
        self.conn.close()
