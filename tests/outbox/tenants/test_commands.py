"""The operator's commands on many outboxes: all of them, or one by --outbox."""

import shlex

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

    assert [e["event_id"] for e in tenants.json("parked", "list", "--outbox")] == list(parked.values())[:3]
    [of_b] = tenants.json("parked", "show", "--outbox", "tenant_b.outbox")
    assert of_b["content"]["topic"] == "not a topic"
    assert "retry of 1 event" in tenants.run(*shlex.split(of_b["fix"])[1:]).stdout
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
        return [event["outbox"]["where"] for event in tenants.json("trace", "1", *arguments)["events"]]

    assert sorted(traced()) == ["outbox tenant_a.outbox"] * 2 + ["outbox tenant_b.outbox"]
    assert traced("--outbox", "tenant_b") == ["outbox tenant_b.outbox"]
    assert tenants.json("verify")["published"] == 101
    assert tenants.json("verify", "--outbox", "tenant_b")["sinks"][0]["events"] == {"applied": 1}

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
