"""A transactional outbox, and what its tests ask about it."""

import contextlib
import sys

import pytest

from relay.errors import KafkaUnavailable
from relay.outbox.delivery.term import kafka_name
from relay.outbox.delivery.transactional_producer import TransactionalProducer
from tests.outbox.rig import assert_in_outbox_order, insert
from tests.support.waiting import wait_until

MODES = ["mark", "delete", "leave"]


class TransactionalScene:
    def __init__(self, relay, new_rig, database, topics, outbox):
        self.relay, self._new_rig, self.database, self.topics = relay, new_rig, database, topics
        self.outbox, self.topic = {"transactional": True} | outbox, outbox["topic"]
        self.written = []
        self.run("migrate")

    def run(self, *arguments, expect=0, **outbox):
        settings = {"outbox": self.outbox | outbox}
        return self.relay.run(*arguments, database=self.database, settings=settings, expect=expect)

    def start(self, *, freezing_after=None, database=None, **outbox):
        """`freezing_after` names a step in `freezing.STEPS`."""
        self.relay.command = freezing_after and (
            sys.executable,
            "-m",
            f"{__package__}.freezing",
            freezing_after,
        )
        try:
            settings = {"outbox": self.outbox | outbox}
            return self.relay.start("publish", database=database or self.database, settings=settings)
        finally:
            self.relay.command = None

    def rig(self, **options):
        return self._new_rig(self.database, **self.outbox | options)

    def write(self, count=6, aggregates=3):
        with self.database.connect() as conn:
            for _ in range(count):
                self.written.append(f"e{len(self.written)}")
                insert(conn, f"A{len(self.written) % aggregates}", self.written[-1])

    def seen(self, topic=None):
        """The event ids that a consumer at read_committed gets, repeats included."""
        return [record.header("id") for record in self.topics.read(topic or self.topic)]

    def wait_until_seen(self, process):
        process.wait_for(lambda: set(self.seen()) >= set(self.written), what="every event")

    def assert_each_once_in_order(self):
        """Markers are written after a commit has returned, so it first waits for the last of them."""
        wait_until(lambda: set(self.seen()) >= set(self.written), what="every event")
        records = self.topics.read(self.topic)
        assert sorted(record.header("id") for record in records) == sorted(self.written)
        assert_in_outbox_order(records)

    def intents(self):
        return dict(self.database.execute("SELECT sender, state FROM relay.intents WHERE number > 0"))

    def stopped(self):
        return self.database.value("SELECT stopped FROM relay.owners")

    def group(self, sender="worker-1"):
        return kafka_name(self.database.value("SELECT identity::text FROM relay.owners"), sender)

    def end_sessions(self):
        self.database.execute(
            "SELECT pg_terminate_backend(pid, 30000) FROM pg_stat_activity "
            "WHERE datname = current_database() AND application_name = 'outbox-relay'"
        )

    def leave_in_doubt(self, monkeypatch, *, committed):
        """A publisher loses its way just before its Kafka commit or just after, and does nothing more."""
        rig, commit = self.rig(), TransactionalProducer.commit

        def fail(producer, timeout):
            if committed:
                commit(producer, timeout)
            raise KafkaUnavailable("lost")

        with (
            monkeypatch.context() as patch,
            contextlib.closing(rig),
            pytest.raises(KafkaUnavailable, match="lost"),
        ):
            patch.setattr(TransactionalProducer, "commit", fail)
            rig.run_until(lambda: False)
        assert "open" in self.intents().values()
