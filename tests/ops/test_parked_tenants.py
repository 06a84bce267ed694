"""`relay parked` and `relay topic repartition` under `outbox.tables`."""

import json
import shlex

import pytest

from tests.outbox.tenants.scene import Tenants
from tests.support.waiting import wait_until


@pytest.fixture
def tenants(relay, empty_database, topics):
    return Tenants(relay, empty_database, topics)


def park_in(tenants, *names):
    """Parks one event in each outbox, and holds another behind it. Returns the parked ones' ids."""
    tenants.other_settings = {"retry": {"attempts": 1}}
    parked = {name: tenants.emit(name, topic="not a topic") for name in names}
    for name in names:
        tenants.emit(name, topic="not a topic")
    tenants.run("publish", "--drain", expect=3)
    return parked


def test_a_broken_or_locked_outbox_is_named_and_stops_no_other(tenants):
    names = "a", "broken", "locked", "z"
    tenants.add(*names)
    parked = park_in(tenants, *names)
    tenants.database.execute("ALTER TABLE tenant_broken.outbox DROP payload")
    with tenants.database.connect() as migration:
        migration.execute("LOCK tenant_locked.outbox")
        shown = tenants.run("parked", "show", "--all", "--json")
        assert [
            (e["event_id"], bool(e["content"])) for e in json.loads(shown.stdout) if not e["blocked_by"]
        ] == [(parked[name], name in "az") for name in names]
        assert [line.split()[1] for line in shown.stderr.splitlines()] == [
            "tenant_broken.outbox",
            "tenant_locked.outbox",
        ]
        assert "Discarded 1 " in tenants.run("parked", "discard", parked["a"], "--execute").stdout
        partly = tenants.run("parked", "discard", "--all", "--execute", expect=1)
        assert "Discarded 1 " in partly.stdout and "2 event(s) are in an outbox that" in partly.stderr
    audited = tenants.database.column("SELECT subject FROM relay.audit WHERE action = 'discard' ORDER BY id")
    assert audited == [parked["a"], parked["z"]]


@pytest.mark.parametrize("mode", ["mark", "leave"])
def test_a_command_for_one_outbox_leaves_the_others_alone(tenants, relay, mode):
    tenants.add("a", "O'Neil & Co", after_publish=mode)
    parked = park_in(tenants, "a", "O'Neil & Co")

    def due():
        return tenants.database.column("SELECT outbox FROM relay.outbox_holds WHERE retry_at IS NOT NULL")

    [odd] = tenants.json("parked", "list", parked["O'Neil & Co"])
    tenants.run(*shlex.split(odd["fix"])[1:])
    assert due() == ["tenant_O'Neil & Co.outbox"]
    tenants.run("parked", "discard", "--outbox", "", "--execute", expect=1)
    tenants.run("parked", "discard", "--outbox", odd["name"], "--error", "not a legal", "--execute")
    assert {entry["name"] for entry in tenants.json("parked", "list")} == {"tenant_a.outbox"}

    # Without the publisher's settings, a name is still not taken for an event's id.
    for name, count in (("tenant_a", 1), ("tenant_a.outbox", 1), (odd["name"], 0)):
        listed = relay.run("parked", "list", "--outbox", name, "--json", database=tenants.database)
        assert len(json.loads(listed.stdout)) == count


def test_a_repartition_waits_for_any_outboxs_batch_and_all_of_them_go_on(tenants, relay):
    tenants.add("a", "b")
    tenants.start()
    tenants.load("a", 50)
    wait_until(lambda: tenants.counts() == {"a": 50})
    with tenants.database.connect() as batch:
        batch.execute("SELECT FROM relay.lanes WHERE (outbox, lane) = ('tenant_b.outbox', 7) FOR UPDATE")
        move = relay.start("topic", "repartition", tenants.topic, "--to", 6, "--execute", **tenants.options())
        move.wait_for(lambda: "a publisher to finish its batch" in move.stderr)
        for name in "ab":
            tenants.load(name, 50)
    assert move.wait(60) == 0
    wait_until(lambda: tenants.topics.count(tenants.topic) >= 150)
    assert {record.partition for record in tenants.topics.read(tenants.topic)} == set(range(6))
