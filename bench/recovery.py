"""How soon events flow again after each fault, with the default timeouts, against the bounds in the manual.

Each scene has a database, a topic and daemons of its own, and mostly waits. So they all run at once, except
that brokers' restarts, which need the processor, come last.
"""

import contextlib
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psycopg
from confluent_kafka.admin import NewPartitions, NewTopic

from relay.sandbox import Kafka
from tests.chaos.hosts import HostPair
from tests.support.proxy import Proxy
from tests.support.runner import PYTHON_M_RELAY, Relay
from tests.support.topics import Topics, unique_name
from tests.support.waiting import wait_until

# Each is long enough for the pause between tries to reach its longest, and ends at another point of that pause.
OUTAGES = (8, 10.3, 12.6)
# Added to each bound, which ends when a daemon tries again: for connecting, one batch, and seeing its result.
BATCH_TIME = 0.5
SESSION_TIMEOUT, REBALANCE = 45, 3  # a rebalance begins at the other members' next heartbeat

_PATIENCE = 90
_DISK = 512 << 20
_IN_A_BATCH = """SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND backend_xid IS NOT NULL
                 AND state = 'idle in transaction' AND now() - state_change > '0.1 s'"""
_OTHERS_OUT = """SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity
                 WHERE datname = current_database() AND pid <> pg_backend_pid()"""
_SLOW = """
CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(0.3); RETURN NULL; END';
CREATE CONSTRAINT TRIGGER slow AFTER INSERT ON inbox_events INITIALLY DEFERRED
FOR EACH ROW WHEN (NEW.event_id LIKE 'slow%') EXECUTE FUNCTION slow()
"""
_SLEEPING = (
    "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'"
)


class Side(contextlib.ExitStack):
    """One kind of daemon, and probes: events that are sent to it and then looked for."""

    ARRIVED: str  # counts the probes with these ids that the daemon has dealt with

    def __init__(self, database, brokers, direct=None):
        super().__init__()
        self.database, self.url = database, database.url
        self.relay = Relay(brokers)
        self.topics = Topics(direct or brokers, {"log_level": 0})
        self.topic = self.topics.create(partitions=2)
        self.callback(self.topics.delete_created)
        self.callback(self.relay.close)

    def start(self):
        """Returns a new daemon, once events flow."""
        daemon = self.launch()
        self.wait(self.probe())
        return daemon.wait_ready()

    def wait(self, ids):
        """Returns the moment at which the probes had arrived."""
        with psycopg.connect(self.database.url, autocommit=True) as conn:
            wait_until(
                lambda: conn.execute(self.ARRIVED, [ids]).fetchone()[0] == len(ids), _PATIENCE, ids, 0.02
            )
        return time.monotonic()

    def freeze_in_a_batch(self, daemon):
        """Returns the moment. It tries until PostgreSQL shows the daemon's transaction standing still."""

        def caught():
            for _ in range(3):
                self.probe()
            time.sleep(random.uniform(0, 0.005))
            daemon.freeze()
            moment = time.monotonic()
            time.sleep(0.15)
            return moment if self.database.value(_IN_A_BATCH) else daemon.thaw()

        return wait_until(caught, _PATIENCE, "a daemon in a batch")


class Publishing(Side):
    ARRIVED = "SELECT count(published_at) FROM outbox WHERE event_id = ANY (%s)"

    def launch(self):
        return self.relay.start(
            "publish", database=self.url, settings={"outbox": {"topic": "{aggregate_type}"}}
        )

    def probe(self, topic=None):
        """As the superuser, whom neither a revoked right nor a role's read-only setting stops."""
        insert = """INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload)
                    VALUES (%s, 'probe', 'Probe', '{}') RETURNING event_id"""
        return self.database.column(insert, [topic or self.topic], superuser=True)


class Sinking(Side):
    ARRIVED = "SELECT count(*) FROM inbox_events WHERE event_id = ANY (%s)"

    def launch(self, **own):
        settings = {"sinks": {self.topic: {"topics": [self.topic], **own}}}
        return self.relay.start("sink", self.topic, database=self.url, settings=settings)

    def probe(self, partitions=(0, 1), name="probe"):
        ids = {number: unique_name(name) for number in partitions}
        records = [
            {"value": b"{}", "key": id, "partition": n, "headers": {"id": id}} for n, id in ids.items()
        ]
        self.topics.produce(self.topic, records)
        return list(ids.values())

    def start_two(self):
        """Returns one of two members that have a partition each."""
        members = [self.start(), self.launch()]
        wait_until(
            lambda: members[1].logs("assigned", total=1), _PATIENCE, "a partition for the second member"
        )
        self.wait(self.probe())
        return members[0]


def after_outages(side, ready, fault):
    """From the end of each outage, until an event that was waiting through it has arrived."""
    side.start()
    ready()
    for seconds in OUTAGES:
        with fault(side) as ids:
            ids = ids or side.probe()
            time.sleep(seconds)
            assert not side.database.value(side.ARRIVED, [ids], superuser=True), "The fault stopped nothing"
        yield _until(side, ids)


def after_server_outages(side, ready, fault):
    """The same, where the fault stops probes too: from its end, until an event that is sent then has arrived."""
    daemon = side.start()
    ready()
    for seconds in OUTAGES:
        before = len(daemon.logs("outage", level="error"))
        with fault(side):
            time.sleep(seconds)
        back = time.monotonic()
        yield side.wait(side.probe()) - back
        assert len(daemon.logs("outage", level="error")) > before, "The fault stopped nothing"


def _until(side, ids):
    began = time.monotonic()
    return side.wait(ids) - began


@contextlib.contextmanager
def read_only(side):
    def switch(value):
        side.database.execute(
            f"ALTER ROLE {side.database.name} SET default_transaction_read_only = {value}", superuser=True
        )

    switch("on")
    side.database.execute(_OTHERS_OUT, superuser=True)
    yield
    switch("off")


@contextlib.contextmanager
def right_revoked(side):
    side.database.execute("REVOKE ALL ON outbox FROM CURRENT_USER")
    yield
    side.database.execute("GRANT ALL ON outbox TO CURRENT_USER")


@contextlib.contextmanager
def topic_missing(side):
    topic = unique_name()
    yield side.probe(topic)
    side.topics.create(topic)


@contextlib.contextmanager
def table_missing(side):
    side.database.execute("ALTER TABLE outbox RENAME TO elsewhere")
    yield
    side.database.execute("ALTER TABLE elsewhere RENAME TO outbox")


@contextlib.contextmanager
def leader_missing(broker, side):
    """The partition's only replica is on `broker`. The outage begins once the publisher has noticed."""
    topic, [daemon] = unique_name(), side.relay.processes
    side.topics.admin.create_topics([NewTopic(topic, 1, replica_assignment=[[broker.id]])])[topic].result(60)
    side.wait(side.probe(topic))
    broker.kill()
    ids = side.probe(topic)
    daemon.wait_for_log("waiting", topic=topic)
    yield ids
    broker.start()


@contextlib.contextmanager
def row_locked(side):
    [daemon] = side.relay.processes
    with psycopg.connect(side.database.url) as conn:
        daemon.freeze()
        ids = side.probe()
        conn.execute("SELECT FROM outbox WHERE event_id = ANY (%s) FOR UPDATE", [ids])
        daemon.thaw()
        yield ids


def _keep_a_sink_trying(side):
    """A sink meets its database's outage only with a record in hand."""
    if isinstance(side, Sinking):
        side.probe()


@contextlib.contextmanager
def postgres_down(server, side):
    server.crash()
    _keep_a_sink_trying(side)
    yield
    server.start()


@contextlib.contextmanager
def failing_over(server, side):
    with server.failover():
        _keep_a_sink_trying(side)
        yield


def publisher_killed(side, ready):
    victim = side.start()
    ready()
    for _ in range(3):
        side.freeze_in_a_batch(victim)
        successor, ids = side.launch().wait_ready(), side.probe()
        time.sleep(1.5)  # until it polls at its idle pace
        killed = time.monotonic()
        victim.kill()
        yield side.wait(ids) - killed
        victim = successor


def publisher_frozen(side, ready):
    victim = side.start()
    ready()
    for _ in range(3):
        frozen = side.freeze_in_a_batch(victim)
        successor = side.launch()
        yield side.wait(side.probe()) - frozen
        victim.kill()
        victim = successor


def publisher_vanishes(side, ready):
    """It dies in a batch, and PostgreSQL is not told."""
    link = side.enter_context(Proxy(side.database.port))
    side.url = side.database.url_through(link.port)
    victim, side.url = side.start(), side.database.url
    ready()
    vanished = side.freeze_in_a_batch(victim)
    link.silence()
    victim.kill()
    side.launch()
    yield side.wait(side.probe()) - vanished


def postgres_silent(side, ready):
    """The first host of two goes silent for good. Both lead to one server."""
    link, port = side.enter_context(Proxy(side.database.port)), side.database.port
    side.url = side.url.replace(f":{port}/", f":{link.port},127.0.0.1:{port}/")
    side.start()
    ready()
    link.silence()
    yield _until(side, side.probe())


def member_killed(side, ready):
    member = side.start_two()
    ready()
    member.kill()
    yield _until(side, side.probe())


def member_frozen(side, ready):
    member = side.start_two()
    ready()
    frozen = side.freeze_in_a_batch(member)
    yield side.wait(side.probe()) - frozen


def static_member_restarted(side, ready):
    """From the moment that the new process logs its start."""
    side.relay.command = PYTHON_M_RELAY
    member = side.launch(static_membership=True)
    side.wait(side.probe())
    ready()
    for _ in range(3):
        member.kill()
        ids, member = side.probe(), side.launch(static_membership=True)
        wait_until(member.logs, _PATIENCE, "its first log line", 0.02)
        yield _until(side, ids)


def commit_unanswered(side, ready):
    link = side.enter_context(Proxy(side.database.port))
    side.url = side.database.url_through(link.port)
    side.database.execute(_SLOW)
    side.start()
    ready()
    for _ in range(3):
        committing = side.probe([0], "slow")
        wait_until(lambda: side.database.value(_SLEEPING), _PATIENCE, "a COMMIT", 0.02)
        link.cut()
        side.wait(committing)
        link.restore()
        yield _until(side, side.probe())


def partition_added(side, ready):
    side.start()
    ready()
    for count in (3, 4, 5):
        side.topics.admin.create_partitions([NewPartitions(side.topic, count)])[side.topic].result(60)
        added = time.monotonic()
        wait_until(lambda count=count: len(side.topics.partitions(side.topic)) == count)
        side.topics = Topics(side.topics.brokers)  # a producer that knows the partition
        yield side.wait(side.probe([count - 1])) - added


def matching_topic_created(side, ready):
    prefix = side.topic
    side.launch(topics=[f"{prefix}*"])
    side.wait(side.probe())
    ready()
    for number in range(3):
        created = time.monotonic()
        side.topic = side.topics.create(f"{prefix}-{number}", partitions=2)
        yield side.wait(side.probe()) - created


class KafkaOutages:
    """A scene that a publisher and a sink play together, since they share the broker."""

    def __init__(self, begin, end):
        self._begun, self._ended = (threading.Barrier(2, action, _PATIENCE) for action in (begin, end))

    def __call__(self, side, ready):
        side.start()
        ready()
        for seconds in OUTAGES[::2]:
            self._begun.wait()
            waiting = side.probe() if isinstance(side, Publishing) else []
            time.sleep(seconds)
            assert not side.database.value(side.ARRIVED, [waiting]), "The fault stopped nothing"
            self._ended.wait()
            back = time.monotonic()
            side.topics = Topics(
                side.topics.brokers, {"log_level": 0}
            )  # a producer with no back-off to wait out
            yield side.wait(waiting or side.probe()) - back


def _outages(fault):
    return partial(after_outages, fault=fault)


# The fault, the bound in seconds, the side and the scene.
SCENES = (
    ("A publisher is killed", 0.1, Publishing, publisher_killed),
    ("A publisher freezes", 15, Publishing, publisher_frozen),
    ("A publisher's host vanishes", 15, Publishing, publisher_vanishes),
    ("The table is missing", 5, Publishing, partial(after_server_outages, fault=table_missing)),
    ("PostgreSQL is read-only", 5, Publishing, _outages(read_only)),
    ("A right is missing", 5, Publishing, _outages(right_revoked)),
    ("The first of two hosts goes silent", 20 + 5, Publishing, postgres_silent),
    ("A topic is missing", 6, Publishing, _outages(topic_missing)),
    ("A row is locked", 1, Publishing, _outages(row_locked)),
    ("A member is killed", SESSION_TIMEOUT + REBALANCE, Sinking, member_killed),
    ("A member freezes in a batch", SESSION_TIMEOUT + REBALANCE, Sinking, member_frozen),
    ("A static member restarts", 0, Sinking, static_member_restarted),
    ("PostgreSQL is read-only", 5, Sinking, _outages(read_only)),
    ("The first of two hosts goes silent", 30 + 5, Sinking, postgres_silent),
    ("The answer to a COMMIT is lost", 5, Sinking, commit_unanswered),
    ("A partition is added", 5 + REBALANCE, Sinking, partition_added),
    ("A matching topic is created", 2 + REBALANCE, Sinking, matching_topic_created),
)
KAFKA_BOUNDS = {Publishing: 10, Sinking: 5}


def bounds(lab, report):
    def play(plays):
        """No clock starts until every scene's daemons are up."""
        barrier = threading.Barrier(len(plays), timeout=_PATIENCE)
        with ThreadPoolExecutor(len(plays)) as pool:
            tries = [pool.submit(list, scene(side, barrier.wait)) for _, _, side, scene in plays]
        for each in tries:
            with contextlib.suppress(threading.BrokenBarrierError):  # which only follows from another error
                each.result()
        for (fault, bound, side, _), seconds in zip(plays, tries, strict=True):
            name = f"{'Publisher' if isinstance(side, Publishing) else 'Sink'}: {fault}"
            lab.say(f"{name}: {', '.join(f'{each:.2f}' for each in seconds.result())} s")
            report.limit(name, max(seconds.result()), bound + BATCH_TIME, "s")
            side.close()

    with contextlib.ExitStack() as stack:

        def new(kind, *brokers):
            return stack.enter_context(kind(stack.enter_context(lab.database()), *brokers))

        def on_own_server(kind, fault):
            server = stack.enter_context(HostPair({}, _DISK))
            side = stack.enter_context(kind(server.database(), lab.brokers))
            side.relay.run("migrate", database=side.database)
            side.url = server.proxied(side.url)
            return side, partial(after_server_outages, fault=partial(fault, server))

        links = []
        kafka = stack.enter_context(
            Kafka(advertise=lambda port: links.append(stack.enter_context(Proxy(port))) or links[0].port)
        )

        def on_own_broker(name, scene):
            addresses = kafka.bootstrap, kafka.listener("INTERNAL")
            return [(name, bound, new(kind, *addresses), scene) for kind, bound in KAFKA_BOUNDS.items()]

        plays = [(fault, bound, new(kind, lab.brokers), scene) for fault, bound, kind, scene in SCENES]
        for name, fault in (("PostgreSQL is down", postgres_down), ("PostgreSQL fails over", failing_over)):
            plays += [(name, 5, *on_own_server(kind, fault)) for kind in (Publishing, Sinking)]
        plays += on_own_broker("Kafka is silent", KafkaOutages(links[0].silence, links[0].restore))
        play(plays)
        play(on_own_broker("Kafka is down", KafkaOutages(kafka.brokers[0].kill, kafka.brokers[0].start)))

        three = stack.enter_context(Kafka(3))
        scene = _outages(partial(leader_missing, three.brokers[-1]))
        play([("A partition has no leader", 6, new(Publishing, three.bootstrap), scene)])
