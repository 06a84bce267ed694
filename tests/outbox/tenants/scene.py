import json
from collections import defaultdict

from psycopg import sql

from tests.support.topics import unique_name

MODES = {
    "mark": {},
    "delete": {"after_publish": "delete"},
    "leave": {"after_publish": "leave"},
    "transactional": {"transactional": True},
    "transactional leave": {"transactional": True, "after_publish": "leave"},
}
LOAD = """
INSERT INTO {}.outbox (aggregate_type, aggregate_id, event_type, payload)
SELECT 'order', n %% 50, 'OrderPaid', to_jsonb(n) FROM generate_series(1, %s) AS n
"""


class Tenants:
    """A database with a schema for each tenant. All of them publish to one topic, unless `outbox` says otherwise."""

    def __init__(self, relay, database, topics):
        self.relay, self.database, self.topics = relay, database, topics
        self.topic = topics.create(unique_name("tenants"))
        self.outbox = {"tables": ["tenant_*.outbox"], "topic": self.topic}
        self.other_settings = {}

    def options(self):
        return {"database": self.database, "settings": {"outbox": self.outbox, **self.other_settings}}

    def run(self, *arguments, expect=0):
        return self.relay.run(*arguments, expect=expect, **self.options())

    def json(self, *arguments, expect=0):
        return json.loads(self.run(*arguments, "--json", expect=expect).stdout)

    def start(self):
        return self.relay.start("publish", **self.options())

    def add(self, *names, **outbox):
        self.outbox |= outbox
        for name in names:
            self.database.execute(sql.SQL("CREATE SCHEMA {}").format(sql.Identifier(f"tenant_{name}")))
        return self.run("migrate")

    def connect(self, name, **options):
        conn = self.database.connect(**options)
        conn.execute(sql.SQL("SET search_path = {}").format(sql.Identifier(f"tenant_{name}")))
        conn.commit()
        return conn

    def emit(self, name, aggregate="1", topic=None):
        with self.connect(name) as conn:
            call = "SELECT relay.emit('order', %s, 'OrderPaid', '{}', topic => %s)"
            return conn.execute(call, [aggregate, topic]).fetchone()[0]

    def load(self, name, rows):
        self.database.execute(sql.SQL(LOAD).format(sql.Identifier(f"tenant_{name}")), [rows])

    def published(self):
        """Each outbox's sequence numbers as the topic has them, repeats included. It checks each aggregate's order."""
        found, by_aggregate = defaultdict(list), defaultdict(dict)
        for record in self.topics.read(self.topic):
            outbox, sequence = record.header("outbox"), int(record.header("sequence"))
            found[outbox].append(sequence)
            by_aggregate[outbox, record.key][sequence] = True
        assert all(list(firsts) == sorted(firsts) for firsts in by_aggregate.values())
        return {outbox: sorted(sequences) for outbox, sequences in found.items()}

    def counts(self):
        return {
            outbox.removeprefix("tenant_").removesuffix(".outbox"): len(set(s))
            for outbox, s in self.published().items()
        }

    def connections(self):
        return self.database.value(
            "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'outbox-relay'"
        )
