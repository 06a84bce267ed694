"""What the Dockerfile's steps make, started as an engine would start it."""

import re
import shutil

import pytest

from tests.deploy.image import Container, build
from tests.deploy.support import MANUAL, blocks, emit, unpublished
from tests.support.runner import ROOT
from tests.support.topics import unique_name
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.deployed, pytest.mark.xdist_group("images"), pytest.mark.timeout(1200)]


@pytest.fixture
def start(relay, empty_database, topic):
    def start(image, *args, **env):
        servers = {"RELAY_DATABASE_URL": empty_database.url, "RELAY_KAFKA_BROKERS": relay.brokers}
        return Container(relay.workspace, image, args, env=servers | {"RELAY_OUTBOX_TOPIC": topic} | env)

    return start


def test_it_runs_unprivileged_with_nothing_to_write_to(image, start, empty_database, topics, topic):
    migration = start(image, "migrate")
    assert migration.process.wait(120) == 0, migration.log
    daemon = start(image)
    [port] = image.exposed
    wait_until(lambda: daemon.get(port, "/readyz") == 200)
    emit(empty_database, 5)
    wait_until(lambda: topics.count(topic) == 5 and not unpublished(empty_database))

    assert daemon.execute("id", "-u") == "10001\n"
    for folder in ("/", "/opt/relay"):
        assert "Read-only file system" in daemon.execute("touch", f"{folder}/file", expect=1)
    assert "outbox" in daemon.execute("relay", "status")
    assert daemon.stop() == 0, daemon.log


def test_it_has_the_registry_extra_and_neither_sources_nor_tools(image, start):
    container = start(image, "--version")
    assert container.process.wait(120) == 0
    container.execute("python", "-c", "import fastavro, grpc_tools.protoc, jsonschema")
    for tool in ("pip", "pytest"):
        assert "No module named" in container.execute("python", "-c", f"import {tool}", expect=1)
    assert not image.path("/source").exists()


def test_a_migration_that_waits_for_a_lock_stops_when_it_is_asked_to(image, start, empty_database):
    # The kernel gives process 1 only the signals that it has a handler for.
    waiting = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
    with empty_database.connect() as conn:
        conn.execute("CREATE SCHEMA relay")
        migration = start(image, "migrate")
        wait_until(lambda: empty_database.column(waiting))
        assert migration.stop(grace=20) == 1, migration.log
        wait_until(lambda: not empty_database.column(waiting))
        conn.rollback()
    assert start(image, "migrate").process.wait(120) == 0


def test_an_image_that_is_built_on_it_as_the_manual_says_finds_its_handler(
    image, start, empty_database, topic, tmp_path
):
    [dockerfile] = blocks(MANUAL, "dockerfile")
    (tmp_path / "Dockerfile").write_text(dockerfile)
    shutil.copy(ROOT / "examples/handler/customer_totals.py", tmp_path)
    extended = build(tmp_path, tmp_path, {dockerfile.split()[1]: image})
    assert start(extended, "migrate").process.wait(120) == 0

    empty_database.execute((ROOT / "examples/handler/schema.sql").read_text())
    empty_database.execute(
        """SELECT relay.emit('order', '1', 'OrderPaid', '{"customer": "c", "total": 5}')"""
    )
    handler = re.search(r'python = "(.+)"', (ROOT / "examples/handler/relay.toml").read_text())[1]
    sink = {"TOPICS": topic, "PYTHON": handler, "EVENT_TYPES": "OrderPaid", "GROUP": unique_name()}
    daemon = start(extended, "run", "--drain", **{f"RELAY_SINKS_TOTALS_{k}": v for k, v in sink.items()})
    assert daemon.process.wait(120) == 0, daemon.log
    assert empty_database.column("SELECT customer FROM customer_totals") == ["c"]
