import contextlib
import re
import shlex
import socket
import sys
import time
from pathlib import Path

from tests.deploy.support import emit, run, unpublished
from tests.guest import manual
from tests.support.programs import program
from tests.support.runner import ROOT
from tests.support.topics import unique_name

UNIT = ROOT / "systemd/relay@.service"

# A stall is otherwise declared after no less than 90 s.
IMPATIENT = """
from relay.runtime import supervisor
supervisor._SHORTEST_STALL = 0
from relay.inbox.handlers import hangs
hangs._MOST_LOST_THREADS = 0  # as after many hangs: the handler is no longer interrupted
from relay.cli import main
main()
"""
HANGING = """
import os, time

def handle(event, conn):
    while not os.path.exists("go-on"):
        time.sleep(0.05)
"""


def directive(name):
    [value] = re.findall(rf"^{name}=(.*)", UNIT.read_text(), re.MULTILINE)
    return value


class Manager:
    """The service manager's end of NOTIFY_SOCKET."""

    def __init__(self, address):
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(address.replace("@", "\0"))
        self.env = {"NOTIFY_SOCKET": address, "WATCHDOG_USEC": 600_000}

    def receive(self):
        self.socket.settimeout(60)
        return self.socket.recv(1024).decode()

    def pending(self):
        self.socket.setblocking(False)
        messages = []
        with contextlib.suppress(BlockingIOError):
            while True:
                messages.append(self.socket.recv(1024).decode())
        return messages

    def close(self):
        self.socket.close()


def test_the_unit_verifies_cleanly_and_is_hardened(tmp_path):
    # `verify` insists that the program exists.
    unit = tmp_path / "relay@orders.service"
    unit.write_text(UNIT.read_text().replace("/opt/relay/bin", str(Path(sys.executable).parent)))
    assert run("sh", "-c", '"$0" verify "$1" 2>&1', program("systemd-analyze"), unit) == ""
    report = run(program("systemd-analyze"), "security", "--offline=true", unit)
    assert float(re.search(r"Overall exposure level for \S+ (\d+\.\d)", report)[1]) <= 2.5


def test_the_manuals_steps_make_what_the_unit_reads():
    """`./dev guest` runs these steps, the first of them before the guest boots."""
    installing, *later = manual.install_steps()
    command, _, settings, _ = shlex.split(directive("ExecStart").replace("%i", "orders"))
    url = directive("LoadCredential").partition(":")[2].replace("%i", "orders")
    assert f"{Path(command).with_name('pip')} install" in installing
    assert re.findall(r"> ([\w/.]+)", "\n".join(later)) == [settings, url]
    assert later[-1] == "systemctl enable --now relay@orders"
    assert "LoadCredential=" in manual.kafka_password_drop_in()


def test_the_units_command_reads_its_credential_and_notifies(relay, database, topic):
    def expanded(text):
        text = text.replace("/etc/relay", str(relay.folder))
        return text.replace("%i", "orders").replace("%d", str(relay.folder))

    relay.workspace.write("orders.toml", f'[outbox]\ntopic = "{topic}"\ndrain_on_stop = "40s"\n')
    relay.workspace.write(directive("LoadCredential").partition(":")[0], f"{database.url}\n")
    variable, _, value = expanded(directive("Environment")).partition("=")
    arguments = shlex.split(expanded(directive("ExecStart")))[1:]
    emit(database)
    with contextlib.closing(Manager(str(relay.folder / "notify"))) as manager:
        daemon = relay.start(*arguments, env={variable: value, **manager.env})
        assert [manager.receive() for _ in range(3)] == ["READY=1", "WATCHDOG=1", "WATCHDOG=1"]
        daemon.wait_for(lambda: manager.pending() and unpublished(database) == 0)
        daemon.signal(15)
        while (message := manager.receive()) == "WATCHDOG=1":
            pass
        assert message == f"STOPPING=1\nEXTEND_TIMEOUT_USEC={(40 + 20 + 5) * 10**6}"
        assert daemon.wait(120) == 0


def test_a_hung_handler_stops_the_watchdog_and_fails_healthz(relay, database, topics, topic):
    relay.command = [sys.executable, "-c", IMPATIENT]
    relay.workspace.write("hanging.py", HANGING)
    sink = unique_name()
    settings = {
        "database": {"timeout": 2},
        "outbox": {"produce_timeout": 1},
        "sinks": {sink: {"topics": [topic], "python": "hanging:handle", "handler_timeout": 2}},
    }
    topics.produce(topic, [{"key": "ORD-1", "value": "{}"}])
    with contextlib.closing(Manager(f"@{sink}")) as manager:
        daemon = relay.start("sink", sink, database=database, settings=settings, env=manager.env)
        assert manager.receive() == "READY=1"
        daemon.wait_for(lambda: f"sink-{sink} has not finished a step" in daemon.get("/healthz")[1])
        assert daemon.get("/healthz")[0] == 503
        assert time.time() - daemon.metric("relay_last_cycle_timestamp_seconds", loop=f"sink-{sink}") > 5
        assert set(manager.pending()) == {"WATCHDOG=1"}

        def turned():
            return daemon.metric("relay_last_cycle_timestamp_seconds", loop=f"sink-{sink}-gauges")

        # Five pings would be due by now.
        since = turned()
        daemon.wait_for(lambda: turned() > since + 1)
        assert manager.pending() == []

        relay.workspace.write("go-on", "")
        assert manager.receive() == "WATCHDOG=1"
