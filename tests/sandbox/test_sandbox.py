import contextlib
import os
import re
import signal
import sys
import tempfile
from pathlib import Path

import psutil
import psycopg
import pytest
from confluent_kafka import Producer

from relay.sandbox import Postgres, SandboxError, Workspace, downloads
from tests.support.databases import Database
from tests.support.proxy import Proxy
from tests.support.runner import PYTHON_M_RELAY
from tests.support.topics import Topics
from tests.support.waiting import wait_until
from tests.support.writers import COMMON_OUTBOX, Writers


@pytest.fixture
def temporary():
    """Unlike tmp_path, open to the unprivileged user that runs root's PostgreSQL."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


def alive(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def start_sandbox(relay, temporary, *arguments):
    relay.command = PYTHON_M_RELAY
    sandbox = relay.start("sandbox", *arguments, env={"TMPDIR": temporary})
    sandbox.wait_for(lambda: "Ready" in sandbox.stderr, 180)
    variables = dict(re.findall(r"^export (\w+)=(.+)$", sandbox.stdout, re.MULTILINE))
    return sandbox, variables, psutil.Process(sandbox.pid).children(recursive=True)


def test_the_printed_servers_work_on_loopback_and_ctrl_c_removes_them(relay, temporary):
    sandbox, variables, family = start_sandbox(relay, temporary)
    with psycopg.connect(variables["RELAY_DATABASE_URL"]) as conn:
        conn.execute("CREATE TABLE mine ()")
        assert conn.execute("SHOW is_superuser").fetchone() == ("off",)

    brokers = variables["RELAY_KAFKA_BROKERS"]
    producer = Producer({"bootstrap.servers": brokers, "transactional.id": "one"})
    producer.init_transactions(60)
    for value, end in ((b"aborted", producer.abort_transaction), (b"kept", producer.commit_transaction)):
        producer.begin_transaction()
        producer.produce("created-on-first-use", value, partition=0)
        producer.flush(60)
        end(60)
    del producer, end
    assert [r.value for r in wait_until(lambda: Topics(brokers).read("created-on-first-use"))] == [b"kept"]

    servers = [p for p in psutil.Process(sandbox.pid).children() for p in p.children()]
    listening = [c.laddr.ip for p in servers for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
    assert listening == ["127.0.0.1"] * 4
    assert sandbox.stop(signal.SIGINT) == 0
    assert alive(family) == []
    assert list(temporary.iterdir()) == []


@pytest.mark.long
def test_three_brokers_replicate_and_nothing_survives_sigkill_even_if_frozen(relay, temporary):
    sandbox, variables, family = start_sandbox(relay, temporary, "--brokers", "3")
    topics = Topics(variables["RELAY_KAFKA_BROKERS"])
    topic = topics.create(partitions=1)
    topics.produce(topic, [{"value": b"kept"}])
    assert len(topics.admin.list_topics(topic, timeout=60).topics[topic].partitions[0].replicas) == 3
    del topics

    servers = [process for process in alive(family) if process.name() in ("java", "postgres")]
    assert [process.name() for process in servers].count("java") == 3
    for process in servers:
        process.suspend()
    sandbox.kill()
    wait_until(lambda: not alive(family), what="the servers to end")
    assert list(temporary.iterdir()) == []


def test_a_process_outlives_the_thread_that_started_it_but_not_a_crash_of_its_owner(temporary):
    script = """
import os, signal, threading, time
from relay.sandbox import Workspace
workspace, started = Workspace(), []
thread = threading.Thread(target=lambda: started.append(workspace.start("nap", ["sleep", "600"])))
thread.start()
thread.join()
workspace.start("other", ["true"]).check_success()
started[0].check_running()
signal.signal(signal.SIGUSR1, lambda *_: os._exit(70))
print("ready", flush=True)
time.sleep(600)
"""
    with Workspace() as workspace:
        env = os.environ | {"TMPDIR": str(temporary)}
        owner = workspace.start("owner", [sys.executable, "-c", script], env=env)
        owner.wait_ready(lambda: owner.log.read_text() == "ready\n")
        family = psutil.Process(owner.pid).children(recursive=True)
        assert "sleep" in [process.name() for process in family]
        assert owner.stop(signal.SIGUSR1) == 70
        wait_until(lambda: not alive(family), what="the owner's processes to end")
    assert list(temporary.iterdir()) == []


def test_postgres_keeps_its_port_and_commits_through_a_crash_a_restart_and_a_cut():
    with Postgres({"wal_level": "logical"}) as postgres, Proxy(postgres.port) as proxy:
        database = Database(postgres.superuser_url)
        database.execute(COMMON_OUTBOX)
        assert database.value("SHOW wal_level") == "logical"
        with Writers(database.url_through(proxy.port)) as writers:

            def more_is_written():
                goal = len(writers.acknowledged) + 20
                wait_until(lambda: len(writers.acknowledged) > goal)

            for interrupt in (postgres.crash, postgres.stop):
                more_is_written()
                interrupt()
                postgres.start()
            for interrupt, error in ((proxy.cut, "closed"), (proxy.silence, "timeout")):
                more_is_written()
                interrupt()
                with pytest.raises(psycopg.OperationalError, match=error):
                    psycopg.connect(writers.url, connect_timeout=2)
                proxy.restore()
            more_is_written()
        assert postgres.process.log.read_text().count("automatic recovery") == 1
        committed = {event.id for event in writers.committed()}
        assert set(writers.acknowledged) <= committed == set(database.column("SELECT event_id FROM outbox"))


def test_a_server_that_cannot_start_says_why_and_leaves_nothing():
    postgres = Postgres({"no_such_setting": 1})
    with pytest.raises(SandboxError, match="no_such_setting"), postgres:
        pass
    assert not postgres.workspace.path.exists()


def test_a_bad_version_is_refused_by_name(relay):
    refused = relay.run("sandbox", env={"RELAY_SANDBOX_POSTGRES_VERSION": "9.6"}, expect=1)
    assert "RELAY_SANDBOX_POSTGRES_VERSION must be a major version, 14 or later" in refused.stderr


def test_an_interrupted_download_starts_again_and_a_whole_one_is_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("RELAY_SANDBOX_CACHE", str(tmp_path))

    def interrupted(folder):
        (folder / "half").touch()
        raise SandboxError("interrupted")

    with pytest.raises(SandboxError):
        downloads._cached(("thing",), "thing", interrupted)
    folder = downloads._cached(("thing",), "thing", lambda folder: (folder / "whole").touch())
    assert downloads._cached(("thing",), "thing", interrupted) == folder
    assert {file.name for file in folder.iterdir()} == {".complete", "whole"}
