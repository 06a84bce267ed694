"""The chart on a real API server with its controllers, in a namespace that enforces `restricted`."""

import base64
import contextlib
import secrets
import shlex
import shutil
from importlib.metadata import version

import pytest
import yaml
from standardwebhooks import Webhook, WebhookVerificationError

from relay.sandbox import Workspace
from tests.deploy.cluster import Cluster, Namespace, Refused
from tests.deploy.image import build
from tests.deploy.kubelet import Kubelet
from tests.deploy.support import CHART, EXAMPLE, MANUAL, UPGRADING, blocks, commands, emit, unpublished
from tests.support.checker import check, check_inbox, check_topic
from tests.support.endpoint import Endpoint
from tests.support.proxy import Proxy
from tests.support.runner import ROOT
from tests.support.topics import unique_name
from tests.support.waiting import wait_until
from tests.support.writers import Writers

pytestmark = [pytest.mark.deployed, pytest.mark.xdist_group("images"), pytest.mark.timeout(1800)]

# Kubernetes and Helm. The chart allows nothing older than the first.
OLDEST, NEWEST = ("1.29", "3"), ("1.34", "4")
TODAY, RELEASED = f"outbox-relay:{version('outbox-relay')}", "outbox-relay:0.1.0"
# Emits an event as it starts, and 500 as it stops.
APPLICATION = """
import os, signal, psycopg, relay

signal.pthread_sigmask(signal.SIG_BLOCK, stops := {signal.SIGTERM, signal.SIGINT})
with psycopg.connect(os.environ["ORDERS"]) as conn:
    relay.emit(conn, "order", 1, "Started", {})
    conn.commit()
    signal.sigwait(stops)
    for number in range(500):
        relay.emit(conn, "order", number, "Stopping", {})
"""


@pytest.fixture(scope="module")
def clusters():
    """Starts the cluster of a version, in place of the one before."""
    running = {}

    def cluster(versions):
        if versions not in running:
            stack.close()
            running.clear()
            running[versions] = Cluster(stack.enter_context(Workspace()), *versions)
        return running[versions]

    with contextlib.ExitStack() as stack:
        yield cluster


@pytest.fixture
def shop(clusters, request):
    return Namespace(clusters(getattr(request, "param", NEWEST)))


@pytest.fixture
def kubelet(shop, relay, image):
    with contextlib.closing(Kubelet(shop, relay.workspace, {TODAY: image})) as kubelet:
        yield kubelet


@pytest.fixture
def values(shop, empty_database, brokers, topic):
    shop.put_secret("orders-database", url=empty_database.url)
    return {
        "database": {"existingSecret": "orders-database"},
        "kafka": {"brokers": brokers},
        "settings": {"outbox": {"topic": topic}},
    }


def install(shop, values, *options, chart=CHART, **expected):
    arguments = [
        "upgrade",
        "--install",
        "orders",
        chart,
        "--values",
        "-",
        "--wait",
        "--timeout",
        "3m",
        *options,
    ]
    return shop.helm(*arguments, input=yaml.dump(values), **expected)


def wait_for_pods(kubelet, images):
    """Until exactly these run, and all are ready."""

    def settled():
        pods = kubelet.running()
        return [pod.relay.spec["image"] for pod in pods] == images and all(pod.ready for pod in pods)

    wait_until(settled, 300, f"pods of {images}")


def assert_all_stop_cleanly(shop, kubelet):
    """No container was ever restarted or killed."""
    shop.helm("uninstall", "orders", "--wait")
    wait_until(lambda: not shop.list("pods"), 120)
    ends = {(pod.name, *slot.exit_codes) for pod in kubelet.pods for slot in pod.slots.values()}
    assert [end for end in ends if end[1:] != (0,)] == []


def test_the_namespace_refuses_a_pod_that_is_not_restricted(shop):
    wait_until(lambda: shop.list("serviceaccounts"))
    pod = {"metadata": {"name": "plain"}, "spec": {"containers": [{"name": "plain", "image": TODAY}]}}
    with pytest.raises(Refused, match="violates PodSecurity"):
        shop.call("POST", "pods", pod)


def test_a_bad_release_replaces_no_pod(shop, kubelet, values, empty_database, topics, topic):
    install(shop, values)
    wait_for_pods(kubelet, [TODAY] * 2)
    serving, before = kubelet.running(), len(kubelet.pods)

    # A wrong setting ends the hook at its first try, and the Job stays for its log.
    assert "pre-upgrade" in install(shop, values, "--set", "settings.outbox.batchsize=5", expect=1)
    [migration] = kubelet.pods[before:]
    assert migration.relay.exit_codes == [78]
    assert "Did you mean outbox.batch_size?" in migration.relay.container.log
    assert len(shop.list("jobs", "apis/batch/v1")) == 1

    # Brokers that do not answer stop the rollout at its first pod.
    with Proxy(None) as silent:
        silent.cut()
        brokers = f"kafka.brokers=127.0.0.1:{silent.port}"
        install(shop, values, "--set", brokers, "--timeout", "60s", expect=1)
        [stuck] = set(kubelet.running("publisher")) - set(serving)
        wait_until(lambda: any(stuck.relay.liveness))
        assert not stuck.ready
        emit(empty_database, 5)
        wait_until(lambda: topics.count(topic) == 5)
        shop.helm("rollback", "orders", "1", "--wait")
        wait_until(lambda: kubelet.running() == serving, 120)
    assert [pod.relay.exit_codes for pod in serving] == [[None]] * 2


def test_an_outage_restarts_nothing_and_blocks_no_drain(shop, kubelet, values, empty_database, topics, topic):
    def evicted(pod):
        return shop.evict(pod.name)

    with Proxy(empty_database.port) as proxy:
        shop.put_secret("orders-database", url=empty_database.url_through(proxy.port))
        install(shop, values)
        wait_for_pods(kubelet, [TODAY] * 2)
        first, second = kubelet.running()
        wait_until(lambda: evicted(first), interval=0.5)
        assert not evicted(second)
        wait_until(lambda: first.phase == "Succeeded")
        wait_for_pods(kubelet, [TODAY] * 2)

        proxy.cut()
        wait_until(lambda: not any(pod.ready for pod in kubelet.running()))
        probed = len(second.relay.liveness)
        wait_until(lambda: len(second.relay.liveness) >= probed + 2)
        assert all(second.relay.liveness[probed:])
        [third] = set(kubelet.running()) - {second}
        wait_until(lambda: evicted(third), interval=0.5)

        # The database is back at another address, which the running pod finds in its Secret.
        emit(empty_database, 5)
        shop.put_secret("orders-database", url=empty_database.url)
        wait_until(lambda: second.ready and third.phase == "Succeeded" and topics.count(topic) == 5)
        wait_for_pods(kubelet, [TODAY] * 2)
    assert_all_stop_cleanly(shop, kubelet)


def test_the_manuals_webhook_signs_with_its_secret_and_follows_a_rotation(
    shop, kubelet, values, empty_database, topic
):
    def deliver():
        count = len(endpoint.requests)
        emit(empty_database)
        wait_until(lambda: len(endpoint.requests) > count)
        return endpoint.requests[-1]

    def is_signed(request, key):
        with contextlib.suppress(WebhookVerificationError):
            Webhook(key).verify(request.body, dict(request.headers))
            return True
        return False

    old, new = (f"whsec_{base64.b64encode(secrets.token_bytes(32)).decode()}" for _ in range(2))
    [given] = [yaml.safe_load(block) for block in blocks(MANUAL, "yaml") if "webhook" in block]
    with contextlib.closing(Endpoint()) as endpoint:
        sink = given["settings"]["sinks"]["partner"]
        sink |= {"topics": [topic], "group": unique_name()}
        sink["webhook"]["url"] = endpoint.url
        given["settings"] |= values["settings"]
        shop.put_secret("partner-webhook", signing=old, authorization="Bearer the-first")
        install(shop, values | given | {"workload": {"replicas": 1}})
        request = deliver()
        assert (is_signed(request, old), is_signed(request, new)) == (True, False)
        assert request.headers["authorization"] == "Bearer the-first"

        shop.put_secret("partner-webhook", signing=new, authorization="Bearer the-second")
        wait_until(lambda: is_signed(deliver(), new), interval=1)
        wait_until(lambda: deliver().headers["authorization"] == "Bearer the-second", interval=1)
        assert_all_stop_cleanly(shop, kubelet)


def test_the_example_applications_sidecar_publishes_its_last_events(
    shop, kubelet, values, image, empty_database, topics, topic, tmp_path
):
    (tmp_path / "app.py").write_text(APPLICATION)
    steps = ["FROM base", "COPY app.py ./", f"ENV ORDERS={empty_database.url}"]
    (tmp_path / "Dockerfile").write_text("\n".join([*steps, 'ENTRYPOINT ["python", "app.py"]']))
    kubelet.images["order-service:1.0.0"] = build(tmp_path, tmp_path, {"base": image})
    chart = shutil.copytree(ROOT / "helm", tmp_path / "helm") / EXAMPLE.name
    shop.helm("dependency", "update", "--skip-refresh", chart)

    shop.put_secret("extra", key="for the sidecar")
    values["publisher"] = {"secrets": ["extra"]}
    install(shop, {"outbox-relay": values}, chart=chart)
    wait_for_pods(kubelet, [TODAY] * 2)
    wait_until(lambda: topics.count(topic) == 2 and all(any(p.relay.liveness) for p in kubelet.running()))
    sidecar = kubelet.running()[0].relay.container
    assert sidecar.execute("cat", "/var/run/relay/secrets/extra/key") == "for the sidecar"
    assert_all_stop_cleanly(shop, kubelet)
    assert (topics.count(topic), unpublished(empty_database)) == (1002, 0)


@pytest.mark.parametrize("shop", [NEWEST, OLDEST], indirect=True, ids="kubernetes-{0[0]}-helm-{0[1]}".format)
def test_the_manuals_upgrade_and_rollback_under_load(
    shop, kubelet, values, released_tree, released_image, empty_database, topics, topic
):
    def follow(heading):
        for command in commands(UPGRADING, heading):
            match shlex.split(command):
                case ["helm", *arguments]:
                    shop.helm(*arguments, cwd=ROOT)
                case ["kubectl", "exec", workload, "--", *inside]:
                    kubelet.running(workload.removeprefix("deploy/"))[0].relay.container.execute(*inside)
                case words:
                    assert words == ["docker", "build", "-t", TODAY, "."]  # The fixture `image`.

    def wait_for_work(image):
        wait_for_pods(kubelet, [image] * 6)
        goal = len(writers.acknowledged) + 20
        wait_until(lambda: min(len(effects()), len(stored())) >= goal, 120, interval=0.5)

    def effects():
        return database.column("SELECT event_id FROM bills ORDER BY id")

    def stored():
        return database.column("SELECT 1 FROM inbox_events WHERE consumer_name = 'stored'")

    database, kubelet.images[RELEASED] = empty_database, released_image
    database.execute("CREATE TABLE bills (id bigint GENERATED ALWAYS AS IDENTITY, event_id text)")
    billing = {"static_membership": True, "sql": "bill.sql"}
    values["settings"]["sinks"] = {
        name: {"topics": [topic], "group": unique_name(), **own}
        for name, own in {"stored": {}, "billing": billing}.items()
    }
    values["files"] = {"bill.sql": "INSERT INTO bills (event_id) VALUES (%(event_id)s)"}
    values["sinks"] = {"stored": {"autoscaling": {"enabled": True, "partitions": 3, "minReplicas": 2}}}
    install(shop, values, chart=released_tree / CHART.relative_to(ROOT))

    with Writers(database, threads=2, rate=20) as writers:
        wait_for_work(RELEASED)
        follow("With Helm")
        wait_for_work(TODAY)
        follow("Back, with Helm")
        wait_for_work(RELEASED)
    committed = writers.committed()
    wait_until(lambda: min(len(effects()), len(stored())) >= len(committed))
    assert_all_stop_cleanly(shop, kubelet)

    records = topics.read(topic)
    check_topic(committed, records).assert_clean()
    assert len(records) == len(committed)
    check_inbox(committed, database, "stored").assert_clean()
    check(committed, effects()).assert_clean()
    assert [each["metadata"]["name"] for each in shop.list("configmaps") + shop.list("secrets")] == [
        "orders-database"
    ]
