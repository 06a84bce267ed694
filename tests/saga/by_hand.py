"""The real orchestrator and participant on a real database, with a test carrying their messages."""

import json

from relay import Event, config
from relay.postgres.connection import connect
from relay.saga import Declined, Saga, Step, participant
from relay.saga.orchestrator import Orchestrator


def checkout(topic="commands", **changes):
    own = {"topic": topic, "retries": 1, "compensation_retries": 1, "timeout": 600, "backoff": 200, **changes}
    steps = [
        Step("reserve", command="Reserve", compensation="Release", **own),
        Step("charge", command="Charge", compensation="Refund", **own),
        Step("ship", command="Ship", pivot=True, **own),
        Step("notify", command="Notify", **own),
    ]
    return Saga("checkout", steps, outcome_topic=f"{topic}.outcomes")


TABLES = """
CREATE TABLE effects (id serial, saga_id text, kind text, data jsonb);
CREATE TABLE faults (kind text, fault text)
"""


def _work(kind):
    """Writes first, so that a fault has something to roll back."""

    def work(command, conn):
        row = [command.saga_id, kind, json.dumps(command.data)]
        conn.execute("INSERT INTO effects (saga_id, kind, data) VALUES (%s, %s, %s)", row)
        for (fault,) in conn.execute("SELECT fault FROM faults WHERE kind = %s", [kind]):
            raise Declined("no thanks") if fault == "decline" else RuntimeError(fault)
        return {kind: command.key}

    return work


handle = participant(
    {kind: _work(kind) for kind in ("Reserve", "Release", "Charge", "Refund", "Ship", "Notify")}
)


class Desk:
    def __init__(self, database, **environment):
        self.handle = handle
        database.execute(TABLES)
        settings = config.load(environment={"RELAY_DATABASE_URL": database.url, **environment})
        self.database, self.settings, self.conn = database, settings, connect(settings.database)
        self.orchestrator = Orchestrator(settings, "replies")
        self.orchestrator.check(self.conn)

    def take(self, topic):
        """Removes the topic's events from the outbox."""
        query = "DELETE FROM outbox WHERE topic = %s RETURNING id, event_type, aggregate_id, payload::text"
        rows = sorted(self.conn.execute(query, [topic]))
        return [Event(str(id_), kind, "saga", key, text.encode()) for id_, kind, key, text in rows]

    def tick(self):
        """Fires the timers that are due, and returns the commands sent since the last call."""
        while True:
            with self.conn.transaction():
                if not self.orchestrator.fire_timer(self.conn):
                    return self.take("commands")

    def wait(self):
        """Lets the time pass until each saga's next timer."""
        self.conn.execute("UPDATE relay.saga_instance SET due_at = now() WHERE due_at IS NOT NULL")
        return self.tick()

    def answer(self, command):
        with self.conn.transaction():
            self.handle(command, self.conn)
        [reply] = self.take("replies")
        return reply

    def hear(self, reply):
        with self.conn.transaction():
            self.orchestrator.on_reply(reply, self.conn)

    def carry(self, until=None):
        """Delivers everything, up to a command of the type `until`, which it returns."""
        while commands := self.tick():
            for command in commands:
                if command.type == until:
                    return command
                self.hear(self.answer(command))
        return None

    def carry_until_still(self):
        while self.carry() or self.database.value("SELECT count(due_at) FROM relay.saga_instance"):
            self.conn.execute("UPDATE relay.saga_instance SET due_at = now() WHERE due_at IS NOT NULL")

    def fail(self, **faults):
        self.conn.execute("DELETE FROM faults")
        self.conn.cursor().executemany("INSERT INTO faults VALUES (%s, %s)", list(faults.items()))

    def status(self, saga_id="1"):
        return self.database.value("SELECT status FROM relay.saga_instance WHERE saga_id = %s", [saga_id])

    def effects(self, saga_id="1"):
        return self.database.column("SELECT kind FROM effects WHERE saga_id = %s ORDER BY id", [saga_id])
