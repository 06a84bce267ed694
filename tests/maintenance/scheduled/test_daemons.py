"""Scheduled events with real daemons and commands."""

import json
import random

import pytest

from tests.maintenance.scheduled.scene import REFUSE_BAD, cancel, schedule, waiting, written
from tests.support.adoption import migrate
from tests.support.waiting import wait_until


def test_three_publishers_that_are_killed_fire_each_event_once_and_in_order(relay, database, app, topic):
    # The unique index would hide a second move.
    database.execute("ALTER TABLE outbox DROP CONSTRAINT outbox_event_id_key")
    options = {"database": database, "settings": {"outbox": {"topic": topic}}}
    daemons = [relay.start("publish", **options) for _ in range(3)]
    chance, expected, number = random.Random(1), [], 0
    for victim in (0, 1, 2, 0):
        daemons[victim].wait_ready()
        with app.transaction():
            names = [str(number := number + 1) for _ in range(400)]
            for name in names:
                schedule(app, name, 0, aggregate=f"a{int(name) % 7}")
        wait_until(lambda: len(waiting(database)) < 400, interval=0.005)
        daemons[victim].kill()
        cancelled = {name for name in chance.sample(names, 60) if cancel(app, name)}
        expected += [name for name in names if name not in cancelled]
        daemons[victim] = relay.start("publish", **options)
        wait_until(lambda: not waiting(database))

    def by_aggregate(names):
        return sorted(names, key=lambda name: int(name) % 7)

    assert by_aggregate(written(database)) == by_aggregate(expected)
    assert not any(daemon.logs("outage") or daemon.logs("scheduled_event_failed") for daemon in daemons)


@pytest.mark.parametrize("mode", ["mark", "delete", "leave"])
def test_a_drain_publishes_what_is_due_and_leaves_the_rest(relay, database, app, topics, topic, mode):
    migrate(database, f'outbox.after_publish = "{mode}"')
    due = schedule(app, "due")
    schedule(app, "later", 3600)
    settings = {"outbox": {"topic": topic, "after_publish": mode}}
    relay.run("publish", "--drain", database=database, settings=settings)
    assert ([record.header("id") for record in topics.read(topic)], waiting(database)) == ([due], ["later"])


def test_a_refused_event_is_seen_everywhere(relay, database, app, topic):
    options = {"database": database, "settings": {"outbox": {"topic": topic}}}
    database.execute(REFUSE_BAD)
    bad = schedule(app, "bad")
    schedule(app, "soon", 0.5)
    daemon = relay.start("publish", "--drain", **options)
    daemon.wait_for_log("scheduled_event_failed", event_id=bad)
    assert daemon.wait() == 3
    assert "no_bad" in daemon.logs("needs_attention")[0]["what"]

    schedule(app, "now")
    daemon = relay.start("publish", **options)
    daemon.wait_for(lambda: daemon.metric("relay_scheduled_failed_events", outbox="outbox") == 1)
    daemon.wait_for(lambda: daemon.metric("relay_scheduled_oldest_overdue_age_seconds") > 1)
    assert daemon.metric("relay_scheduled_overdue_events") == 1
    assert daemon.metric("relay_scheduled_lateness_seconds_count") == 1
    [finding] = json.loads(relay.run("status", "--json", expect=3, **options).stdout)["attention"]
    assert (finding["kind"], "no_bad" in finding["why"]) == ("failed_scheduled", True)
    assert "no_bad" in relay.run("trace", bad, expect=3, **options).stdout
    assert "refused" in relay.run("scheduled", "list", "--overdue", **options).stdout
    relay.run("scheduled", "cancel", "bad", "--execute", **options)
    assert written(database) == ["soon", "now"]


def test_status_and_trace_follow_an_event_from_its_schedule_to_kafka(relay, database, app, topic):
    options = {"database": database, "settings": {"outbox": {"topic": topic}}}

    def traced(term, expect=0):
        events = json.loads(relay.run("trace", term, "--json", expect=expect, **options).stdout)["events"]
        return [(event["event_type"], event["outbox"]["state"]) for event in events]

    later = schedule(app, "later", 3600)
    assert traced(later) == traced("later") == [("later", "scheduled")]
    schedule(app, "late", -300)
    assert "Scheduled" in relay.run("status", **options).stdout
    database.execute("UPDATE relay.scheduled_events SET scheduled_at = now() - interval '1h'")
    status = json.loads(relay.run("status", "--json", expect=3, **options).stdout)
    assert [finding["kind"] for finding in status["attention"]] == ["overdue_scheduled"]
    assert [(each["waiting"], each["overdue"]) for each in status["scheduled"]] == [(2, 1)]
    assert traced("a", expect=3) == [("late", "overdue"), ("later", "scheduled")]
    relay.run("publish", "--drain", **options)
    assert traced("a") == [("late", "published"), ("later", "scheduled")]


def test_list_and_cancel(relay, database, app):
    def run(*arguments, expect=0):
        return relay.run("scheduled", *arguments, database=database, expect=expect)

    def listed(*arguments):
        return json.loads(run("list", "--json", *arguments).stdout)

    odd = "100%'\n\x1b[2J"
    schedule(app, odd, 20)
    schedule(app, "keyless", 30, aggregate="b", schedule_key=None)
    schedule(app, "shared", 10)
    migrate(database, 'outbox.table = "other"')
    app.execute("SELECT relay.emit_at_other(now(), 'o', 'c', 'theirs', '[1.10]', schedule_key => 'shared')")

    assert [event["event_type"] for event in listed()] == ["theirs", "shared", odd, "keyless"]
    assert [event["event_type"] for event in listed("--overdue")] == ["theirs"]
    assert "100%'\\n\\x1b[2J" in run("list", odd).stdout
    assert "more than 1" in run("list", "--limit", "1").stderr
    assert "public.other, public.outbox" in run("list", "--outbox", "nope", expect=1).stderr
    run("cancel", expect=2)
    assert "--outbox" in run("cancel", "shared", "--execute", expect=1).stderr
    assert "preview" in run("cancel", odd).stdout
    assert len(waiting(database)) == 4

    run("cancel", "shared", "--outbox", "public.other", "--reason", "by phone", "--execute")
    assert database.execute("SELECT action, reason, detail ->> 'payload' FROM relay.audit") == [
        ("cancel scheduled", "by phone", "[1.10]")
    ]
    run("cancel", "--id", str(listed("--aggregate", "b")[0]["id"]), "--execute")
    answer = json.loads(run("cancel", odd, "gone", "--execute", "--json", expect=3).stdout)
    assert (len(answer["events"]), answer["not_waiting"], waiting(database)) == (1, ["gone"], ["shared"])
