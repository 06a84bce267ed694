"""Admin requests while Kafka is down."""

import contextlib
import weakref
from pathlib import Path

import psutil
import pytest

from relay.config import Settings
from relay.errors import KafkaUnavailable
from relay.kafka.cluster import Cluster
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until


def test_failed_requests_leave_no_clients_behind(brokers, no_automatic_collection):
    def threads_after(failures):
        for _ in range(failures):
            with pytest.raises(KafkaUnavailable):
                cluster.ping()
        return psutil.Process().num_threads()

    with Proxy(int(brokers.rpartition(":")[2])) as dead:
        dead.cut()
        cluster = Cluster(Settings(kafka={"brokers": f"127.0.0.1:{dead.port}"}), 0.05)
        before = threads_after(2)
        assert threads_after(8) < before + 8  # each client has four


def test_a_client_that_outlasts_the_first_collection_is_freed_later(brokers, no_automatic_collection):
    cluster = Cluster(Settings(kafka={"brokers": brokers}), 30)
    cycle = [cluster.admin]
    cycle.append(cycle)
    dropped = weakref.ref(cluster.admin)

    def time_out(_admin):
        raise TimeoutError

    with pytest.raises(KafkaUnavailable):
        cluster.ask(time_out)
    cluster.ping()
    del cycle
    wait_until(lambda: cluster.admin is not None and dropped() is None)


def test_a_daemon_does_not_keep_its_first_client(relay, database, brokers):
    def admin_threads():
        """librdkafka gives each admin client one thread of this name."""
        found = set()
        for name in Path(f"/proc/{daemon.pid}/task").glob("*/comm"):
            with contextlib.suppress(OSError):
                found |= {name} if name.read_text() == "rdk:bg\n" else set()
        return found

    with Proxy(int(brokers.rpartition(":")[2])) as dead:
        dead.cut()
        relay.brokers = f"127.0.0.1:{dead.port}"
        daemon = relay.start("publish", database=database)
        first = daemon.wait_for(admin_threads)
        daemon.wait_for(lambda: not first & admin_threads())
