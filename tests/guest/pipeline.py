"""The way of an event in one mode: writers, outbox, publishers, topic, and a sink whose handler is not idempotent."""

import contextlib
from typing import NamedTuple

from tests.chaos.orders import IN_THE_CURSOR
from tests.guest.machine import PATIENCE
from tests.support import checker
from tests.support.runner import QUICK_SESSIONS, Relay
from tests.support.topics import unique_name
from tests.support.writers import TABLES, Writers

RATE = 25  # events a second, at most

# A writer that waits for an answer would otherwise never learn of the cut.
_KEEPALIVES = "keepalives_idle=5&keepalives_interval=2&keepalives_count=5&tcp_user_timeout=15000"
# A hundred connections at once take the guest longer than the defaults allow.
_CONNECT_TIMEOUT, _DATABASE_TIMEOUT = "connect_timeout=60", {"RELAY_DATABASE_TIMEOUT": "60"}
# What it prints is outside the guest, so that no cut undoes it.
_HANDLER = """
def apply(events, conn):
    conn.execute("INSERT INTO {effects} (event_id) SELECT unnest(%s::text[])", [[event.id for event in events]])
    print(len(events), flush=True)
"""


class Mode(NamedTuple):
    name: str
    after_publish: str = "mark"
    transactional: bool = False
    publishers: int = 1
    # With synchronous_commit off, a cut leaves the sink's database behind its consumer group's offsets.
    asynchronous_sink: bool = False


class Redone(NamedTuple):
    """Events that were settled, or given to the handler, more than once. Each shows work that a cut undid."""

    settled: int
    handled: int


class Pipeline(contextlib.AbstractContextManager):
    """`source` and `target` are Databases. Several pipelines can share a target."""

    def __init__(self, mode, topics, source, target):
        self.mode, self._topics, self._topic = mode, topics, topics.create()
        self._source, self._target = source, target
        self._effects = f"effects_of_{source.name}"
        source.execute(TABLES)
        target.execute(f"CREATE TABLE {self._effects} (id bigserial PRIMARY KEY, event_id text NOT NULL)")
        self._relay, self._sink = Relay(topics.brokers), unique_name()
        self._relay.env |= QUICK_SESSIONS | _DATABASE_TIMEOUT
        self._relay.workspace.write("effects.py", _HANDLER.format(effects=self._effects))
        outbox = {
            "topic": self._topic,
            "after_publish": mode.after_publish,
            "transactional": mode.transactional,
            # The guest is slow: each worker's polls cost it dearly, and a takeover must fit into a lease.
            "workers": 1,
            "produce_timeout": 20,
        }
        sinks = {self._sink: {"topics": [self._topic], "python_batch": "effects:apply"}}
        options = "&options=-csynchronous_commit%3Doff" if mode.asynchronous_sink else ""
        self._publishing = {"database": f"{source.url}?{_CONNECT_TIMEOUT}", "settings": {"outbox": outbox}}
        self._sinking = {
            "database": f"{target.url}?{_CONNECT_TIMEOUT}{options}",
            "settings": {"outbox": {"enabled": False}, "sinks": sinks},
        }
        self._daemons, self._writers, self._connections = [], [], {}

    def migrate(self):
        for side in (self._publishing, self._sinking):
            self._relay.run("migrate", **side, timeout=PATIENCE)

    def start_daemons(self):
        commands = [(["publish"], self._publishing)] * self.mode.publishers
        commands.append((["sink", self._sink], self._sinking))
        self._daemons = [self._relay.start(*words, **side, http=False) for words, side in commands]

    def kill_daemons(self):
        for daemon in self._daemons:
            daemon.kill()

    def start_writing(self):
        self.stop_writing()
        options = {"threads": 2, "sizes": (1, 5, 20, 30), "rate": RATE, "seed": len(self._writers)}
        self._writers.append(Writers(f"{self._source.url}?{_KEEPALIVES}", **options).start())

    def stop_writing(self):
        for writers in self._writers:
            writers.stop()

    def disconnect(self):
        """Drops the connections that the questions below are asked on."""
        while self._connections:
            self._connections.popitem()[1].close()

    def check_running(self):
        for daemon in self._daemons:
            assert daemon.returncode is None, f"{self.mode.name}: a daemon ended:\n{daemon.describe()}"
            assert "transactions_stopped" not in daemon.stderr, f"{self.mode.name}:\n{daemon.describe()}"

    def written(self):
        return self._count(self._source, "written_events")

    def applied(self):
        return self._count(self._target, self._effects)

    def is_idle(self):
        unpublished = IN_THE_CURSOR if self.mode.after_publish == "leave" else "published_at IS NULL"
        return self.applied() >= self.written() and not self._count(
            self._source, f"outbox WHERE {unpublished}"
        )

    def redone(self):
        """So far. It is exact only while the pipeline is idle."""
        ids = [record.header("id") for record in self._topics.read(self._topic, PATIENCE)]
        resolved = sum(line["events"] for line in self._logged("batch_resolved", committed=True))
        sinks = [each for each in self._relay.processes if each.arguments[0] == "sink"]
        handled = sum(int(count) for sink in sinks for count in sink.stdout.split())
        return Redone(len(ids) - len(set(ids)) + resolved, handled - self.applied())

    def faults(self):
        """Counts by kind. The ledger is under the cut too, so it is held to what the writers were told."""
        committed, records = self._writers[-1].committed(), self._topics.read(self._topic, PATIENCE)
        ids = [record.header("id") for record in records]
        findings = [
            checker.check_topic(committed, records),
            checker.check(committed, ids, allow_repeats=not self.mode.transactional),
            checker.check(
                committed, self._target.column(f"SELECT event_id FROM {self._effects} ORDER BY id")
            ),
        ]
        kinds = ("lost", "phantom", "doubled", "overtaken")
        faults = {kind: len({each for found in findings for each in getattr(found, kind)}) for kind in kinds}
        acknowledged = {event_id for writers in self._writers for event_id in writers.acknowledged}
        return faults | {
            "forgotten": len(acknowledged - {event.id for event in committed}),
            "parked": len(self._logged("parked")),
            "errors": len(self._logged(None, kind="internal")),
        }

    def describe(self):
        return f"{self.mode.name}:\n{self._relay.describe()}"

    def _count(self, database, rows):
        """On a connection that is kept, since a new one costs the guest more than a batch does."""
        if database not in self._connections:
            self._connections[database] = database.connect(autocommit=True)
        return self._connections[database].execute(f"SELECT count(*) FROM {rows}").fetchone()[0]

    def _logged(self, event, **fields):
        return [line for each in self._relay.processes for line in each.logs(event, **fields)]

    def __exit__(self, *_):
        self._relay.close()
        self.stop_writing()
        self.disconnect()
