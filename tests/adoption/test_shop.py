"""examples/shop, as its README runs it."""

import base64
import os
import shutil
import subprocess
import sys

import pytest

from relay.sandbox import free_port
from tests.support.runner import ROOT
from tests.support.topics import unique_name


@pytest.fixture
def shop(tmp_path):
    return shutil.copytree(ROOT / "examples" / "shop", tmp_path / "shop")


@pytest.fixture
def python(shop, empty_database):
    def run(*arguments):
        env = {
            name: value for name, value in os.environ.items() if not name.startswith(("RELAY_", "PYTEST_"))
        }
        env["RELAY_DATABASE_URL"] = empty_database.url
        done = subprocess.run(
            [sys.executable, "-m", *arguments], cwd=shop, env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def test_its_own_tests_pass_without_kafka_and_leave_nothing(python, empty_database):
    assert "8 passed" in python("pytest", "-p", "no:hypothesispytest", "-W", "error")
    assert empty_database.value("SELECT (SELECT count(*) FROM orders) + (SELECT count(*) FROM outbox)") == 0


def test_only_the_unpaid_order_is_reminded_by_webhook(shop, python, empty_database, relay, topic):
    database, port, settings = empty_database, free_port(), shop / "relay.toml"
    # The broker is shared, so the topic and the groups are the test's own.
    text = settings.read_text().replace("outbox.event.order", topic).replace("8090", str(port))
    settings.write_text(
        text.replace("sinks.shop-", f"sinks.{unique_name()}-") + f'[outbox]\ntopic = "{topic}"\n'
    )
    (shop / "webhook.secret").write_text(f"whsec_{base64.b64encode(os.urandom(32)).decode()}\n")
    calls = shop / "calls"
    relay.workspace.start("receiver", [sys.executable, str(shop / "receiver.py"), str(port)], stdout=calls)

    python("alembic", "upgrade", "head")
    # Both reminders are due at once, so the first is missed only because it was cancelled.
    assert python("shop", "place", "ada", "12.50", "--remind-after", "0") == "Order 1 is placed.\n"
    assert python("shop", "pay", "1") == "Paid.\n"
    assert python("shop", "place", "bob", "8", "--remind-after", "0") == "Order 2 is placed.\n"

    daemon = relay.start("--config", settings, "run", database=database)
    daemon.wait_for(lambda: calls.read_text().count("\n") == 2 and database.execute("TABLE customer_totals"))
    assert daemon.stop() == 0
    assert sorted(calls.read_text().splitlines()) == ["OrderPaid for order 1", "PaymentReminder for order 2"]
    assert database.execute("TABLE customer_totals") == [("ada", 12.5)]
    assert database.value("SELECT count(*) FROM relay.scheduled_events") == 0
    assert database.value("SELECT count(*) FROM outbox WHERE event_type = 'PaymentReminder'") == 1
