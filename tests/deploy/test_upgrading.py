"""The manual's steps for hosts, word for word: two hosts go from 0.1.0 to this version and back under load."""

import os
import re
import sys
from importlib.metadata import version

import pytest

from relay.sandbox import free_port
from tests.deploy.support import DIRECT, UPGRADING, blocks, commands, run
from tests.released import application
from tests.released.scenes import effects
from tests.support.checker import check, check_topic
from tests.support.runner import ROOT, to_toml
from tests.support.topics import unique_name
from tests.support.waiting import wait_until
from tests.support.writers import Writers

pytestmark = [pytest.mark.deployed, pytest.mark.timeout(1800)]


class Host:
    """A folder in place of /opt and /etc, with the unit's command as a process."""

    def __init__(self, workspace, name, url, settings):
        self._workspace, self._root, self._port = workspace, workspace.path / name, free_port()
        self._env = {key: value for key, value in os.environ.items() if not key.startswith("RELAY_")}
        self._env["PATH"] = f"{os.path.dirname(sys.executable)}{os.pathsep}{self._env['PATH']}"
        folder = self._root / "etc/relay"
        folder.mkdir(parents=True)
        settings = settings | {"http": {"listen": f"127.0.0.1:{self._port}"}}
        (folder / "orders.toml").write_text("".join(f"{k} = {to_toml(v)}\n" for k, v in settings.items()))
        (folder / "orders.url").write_text(url)
        (folder / "application.py").symlink_to(application.__file__)

    def follow(self, lines, checkout):
        for line in lines:
            line = re.sub(r"/(opt|etc)/relay", rf"{self._root}\g<0>", line)
            match line.split():
                case ["systemctl", "stop", "relay@orders"]:
                    assert self.daemon.stop() == 0, self.daemon.log.read_text()
                case ["systemctl", "start", "relay@orders"]:
                    self._start()
                case ["export", *assignments]:
                    self._env |= dict(each.split("=") for each in assignments)
                case _:
                    assert "systemctl" not in line
                    run("sh", "-c", line, cwd=checkout, env=self._env, timeout=900)

    def _start(self):
        env = {"RELAY_CONFIG": "orders.toml", "RELAY_DATABASE_URL_FILE": "orders.url"}
        env = {key: f"{self._root}/etc/relay/{file}" for key, file in env.items()}
        command = [self._root / "opt/relay/bin/relay", "run"]
        self.daemon = self._workspace.start(self._root.name, command, env=env)

    def metrics(self):
        self.daemon.check_running()
        try:
            with DIRECT.open(f"http://127.0.0.1:{self._port}/metrics", timeout=30) as response:
                return response.read().decode()
        except OSError:
            return ""

    def wait_for_work(self, expected_version):
        """Until this host's process has both published and applied events."""
        names = ("relay_outbox_published_total", "relay_sink_applied_total")
        wait_until(
            lambda: all(re.search(rf"^{name}\S* [1-9]", self.metrics(), re.MULTILINE) for name in names),
            120,
            interval=0.5,
        )
        assert f'relay_build_info{{version="{expected_version}"}}' in self.metrics()


def test_two_hosts_upgrade_and_go_back(relay, released_tree, empty_database, topics, topic):
    database = empty_database
    database.execute(application.TABLES)
    settings = {
        "kafka": {"brokers": relay.brokers},
        "outbox": {"topic": topic},
        "sinks": {unique_name(): {"topics": [topic], "python": "application:apply"}},
    }
    hosts = [Host(relay.workspace, name, database.url, settings) for name in ("first", "second")]
    files = "RELAY_CONFIG=/etc/relay/orders.toml RELAY_DATABASE_URL_FILE=/etc/relay/orders.url"
    for host in hosts:
        install = "python3 -m venv /opt/relay && /opt/relay/bin/pip install ."
        migrate = f"{files} /opt/relay/bin/relay migrate"
        host.follow([install, migrate, "systemctl start relay@orders"], released_tree)

    steps = commands(UPGRADING, "On hosts")
    once = blocks(UPGRADING, "console", "On hosts")[0].count("\n")
    with Writers(database, threads=2, rate=20) as writers:
        for host in hosts:
            host.wait_for_work("0.1.0")
        hosts[0].follow(steps[:once], ROOT)
        for host in hosts:
            host.follow(steps[once:], ROOT)
            host.wait_for_work(version("outbox-relay"))
        for host in hosts:
            host.follow(commands(UPGRADING, "Back, on hosts"), released_tree)
            host.wait_for_work("0.1.0")

    committed = writers.committed()
    wait_until(lambda: len(effects(database)) >= len(committed))
    assert [host.daemon.stop() for host in hosts] == [0, 0]
    records = topics.read(topic)
    check_topic(committed, records).assert_clean()
    assert len(records) == len(committed)
    check(committed, effects(database)).assert_clean()
