"""The product as users get it: installed in a new environment, away from the checkout."""

import contextlib
import os
import shutil
import subprocess
import sys

import pytest
import uv

from tests.support.checker import check_inbox
from tests.support.programs import program
from tests.support.runner import ROOT, Relay
from tests.support.topics import unique_name
from tests.support.writers import Writers

# Imports every module, and renders the help of every command.
LOAD_EVERYTHING = """
import importlib, pkgutil, click, rattler, relay
from relay.cli import main

for module in pkgutil.walk_packages(relay.__path__, "relay."):
    if module.name != "relay.__main__":
        importlib.import_module(module.name)

def show(command, *words):
    assert main([*words, "--help"], standalone_mode=False) == 0
    context = click.Context(command)
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        show(command.get_command(context, name), *words, name)

show(main)
"""


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.fixture
def source(tmp_path):
    """A copy of the working tree, so that changes not yet committed are tested too."""
    skipped = shutil.ignore_patterns(".git", ".venv*", ".*_cache", ".hypothesis", "__pycache__", "dist")
    return shutil.copytree(ROOT, tmp_path / "source", ignore=skipped)


@pytest.fixture
def install(tmp_path, source, brokers, new_database, topics):
    relay = Relay(brokers, command=[tmp_path / "env/bin/relay"])
    relay.env = {"PYTHONPATH": None}

    def install(*requirements, pinned=True):
        run(uv.find_uv_bin(), "venv", "--python", sys.executable, "env", cwd=tmp_path)
        pins = ["--constraints", ROOT / "requirements-dev.txt"] if pinned else []
        run(uv.find_uv_bin(), "pip", "install", "--python", "env", *pins, *requirements, cwd=tmp_path)
        shutil.rmtree(source)
        return relay

    with contextlib.closing(relay):
        yield install


def assert_carries_events(relay, new_database, topic):
    orders, view, sink = new_database(migrated=False), new_database(migrated=False), unique_name()
    for database in (orders, view):
        relay.run("migrate", database=database)
    committed = Writers(orders, transactions=50).run()
    relay.run("publish", "--drain", database=orders, settings={"outbox": {"topic": topic}})
    relay.run("sink", sink, "--topic", topic, "--drain", database=view)
    check_inbox(committed, view, sink).assert_clean()


def test_a_wheel_carries_events_and_with_the_extra_runs_the_demo(install, source, new_database, topic):
    run(uv.find_uv_bin(), "build", cwd=source)  # The wheel is built from the source distribution.
    (wheel,) = (source / "dist").glob("*.whl")
    relay = install(f"{wheel}[sandbox]")
    assert_carries_events(relay, new_database, topic)
    assert "PASSED" in relay.run("demo", timeout=200).stdout


def test_a_git_url_carries_events_and_without_the_extra_says_so(
    install, source, new_database, topic, monkeypatch
):
    monkeypatch.setenv("PATH", os.path.dirname(program("git")), prepend=os.pathsep)  # uv runs it too
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "."], ["commit", "--no-verify", "--message", "Snapshot"]):
        run("git", *identity, *step, cwd=source)
    relay = install(f"git+{source.as_uri()}")
    assert_carries_events(relay, new_database, topic)
    for command in ("demo", "sandbox"):
        assert "needs the [sandbox] extra" in relay.run(command, expect=1).stderr
    avro = {"registry": {"url": "http://127.0.0.1:1"}, "outbox": {"format": "registry"}}
    refused = relay.run("publish", database=new_database(), settings=avro, expect=78)
    assert "needs the [registry] extra" in refused.stderr


def test_the_lowest_versions_allowed_work(install, source, tmp_path, new_database, topic):
    # Naming pyproject.toml makes its dependencies direct ones. Old releases have no wheel for a new Python.
    lowest = ["--resolution", "lowest-direct", "--only-binary", ":all:", "--no-binary", "outbox-relay"]
    relay = install(*lowest, "-r", source / "pyproject.toml", "--all-extras", source, pinned=False)
    run(tmp_path / "env/bin/python", "-I", "-c", LOAD_EVERYTHING, cwd=tmp_path)
    assert_carries_events(relay, new_database, topic)
