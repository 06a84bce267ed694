"""The catalogue, the alerts, the dashboard and their pages, against each other and a real Prometheus."""

import json
import re
import urllib.parse
import urllib.request
from pathlib import Path

import yaml
from confluent_kafka import ConsumerGroupTopicPartitions, TopicPartition
from confluent_kafka.admin import NewPartitions

from relay.saga import Saga, Step
from relay.sandbox import free_port
from tests.deploy.support import ALERTS, DASHBOARD, RUNBOOK, catalogue, emit, family_of, metrics_in, run
from tests.support.programs import program
from tests.support.runner import ROOT
from tests.support.topics import unique_name
from tests.support.waiting import wait_until

CASES = Path(__file__).with_name("alert_cases.yaml")
[GROUP] = yaml.safe_load(ALERTS.read_text())["groups"]
RULES = {rule["alert"]: rule for rule in GROUP["rules"]}
BOARD = json.loads(DASHBOARD.read_text())
PANEL_QUERIES = [target["expr"] for panel in BOARD["panels"] for target in panel.get("targets", [])]
OVERLAYS = {each["name"]: each["expr"] for each in BOARD["annotations"]["list"]}
# Each needs a table, a group or a handler of its own, and is moved by the test of what it reports.
MOVED_ELSEWHERE = {
    "relay_sink_queued_calls",
    "relay_sink_oldest_queued_call_age_seconds",
    "relay_sink_call_seconds",
    "relay_sink_failed_calls_total",
    "relay_outbox_foreign_deletes",
    "relay_outbox_hidden_rows",
    "relay_outbox_sequence_went_back",
    "relay_outbox_owner",
    "relay_outbox_transactions_stopped",
    "relay_outbox_aborts_total",
    "relay_outbox_fenced_total",
    "relay_sink_skipped_records",
    "relay_sink_id_collisions_total",
    "relay_sink_waiting_aggregates",
}


def test_the_metrics_page_lists_the_catalogue():
    rows = re.findall(
        r"^\| `(relay_\w+)` \| (\w+) \|(.*?)\|", (ROOT / "docs/metrics.md").read_text(), re.MULTILINE
    )
    listed = [(name, (kind, re.findall(r"`(\w+)`", labels))) for name, kind, labels in rows]
    assert sorted(listed) == sorted(catalogue().items())


def test_every_metric_that_is_named_exists():
    for file in (ALERTS, DASHBOARD, RUNBOOK, ROOT / "docs/metrics.md"):
        assert set(map(family_of, metrics_in(file.read_text()))) <= catalogue().keys(), file


def test_every_alert_has_a_runbook_entry():
    assert re.findall(r"^## (Relay\w+)$", RUNBOOK.read_text(), re.MULTILINE) == list(RULES)
    for name, rule in RULES.items():
        assert rule["annotations"]["runbook_url"] == f"docs/runbook.md#{name.lower()}"


def test_every_alert_fires_and_stays_quiet_when_it_should():
    checks = [
        check for case in yaml.safe_load(CASES.read_text())["tests"] for check in case["alert_rule_test"]
    ]
    covered = {(check["alertname"], bool(check["exp_alerts"])) for check in checks}
    assert covered == {(name, fires) for name in RULES for fires in (True, False)}
    run(program("promtool"), "test", "rules", CASES)


def test_every_alert_keeps_the_labels_that_route_it():
    for name, rule in RULES.items():
        groupings = re.findall(r"\b(?:by|on) \((.*?)\)", rule["expr"])
        assert groupings and all(labels.startswith("namespace, job") for labels in groupings), name
        assert not re.search(r"\b(absent|sum|max|min|avg|count|group|vector) ?\(", rule["expr"]), name


def test_the_dashboard_has_its_rows_and_never_sums_a_gauge():
    rows = [panel["title"] for panel in BOARD["panels"] if panel["type"] == "row"]
    assert rows == ["Publisher", "Sink", "Group", "Sagas", "Daemon"]
    assert list(OVERLAYS) == ["Restarts", "Rollouts"]
    gauges = {name for name, (kind, _) in catalogue().items() if kind == "gauge"}
    for query in PANEL_QUERIES + [rule["expr"] for rule in RULES.values()]:
        for summed in re.findall(r"\bsum\b.*", query):
            assert not metrics_in(summed) & gauges, query


class Prometheus:
    """Runs on compose.yaml's settings, quicker and with one target."""

    def __init__(self, workspace, target):
        settings = yaml.safe_load((ROOT / "compose/prometheus.yaml").read_text())
        settings["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        settings["scrape_configs"][1:] = []
        settings["scrape_configs"][0]["static_configs"][0]["targets"] = [target]
        workspace.write(*settings["rule_files"], ALERTS.read_text())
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
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60) as response:
            return json.load(response)["data"]

    def query(self, text):
        for variable, value in (("$__rate_interval", "5m"), ("$namespace", ".*"), ("$job", "orders")):
            text = text.replace(variable, value)
        return self.get("query", query=text)["result"]


def record(event_id, sequence, *, kind="OrderPaid", value="{}"):
    headers = {"id": event_id, "sequence": str(sequence), "eventType": kind}
    return {"key": "ORD-9", "value": value, "headers": headers}


def test_trouble_moves_every_metric_and_reaches_a_real_prometheus(relay, database, topics):
    orders, commands, replies, expired = (topics.create(partitions=1) for _ in range(4))
    view, late = unique_name(), unique_name()
    port = free_port()
    prometheus = Prometheus(relay.workspace, f"127.0.0.1:{port}")

    # Records that Kafka deletes before the sink `late` has read them.
    topics.produce(expired, [record("gone", 1)])
    stored = ConsumerGroupTopicPartitions(late, [TopicPartition(expired, 0, 0)])
    topics.admin.alter_consumer_group_offsets([stored])[late].result(60)
    for deletion in topics.admin.delete_records([TopicPartition(expired, 0, 1)]).values():
        deletion.result(60)

    database.execute("CREATE TABLE orders (id text PRIMARY KEY, version bigint)")
    columns = {"id": "aggregate_id", "version": "sequence"}
    upsert = {"table": "orders", "key": ["id"], "version": "version", "columns": columns}
    sinks = {
        view: {"topics": [orders], "upsert": upsert, "check_order": True, "event_types": ["OrderPaid"]},
        late: {"topics": [expired]},
        unique_name(): {"topics": [replies], "sagas": True},
    }
    settings = {"outbox": {"topic": orders}, "sinks": sinks, "http": {"listen": f"127.0.0.1:{port}"}}
    daemon = relay.start("run", database=database, settings=settings)
    daemon.port = port

    emit(database, 4)
    emit(database, topic=unique_name("missing"))
    database.execute(
        "INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload, topic) "
        "SELECT 'order', 'ORD-2', 'OrderPaid', '{}', 'not a topic' FROM generate_series(1, 3)"
    )
    # Nobody answers: one saga has nothing to undo and ends, and the other's compensation gets stuck.
    brief = {"topic": commands, "timeout": 0.05, "backoff": 0.01, "retries": 1, "compensation_retries": 0}
    with database.connect() as conn:
        Saga("order", [Step("look", command="Look", **brief)]).start(conn, 1)
        Saga("order", [Step("charge", command="Charge", compensation="Refund", **brief)]).start(conn, 2)
        Saga("order", [Step("wait", topic=commands, command="Wait", timeout=3600)]).start(conn, 3)
    daemon.wait_for(lambda: daemon.metric("relay_sink_applied_total", sink=view) == 4)
    topics.admin.create_partitions([NewPartitions(commands, 2)])[commands].result(60)
    topics.produce(orders, [record("new", 20), record("new", 20), record("other", 21, kind="Other")])
    daemon.wait_for(lambda: daemon.metric("relay_sink_filtered_total") == 1)
    topics.produce(orders, [record("old", 10), record("bad", 30, value="not JSON"), record("behind", 31)])

    def wait_for_values(expected):
        def wrong():
            samples = daemon.metrics()
            found = {name: sum(s.value for s in samples if s.name == f"relay_{name}") for name in expected}
            return {name: value for name, value in found.items() if not expected[name](value)}

        try:
            daemon.wait_for(lambda: not wrong())
        except AssertionError:
            raise AssertionError(f"Unexpected values: {wrong()}") from None

    exact = {
        "outbox_backlog_events": 4,
        "outbox_waiting_destinations": 1,
        "parked_events": 2,
        "held_events": 3,
        "sink_applied_total": 6,
        "sink_duplicates_total": 1,
        "sink_stale_versions_total": 1,
        "sink_regressions_total": 1,
        "sink_retention_gaps": 1,
        "sink_assigned_partitions": 3,
        "sink_end_to_end_seconds_count": 6,
        "saga_running": 1,
        "saga_stuck": 1,
        "saga_finished_total": 1,
        "saga_compensations_total": 1,
        "saga_retries_total": 2,
        "outbox_pin_mismatch_topics": 1,
    }
    wait_for_values({name: lambda value, wanted=wanted: value == wanted for name, wanted in exact.items()})
    published = database.value("SELECT count(published_at) FROM outbox")
    wait_for_values({"outbox_published_total": lambda value: value == published})

    # A lock stops the sink, so it falls behind and reports an outage.
    with database.connect() as conn:
        conn.execute("LOCK orders")
        emit(database, 2)
        unmoved = {
            name.removeprefix("relay_") + "_sum" * (kind == "histogram")
            for name, (kind, _) in catalogue().items()
            if name not in MOVED_ELSEWHERE
        }
        wait_for_values(dict.fromkeys(unmoved, lambda value: value > 0))
        daemon.wait_for(lambda: daemon.metric("relay_sink_lag_records", sink=view) == 2)

    def active():
        return {alert["labels"]["alertname"] for alert in prometheus.get("alerts")["alerts"]}

    due = {
        "RelayEventsParked",
        "RelayStateRegression",
        "RelayRetentionGap",
        "RelayPinMismatch",
        "RelaySagaStuck",
    }
    wait_until(lambda: due <= active() and "RelayAbsent" not in active(), interval=0.5, what=f"{due}")
    [group] = prometheus.get("rules")["groups"]
    assert {rule["name"]: rule["health"] for rule in group["rules"]} == dict.fromkeys(RULES, "ok")
    for name, rule in RULES.items():
        assert bool(prometheus.query(rule["expr"])) or name not in due
        assert all(map(prometheus.query, metrics_in(rule["expr"]))), name
    variables = [re.search(r"\((.*), ", each["query"])[1] for each in BOARD["templating"]["list"][1:]]
    for query in [*PANEL_QUERIES, *OVERLAYS.values(), *variables]:
        wait_until(lambda query=query: prometheus.query(query), interval=0.5, what=query)
    run(program("promtool"), "check", "metrics", input=daemon.get("/metrics")[1])
