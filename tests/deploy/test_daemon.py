"""The daemon as an operator meets it: endpoints, logs, signals and exit codes."""

import contextlib
import errno
import json
import re
import signal
import socket
import struct
import sys
import time

import pytest

from relay.config.model import DEFAULT_LISTEN
from relay.sandbox import Kafka, free_port
from tests.deploy.support import catalogue, emit, family_of, unpublished
from tests.support.proxy import Proxy
from tests.support.runner import ROOT
from tests.support.topics import Topics, unique_name

# Runs the command with its stderr on a terminal, and copies what that shows to stdout.
ON_A_TERMINAL = """
import os, pty, sys
sys.exit(os.waitstatus_to_exitcode(pty.spawn([sys.executable, "-m", "relay", *sys.argv[1:]])))
"""


def test_endpoints_follow_outages_of_both_servers(relay, database):
    with Kafka() as kafka, Proxy(database.port) as proxy:
        topic, sink = Topics(kafka.bootstrap).create(partitions=1), "view"
        relay.brokers = kafka.bootstrap
        settings = {
            "outbox": {"topic": topic},
            "sinks": {sink: {"topics": [topic]}},
            "database": {"timeout": "10m"},
        }
        proxy.cut()
        daemon = relay.start("run", database=database.url_through(proxy.port), settings=settings)

        def wait_for_readiness(*silent):
            text = "".join(f"{name} does not answer\n" for name in silent)
            daemon.wait_for(lambda: daemon.get("/readyz") == ((503, text) if silent else (200, "ok\n")))
            assert daemon.get("/healthz") == (200, "ok\n")
            for name in ("database", "kafka"):
                assert daemon.metric("relay_dependency_up", dependency=name) == (name not in silent)

        wait_for_readiness("database")
        # Although the database has never answered. A partition's lag exists only while it is assigned.
        expected = {name for name in catalogue() if not name.startswith("relay_saga_")}
        missing = expected - {family_of(sample.name) for sample in daemon.metrics()}
        assert missing == {"relay_sink_lag_records"}
        daemon.wait_for(lambda: daemon.metric("relay_outage", loop="outbox-keeper") == 1)
        assert daemon.metric("relay_errors_total", kind="database") > 0
        assert daemon.metric("relay_sink_unassigned_seconds_total") > 0

        proxy.restore()
        wait_for_readiness()
        daemon.wait_for(lambda: daemon.metric("relay_sink_assigned_partitions") == 1)

        # Every query now hangs for ten minutes, so a scrape that made one would not come back.
        proxy.silence()
        assert daemon.metric("relay_outbox_backlog_events") == 0
        assert daemon.get("/healthz")[0] == 200
        proxy.cut()
        wait_for_readiness("database")
        proxy.restore()

        kafka.brokers[0].process.freeze()
        emit(database, 3)
        wait_for_readiness("kafka")
        daemon.wait_for(lambda: daemon.metric("relay_outbox_backlog_events") == 3)
        assert daemon.metric("relay_outbox_oldest_age_seconds") > 0
        kafka.brokers[0].process.thaw()
        wait_for_readiness()
        daemon.wait_for(lambda: daemon.metric("relay_sink_applied_total") == 3)
        assert daemon.metric("relay_parked_events") == 0
        assert daemon.logs("outage_over", loop="probe-kafka")
        assert daemon.stop() == 0


def test_a_taken_default_port_warns_and_a_taken_set_port_is_bad_configuration(relay, database, topic):
    host, _, port = DEFAULT_LISTEN.partition(":")
    with contextlib.ExitStack() as listeners:
        try:
            listeners.enter_context(socket.create_server((host, int(port))))
        except OSError as error:
            assert error.errno == errno.EADDRINUSE
        emit(database, topic=topic)
        unset = {"RELAY_HTTP_LISTEN": None}
        done = relay.run("publish", "--drain", database=database, env=unset)
        assert done.logs("http_off", level="warning", listen=DEFAULT_LISTEN)
        assert unpublished(database) == 0

        refused = relay.run("publish", "--listen", DEFAULT_LISTEN, database=database, expect=78)
        [failure] = refused.logs("failed", exit_code=78)
        assert f"http.listen: cannot listen on {DEFAULT_LISTEN}" in failure["error"]


def test_exit_codes_tell_usage_configuration_and_failure_apart(relay, empty_database):
    assert "Give both" in relay.run("publish", "--timeout", "1s", database=empty_database, expect=2).stderr
    [failure] = relay.run("publish", database=empty_database, expect=78).logs("failed")
    assert "Run `relay migrate`" in failure["error"]
    with Proxy(empty_database.port) as proxy:
        proxy.cut()
        url = empty_database.url_through(proxy.port)
        [failure] = relay.run("publish", "--drain", "--timeout", "0.5s", database=url, expect=1).logs(
            "failed"
        )
    assert "Not drained after 0.5 s" in failure["error"]


HANDLERS = """
import logging, time

def noisy(event, conn):
    logging.getLogger("shop").warning("saw %s", event.aggregate_id)
    raise ValueError(event.aggregate_id)

def slow_echo(event, conn):
    print("handling", flush=True)
    while not conn.execute("SELECT count(*) FROM go_on").fetchone()[0]:
        time.sleep(0.05)
    conn.execute("SELECT relay.emit('order', 'ORD-1', 'Echo', '{}')")
"""
ESCAPE = "ORD\x1b[2J"


@pytest.fixture
def noisy_sink(relay, topics, topic):
    """Arguments and settings of a sink that logs and parks an event with a terminal escape in its key."""
    relay.workspace.write("handlers.py", HANDLERS)
    topics.produce(topic, [{"key": ESCAPE, "value": "{}"}])
    name = unique_name()
    return ["sink", name], {"sinks": {name: {"topics": [topic], "python": "handlers:noisy"}}}


def test_every_log_line_is_json_off_a_terminal(relay, database, noisy_sink):
    arguments, settings = noisy_sink
    daemon = relay.start(*arguments, database=database, settings=settings).wait_ready()
    with socket.create_connection(("127.0.0.1", daemon.port)) as check:  # hangs up as a load balancer does
        check.sendall(b"GET /hea")
        check.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    assert daemon.get("/") == (404, "Try /metrics, /healthz or /readyz.\n")
    daemon.wait_for_log("parked", level="warning", aggregate_id=ESCAPE)
    assert daemon.stop(signal.SIGINT) == 0

    lines = [json.loads(line) for line in daemon.stderr.splitlines()]
    assert all({"event", "level", "timestamp"} <= line.keys() for line in lines)
    assert daemon.logs(f"saw {ESCAPE}", logger="shop")
    assert daemon.logs("stopping", signal="SIGINT")
    assert lines[-1]["event"] == "stopped"
    assert daemon.stdout == ""


def test_a_terminal_gets_coloured_text_that_events_cannot_steer(relay, database, noisy_sink):
    arguments, settings = noisy_sink
    relay.command = [sys.executable, "-c", ON_A_TERMINAL]
    options = {"database": database, "settings": settings, "env": {"NO_COLOR": None}}
    shown = relay.run(*arguments, "--drain", expect=3, **options).stdout
    plain, colours = re.subn(r"\x1b\[[0-9;]*m", "", shown)
    assert colours > 0
    assert re.search(r"\[warning *\] needs_attention", plain)
    assert r"saw ORD\x1b[2J" in plain
    assert "\x1b" not in plain
    assert '{"' not in plain


def test_drain_on_stop_publishes_the_backlog_and_what_a_sinks_last_batch_emits(
    relay, database, topics, topic
):
    relay.workspace.write("handlers.py", HANDLERS)
    database.execute("CREATE TABLE go_on ()")
    commands = topics.create(partitions=1)
    topics.produce(commands, [{"key": "ORD-1", "value": "{}"}])
    settings = {
        "outbox": {"topic": topic, "drain_on_stop": "2m", "batch_size": 5},
        "daemon": {"grace": "2m"},
        "sinks": {unique_name(): {"topics": [commands], "python": "handlers:slow_echo"}},
    }
    daemon = relay.start("run", database=database, settings=settings)
    daemon.wait_for(lambda: "handling" in daemon.stdout)
    daemon.signal(signal.SIGTERM)
    daemon.wait_for_log("fetching_stopped")
    emit(database, 50, aggregate="ORD-2")
    daemon.wait_for(lambda: unpublished(database) == 0)
    database.execute("INSERT INTO go_on DEFAULT VALUES")
    assert daemon.wait(120) == 0
    assert daemon.logs("drained_on_stop", complete=True)
    assert topics.count(topic) == 51


@pytest.mark.parametrize(("limit", "signals"), [("1s", 1), ("10m", 2)])
def test_drain_on_stop_ends_at_its_limit_or_a_second_signal(relay, database, limit, signals):
    emit(database)
    with Proxy(free_port()) as no_kafka:
        no_kafka.cut()
        settings = {"outbox": {"drain_on_stop": limit}, "kafka": {"brokers": f"127.0.0.1:{no_kafka.port}"}}
        daemon = relay.start("publish", database=database, settings=settings)
        daemon.wait_for_log("started")
        for _ in range(signals):
            daemon.signal(signal.SIGTERM)
            daemon.wait_for_log("stopping")
        code = daemon.wait(120)
    # After a second signal the daemon waits for no loop, and says so if one was still at work.
    assert code == (1 if signals == 2 and daemon.logs("stopped_at_once") else 0)
    assert daemon.logs("drained_on_stop", level="warning", complete=False)
    assert unpublished(database) == 1


def test_the_manuals_budget_of_connections_is_what_the_server_sees(relay, database, topics):
    manual = (ROOT / "docs/deployment.md").read_text()

    def budget(part, workers=0):
        [(per_worker, fixed)] = re.findall(rf"^\| {part} \| (`[\w.]+` \+ )?(\d+) \|", manual, re.MULTILINE)
        return bool(per_worker) * workers + int(fixed)

    topic = topics.create(partitions=2)
    sinks = {
        unique_name(): {"topics": [topic], "retention": "7d", "workers": 2},
        unique_name(): {"topics": [topic], "sagas": True},
    }
    outbox = {"retention": "7d", "workers": 4}
    daemon = relay.start("run", database=database, settings={"outbox": outbox, "sinks": sinks})
    expected = (
        budget("Every daemon") + budget("Publisher", 4) + budget("Each sink", 2) + budget("Each sink", 1)
    )
    expected += budget("A sink with `sagas`, further") + 2 * budget("Each `retention` that is set")
    query = "SELECT count(*) FROM pg_stat_activity WHERE datname = %s AND application_name = 'outbox-relay'"
    conn = database.connect(autocommit=True)

    def as_budgeted():
        return conn.execute(query, [database.name]).fetchone()[0] == expected

    daemon.wait_for(as_budgeted, what=f"{expected} connections")
    # Again after some cycles, in case the count was only passing through.
    since = time.time()
    for loop in ("probe-database", "outbox-keeper", "retention-keys"):
        daemon.wait_for(
            lambda loop=loop: daemon.metric("relay_last_cycle_timestamp_seconds", loop=loop) > since
        )
    daemon.wait_for(as_budgeted, what=f"{expected} connections")


LITTERING = """
import pathlib, weakref

class Cycle:
    pass

def handle(event, conn):
    cycle = Cycle()
    cycle.itself = cycle
    weakref.finalize(cycle, pathlib.Path(__file__).with_name("freed").touch)
"""


def test_garbage_in_a_cycle_is_freed_although_there_is_little_of_it(relay, database, topics, topic):
    (relay.folder / "littering.py").write_text(LITTERING)
    topics.produce(topic, [{"key": b"A", "value": b"{}"}])
    settings = {"sinks": {(name := unique_name()): {"topics": [topic], "python": "littering:handle"}}}
    relay.start("sink", name, database=database, settings=settings).wait_for((relay.folder / "freed").exists)
