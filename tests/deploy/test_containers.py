"""The Dockerfile and compose.yaml, as far as they go without a container engine."""

import os
import re
import shutil
import sys
import tomllib

import psycopg
import pytest
import uv

from relay.config import OutboxSettings
from relay.sandbox import Kafka, Postgres
from tests.deploy.support import compose_services, on_this_machine, run
from tests.support.runner import ROOT
from tests.support.topics import unique_name

DOCKERFILE = (ROOT / "Dockerfile").read_text()


@pytest.fixture(scope="module")
def services():
    return compose_services()


def test_the_files_that_the_image_copies_install_a_working_relay(tmp_path):
    source, env = tmp_path / "source", tmp_path / "env"
    source.mkdir()
    let_in = re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    for line in re.findall(r"^COPY (?!--from)(.+)", DOCKERFILE, re.MULTILINE):
        *names, target = line.split()
        for name in names:
            assert name in let_in
            if (ROOT / name).is_dir():
                shutil.copytree(ROOT / name, source / target, symlinks=True)
            else:
                shutil.copy(ROOT / name, source / target)
    arguments = re.search(r" install --no-cache-dir (.+)", DOCKERFILE)[1].split()
    run(sys.executable, "-m", "venv", "--without-pip", env)
    run(uv.find_uv_bin(), "pip", "install", "--python", env, *arguments, cwd=source)
    shutil.rmtree(source)
    assert "CREATE TABLE" in run(env / "bin/relay", "migrate", "--sql", cwd=tmp_path, env={})
    assert int(re.search(r"^USER (\d+)", DOCKERFILE.rpartition("\nFROM ")[2], re.MULTILINE)[1]) > 0


def test_ports_are_on_loopback_mounts_exist_and_servers_have_health_checks(services):
    for name, service in services.items():
        for port in service.get("ports", []):
            assert port["host_ip"] == "127.0.0.1", name
            assert service["healthcheck"]["test"], name
        for mount in service["volumes"]:
            assert mount["type"] == "volume" or os.path.exists(mount["source"]), name
    assert {"postgres", "kafka", "prometheus", "grafana"} == {n for n, s in services.items() if "image" in s}


def test_kafkas_image_set_up_accepts_the_variables(services, tmp_path):
    """Runs the class that turns the variables into properties, checks those and formats the storage."""
    variables = services["kafka"]["environment"] | {"KAFKA_LOG_DIRS": str(tmp_path / "data")}
    for name in ("log4j2.yaml", "tools-log4j2.yaml"):
        (tmp_path / name).touch()
    folders = ["-D", tmp_path / "none", "-M", tmp_path / "none", "-F", tmp_path]
    kafka = Kafka()
    with kafka.workspace:
        run(*kafka.java("kafka.docker.KafkaDockerWrapper", "setup", *folders), env=variables)
    assert variables["CLUSTER_ID"] in (tmp_path / "data/meta.properties").read_text()
    advertised = (tmp_path / "server.properties").read_text()
    assert f"://{services['publisher']['environment']['RELAY_KAFKA_BROKERS']}" in advertised


def test_the_services_commands_and_settings_carry_orders_to_the_read_model(services, relay, topic):
    with Postgres() as postgres:
        script = on_this_machine(services["postgres"], (ROOT / "compose/databases.sql").read_text())
        run(postgres.bin / "psql", "-X", "-v", "ON_ERROR_STOP=1", postgres.superuser_url, input=script)

        def environment(name):
            given = services[name]["environment"]
            local = {key: on_this_machine(services[name], value) for key, value in given.items()}
            url = local["RELAY_DATABASE_URL"].replace("postgres:5432", f"127.0.0.1:{postgres.port}")
            return local | {"RELAY_DATABASE_URL": url, "RELAY_KAFKA_BROKERS": relay.brokers}

        def query(name, text):
            with psycopg.connect(environment(name)["RELAY_DATABASE_URL"]) as conn:
                return conn.execute(text).fetchall()

        def start(name, **extra):
            return relay.start(*services[name]["command"], env=environment(name) | extra)

        for migration in [start("migrate-orders"), start("migrate-views")]:
            assert migration.wait(120) == 0
        # All tests share the broker, so the topic and the group get names of their own.
        daemons = {
            "publisher": start("publisher", RELAY_OUTBOX_TOPIC=topic),
            "sink": start(
                "sink", RELAY_SINKS_ORDER_VIEW_TOPICS=topic, RELAY_SINKS_ORDER_VIEW_GROUP=unique_name()
            ),
        }
        writer = services["order-writer"]
        script = on_this_machine(writer, writer["entrypoint"][1])
        run(sys.executable, script, "--orders=5", "--pause=0", env=environment("order-writer"))
        orders = query("order-writer", "SELECT id, total, status FROM orders ORDER BY 1")
        assert len(orders) == 5
        view = "SELECT order_id, total, status FROM order_read_model ORDER BY 1"
        daemons["sink"].wait_for(lambda: query("sink", view) == orders)

        [(kind,)] = query("publisher", "SELECT DISTINCT aggregate_type FROM outbox")
        with open(environment("sink")["RELAY_CONFIG"], "rb") as file:
            read = tomllib.load(file)["sinks"]["order-view"]["topics"]
        assert read == [OutboxSettings().topic.format(aggregate_type=kind)]

        for name, daemon in daemons.items():
            daemon.wait_ready()
            _, _, *check = services[name]["healthcheck"]["test"]
            run(sys.executable, *(part.replace(":9470/", f":{daemon.port}/") for part in check), env={})
            assert daemon.stop() == 0
