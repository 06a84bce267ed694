"""An outbox with a cursor, and its publisher's loops, stepped by the test."""

import json
from collections import Counter

from relay.ops.migrate import carry_out
from tests.outbox.rig import ids

DRAW = "SELECT nextval('outbox_id_seq')"
INSERT_AT = """INSERT INTO outbox (id, aggregate_type, aggregate_id, event_type, event_id, payload)
               VALUES (%s, 'order', %s, 'Changed', %s, '1')"""
OVERSIZED = 2_000_000


class CursorScene:
    def __init__(self, relay, new_rig, database, topics, outbox):
        self.relay, self.database, self.topics, self.topic = relay, database, topics, outbox["topic"]
        self._new_rig, self.outbox, self.rig = new_rig, outbox, None
        self.switch(outbox.get("after_publish", "leave"))

    def switch(self, mode):
        """Returns migrate's notes."""
        outbox = self.outbox | {"after_publish": mode}
        rig = self._new_rig(self.database, **outbox)
        notes = list(carry_out(rig.settings))
        self.outbox, self.rig = outbox, rig
        return notes

    def publish(self):
        self.rig.publish()
        return self.sent()

    def sent(self, key=None):
        return ids(self.topics.read(self.topic), key)

    def repeats(self):
        copies = Counter(record.header("id") for record in self.topics.read(self.topic))
        return [id for id, count in copies.items() if count > 1]

    def tidy(self):
        """Everything that the upkeep would do in time."""
        store = self.rig.upkeep.link.open()
        store._next_stranded_check = 0
        for sweep in store.gaps._sweeps:
            sweep.due = 0
        store.tidy()

    def open_gaps(self):
        """Those that polls read, apart from any below the first id."""
        query = "SELECT lower(r), upper(r) FROM relay.cursors, unnest(unpublished) r WHERE lower(r) > 0"
        return [id for low, high in self.database.execute(query)[:-1] for id in range(low, high)]

    def run(self, *arguments, expect=0):
        return self.relay.run(
            *arguments, database=self.database, settings={"outbox": self.outbox}, expect=expect
        )

    def json(self, *arguments, expect=0):
        return json.loads(self.run(*arguments, "--json", expect=expect).stdout)

    def start(self):
        return self.relay.start("publish", database=self.database, settings={"outbox": self.outbox})
