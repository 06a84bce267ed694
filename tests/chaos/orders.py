"""Writers, three publishers, a topic and three sinks, and the verdict on what went through them."""

import contextlib
import random
import sys
import time
from dataclasses import dataclass
from functools import partial

import psycopg
from confluent_kafka import KafkaException, Producer

from tests.chaos import handler, transactions, triggers
from tests.chaos.faults import Fault, Injector, Missed, standard_faults
from tests.chaos.rig import Fleet
from tests.support import checker
from tests.support.topics import unique_name
from tests.support.waiting import wait_until
from tests.support.writers import Writers, write_events

PUBLISHERS = ("publisher-1", "publisher-2", "publisher-3")
SINKS = ("sink-1", "sink-2", "sink-3")
PARTITIONS = 6
AGGREGATES = 500
TOPIC_LIMIT = 200_000
SETTLE_SECONDS = 300
# Event types that fail until they are cured. Each is written to aggregates below BAD_AGGREGATES.
BAD_EVENTS = ("oversized event", "unmarkable row", *handler.FAILURES)
BAD_AGGREGATES = 25
# The others take many seconds to be parked, so a short random run leaves them out.
QUICK_BAD_EVENTS = ("oversized event", "handler raises")
SLOW_BAD_EVENT = "a slow bad event"  # their subject
NEVER_PARKED = "handler unavailable"
# The codes that bad events fail with, and an unreachable foreign server's: no code tells the two apart.
OUTAGE_STATES = ("42601", "42501", "XX000", "HV00N")
MARK_FAULTS = ("unmarkable row", "slow trigger", "every mark fails")
IN_THE_CURSOR = "(id <@ (SELECT unpublished FROM relay.cursors) OR id IN (SELECT id FROM relay.held_rows))"


@dataclass
class Verdict:
    committed: int
    repeats: int
    topic: checker.Findings
    effects: checker.Findings
    wrongly_parked: list[tuple[str, str, str]]  # the side, the event's id and the error
    protocol: dict[str, int]  # with transactions, how often each kind of recovery ran

    def counts(self):
        kinds = ("lost", "phantom", "doubled", "overtaken")
        found = {kind: len({*getattr(self.topic, kind), *getattr(self.effects, kind)}) for kind in kinds}
        return found | {"wrongly parked": len(self.wrongly_parked)}

    def examples(self):
        for side, event_id, error in self.wrongly_parked[:5]:
            yield f"wrongly parked in the {side}: {event_id}: {error}"
        for place, findings in (("topic", self.topic), ("effects", self.effects)):
            for kind, ids in findings.faults().items():
                yield f"{kind} in the {place}: {ids[:5]}"

    def assert_clean(self):
        self.topic.assert_clean()
        self.effects.assert_clean()
        assert not self.wrongly_parked, f"Wrongly parked: {self.wrongly_parked[:5]}"


class Orders(contextlib.ExitStack):
    """`mutant` names a fault of mutants.py that every relay process is to have. `env` is the publishers'.

    With `after_publish="leave"`, the outbox has a cursor, and nothing can go wrong with a mark. With
    `transactional`, a repeat in the topic counts as doubled.
    """

    sizes = (1, 1, 2, 5, 20, 60)  # of the writers' transactions

    def __init__(
        self,
        rig,
        seed=0,
        rate=1500,
        mutant=None,
        env=None,
        handler_timeout=5,
        *,
        after_publish="mark",
        transactional=False,
    ):
        super().__init__()
        # The released commit would refuse even `transactional = false`.
        self._mode = {"after_publish": after_publish} | ({"transactional": True} if transactional else {})
        self.leave, self.transactional = after_publish == "leave", transactional
        self.unpublished = IN_THE_CURSOR if self.leave else "published_at IS NULL"
        self.rig, self._seed, self._rate, self._env = rig, seed, rate, env
        self._mutant = (sys.executable, "-m", "tests.chaos.mutants", mutant) if mutant else None
        self._chance, self._handler_timeout = random.Random(seed), handler_timeout

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            undo.push(self)
            self._set_up()
            self._start()
            undo.pop_all()
        return self

    def _new_fleet(self):
        return Fleet(self.rig, self._mutant) if self._mutant else Fleet(self.rig)

    def _new_database(self, server):
        return self.rig.database(server)

    def _set_up(self):
        self.fleet = self.enter_context(self._new_fleet())
        self.source, self.target = self._new_database(0), self._new_database(1)
        self.source.execute(triggers.SOURCE)
        self.target.execute(triggers.TARGET)
        self.target.execute(handler.TABLES)
        if self.transactional:
            self.source.execute(triggers.TRANSACTIONAL_SOURCE)
        self.topic = self.rig.topics.create(partitions=PARTITIONS, config={"max.message.bytes": TOPIC_LIMIT})
        outbox = {"topic": self.topic, **self._mode}
        self._publishing = {"database": self.source, "settings": {"outbox": outbox}}
        own = {"topics": [self.topic], "python_batch": "tests.chaos.handler:apply"}
        own["handler_timeout"] = self._handler_timeout
        self._sink = unique_name("effects")
        self._sinking = {"database": self.target, "settings": {"sinks": {self._sink: own}}}
        self.transaction_faults = transactions.TransactionFaults(self.rig, self.fleet, self.source)

    def _start(self):
        if self.leave or self.transactional:
            assert self.fleet.command("migrate", **self._publishing).wait(SETTLE_SECONDS) == 0
        for publisher, sink in zip(PUBLISHERS, SINKS, strict=True):
            self.fleet.add(publisher, "publish", **self._publishing, env=self._env)
            self.fleet.add(sink, "sink", self._sink, **self._sinking)
        self.writers = self.enter_context(
            Writers(self.source, aggregates=AGGREGATES, sizes=self.sizes, rate=self._rate, seed=self._seed)
        )
        self.wait_for(self.applied, "the first effect")

    def applied(self):
        """From the sequence, so it is cheap, and counts what was rolled back too."""
        query = "SELECT coalesce(pg_sequence_last_value('effects_id_seq'), 0)"
        return _patiently(lambda: self.target.value(query))

    def wait_for(self, condition, what, timeout=SETTLE_SECONDS):
        return wait_until(lambda: self.fleet.check_running() or condition(), timeout, what)

    def faults(self, *, slow):
        """Without `slow`, only those that are over in a few seconds."""
        slow_faults = [
            *(
                Fault(kind, 2, SLOW_BAD_EVENT, partial(self.bad_event, kind), 4)
                for kind in BAD_EVENTS
                if kind not in QUICK_BAD_EVENTS
            ),
            Fault("slow trigger", 2, "slow trigger", self.slow_trigger, 0),
        ]
        faults = [
            *standard_faults(self.rig, self.fleet),
            *(slow_faults if slow else ()),
            *(Fault(kind, 5, kind, partial(self.bad_event, kind), 8) for kind in QUICK_BAD_EVENTS),
            Fault("every mark fails", 2, "the outbox", partial(self.outage, self.source), 8),
            Fault("every handler call fails", 2, "the handler", partial(self.outage, self.target), 8),
            Fault("late commit", 4, "late commit", self.late_commit, 10),
            Fault("aborted Kafka transaction", 2, "stranger", self.aborted_transaction, 2),
            Fault("long writer", 3, "long writer", partial(self.late_commit, "order-long", burned=100), 20),
            *(self.transaction_faults.faults() if self.transactional else ()),
        ]
        return [fault for fault in faults if not (self.leave and fault.kind in MARK_FAULTS)]

    def owed(self, seconds):
        """What a run of this length has whatever is drawn, for `Injector.run`."""
        aimed = (*transactions.COORDINATOR_FAULTS, *transactions.SESSION_FAULTS)
        return [
            (seconds / 3, Fault("repartition", 0, "the topic", self.repartition, 0)),
            *((0, fault) for fault in self.faults(slow=False) if fault.kind in aimed),
        ]

    def write(self, order=None, count=1, **event):
        """Returns the id of every try, since one whose answer to COMMIT was lost may have committed."""
        ids, order = [], self._chance.randrange(BAD_AGGREGATES) if order is None else order

        def attempt():
            with psycopg.connect(self.source.url) as conn:
                ids.extend(write_events(conn, "order", f"order-{order}", count, **event))

        _patiently(attempt)
        return ids

    def write_bad(self, kind, order=None):
        """Returns the ids that committed. Unmarkable rows come in a run, so that no neighbour is a good one."""
        orders = range(BAD_AGGREGATES) if kind == "unmarkable row" else [order]
        padding = TOPIC_LIMIT + 1 if kind == "oversized event" else 0
        tried = [id for order in orders for id in self.write(order, event_type=kind, padding=padding)]
        committed = "SELECT event_id FROM written_events WHERE event_id = ANY (%s)"
        return _patiently(lambda: self.source.column(committed, [tried]))

    def wait_until_set_aside(self, kind, ids, timeout=SETTLE_SECONDS):
        database = self.target if kind in handler.FAILURES else self.source
        state = "waiting" if kind == NEVER_PARKED else "parked"
        query = "SELECT DISTINCT event_id FROM hold_history WHERE state = %s"

        def set_aside():
            time.sleep(0.2)
            return set(ids) <= set(_patiently(lambda: database.column(query, [state])))

        self.wait_for(set_aside, f"{kind!r} to be {state}", timeout)

    def cure(self, kind, ids):
        database = self.target if kind in handler.FAILURES else self.source
        statement = "INSERT INTO antidotes SELECT unnest(%s::text[]) ON CONFLICT DO NOTHING"
        if kind == "oversized event":
            statement = "UPDATE outbox SET payload = payload - 'padding' WHERE event_id = ANY (%s)"
        _patiently(lambda: database.execute(statement, [ids]))
        self._retry_after_crashes()

    def _retry_after_crashes(self):
        """An event that was parked for killing its process has no timed retry. It needs an operator."""
        query = """SELECT event_id FROM relay.sink_holds JOIN relay.sink_events USING (sink, hold)
                   WHERE retry_at IS NULL AND error LIKE 'the process died%%' ORDER BY id LIMIT 1"""
        for event_id in _patiently(lambda: self.target.column(query, [])):
            self.fleet.command("parked", "retry", event_id, **self._sinking).wait(SETTLE_SECONDS)

    @contextlib.contextmanager
    def bad_event(self, kind, order=None):
        """Begins once the relay has set the event aside, whatever other faults delay that."""
        ids = self.write_bad(kind, order)
        self.wait_until_set_aside(kind, ids)
        query = "SELECT bool_and(strpos(error, %s) > 0) FROM hold_history WHERE event_id = ANY (%s)"
        spared = kind in handler.COSTLY and _patiently(
            lambda: self.target.value(query, [handler.REFUSAL, ids])
        )
        yield
        self.cure(kind, ids)
        if spared:
            raise Missed("handler raises")

    @contextlib.contextmanager
    def slow_trigger(self, order=None):
        """Marking these rows in one batch outlasts the database's timeout. They are good rows all the same."""
        self.write(order, count=300, event_type="slow trigger")
        yield

    @contextlib.contextmanager
    def outage(self, database, state=None):
        """Every mark in the source fails, or every handler call in the target, on connections that stay up."""
        state = state or self._chance.choice(OUTAGE_STATES)
        before = failures_in_outages(database)
        _patiently(lambda: database.execute("INSERT INTO outage VALUES (%s)", [state]))
        yield
        _patiently(lambda: database.execute("DELETE FROM outage"))
        if failures_in_outages(database) <= before:
            raise Missed

    @contextlib.contextmanager
    def late_commit(self, order="order-late", burned=0):
        """Commits after thousands of higher ids were published, unless another fault ends it first.

        Its last event has one of the highest ids. `burned` ids are left unused meanwhile, each between two rows.
        """
        conn = _patiently(lambda: psycopg.connect(self.source.url))
        with contextlib.closing(conn):
            with contextlib.suppress(psycopg.OperationalError):
                write_events(conn, "order", order, 3)
                with psycopg.connect(self.source.url, autocommit=True) as other:
                    for _ in range(burned):
                        write_events(other, "order", f"{order}-beside", 1)
                        other.execute("SELECT nextval('outbox_id_seq')")
            yield
            try:
                write_events(conn, "order", order, 1)
                conn.commit()
            except (psycopg.OperationalError, psycopg.errors.InFailedSqlTransaction):
                raise Missed from None

    @contextlib.contextmanager
    def aborted_transaction(self):
        """If the abort does not get through, the broker's timeout does it."""
        own = {"transactional.id": unique_name(), "transaction.timeout.ms": 10_000}
        producer = Producer(self.rig.topics.client_properties | own)
        stored = []
        with contextlib.suppress(KafkaException):
            producer.init_transactions(30)
            producer.begin_transaction()
            headers = {"id": unique_name("aborted")}
            producer.produce(
                self.topic,
                b"{}",
                b"order-aborted",
                partition=0,
                headers=headers,
                on_delivery=lambda error, _: stored.append(not error),
            )
            producer.flush(8)
        yield
        with contextlib.suppress(KafkaException):
            producer.abort_transaction(10)
        if not any(stored):
            raise Missed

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
        unpublished = f"SELECT EXISTS (SELECT FROM outbox WHERE {self.unpublished})"
        self.wait_for(lambda: time.sleep(0.5) or not self.source.value(unpublished), "an empty outbox")

    def settle(self):
        """The daemons that lived through the faults must finish the work themselves, unaided but for crashes."""
        self.empty_the_outbox()
        stored = "SELECT partition, next_offset FROM relay.offsets"
        aside = "SELECT count(*) FROM relay.sink_events"

        def sinks_finished():
            time.sleep(0.5)
            self._retry_after_crashes()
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
            checker.check(committed, in_topic, allow_repeats=not self.transactional),
            checker.check(committed, self.target.column("SELECT event_id FROM effects ORDER BY id")),
            self.wrongly_parked(),
            transactions.count_protocol_steps(self.fleet) if self.transactional else {},
        )

    def wrongly_parked(self):
        """The events that were ever parked on a side where they do not fail, or that should only have waited."""
        query = """SELECT event_id, min(error) FROM hold_history
                   WHERE state = 'parked' AND (event_type = ANY (%s)) IS NOT TRUE GROUP BY event_id"""
        sides = (
            ("outbox", self.source, [kind for kind in BAD_EVENTS if kind not in handler.FAILURES]),
            ("sink", self.target, [kind for kind in handler.FAILURES if kind != NEVER_PARKED]),
        )
        return [(side, *row) for side, database, bad in sides for row in database.execute(query, [bad])]


def failures_in_outages(database):
    return _patiently(lambda: database.value("SELECT coalesce(pg_sequence_last_value('outage_failures'), 0)"))


def _patiently(work):
    def attempt():
        with contextlib.suppress(psycopg.OperationalError):
            return [work()]

    return wait_until(attempt, SETTLE_SECONDS, "PostgreSQL")[0]


def run(rig, seed, seconds, rate, **mode):
    """A short run of the quick faults. Returns the verdict, the faults done, and the relay's unexpected errors.

    `mode` is for `Orders`.
    """
    with Orders(rig, seed, rate, **mode) as orders:
        injector, end = Injector(orders.fleet, orders.faults(slow=False), seed), time.monotonic() + seconds
        injector.run(
            lambda: time.monotonic() > end and len(orders.writers.acknowledged) >= rate * seconds,
            orders.owed(seconds),
        )
        orders.settle()
        return orders.verdict(), injector.done, orders.fleet.surprises()
