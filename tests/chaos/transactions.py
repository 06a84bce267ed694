"""Faults aimed at Kafka transactions. Left to chance, few would hit the owner, and hardly any a batch in doubt."""

import contextlib
import random
import socket
import struct
import time
from collections import Counter
from functools import partial

import psycopg

from tests.chaos.faults import BROKER_SUBJECT, Fault, Missed, frozen, kill_broker
from tests.support.waiting import wait_until

# When a publisher's session is to end. Each has a sequence and a trigger in triggers.py.
MOMENTS = ("before", "after")
COORDINATOR_FAULTS = ("coordinator SIGKILL", "coordinator SIGSTOP")
SESSION_FAULTS = tuple(f"session ends {moment} Kafka's commit" for moment in MOMENTS)

_PATIENCE = 300
_AIMING_TIME = 3
_COMMIT_TIME = 0.02
_FIND_COORDINATOR = 10
_BUSIEST_ID = "SELECT transactional_id FROM relay.intents ORDER BY number DESC LIMIT 1"
_IN_DOUBT = "SELECT sender, number FROM relay.intents WHERE state = 'open'"


class TransactionFaults:
    """For the transactional outbox in `source`, whose publishers are in `fleet`."""

    def __init__(self, rig, fleet, source):
        self._rig, self._fleet, self._source = rig, fleet, source

    def faults(self):
        kill, freeze = COORDINATOR_FAULTS
        faults = [
            Fault(kill, 4, BROKER_SUBJECT, lambda: kill_broker(self._coordinator()), 3),
            Fault(freeze, 4, BROKER_SUBJECT, lambda: frozen(self._coordinator().process), 8),
        ]
        for kind, moment in zip(SESSION_FAULTS, MOMENTS, strict=True):
            faults.append(Fault(kind, 4, "a session", partial(self.end_session, moment), 0))
        for name in self._fleet.daemons:
            if name.startswith("publisher"):
                is_owner = partial(self._is_owner, name)
                faults.append(
                    Fault("owner SIGSTOP in doubt", 8, name, partial(self._freeze, name), 20, is_owner)
                )
                if name not in self._fleet.spared:
                    faults.append(
                        Fault("owner SIGKILL in doubt", 8, name, partial(self._kill, name), 2, is_owner)
                    )
        return faults

    @contextlib.contextmanager
    def end_session(self, moment, provoke=lambda: None):
        """Ends the session of the next batch: after its intent, and just before or after its Kafka commit."""
        sequence = f"end_session_{moment}"
        _wait_for(lambda: self._source.value(f"SELECT setval('{sequence}', 1)"), "PostgreSQL")
        provoke()
        _wait_for(lambda: not self._source.value(f"SELECT last_value FROM {sequence}"), "a batch")
        yield

    def _coordinator(self):
        """The broker that coordinates the transactions of the busiest sender."""

        brokers = {broker.id: broker for broker in self._rig.kafka.brokers}

        def find():
            asked, name = random.choice(self._rig.kafka.brokers), self._source.value(_BUSIEST_ID)
            return name and brokers.get(find_coordinator(asked.ports["INTERNAL"], name))

        return _wait_for(find, "a transaction coordinator")

    def _is_owner(self, name):
        with contextlib.suppress(psycopg.OperationalError, KeyError):
            owner = self._source.value("SELECT publisher FROM relay.owners") or ""
            return owner.endswith(f"process {self._fleet.daemons[name].pid}")
        return False

    @contextlib.contextmanager
    def _kill(self, name):
        in_doubt = freeze_in_doubt(self._fleet.daemons[name], self._source)
        self._fleet.take(name).kill()
        yield
        self._fleet.start(name)
        if not in_doubt:
            raise Missed("relay SIGKILL")

    @contextlib.contextmanager
    def _freeze(self, name):
        daemon = self._fleet.daemons[name]
        in_doubt = freeze_in_doubt(daemon, self._source)
        with frozen(daemon):
            yield
        if not in_doubt:
            raise Missed("relay SIGSTOP")


def freeze_in_doubt(daemon, database):
    """Freezes an owner between an intent and its settlement, and returns True.

    If it sends nothing for a while, it is frozen anywhere.
    """
    deadline = time.monotonic() + _AIMING_TIME
    with contextlib.suppress(psycopg.OperationalError), psycopg.connect(database.url) as conn:
        conn.autocommit = True
        while time.monotonic() < deadline:
            if conn.execute(_IN_DOUBT).rowcount:
                # At once, it would nearly always be before Kafka's commit.
                time.sleep(random.uniform(0, _COMMIT_TIME))
                daemon.freeze()
                time.sleep(0.05)  # for a COMMIT that was on its way
                if conn.execute(_IN_DOUBT).rowcount:
                    return True
                daemon.thaw()
            time.sleep(0.001)
    daemon.freeze()
    return False


def find_coordinator(port, transactional_id):
    """A broker's id, or -1 while there is none. librdkafka has no call for this, so it is version 1 of the request."""
    key = transactional_id.encode()
    request = struct.pack(f"!hhihh{len(key)}sb", _FIND_COORDINATOR, 1, 0, 0, len(key), key, 1)
    with socket.create_connection(("127.0.0.1", port), 5) as broker, broker.makefile("rb") as answer:
        broker.sendall(struct.pack("!i", len(request)) + request)
        _size, _correlation, _throttle, _error, message = struct.unpack("!iiihh", answer.read(16))
        answer.read(max(message, 0))
        return struct.unpack("!i", answer.read(4))[0]


def count_protocol_steps(fleet):
    """How often the publishers, dead ones included, went through the protocol's rarer steps."""
    lines = [line for process in fleet.relay.processes for line in process.logs()]
    seen = Counter((line.get("event"), line.get("committed")) for line in lines)
    return {
        "takeovers": seen["took_over", None],
        "batches resolved as committed": seen["batch_resolved", True],
        "batches resolved as aborted": seen["batch_resolved", False],
        "fencings": seen["fenced", None],
    }


def _wait_for(condition, what):
    def attempt():
        with contextlib.suppress(psycopg.OperationalError, OSError, struct.error):
            return condition()

    return wait_until(attempt, _PATIENCE, what)
