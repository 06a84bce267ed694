"""Stages the runbook's incident with two errors, runs its commands, and compares their output with the page's."""

import json
import re
import shlex

import pytest

from tests.deploy.support import RUNBOOK
from tests.inbox.harness import record
from tests.support.topics import unique_name
from tests.test_tutorial import commands_of, masked

HANDLER = """\
def sku_of(item):
    return item["sku"]


def handle(event, conn):
    order = event.payload
    if order["total"] < 0:
        raise ValueError(f"{event.aggregate_id} has a negative total: {order['total']}")
    conn.execute("INSERT INTO billed VALUES (%s, %s)", [event.id, sku_of(order["item"])])
"""
GOOD = {"total": 5, "item": {"sku": "book"}}


def orders():
    """180 without a sku, then 120 with a negative total, then 100 good ones. Every tenth is also paid."""
    for n in range(1, 401):
        fault = {"item": {"gift_card": True}} if n <= 180 else {"total": -n} if n <= 300 else {}
        yield record(f"placed-{n}", f"order-{n}", GOOD | fault, eventType="OrderPlaced")
        if n % 10 == 0:
            yield record(f"paid-{n}", f"order-{n}", GOOD, eventType="OrderPaid")


def shows(page, output):
    """Whether the output is the page's, where a line of `...` stands for any lines."""
    pattern = "".join(r"(?:.*\n)+" if line == "..." else re.escape(f"{line}\n") for line in masked(page))
    return bool(re.fullmatch(pattern, "".join(f"{line}\n" for line in masked(output))))


def test_only_a_line_of_dots_skips_output():
    assert shows("a\n...\nd", "a\nb\nc\nd")
    assert not shows("a\nd", "a\nb\nd") and not shows("180  a\n...", "18  a\nb")


def test_the_incident_goes_as_the_runbook_shows(relay, database, topics):
    topic = topics.create(partitions=1)
    topics.produce(topic, list(orders()))
    database.execute("CREATE TABLE billed (event_id text, sku text)")
    relay.workspace.write("billing.py", HANDLER)
    sink = {"topics": [topic], "group": unique_name(), "python": "billing:handle"}
    settings = {"sinks": {"billing": sink}, "retry": {"attempts": 1}, "outbox": {"enabled": False}}
    options = {"database": database, "settings": settings}

    named = relay.run("sink", "billing", "--drain", expect=3, **options).logs("new_cause")
    assert [(line["error"], line["event_id"]) for line in named] == [
        ("KeyError: '...' (at billing.py:2)", "placed-1"),
        ("ValueError: # has a negative total: # (at billing.py:8)", "placed-181"),
    ]
    causes = json.loads(relay.run("status", "--json", expect=3, **options).stdout)["causes"]
    assert [cause["sources"] for cause in causes] == [{"sink billing": 180}, {"sink billing": 120}]

    commands = commands_of(
        RUNBOOK.read_text("utf-8").partition("## RelayEventsParked")[2].partition("\n## ")[0]
    )
    assert len(commands) == 7
    mismatches = ""
    for command in commands:
        words = shlex.split(command.text)[1:]
        output = relay.run(*words, expect=3 if words == ["status"] else 0, **options).stdout
        for real, shown in ((topic, "orders"), (database.name, "shop"), (str(relay.folder), "/app")):
            output = output.replace(real, shown)
        # Versions of Python differ in what they underline.
        output = re.sub(r"(?m)^  \| +[~^]+\n", "", re.sub(r"(?<=  timestamp: )\d+", "1772361000000", output))
        if not shows(command.output, output):
            mismatches += f"\nThe runbook differs from:\n$ {command.text}\n{output}"
        if "retry" in words:
            relay.workspace.write("billing.py", HANDLER.replace('["sku"]', '.get("sku")'))
        if "retry" in words or "--execute" in words:
            relay.run("sink", "billing", "--drain", expect=3 if "retry" in words else 0, **options)
    if mismatches:
        pytest.fail(mismatches, pytrace=False)
    discarded = {f"placed-{n}" for n in range(181, 301)}
    assert set(database.column("SELECT subject FROM relay.audit WHERE reason = 'test orders'")) == discarded
    every = {order["headers"][0][1].decode() for order in orders()}
    assert sorted(database.column("SELECT event_id FROM billed")) == sorted(every - discarded)
