"""Writers, three publishers, a topic and three sinks, and the verdict on what went through them."""

import contextlib
import random
import time
from dataclasses import dataclass

import psycopg
from confluent_kafka import KafkaException, Producer

from tests.chaos import handler
from tests.chaos.faults import Fault, Injector, standard_faults
from tests.chaos.rig import Fleet
from tests.support import checker
from tests.support.topics import unique_name
from tests.support.waiting import wait_until
from tests.support.writers import Writers, write_events

PARTITIONS = 6
AGGREGATES = 500
TOPIC_LIMIT = 200_000
SETTLE_SECONDS = 300
# Installed once, since DDL in the middle of a run would stop the writers.
MARK_TRIGGER = """
CREATE TABLE antidotes (event_id text PRIMARY KEY);
CREATE FUNCTION hinder() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF OLD.event_type = 'Slow' THEN
        PERFORM pg_sleep(0.02);
    ELSIF NOT EXISTS (SELECT FROM antidotes WHERE event_id = OLD.event_id) THEN
        RAISE SQLSTATE 'XX000';
    END IF;
    RETURN NEW;
END $$;
CREATE TRIGGER hinder BEFORE UPDATE ON outbox FOR EACH ROW
WHEN (OLD.event_type IN ('Slow', 'Unmarkable')) EXECUTE FUNCTION hinder()
"""
CURE = "INSERT INTO antidotes SELECT unnest(%s::text[]) ON CONFLICT DO NOTHING"
# Each is a method of Orders, with its weight among the random faults. It writes bad events to aggregates below
# BAD_AGGREGATES, yields their ids, and cures them on leaving. test_chaos.py checks each for Isolation too.
BAD_EVENTS = {"oversized_event": 5, "poison_event": 5, "unmarkable_rows": 3, "slow_trigger": 1}
BAD_AGGREGATES = 25


@dataclass
class Verdict:
    committed: int
    repeats: int
    topic: checker.Findings
    effects: checker.Findings

    def counts(self):
        kinds = ("lost", "phantom", "doubled", "overtaken")
        return {kind: len({*getattr(self.topic, kind), *getattr(self.effects, kind)}) for kind in kinds}


class Orders(contextlib.ExitStack):
    """`mutant` names a fault of mutants.py that every relay process is to have. `env` is the publishers'."""

    def __init__(self, rig, seed=0, rate=1500, mutant=None, env=None):
        super().__init__()
        self.rig, self._seed, self._rate, self._env = rig, seed, rate, env
        self._module = ("tests.chaos.mutants", mutant) if mutant else ()
        self._chance = random.Random(seed)

    def __enter__(self):
        rig, sink = self.rig, unique_name("effects")
        self.source, self.target = rig.database(0), rig.database(1)
        self.source.execute(MARK_TRIGGER)
        self.target.execute(handler.TABLES)
        self.topic = rig.topics.create(partitions=PARTITIONS, config={"max.message.bytes": TOPIC_LIMIT})
        self._publishing = {"database": self.source, "settings": {"outbox": {"topic": self.topic}}}
        own = {"topics": [self.topic], "python_batch": "tests.chaos.handler:apply", "handler_timeout": 5}
        self._sinking = {"database": self.target, "settings": {"sinks": {sink: own}}}
        self._sink = sink
        self.fleet = self.enter_context(Fleet(rig, *self._module))
        for number in (1, 2, 3):
            self.fleet.add(f"publisher-{number}", "publish", **self._publishing, env=self._env)
            self.fleet.add(f"sink-{number}", "sink", sink, **self._sinking)
        sizes = (1, 1, 2, 5, 20, 60)
        self.writers = self.enter_context(
            Writers(self.source, aggregates=AGGREGATES, sizes=sizes, rate=self._rate, seed=self._seed)
        )
        try:
            self.wait_for(self.applied, "the first effect")
        except BaseException:
            self.close()
            raise
        return self

    def applied(self):
        """From the sequence, so it is cheap, and counts what was rolled back too."""
        query = "SELECT coalesce(pg_sequence_last_value('effects_id_seq'), 0)"
        return _patiently(lambda: self.target.value(query))

    def wait_for(self, condition, what, timeout=SETTLE_SECONDS):
        return wait_until(lambda: self.fleet.check_running() or condition(), timeout, what)

    def faults(self):
        return [
            *standard_faults(self.rig, self.fleet),
            *(
                Fault(name.replace("_", " "), weight, name, getattr(self, name), 8)
                for name, weight in BAD_EVENTS.items()
            ),
            Fault("late commit", 4, "late commit", self.late_commit, 10),
            Fault("aborted Kafka transaction", 2, "stranger", self.aborted_transaction, 2),
        ]

    def write(self, order=None, count=1, **event):
        """Returns the id of every try, since one whose answer to COMMIT was lost may have committed."""
        ids, order = [], self._chance.randrange(BAD_AGGREGATES) if order is None else order

        def attempt():
            with psycopg.connect(self.source.url) as conn:
                ids.extend(write_events(conn, "order", f"order-{order}", count, **event))

        _patiently(attempt)
        return ids

    @contextlib.contextmanager
    def oversized_event(self, order=None):
        ids = self.write(order, padding=TOPIC_LIMIT + 1)
        yield ids
        mend = "UPDATE outbox SET payload = payload - 'padding' WHERE event_id = ANY (%s)"
        _patiently(lambda: self.source.execute(mend, [ids]))

    @contextlib.contextmanager
    def poison_event(self, order=None):
        ids = self.write(order, event_type="Poison")
        yield ids
        _patiently(lambda: self.target.execute(CURE, [ids]))

    @contextlib.contextmanager
    def unmarkable_rows(self):
        ids = [id for order in range(BAD_AGGREGATES) for id in self.write(order, event_type="Unmarkable")]
        yield ids
        _patiently(lambda: self.source.execute(CURE, [ids]))

    @contextlib.contextmanager
    def slow_trigger(self):
        """Marking these rows in one batch outlasts the database's timeout. Nothing cures them."""
        yield self.write(count=250, event_type="Slow")

    @contextlib.contextmanager
    def late_commit(self):
        """Commits after thousands of higher ids were published, unless another fault ends it first."""
        conn = _patiently(lambda: psycopg.connect(self.source.url))
        with contextlib.closing(conn):
            with contextlib.suppress(psycopg.OperationalError):
                write_events(conn, "order", "order-late", 3)
            yield
            with contextlib.suppress(psycopg.OperationalError):
                conn.commit()

    @contextlib.contextmanager
    def aborted_transaction(self):
        """If the abort does not get through, the broker's timeout does it."""
        own = {"transactional.id": unique_name(), "transaction.timeout.ms": 10_000}
        producer = Producer(self.rig.topics.client_properties | own)
        with contextlib.suppress(KafkaException):
            producer.init_transactions(30)
            producer.begin_transaction()
            headers = {"id": unique_name("aborted")}
            producer.produce(self.topic, b"{}", b"order-aborted", partition=0, headers=headers)
            producer.flush(8)
        yield
        with contextlib.suppress(KafkaException):
            producer.abort_transaction(10)

    @contextlib.contextmanager
    def repartition(self):
        """Another fault may end the command, which then leaves the pin as it was. An operator tries again."""
        wanted = ("topic", "repartition", self.topic, "--to", 2 * PARTITIONS, "--timeout", 30, "--execute")
        pin = "SELECT partitions FROM relay.pins"

        def moved():
            self.fleet.command(*wanted, **self._publishing).wait(SETTLE_SECONDS)
            return _patiently(lambda: self.source.value(pin)) == 2 * PARTITIONS

        wait_until(moved, 3 * SETTLE_SECONDS, "the repartition")
        yield

    def empty_the_outbox(self):
        self.writers.stop()
        unpublished = "SELECT EXISTS (SELECT FROM outbox WHERE published_at IS NULL)"
        self.wait_for(lambda: time.sleep(0.5) or not self.source.value(unpublished), "an empty outbox")

    def settle(self):
        """The daemons that lived through the faults must finish the work themselves, unaided."""
        self.empty_the_outbox()
        stored = "SELECT partition, next_offset FROM relay.offsets"
        aside = "SELECT count(*) FROM relay.sink_events"

        def sinks_finished():
            time.sleep(0.5)
            with contextlib.suppress(KafkaException):
                ends, offsets = self.rig.topics.end_offsets(self.topic), dict(self.target.execute(stored))
                caught_up = all(offsets.get(partition, 0) >= end for partition, end in ends.items())
                return caught_up and not self.target.value(aside)

        self.wait_for(sinks_finished, "the sinks to reach the end")

    def verdict(self):
        committed = self.writers.committed()
        partitions = [[] for _ in range(2 * PARTITIONS)]
        for record in self.rig.topics.scan(self.topic, SETTLE_SECONDS):
            partitions[record.partition].append(record.header("id"))
        # Doubling the partitions leaves a key where it is or moves it up, so this is each key's order in time.
        in_topic = [event_id for ids in partitions for event_id in ids]
        return Verdict(
            len(committed),
            len(in_topic) - len(set(in_topic)),
            checker.check(committed, in_topic, allow_repeats=True),
            checker.check(committed, self.target.column("SELECT event_id FROM effects ORDER BY id")),
        )


def _patiently(work):
    def attempt():
        with contextlib.suppress(psycopg.OperationalError):
            return [work()]

    return wait_until(attempt, SETTLE_SECONDS, "PostgreSQL")[0]


def run(rig, seed, seconds, rate, say=print):
    """Returns the verdict, the faults that were done, and any error that the relay did not expect."""
    with Orders(rig, seed, rate) as orders, Injector(orders.fleet, orders.faults(), seed, say) as injector:
        began = time.monotonic()
        repartitions = [Fault("repartition", 0, "the topic", orders.repartition, 0)]

        def finished():
            elapsed = time.monotonic() - began
            if repartitions and elapsed > seconds / 3:
                injector.start(repartitions.pop(), 0)
            return elapsed > seconds and len(orders.writers.acknowledged) >= rate * seconds

        injector.run(finished)
        written, applied = len(orders.writers.acknowledged), orders.applied()
        say(f"Faults are over, with {written:,} events written and about {applied:,} applied")
        orders.settle()
        say("Settled")
        return orders.verdict(), injector.done, orders.fleet.surprises()
