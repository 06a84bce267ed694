"""Renders the chart with Helm, and plays the kubelet's part to start the real daemon from the result."""

import base64
import copy
import re
import secrets
import shutil
import tomllib
from importlib.metadata import version
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from relay.config import Settings
from tests.deploy.support import ALERTS, CHART, DASHBOARD, EXAMPLE, MANUAL, blocks, emit, run, unpublished
from tests.support.programs import program
from tests.support.runner import ROOT
from tests.support.topics import unique_name

FULL = Path(__file__).with_name("values.yaml")
LEAST = ("--set", "database.existingSecret=orders-database,kafka.brokers=kafka:9092")
HOOK = "settings.sinks.v.topics={t},settings.sinks.v.webhook"
SECRETS = "/var/run/relay/secrets"


class Release:
    def __init__(self, *options, chart=CHART, name="orders", values=None):
        command = [program("helm"), "template", name, chart, "--namespace", "shop", *options, "--values", "-"]
        self.objects = list(filter(None, yaml.safe_load_all(run(*command, input=yaml.dump(values or {})))))

    def all(self, kind):
        return [each for each in self.objects if each["kind"] == kind]

    def one(self, kind, name=""):
        [found] = [each for each in self.all(kind) if name in each["metadata"]["name"]]
        return found

    def pod(self, kind, name=""):
        return self.one(kind, name)["spec"]["template"]["spec"]

    def validate(self):
        """Against the oldest version that the chart allows. The Prometheus operator's kinds have no schema here."""
        for each in self.objects:
            if not each["apiVersion"].startswith("monitoring.coreos.com/"):
                kubernetes_validate.validate(each, "1.29", strict=True)
        names = [(each["kind"], each["metadata"]["name"]) for each in self.objects]
        assert len(set(names)) == len(names)
        assert all(re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", name) for _, name in names)


def is_hook(each):
    return "helm.sh/hook" in each["metadata"].get("annotations", {})


def start_container(relay, objects, existing_secrets, pod, pod_name="pod"):
    """Writes the pod's volumes under a folder of its own, and runs its relay container from there."""
    [container] = [c for c in pod.get("initContainers", []) + pod["containers"] if c["name"] == "relay"]
    data = {("Secret", name): content for name, content in existing_secrets.items()}
    for each in objects:
        content = each.get("data", {})
        if each["kind"] == "Secret":
            content = {key: base64.b64decode(value).decode() for key, value in content.items()}
        data[each["kind"], each["metadata"]["name"]] = content
    root = relay.folder / secrets.token_hex(4)

    def moved(text):
        return re.sub(r"/etc/relay|/var/run/relay", lambda path: f"{root}{path[0]}", text)

    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    for mount in container["volumeMounts"]:
        volume, files = volumes[mount["name"]], {}
        if source := volume.get("configMap"):
            files = data["ConfigMap", source["name"]]
        elif source := volume.get("secret"):
            files = data["Secret", source["secretName"]]
            files = {item["path"]: files[item["key"]] for item in source.get("items", [])} or files
        folder = Path(f"{root}{mount['mountPath']}")
        folder.mkdir(parents=True)
        for name, text in files.items():
            (folder / name).write_text(moved(text))
    fields = {"metadata.name": pod_name}
    env = {
        item["name"]: moved(item["value"])
        if "value" in item
        else fields[item["valueFrom"]["fieldRef"]["fieldPath"]]
        for item in container["env"]
    }
    # Pods have a network each. Here the harness gives every process a loopback port instead.
    if listen := env.pop("RELAY_HTTP_LISTEN", None):
        probes = [value["httpGet"] for key, value in container.items() if key.endswith("Probe")]
        ports = {container["ports"][0]["containerPort"], *(probe["port"] for probe in probes)}
        assert [listen] == [f"0.0.0.0:{port}" for port in ports]
    process = relay.start(*container["args"], env={"RELAY_KAFKA_BROKERS": None, **env})
    for probe in probes if listen else []:
        process.wait_for(lambda path=probe["path"]: process.get(path)[0] == 200)
    return process


@pytest.fixture(scope="module")
def full():
    return Release("--values", FULL)


def test_the_chart_lints_and_its_objects_fit_kubernetes_schemas(full):
    run(program("helm"), "lint", "--strict", CHART, "--values", FULL)
    full.validate()
    broken = copy.deepcopy(full.one("StatefulSet"))
    broken["spec"]["template"]["spec"]["containers"][0]["arguments"] = []
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(broken, "1.29", strict=True)


def test_the_charts_and_the_manual_name_the_packages_version():
    chart, example = (yaml.safe_load((each / "Chart.yaml").read_text()) for each in (CHART, EXAMPLE))
    named = {chart["version"], chart["appVersion"], example["dependencies"][0]["version"]}
    assert named | set(re.findall(r"outbox-relay:([\d.]+)", MANUAL.read_text())) == {version("outbox-relay")}


def test_two_values_give_a_publisher_and_its_migration():
    release = Release(*LEAST)
    kinds = sorted(each["kind"] for each in release.objects)
    assert kinds == ["ConfigMap", "ConfigMap", "Deployment", "Job", "PodDisruptionBudget"]
    assert "secretName: orders-database" in yaml.dump(release.pod("Job"))


def test_a_sinks_only_release_with_long_names_and_no_migration():
    sinks = {name: {"topics": ["t"], "static_membership": True} for name in ("a.b", "a_b", "a-b")}
    values = {"settings": {"outbox": {"enabled": False}, "sinks": sinks}, "migration": {"enabled": False}}
    release = Release(*LEAST, name="x" * 53, values=values)
    names = {each["metadata"]["name"] for each in release.all("StatefulSet")}
    assert len(names) == 3
    assert max(map(len, names)) <= 52
    assert not release.all("Deployment")
    assert not any(map(is_hook, release.objects))


def test_workloads_are_confined_and_have_time_to_stop(full):
    for each in full.all("Deployment") + full.all("StatefulSet") + full.all("Job"):
        pod = each["spec"]["template"]["spec"]
        context = pod["containers"][0]["securityContext"]
        assert context["runAsNonRoot"] and context["readOnlyRootFilesystem"]
        assert pod["nodeSelector"] == {"pool": "services"}
        if each["kind"] != "Job":
            assert pod["terminationGracePeriodSeconds"] == 30 + 2 + 10
            labels = each["spec"]["template"]["metadata"]["labels"].items()
            assert each["spec"]["selector"]["matchLabels"].items() <= labels
            assert full.one("PodMonitor")["spec"]["selector"]["matchLabels"].items() <= labels
            [endpoint] = full.one("PodMonitor")["spec"]["podMetricsEndpoints"]
            assert endpoint["port"] == pod["containers"][0]["ports"][0]["name"]


def test_each_workload_takes_its_own_values(full):
    assert full.one("Deployment", "publisher")["spec"]["replicas"] == 0
    assert full.one("StatefulSet")["spec"]["replicas"] == 3
    resources = full.pod("StatefulSet")["containers"][0]["resources"]
    assert resources == {"limits": {"memory": "2Gi"}, "requests": {"cpu": "250m", "memory": "256Mi"}}
    budgeted = [each["spec"]["selector"] for each in full.all("PodDisruptionBudget")]
    sinks = [full.one("Deployment", "stored"), full.one("StatefulSet")]
    assert sorted(map(str, budgeted)) == sorted(str(each["spec"]["selector"]) for each in sinks)


def test_autoscaling_stops_where_members_would_have_no_partition(full):
    scaler, scaled = full.one("HorizontalPodAutoscaler")["spec"], full.one("Deployment", "stored")
    assert (scaler["minReplicas"], scaler["maxReplicas"]) == (3, 3)
    assert scaler["scaleTargetRef"]["name"] == scaled["metadata"]["name"]
    assert "replicas" not in scaled["spec"]


def test_monitoring_objects_carry_the_source_files_narrowed_to_the_release(full, tmp_path):
    rule = full.one("PrometheusRule")
    for each in (rule, full.one("PodMonitor")):
        assert each["metadata"]["labels"]["release"] == "monitoring"
    dashboard = full.one("ConfigMap", "dashboard")
    assert dashboard["metadata"]["labels"].items() >= {"grafana_dashboard": "1", "folder": "orders"}.items()
    assert dashboard["data"] == {"outbox-relay.json": DASHBOARD.read_text()}

    (tmp_path / "rules.yaml").write_text(yaml.dump(rule["spec"]))
    run(program("promtool"), "check", "rules", tmp_path / "rules.yaml")
    rules = {each["alert"]: each for each in rule["spec"]["groups"][0]["rules"]}
    assert list(rules) == re.findall(r"alert: (\w+)", ALERTS.read_text())
    job = full.one("PodMonitor")["spec"]["podMetricsEndpoints"][0]["relabelings"][0]["replacement"]
    for name, each in rules.items():
        assert set(re.findall(r"relay_\w+(\{.*?\})?", each["expr"])) == {f'{{namespace="shop",job="{job}"}}'}
        assert each["labels"].keys() == {"severity", "team"}
        assert each["annotations"]["runbook_url"] == f"https://wiki.example/relay#{name.lower()}"
    objectives = [
        rules[f"Relay{name}"]["expr"].split()[-1] for name in ("OutboxBehind", "SinkBehind", "RebalanceStorm")
    ]
    assert objectives == ["10", "600", "600"]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("kafka.brokers=", "Set kafka.brokers"),
        ("database.url=postgresql://db/orders", "Set one of database.existingSecret and database.url"),
        ("kafka.secretProperties.x=y", "needs kafka.existingSecret"),
        ("sinks.view.replicas=1", "sinks.view has no settings.sinks.view"),
        (f"{HOOK}.secret_file={SECRETS}/a/key", "Add a to sinks.v.secrets"),
        (f"{HOOK}.header_files.X={SECRETS}/b/key,sinks.v.secrets={{a}}", "Add b to sinks.v.secrets"),
        (f"{HOOK}.secret_file={SECRETS}/a/key,publisher.command=run", "Add a to publisher.secrets"),
        ("workload.secrets={Not/A/Name}", "/workload/secrets/0"),
        ("publisher.replica=1", "'replica'"),
        ("publisher.mode=sidecars", "deployment|sidecar"),
        ("settings.database.url=postgresql://db/orders", "/settings/database/url"),
        ("settings.sinks.view.topics={t},sinks.view.autoscaling.enabled=true", "partitions"),
        (
            "settings.sinks.v.topics={t},settings.sinks.v.static_membership=true,publisher.command=run",
            "StatefulSet",
        ),
    ],
)
def test_values_that_cannot_work_are_refused(values, message):
    assert message in run(program("helm"), "template", CHART, *LEAST, "--set", values, expect=1)


def test_the_rendered_job_and_workloads_carry_events(relay, new_database, topics, topic):
    # The owner migrates, and another role with the manual's grants runs the daemons.
    runner, owner = new_database(migrated=False), new_database(migrated=False)
    owner.execute(blocks(MANUAL, "sql")[0].replace("relay_daemon", runner.name))
    owner.execute("CREATE TABLE bills (event_id text)")
    groups = {"stored": unique_name(), "Billing_v2": unique_name()}
    values = {
        "database": {"url": runner.url.removesuffix(runner.name) + owner.name},
        "migration": {"database": {"url": owner.url}},
        "kafka": {"brokers": relay.brokers},
        "settings": {
            "outbox": {"topic": topic},
            "sinks": {name: {"topics": [topic], "group": group} for name, group in groups.items()},
        },
    }
    release = Release("--values", FULL, values=values)
    hooks = list(filter(is_hook, release.objects))
    weights = {
        each["kind"]: int(each["metadata"]["annotations"].get("helm.sh/hook-weight", 0)) for each in hooks
    }
    assert weights == {"ConfigMap": -1, "Secret": -1, "Job": 0}
    assert {each["metadata"]["annotations"]["helm.sh/hook"] for each in hooks} == {"pre-install,pre-upgrade"}
    assert start_container(relay, hooks, {}, release.pod("Job")).wait(120) == 0

    emit(owner, 5)
    installed = [each for each in release.objects if not is_hook(each)]
    existing = {"kafka-client": {"name": "from-the-secret"}}
    member = release.one("StatefulSet")["metadata"]["name"] + "-0"
    daemons = [
        start_container(relay, installed, existing, release.pod("Deployment", "publisher")),
        start_container(relay, installed, existing, release.pod("Deployment", "stored")),
        start_container(relay, installed, existing, release.pod("StatefulSet"), member),
    ]
    daemons[1].wait_for(
        lambda: owner.value("SELECT count(*) FROM inbox_events WHERE consumer_name = 'stored'") == 5
    )
    daemons[2].wait_for(lambda: owner.value("SELECT count(*) FROM bills") == 5)
    [described] = topics.admin.describe_consumer_groups([groups["Billing_v2"]]).values()
    members = [(each.group_instance_id, each.client_id) for each in described.result(60).members]
    assert members == [(member, "from-the-secret")]
    for daemon in daemons:
        daemon.signal(15)
    assert [daemon.wait(120) for daemon in daemons] == [0, 0, 0]


def test_the_example_application_gets_a_native_sidecar_that_drains(relay, database, topic, tmp_path):
    chart = shutil.copytree(ROOT / "helm", tmp_path / "helm") / "example-app"
    run(program("helm"), "dependency", "update", "--skip-refresh", chart)
    run(program("helm"), "lint", "--strict", chart)
    values = {"kafka": {"brokers": relay.brokers}, "settings": {"outbox": {"topic": topic}}}
    release = Release(chart=chart, values={"outbox-relay": values})
    release.validate()
    pod = release.pod("Deployment")
    [sidecar] = pod["initContainers"]
    assert sidecar["restartPolicy"] == "Always"
    assert [key for key in sidecar if key.endswith("Probe")] == ["livenessProbe"]
    assert sidecar["livenessProbe"]["httpGet"]["path"] == "/healthz"
    assert pod["terminationGracePeriodSeconds"] == 30 + 15 + 20 + 10
    installed = [each for each in release.objects if not is_hook(each)]
    assert tomllib.loads(installed[0]["data"]["relay.toml"])["outbox"]["drain_on_stop"] == "15s"

    daemon = start_container(relay, installed, {"orders-database": {"url": database.url}}, pod)
    emit(database, 100)
    assert daemon.stop() == 0
    assert daemon.logs("drained_on_stop", complete=True)
    assert unpublished(database) == 0


def test_the_manuals_values_render_and_are_valid_settings(tmp_path):
    options = []
    for number, block in enumerate(blocks(MANUAL, "yaml")):
        (tmp_path / f"{number}.yaml").write_text(block)
        options += ["--values", tmp_path / f"{number}.yaml"]
    release = Release(*options)
    [files] = [
        each["data"] for each in release.all("ConfigMap") if each["metadata"]["name"] == "orders-relay"
    ]
    settings = Settings.model_validate(tomllib.loads(files["relay.toml"]))
    assert settings.kafka.property_files == {"sasl.password": Path("/var/run/relay/kafka/password")}
    assert settings.kafka.properties["security.protocol"] == "SASL_SSL"
    assert release.one("StatefulSet")["spec"]["replicas"] == 3
    assert release.one("Deployment", "publisher")["metadata"]["name"] == "orders-relay-publisher"


@pytest.mark.parametrize("case", [str.upper, str.lower])
def test_a_choice_is_taken_in_any_letter_case(case):
    def rendered(spell):
        choices = [
            ("IfNotPresent", "deployment", "run"),
            ("Always", "deployment", "publish"),
            ("Never", "sidecar", "run"),
        ]
        for policy, mode, command in choices:
            values = {
                "image": {"pullPolicy": spell(policy)},
                "publisher": {"mode": spell(mode), "command": spell(command)},
                "settings": {"sinks": {"view": {"topics": ["orders"]}}},
            }
            release = Release(*LEAST, values=values)
            assert release.pod("Job")["containers"][0]["imagePullPolicy"] == policy
            yield release.objects

    assert list(rendered(case)) == list(rendered(str))


def test_a_sink_gets_no_setting_that_its_values_leave_out():
    release = Release(*LEAST, values={"settings": {"sinks": {"view": {"topics": ["orders"]}}}})
    [files] = [each["data"] for each in release.all("ConfigMap") if not is_hook(each)]
    assert tomllib.loads(files["relay.toml"])["sinks"] == {"view": {"topics": ["orders"]}}


def test_settings_of_every_shape_reach_the_file_unchanged():
    child = {"table": "items", "from": "payload.items", "parent": {"id": "id"}}
    columns = {"at": {"from": "item.at", "epoch": "ms"}, 'a "b".c': {"value": "<é 😀>\\\n"}}
    upsert = {"table": "orders", "key": ["id"], "columns": {"id": "aggregate_id"}}
    sinks = {
        "view": {"topics": ["t"], "upsert": upsert | {"children": [child | {"columns": columns}] * 2}},
        "mail": {"topics": ["t"], "call": "mail:send", "concurrency": 8, "event_types": []},
        "hook": {"topics": ["t"], "webhook": {"url": "https://h.example/?a&b", "headers": {"X-Id": "1"}}},
    }
    outbox = {"tables": ["tenant_*.outbox"], "batch_bytes": 40_000_000, "produce_timeout": 1.5}
    release = Release(*LEAST, values={"settings": {"outbox": outbox, "sinks": sinks}})
    for each in release.all("ConfigMap"):
        written = tomllib.loads(each["data"]["relay.toml"])
        assert (written["outbox"], written["sinks"]) == (outbox, sinks)
    Settings.model_validate({"sinks": sinks})


def secrets_in(pod):
    """{folder: the Secret that is mounted there}, apart from the database's."""
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    mounts = pod["containers"][0]["volumeMounts"]
    assert [mount["name"] for mount in mounts] == list(volumes)
    return {
        mount["mountPath"]: volumes[mount["name"]]["secret"]["secretName"]
        for mount in mounts
        if mount["mountPath"].startswith(SECRETS)
    }


def test_a_sinks_secrets_are_mounted_in_its_pods_alone():
    names = ["partner.example", "x" * 200]
    webhook = {"url": "https://h.example", "secret_file": f"{SECRETS}/{names[0]}/signing"}
    sinks = {"hook": {"topics": ["t"], "webhook": webhook}, "view": {"topics": ["t"]}}
    release = Release(*LEAST, values={"settings": {"sinks": sinks}, "sinks": {"hook": {"secrets": names}}})
    assert secrets_in(release.pod("Deployment", "hook")) == {f"{SECRETS}/{name}": name for name in names}
    for other in (("Deployment", "view"), ("Deployment", "publisher"), ("Job",)):
        assert secrets_in(release.pod(*other)) == {}


def test_a_release_that_never_reported_is_named_in_its_alert(full, tmp_path):
    (tmp_path / "rules.yaml").write_text(yaml.dump(full.one("PrometheusRule")["spec"]))
    job = full.one("PodMonitor")["metadata"]["name"]
    query = 'count by (namespace, job) (ALERTS{alertname="RelayAbsent",alertstate="firing"})'
    samples = [{"labels": f'{{namespace="shop",job="{job}"}}', "value": 1}]
    case = {
        "interval": "1m",
        "promql_expr_test": [{"expr": query, "eval_time": "6m", "exp_samples": samples}],
    }
    (tmp_path / "cases.yaml").write_text(yaml.dump({"rule_files": ["rules.yaml"], "tests": [case]}))
    run(program("promtool"), "test", "rules", tmp_path / "cases.yaml")
