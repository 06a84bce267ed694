from tests.support.checker import Written, check_inbox
from tests.support.topics import unique_name


class Flow:
    """`relay run` from a database's outbox, through one topic, to its inbox."""

    def __init__(self, relay, database, topic):
        self.relay, self.database, self.topic = relay, database, topic
        self.sink, self.written = unique_name(), []

    def start(self, url, **sections):
        own = {"outbox": {"topic": self.topic}, "sinks": {self.sink: {"topics": [self.topic]}}}
        self.daemon = self.relay.start("run", database=url, settings=own | sections)
        return self.daemon

    def write(self, count=12):
        emit = "SELECT relay.emit('order', %s, 'Changed', '{}')"
        with self.database.connect() as conn:
            for number in range(len(self.written), len(self.written) + count):
                aggregate = f"order-{number % 6}"
                self.written.append(Written(conn.execute(emit, [aggregate]).fetchone()[0], aggregate, number))

    def arrived(self):
        return self.database.value("SELECT count(*) FROM inbox_events")

    def carries(self):
        """More events, and all before them, arrive once and in order, with none parked."""
        self.write()
        self.daemon.wait_for(lambda: self.arrived() >= len(self.written), 120, "the events")
        check_inbox(self.written, self.database, self.sink).assert_clean()
        assert not self.daemon.logs("parked")

    def shows(self, text):
        self.daemon.wait_for(lambda: text in self.daemon.stderr, 120, repr(text))

    def ends_without_showing(self, *secrets):
        shown = self.daemon.get("/metrics")[1] + self.daemon.get("/readyz")[1]
        assert self.daemon.stop() == 0
        shown += self.daemon.stdout + self.daemon.stderr
        assert [secret for secret in secrets if secret in shown] == []
        assert not self.daemon.logs("outage", kind="internal")
