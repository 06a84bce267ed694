"""compose.yaml's services as local processes, started in the order of their dependencies.

The relay's services run from the image. PostgreSQL, Kafka and Prometheus are the tests' own, set up as the file says.
"""

import contextlib
import graphlib
import json
import re
import shlex
import signal

import psycopg
import pytest

from relay.sandbox import Kafka, Postgres, free_port
from tests.deploy.image import Container
from tests.deploy.prometheus import Prometheus
from tests.deploy.support import MANUAL, commands, compose_services, on_this_machine, run
from tests.support.runner import ROOT
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.deployed, pytest.mark.xdist_group("images"), pytest.mark.timeout(1200)]


class Project:
    def __init__(self, stack, image):
        self.services, self.containers, self._image = compose_services(), {}, image
        self.postgres, self._kafka = stack.enter_context(Postgres()), Kafka()
        self.workspace = stack.enter_context(self._kafka.workspace)
        self._ports = {"5432": self.postgres.port} | {port: free_port() for port in ("9092", "9093", "19092")}

    def environment(self, name):
        """With every server's address moved to loopback."""
        address = re.compile(r"(?:postgres|kafka|127\.0\.0\.1|(?<=//)):(\d+)")
        return {
            key: address.sub(lambda found: f"127.0.0.1:{self._ports[found[1]]}", value)
            for key, value in self.services[name]["environment"].items()
        }

    def up(self):
        script = on_this_machine(self.services["postgres"], (ROOT / "compose/databases.sql").read_text())
        self.psql(self.postgres.superuser_url, "-v", "ON_ERROR_STOP=1", input=script)
        self._start_kafka()
        needs = {name: service.get("depends_on", {}) for name, service in self.services.items()}
        for name in graphlib.TopologicalSorter(needs).static_order():
            if "build" in self.services[name]:
                for other, need in needs[name].items():
                    if need["condition"] == "service_completed_successfully":
                        assert self.containers[other].process.wait(120) == 0, self.containers[other].log
                self.containers[name] = self._start(name, self.services[name])

    def psql(self, *arguments, **options):
        return run(self.postgres.bin / "psql", "-X", *arguments, **options)

    def _start_kafka(self):
        folder = self.workspace.path
        variables = self.environment("kafka") | {"KAFKA_LOG_DIRS": str(folder / "data")}
        for name in ("log4j2.yaml", "tools-log4j2.yaml"):
            (folder / name).touch()
        folders = ["-D", folder / "none", "-M", folder / "none", "-F", folder]
        run(*self._kafka.java("kafka.docker.KafkaDockerWrapper", "setup", *folders), env=variables)
        self.workspace.start("kafka", self._kafka.java("kafka.Kafka", folder / "server.properties"))

    def _start(self, name, service):
        assert service["read_only"]
        mounts = dict.fromkeys(service["tmpfs"]) | {
            each["target"]: each["source"] for each in service["volumes"]
        }
        options = {
            "entrypoint": service["entrypoint"],
            "env": self.environment(name),
            "init": service["init"],
        }
        container = Container(self.workspace, self._image, service["command"], mounts=mounts, **options)
        if "stop_signal" in service:
            container.stop_signal = signal.Signals[service["stop_signal"]]
        return container

    def check_health(self, name, expect):
        container, [kind, *command] = self.containers[name], self.services[name]["healthcheck"]["test"]
        assert kind == "CMD"
        container.execute(
            *(part.replace(":9470/", f":{container.ports[9470]}/") for part in command), expect=expect
        )

    def query(self, name, text):
        with psycopg.connect(self.environment(name)["RELAY_DATABASE_URL"]) as conn:
            return conn.execute(text).fetchall()


def test_orders_reach_the_read_model_and_prometheus(image):
    with contextlib.ExitStack() as stack:
        project = Project(stack, image)
        project.up()
        stack.callback(lambda: print(*(each.log for each in project.containers.values())))
        daemons = {name: project.containers[name] for name in ("publisher", "sink")}
        view = "SELECT order_id, total, status FROM order_read_model ORDER BY 1"
        wait_until(lambda: len(project.query("sink", view)) >= 5, 180, interval=0.5)
        for name, daemon in daemons.items():
            wait_until(lambda daemon=daemon: daemon.get(9470, "/readyz") == 200)
            project.check_health(name, expect=0)

        _, table, status, _ = map(shlex.split, commands(MANUAL, "Compose"))
        assert table[3:7] == ["postgres", "psql", "-U", "views"]
        assert "shipped" in project.psql(project.environment("sink")["RELAY_DATABASE_URL"], *table[7:])
        assert "order-view" in project.containers[status[3]].execute(*status[4:])

        scraped = re.findall(r"targets: (.+)", (ROOT / "compose/prometheus.yaml").read_text())
        addresses = (json.loads(each)[0].split(":") for each in scraped)
        targets = [f"127.0.0.1:{daemons[host].ports[int(port)]}" for host, port in addresses]
        prometheus = Prometheus(project.workspace, *targets)
        moved = (
            'relay_outbox_published_total{job="orders"} > 0',
            'relay_sink_applied_total{job="views"} > 0',
        )
        wait_until(lambda: all(map(prometheus.query, moved)), interval=0.5)
        wait_until(lambda: not prometheus.get("alerts")["alerts"], interval=0.5)

        assert project.containers["order-writer"].stop(10) == 0
        orders = project.query("order-writer", "SELECT id, total, status FROM orders ORDER BY 1")
        wait_until(lambda: project.query("sink", view) == orders)

        project.postgres.stop()
        for name, daemon in daemons.items():
            wait_until(lambda daemon=daemon: daemon.get(9470, "/readyz") == 503)
            project.check_health(name, expect=1)
            assert daemon.stop() == 0
