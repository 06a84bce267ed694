"""Runs `relay` as real processes."""

import json
import os
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from relay.sandbox import Workspace, free_port
from tests.support.forks import ForkedRelay
from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[2]
PYTHON_M_RELAY = (sys.executable, "-m", "relay")

# A killed sink keeps its partitions until its session times out. For the classic group protocol only.
QUICK_SESSIONS = {
    "RELAY_KAFKA_PROPERTY_SESSION_TIMEOUT_MS": "3000",
    "RELAY_KAFKA_PROPERTY_HEARTBEAT_INTERVAL_MS": "300",
}


def to_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{to_toml(key)} = {to_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(to_toml, value)) + "]"
    return json.dumps(value, default=str, ensure_ascii=False)


class RelayProcess:
    """Also has pid, returncode, wait, signal, stop, kill, freeze and thaw, from the sandbox's Process."""

    def __init__(self, process, arguments, stdout, port):
        self.process = process
        self.arguments = arguments
        self.port = port
        self._stdout = stdout

    def __getattr__(self, name):
        return getattr(self.process, name)

    @property
    def stdout(self):
        return self._stdout.read_text(errors="replace")

    @property
    def stderr(self):
        return self.process.log.read_text(errors="replace")

    def logs(self, event=None, **fields):
        """The JSON log lines so far whose event contains `event` and that have these fields."""
        lines = [json.loads(line) for line in self.stderr.split("\n")[:-1] if line.startswith('{"')]
        return [
            line
            for line in lines
            if (event or "") in line.get("event", "") and fields.items() <= line.items()
        ]

    def wait_for(self, condition, timeout=60, what=None):
        """Like wait_until, but fails at once if this process ends first."""

        def met():
            ended = self.returncode is not None
            value = condition()
            assert value or not ended, f"relay ended with status {self.returncode}"
            return value

        return wait_until(met, timeout, what)

    def wait_for_log(self, event=None, timeout=60, **fields):
        return self.wait_for(lambda: self.logs(event, **fields), timeout, f"log {event!r} {fields}")[0]

    def get(self, path):
        """(status, body), or (None, "") while nothing listens."""
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(f"http://127.0.0.1:{self.port}{path}", timeout=30) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()
        except (urllib.error.URLError, ConnectionError):
            return None, ""

    def wait_ready(self, timeout=60):
        self.wait_for(lambda: self.get("/readyz")[0] == 200, timeout, "/readyz")
        return self

    def metrics(self):
        text = self.wait_for(lambda: self.get("/metrics")[1], what="/metrics")
        return [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def metric(self, name, **labels):
        """The sum of the samples with this name and these labels, or None if there is none."""
        values = [s.value for s in self.metrics() if s.name == name and labels.items() <= s.labels.items()]
        return sum(values) if values else None

    def describe(self):
        status = "still running" if self.returncode is None else f"status {self.returncode}"
        command = " ".join(self.arguments)
        return f"$ relay {command}  ({status})\n{self.stdout[-3000:]}{self.stderr[-6000:]}"


class Relay:
    """Processes run in `folder`, which is on their PYTHONPATH, and see no RELAY_* variable of the caller.

    They are forked with their imports done, unless a `command` is given.
    """

    def __init__(self, brokers=None, command=None):
        self.brokers = brokers
        self.command = command
        self.workspace = Workspace()
        self.folder = self.workspace.path
        self.env = {"PYTHONPATH": os.pathsep.join(map(str, (self.folder, ROOT)))}
        self.processes = []

    def start(self, *arguments, database=None, settings=None, env=None, http=True):
        """`database` is a Database or a URL; `settings` becomes the TOML file; None in `env` unsets."""
        name, settings = f"relay-{len(self.processes)}", settings or {}
        port = free_port() if http else None
        variables = {key: value for key, value in os.environ.items() if not key.startswith("RELAY_")}
        # The environment wins over the file, so a default is set only where the file is silent.
        if "listen" not in settings.get("http", {}):
            variables["RELAY_HTTP_LISTEN"] = f"127.0.0.1:{port}" if http else "off"
        if "brokers" not in settings.get("kafka", {}):
            variables["RELAY_KAFKA_BROKERS"] = self.brokers
        variables["RELAY_DATABASE_URL"] = getattr(database, "url", database)
        if settings:
            text = "".join(f"{to_toml(key)} = {to_toml(value)}\n" for key, value in settings.items())
            variables["RELAY_CONFIG"] = self.workspace.write(f"{name}.toml", text)
        variables |= self.env | (env or {})
        variables = {key: str(value) for key, value in variables.items() if value is not None}
        arguments, stdout = list(map(str, arguments)), self.folder / f"{name}.out"
        if self.command:
            process = self.workspace.start(name, [*self.command, *arguments], env=variables, stdout=stdout)
        else:
            process = ForkedRelay(name, arguments, variables, self.folder, stdout)
        self.processes.append(RelayProcess(process, arguments, stdout, port))
        return self.processes[-1]

    def run(self, *arguments, expect=0, timeout=120, **options):
        """Runs to the end, and asserts the exit code unless `expect` is None."""
        __tracebackhide__ = True
        process = self.start(*arguments, **{"http": False, **options})
        try:
            status = process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"Not finished after {timeout} s:\n{process.describe()}") from None
        assert expect is None or status == expect, f"Expected status {expect}:\n{process.describe()}"
        return process

    def describe(self):
        return "\n".join(process.describe() for process in self.processes[-12:])

    def close(self):
        for process in reversed(self.processes):
            process.end()
        self.workspace.close()
