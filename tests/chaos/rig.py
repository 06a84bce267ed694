"""The servers and daemons that faults are done to."""

import contextlib
import threading

from relay.errors import EXIT_CONFIG
from relay.sandbox import Kafka, Postgres
from tests.chaos.handler import CRASH_STATUS, SPARED
from tests.support.databases import Database
from tests.support.proxy import Proxy
from tests.support.released import ReleasedRelay
from tests.support.runner import PYTHON_M_RELAY, QUICK_SESSIONS, Relay
from tests.support.topics import Topics

# Short, so that a fault of a few seconds outlasts them and the code behind them runs.
IMPATIENT = {
    "RELAY_DATABASE_TIMEOUT": "5",
    "RELAY_OUTBOX_PRODUCE_TIMEOUT": "2",
    "RELAY_RETRY_ATTEMPTS": "100000",
    "RELAY_RETRY_BACKOFF": "0.5",
    "RELAY_RETRY_MAX_BACKOFF": "2",
    **QUICK_SESSIONS,
}
_STOPPED = "transactions_stopped"
_REFUSED_START = "cannot be published: an outage (SQLSTATE 42"
_BROKER = {
    "auto.create.topics.enable": False,
    "broker.session.timeout.ms": 4000,
    "broker.heartbeat.interval.ms": 500,
    "replica.lag.time.max.ms": 5000,
    "controlled.shutdown.enable": False,
}
# A crash here ends processes, not the machine, so what was written without fsync is still there.
# deadlock_timeout is below every lock timeout of a handler, so that a deadlock is reported as one.
POSTGRES = {"fsync": "off", "max_connections": 200, "max_wal_size": "256MB", "deadlock_timeout": "300ms"}


class Rig(contextlib.ExitStack):
    """Three brokers and two PostgreSQL servers. Daemons reach each through a proxy; the suite goes around."""

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            undo.push(self)
            self.links = {}
            self.kafka = self.enter_context(
                Kafka(3, _BROKER, advertise=lambda port: self._link(f"broker-{len(self.links) + 1}", port))
            )
            self._start_postgres()
            self.topics = Topics(self.kafka.listener("INTERNAL"), {"log_level": 0})
            undo.pop_all()
        return self

    def _start_postgres(self):
        self.servers = [self.enter_context(Postgres(POSTGRES)) for _ in range(2)]
        for number, server in enumerate(self.servers):
            self._link(f"postgres-{number}", server.port)

    def _link(self, name, port):
        self.links[name] = self.enter_context(Proxy(port))
        return self.links[name].port

    def database(self, server):
        """A new, migrated database on server 0 or 1."""
        database = Database(self.servers[server].superuser_url)
        with contextlib.closing(Relay()) as relay:
            relay.run("migrate", database=database)
        return database

    def proxied(self, database):
        [link] = [link for link in self.links.values() if link.target == database.port]
        return database.url_through(link.port)


class Fleet(contextlib.AbstractContextManager):
    """Named daemons. None may end unless a fault ends it, or a handler that exits on purpose.

    `command` is as for `Relay`. No fault ends the `spared` daemons. The `released` ones run the released commit.
    """

    def __init__(self, rig, command=PYTHON_M_RELAY, *, spared=(), released=()):
        self.relay = Relay(rig.kafka.bootstrap, command)
        self.released_relay = ReleasedRelay(rig.kafka.bootstrap) if released else None
        for relay in self.relays():
            relay.env |= IMPATIENT
        self.daemons, self.spared, self.released = {}, set(spared), set(released)
        self._rig, self._recipes, self._lock = rig, {}, threading.RLock()

    def relays(self):
        return [relay for relay in (self.relay, self.released_relay) if relay]

    def add(self, name, *arguments, database, settings=None, env=None):
        env = (env or {}) | ({SPARED: "1"} if name in self.spared else {})
        self._recipes[name] = arguments, {"database": database, "settings": settings, "env": env}
        self.start(name)

    def start(self, name):
        arguments, options = self._recipes[name]
        self.daemons[name] = self.command(*arguments, released=name in self.released, **options)

    def command(self, *arguments, database, released=False, **options):
        """Starts any relay command, through the proxies."""
        relay = self.released_relay if released else self.relay
        with self._lock:
            return relay.start(*arguments, database=self._rig.proxied(database), http=False, **options)

    def take(self, name):
        """Hands a daemon to a fault, which is to end it and start the next."""
        with self._lock:
            self.check_running()
            return self.daemons.pop(name)

    def check_running(self):
        """Also restarts a daemon whose handler has exited, or which started while every mark failed.

        At the start, such a failure counts as bad configuration.
        """
        with self._lock:
            for name, daemon in self.daemons.copy().items():
                status = daemon.returncode
                is_expected = status == CRASH_STATUS or (
                    status == EXIT_CONFIG and _REFUSED_START in daemon.stderr
                )
                assert status is None or is_expected, f"{name} ended by itself:\n{daemon.describe()}"
                if "publish" in daemon.arguments and _STOPPED in daemon.stderr:
                    raise AssertionError(f"{name} waits for an operator: {daemon.logs(_STOPPED)}")
                if is_expected:
                    self.start(name)

    def surprises(self):
        """Errors that the relay did not know to be an outage or a bad event, and any stop of publishing."""
        processes = self.relay.processes
        return [line for each in processes for line in each.logs(kind="internal") + each.logs(_STOPPED)]

    def __exit__(self, *_):
        for relay in self.relays():
            relay.close()
