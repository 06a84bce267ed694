"""The operator's commands on many outboxes: all of them, or one by --outbox."""

import shlex

from relay.cli.status import _some_of_each_kind
from relay.ops.findings import StatusFinding
from tests.support.topics import unique_name


def test_status_and_parked_cover_all_or_one_and_go_on_past_a_broken_or_dropped_one(tenants):
    tenants.add("a", "b", "broken", "dropped", "well")
    tenants.other_settings = {"retry": {"attempts": 1}}
    parked = {name: tenants.emit(name, topic="not a topic") for name in ("a", "b", "broken", "dropped")}
    tenants.run("publish", "--drain", expect=3)
    tenants.database.execute(
        "ALTER TABLE tenant_broken.outbox DROP payload; DROP SCHEMA tenant_dropped CASCADE"
    )

    status = tenants.json("status", expect=3)
    assert [(box["name"], box["parked"]) for box in status["outboxes"]] == [
        ("tenant_a.outbox", 1),
        ("tenant_b.outbox", 1),
        ("tenant_well.outbox", 0),
    ]
    assert [missed["server"] for missed in status["unreached"]] == ["outbox tenant_broken.outbox"]
    assert [cause["count"] for cause in status["causes"]] == [3] and not status["other_outboxes"]
    assert "relay parked list --outbox tenant_b.outbox" in tenants.run("status", expect=3).stdout
    assert tenants.json("status", "--outbox", "tenant_well")["outbox"]["name"] == "tenant_well.outbox"
    assert "such as tenant_well.outbox" in tenants.run("status", "--outbox", "tenant_wel", expect=1).stderr

    listed = {each["event_id"] for each in tenants.json("parked", "list", "--outbox")}
    assert listed == {*parked.values()} - {parked["dropped"]}
    [of_b] = tenants.json("parked", "show", "--outbox", "tenant_b.outbox")
    assert of_b["content"]["topic"] == "not a topic"
    assert "retry of 1 event" in tenants.run(*shlex.split(of_b["fix"])[1:]).stdout
    [traced] = tenants.json("trace", parked["b"], expect=3)["events"]
    assert shlex.split(traced["blockers"][0]["fix"])[-4:] == [
        "retry",
        "--outbox",
        "tenant_b.outbox",
        parked["b"],
    ]
    tenants.run("parked", "discard", "--outbox", "tenant_a", "--execute")
    assert [tenants.database.value(f"SELECT count(*) FROM tenant_{name}.outbox") for name in "ab"] == [0, 1]


def test_doctor_checks_each_outbox_and_its_grants_are_enough(tenants, new_role):
    tenants.add("a", "b")
    assert not [
        f for f in tenants.json("doctor", expect=None)["findings"] if f["check"] in ("table", "index")
    ]
    tenants.database.execute("ALTER SEQUENCE tenant_b.outbox_id_seq CACHE 9; CREATE SCHEMA tenant_new")
    report = tenants.run("doctor", expect=3).stdout
    assert "tenant_b.outbox_id_seq has CACHE 9" in report and "no table tenant_new.outbox" in report
    assert "CACHE" not in tenants.run("doctor", "--outbox", "tenant_a", expect=None).stdout

    role, url = new_role(tenants.database)
    findings = tenants.json("doctor", "--role", role, expect=3)["findings"]
    tenants.database.execute(next(finding["fix"] for finding in findings if finding["check"] == "rights"))
    for name in "ab":
        tenants.emit(name)
    tenants.relay.run("publish", "--drain", **tenants.options() | {"database": url})
    assert tenants.counts() == {"a": 1, "b": 1}


def test_trace_verify_replay_and_prune_tell_tenants_apart_in_one_topic(tenants):
    tenants.add("a", "b")
    sink = unique_name()
    tenants.other_settings = {"sinks": {sink: {"topics": [tenants.topic]}}}
    tenants.load("a", 100)
    tenants.run("publish", "--drain")
    of_b = tenants.emit("b")  # the same aggregate id as some of a's, with a lower sequence
    tenants.run("run", "--drain")

    def traced(*arguments):
        return [event["table"] for event in tenants.json("trace", "1", *arguments)["events"]]

    assert sorted(traced()) == ["tenant_a.outbox"] * 2 + ["tenant_b.outbox"]
    assert traced("--outbox", "tenant_b") == traced("--limit", "1") == ["tenant_b.outbox"]
    assert f"1 of tenant_b.outbox in {tenants.topic}" in tenants.run("trace", of_b).stdout
    assert tenants.json("verify")["published"] == 101
    assert tenants.json("verify", "--outbox", "tenant_b")["sinks"][0]["events"] == {"stored": 1}

    assert [(p["outbox"], p["replayed"]) for p in tenants.json("replay", of_b, "--execute")] == [
        ("tenant_b.outbox", 1)
    ]
    assert "unknown" in tenants.run("replay", "unknown", expect=1).stderr
    pruned = tenants.json("prune", "--outbox", "--older-than", "1ms")["pruned"]
    assert [(each["what"], each["rows"]) for each in pruned] == [
        ("outbox tenant_a.outbox", 100),
        ("outbox tenant_b.outbox", 0),
    ]
    tenants.database.execute("DELETE FROM tenant_b.outbox")
    assert tenants.json("verify")["not_in_outbox"] == 101


def test_events_that_tenants_number_alike_are_warned_of_and_not_taken_for_one(tenants):
    assert "Warning" not in tenants.add("a", "b").stdout
    tenants.outbox["columns"] = {"event_id": "id"}
    assert "number their events in 2 separate series" in tenants.run("migrate").stdout
    assert "ids are not unique" in tenants.run("doctor", expect=3).stdout
    tenants.other_settings = {"sinks": {unique_name(): {"topics": [tenants.topic]}}}
    assert [tenants.emit("a", "x"), tenants.emit("b", "y")] == ["1", "1"]
    tenants.run("run", "--drain", expect=None)

    faults = tenants.json("verify", expect=3)["faults"]
    assert [(each["kind"], each["count"]) for each in faults if not each["allowed"]] == [("shared_id", 1)]
    assert "choose one with --outbox" in tenants.run("trace", "1").stdout
    assert "2 outboxes have an event 1" in tenants.run("replay", "1", "--execute", expect=1).stderr
    assert tenants.json("replay", "1", "--outbox", "tenant_b", "--execute")[0]["replayed"] == 1


def test_replay_and_prune_go_on_past_an_outbox_that_refuses_them(tenants):
    tenants.add("a", "b", "c")
    for name in "abc":
        tenants.emit(name)
        tenants.emit(name, "2")
    tenants.run("publish", "--drain")
    tenants.database.execute("REVOKE UPDATE, DELETE ON tenant_a.outbox FROM CURRENT_USER")

    replay = tenants.run("replay", "--aggregate", "1", "--execute", expect=1)
    assert "1 of 3 outbox(es) failed" in replay.stderr and "tenant_a.outbox" in replay.stderr
    assert [replay.stdout.count(text) for text in ("pending again", "with its old id", "Warning")] == [
        2,
        1,
        1,
    ]
    pruned = tenants.json("prune", "--outbox", "--older-than", "1ms", expect=3)["pruned"]
    assert [(each["rows"], "permission denied" in (each["stopped"] or "")) for each in pruned] == [
        (0, True),
        (1, False),
        (1, False),
    ]


def test_outbox_takes_a_tables_name_and_means_one_database(tenants, new_database, relay):
    tenants.add("a")
    for name in "xy":
        tenants.database.execute(f"CREATE TABLE outbox_{name} (LIKE tenant_a.outbox INCLUDING ALL)")
    tenants.add(tables=["outbox_*"])
    event_id, _ = (
        tenants.database.value(f"SELECT relay.emit_public_outbox_{name}('order', '1', 'Paid', '{{}}')")
        for name in "xy"
    )
    tenants.database.execute("SELECT relay.emit_at_public_outbox_y(now() + '1h', 'order', '1', 'Due', '{}')")
    tenants.run("publish", "--drain")

    status = tenants.json("status", "--outbox", "outbox_x")
    assert (status["outbox"]["name"], status["scheduled"]) == ("public.outbox_x", [])
    assert [e["event_id"] for e in tenants.json("trace", "1", "--outbox", "outbox_x")["events"]] == [event_id]
    same = relay.folder / "same.toml"
    same.write_text(
        f'database.url = "{tenants.database.url}"\noutbox.tables = ["outbox_*"]\noutbox.topic = "{tenants.topic}"'
    )
    assert tenants.json("verify", "--outbox", "outbox_x", "--with", same)["ok"]

    single = new_database()
    for command in (["migrate"], ["verify", "--with", single.url]):
        assert (
            "is not an outbox" in relay.run(*command, "--outbox", "other", database=single, expect=1).stderr
        )


def test_one_fault_of_many_outboxes_does_not_hide_another_in_status():
    backlogs = [StatusFinding("backlog", f"outbox tenant_{n}.outbox", "", "") for n in range(200)]
    gap = StatusFinding("gap", "sink ledger", "", "")
    assert _some_of_each_kind([*backlogs, gap]) == [*backlogs[:19], gap]


def test_a_repartition_waits_for_every_tenants_batch(tenants, topics):
    tenants.add("a", "b")
    tenants.emit("a")
    tenants.run("publish", "--drain")
    with tenants.database.connect() as batch:
        batch.execute("SELECT FROM relay.lanes WHERE outbox = 'tenant_b.outbox' AND lane = 7 FOR UPDATE")
        command = ("topic", "repartition", tenants.topic, "--to", "6", "--execute")
        moving = tenants.relay.start(*command, **tenants.options(), http=False)
        moving.wait_for(lambda: "a publisher to finish its batch" in moving.stderr)
        for name in "ab":
            tenants.load(name, 50)
    assert moving.wait() == 0
    tenants.run("publish", "--drain")
    assert tenants.counts() == {"a": 51, "b": 50}
    assert {record.partition for record in topics.read(tenants.topic)} == set(range(6))


def test_baseline_goes_through_all_and_a_restart_or_reset_only_through_those_that_stopped(tenants):
    tenants.add("a", "b", after_publish="leave", transactional=True)
    for name in "ab":
        tenants.load(name, 3)
    assert "--outbox" in tenants.run("baseline", "--up-to", "2", expect=2).stderr
    assert [each["rows"] for each in tenants.json("baseline", "--all", "--execute")] == [3, 3]

    tenants.database.execute("TRUNCATE tenant_a.outbox RESTART IDENTITY")
    tenants.emit("a")
    tenants.emit("b")
    tenants.database.execute("UPDATE relay.owners SET home = 'elsewhere' WHERE outbox = 'tenant_b.outbox'")
    left = " ".join(
        line["what"] for line in tenants.run("publish", "--drain", expect=3).logs("needs_attention")
    )
    assert "--execute --outbox tenant_a.outbox" in left and "reset --outbox tenant_b.outbox" in left
    assert [each["outbox"] for each in tenants.json("baseline", "--restart", "--execute")] == [
        "tenant_a.outbox"
    ]
    assert [each["outbox"] for each in tenants.json("transactions", "reset", "--execute")] == [
        "tenant_b.outbox"
    ]
    tenants.run("publish", "--drain")
    assert tenants.published() == {"tenant_a.outbox": [1], "tenant_b.outbox": [4]}


def test_with_one_outbox_an_event_id_may_still_follow_the_flag(relay, database):
    event_id = database.value("SELECT relay.emit('order', '1', 'Paid', '{}', topic => 'not a topic')")
    database.execute("SELECT relay.emit('order', '2', 'Paid', '{}', topic => 'not a topic')")
    relay.run("publish", "--drain", database=database, expect=3)
    for word, count in ((event_id, 1), ("public.outbox", 2)):
        assert (
            f"retry of {count} event"
            in relay.run("parked", "retry", "--outbox", word, database=database).stdout
        )
