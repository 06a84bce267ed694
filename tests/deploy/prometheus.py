"""A real Prometheus on loopback."""

import json
import urllib.parse

import yaml

from relay.sandbox import free_port
from tests.deploy.support import ALERTS, DIRECT
from tests.support.programs import program
from tests.support.runner import ROOT


class Prometheus:
    """Runs on compose.yaml's settings, but quicker, and with a job for each of `targets`."""

    def __init__(self, workspace, *targets, rules=None, interval="1s"):
        settings = yaml.safe_load((ROOT / "compose/prometheus.yaml").read_text())
        settings["global"] = {"scrape_interval": interval, "evaluation_interval": interval}
        settings["scrape_configs"][len(targets) :] = []
        for job, target in zip(settings["scrape_configs"], targets, strict=True):
            job["static_configs"] = [{"targets": [target]}]
        workspace.write(*settings["rule_files"], rules or ALERTS.read_text())
        file = workspace.write("prometheus.yaml", yaml.dump(settings))
        self.address = f"127.0.0.1:{free_port()}"
        options = [
            f"--config.file={file}",
            f"--web.listen-address={self.address}",
            "--storage.tsdb.path=tsdb",
        ]
        self.process = workspace.start("prometheus", [program("prometheus"), *options])
        self.process.wait_ready(lambda: "ready to receive web requests" in self.process.log.read_text())

    def get(self, path, **parameters):
        url = f"http://{self.address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        with DIRECT.open(url, timeout=60) as response:
            return json.load(response)["data"]

    def query(self, text):
        for variable, value in (("$__rate_interval", "5m"), ("$namespace", ".*"), ("$job", "orders")):
            text = text.replace(variable, value)
        return self.get("query", query=text)["result"]
