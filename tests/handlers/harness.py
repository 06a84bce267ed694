"""A sink's transaction without Kafka: the product's reader, applier and holds on a real database."""

import itertools
import json
from contextlib import suppress
from pathlib import Path

from relay.config import Settings
from relay.database import connect, opening
from relay.inbox.apply import Applier, StartAgain
from relay.inbox.handlers import PythonHandler
from relay.inbox.holds import Holds
from relay.inbox.records import Reader
from relay.inbox.service import build_handler
from relay.inbox.setup import open_inbox
from relay.inbox.table import sink_queries
from relay.tools.parked import Parked

_BEGIN = opening(120, lock=60)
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

    def __init__(self, database, *, function=None, batch_function=None, name=None, retry=None, **own):
        self.name = name or f"sink-{next(_names)}"
        self.settings = settings = Settings.model_validate(
            {
                "database": {"url": database.url, "timeout": 120},
                "sinks": {self.name: own},
                "retry": retry or {"attempts": 1},
            },
            context={"directory": Path()},
        )
        self.handler = build_handler(settings, self.name)
        if function or batch_function:
            self.handler = PythonHandler(function or batch_function, takes_batch=not function)
        self.conn = conn = connect(settings.database)
        try:
            queries = sink_queries(settings, self.name, open_inbox(conn, settings))
            self.reader = Reader(settings.sinks[self.name])
            self._applier = Applier(settings.sinks[self.name], queries, self.reader, self.handler)
            self._holds = Holds(queries, self.reader, settings.retry)
            if self.handler:
                with conn.atomic(_BEGIN):
                    self.handler.check(conn)
            self.parked = Parked(conn, settings)
        except BaseException:
            conn.close()
            raise
        self._offsets = itertools.count()

    def read(self, records):
        return [
            self.reader.read("orders", 0, next(self._offsets), 1, r["key"], r["value"], r["headers"])
            for r in records
        ]

    def write(self, events, out_of_time=lambda: False):
        """One transaction, which may take only the first of the events."""

        def work():
            known, holds = self._holds.lock(self.conn, events)
            outcome = self._applier.apply(self.conn, events, known, set(holds), out_of_time)
            if outcome.aside:
                self._holds.set_aside(self.conn, outcome.aside, holds)
            return outcome

        return self._transaction(work)

    def take(self, *records):
        """Takes them all, and returns the last transaction's outcome."""
        events = self.read(records)
        while events:
            outcome = self.write(events)
            events = events[outcome.count :]
        return outcome

    def retry_once(self, most=100):
        return self._transaction(
            lambda: self._holds.retry(self.conn, self._applier, most, 2**20, lambda: False)
        )

    def retry_due(self):
        while self.retry_once():
            pass

    def retry_all(self):
        self.parked.retry([entry for entry in self.entries() if entry.state == "parked"])
        self.retry_due()

    def _transaction(self, work):
        for _ in range(100):
            with suppress(StartAgain), self.conn.atomic(_BEGIN):
                return work()
        raise AssertionError("The transaction keeps starting again")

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
