"""What the tests of the daemon and of its packaging share."""

import json
import re
import subprocess
import urllib.request

from prometheus_client import REGISTRY

from relay.runtime import metrics
from tests.support.programs import program
from tests.support.runner import ROOT

CHART = ROOT / "helm/outbox-relay"
EXAMPLE = ROOT / "helm/example-app"
ALERTS = CHART / "files/alerts.yaml"
DASHBOARD = CHART / "files/dashboard.json"
RUNBOOK = ROOT / "docs/runbook.md"
MANUAL = ROOT / "docs/deployment.md"
UPGRADING = ROOT / "docs/upgrading.md"
# Opens loopback URLs, whatever proxy the environment names.
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def run(*command, expect=0, timeout=200, **options):
    """Returns the output, both streams if it failed."""
    __tracebackhide__ = True
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == expect, done.stdout + done.stderr
    return done.stdout + done.stderr if expect else done.stdout


def blocks(page, language, heading=None):
    """The page's code blocks, or those of one section."""
    text = page.read_text()
    if heading:
        text = re.split(r"\n##+ ", re.split(rf"\n##+ {re.escape(heading)}\n", text)[1])[0]
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def commands(page, heading):
    found = re.findall(r"^[$#] (.+)", "".join(blocks(page, "console", heading)), re.MULTILINE)
    assert found
    return found


def compose_services():
    return json.loads(run(program("docker-compose"), "config", "--format", "json", cwd=ROOT))["services"]


def on_this_machine(service, text):
    """Replaces the paths that the service mounts by their sources."""
    for mount in service["volumes"]:
        if mount["type"] == "bind":
            text = text.replace(mount["target"], mount["source"])
    return text


def emit(database, count=1, *, aggregate="ORD-1", topic=None):
    query = "SELECT relay.emit('order', %s, 'OrderPaid', '{}', topic => %s) FROM generate_series(1, %s)"
    database.execute(query, (aggregate, topic, count))


def unpublished(database):
    return database.value("SELECT count(*) FROM outbox WHERE published_at IS NULL")


def catalogue():
    """Each metric's name as Prometheus shows it, with its type and labels."""
    declared = {}
    for metric in vars(metrics).values():
        if isinstance(metric, metrics.Histogram):
            declared[metric._name] = ("histogram", [metric._label])
        elif hasattr(metric, "_labelnames") and not isinstance(metric, type):
            suffix = "_total" if metric._type == "counter" else ""
            declared[metric._name + suffix] = (metric._type, list(metric._labelnames))
    registered = {family.name for family in REGISTRY.collect() if family.name.startswith("relay_")}
    assert registered == {name.removesuffix("_total") for name in declared}
    return declared


def metrics_in(text):
    return set(re.findall(r"\brelay_[a-z_]+[a-z]\b", text))


def family_of(sample_name):
    return re.sub(r"_(bucket|count|sum)$", "", sample_name)
