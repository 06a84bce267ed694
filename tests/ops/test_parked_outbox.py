"""`relay parked` on the outbox's side."""

import json
import shlex

from tests.support.waiting import wait_until


def emit(database, aggregate, event_id, size=0):
    payload = json.dumps({"id": event_id, "padding": "x" * size})
    database.execute(
        "SELECT relay.emit('order', %s, 'Changed', %s, event_id => %s)", [aggregate, payload, event_id]
    )


def test_an_operator_finds_corrects_and_discards_what_blocks_an_aggregate(relay, database, topics, tmp_path):
    topic = topics.create(config={"max.message.bytes": "20000"})
    options = {"database": database, "settings": {"outbox": {"topic": topic}, "retry": {"attempts": 1}}}
    hostile = "B[red]\x1b[2J"
    for aggregate, name in (("A", "a"), (hostile, "b")):
        for number, size in enumerate((60_000, 0, 0), 1):
            emit(database, aggregate, f"{name}{number}", size)
    emit(database, "C", "c1")

    def published():
        return [record.header("id") for record in topics.read(topic)]

    relay.run("publish", "--drain", expect=3, **options)
    listed = json.loads(relay.run("parked", "list", "--json", **options).stdout)
    assert [(e["event_id"], e["state"], e["blocked_by"]) for e in listed] == [
        ("a1", "parked", None),
        ("a2", "held", "a1"),
        ("a3", "held", "a1"),
        ("b1", "parked", None),
        ("b2", "held", "b1"),
        ("b3", "held", "b1"),
    ]
    assert "max.message.bytes" in listed[0]["error"]
    assert listed[0]["retry_at"] is None
    text = relay.run("parked", "list", **options).stdout
    assert "B[red]\\x1b[2J" in text
    assert listed[1]["fix"] in text
    assert listed[1]["fix"] in relay.run("parked", "retry", "a2", expect=1, **options).stderr

    relay.run("parked", "discard", "--aggregate", hostile, **options)
    assert database.value("SELECT count(*) FROM relay.audit") == 0

    relay.start("publish", **options)
    corrected = tmp_path / "payload.json"
    corrected.write_text('{"id": "a1"}\r\n', "utf-8-sig")
    relay.run(*shlex.split(listed[0]["fix"])[1:], "--payload", corrected, **options)
    relay.run("parked", "discard", "b1", "b2", "--reason", "test order", "--execute", **options)
    wait_until(lambda: len(published()) == 5)

    assert [name for name in published() if name[0] == "a"] == ["a1", "a2", "a3"]
    assert sorted(published()) == ["a1", "a2", "a3", "b3", "c1"]
    audit = database.execute(
        "SELECT action, subject, reason, detail #>> '{content,payload}' FROM relay.audit"
    )
    assert {row[:3] for row in audit} == {
        ("correct", "a1", None),
        ("discard", "b1", "test order"),
        ("discard", "b2", "test order"),
    }
    assert {row[1]: len(json.loads(row[3])["padding"]) for row in audit} == {
        "a1": 60_000,
        "b1": 60_000,
        "b2": 0,
    }
    wait_until(lambda: database.value("SELECT count(*) FROM relay.outbox_holds") == 0)
