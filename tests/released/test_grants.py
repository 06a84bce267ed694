"""A role that has only the rights which the released `doctor --role` printed runs today's daemons."""

import json

import pytest

from tests.released import scenes
from tests.released.scenes import HANDLER, NO_RETRIES, TOO_LARGE, effects, parked, write
from tests.support.checker import check, check_inbox, check_topic
from tests.support.topics import unique_name
from tests.support.writers import Writers


def missing_grants(relay, role, **options):
    report = json.loads(relay.run("doctor", "--role", role, "--json", expect=None, **options).stdout)
    assert "rights" in report["checked"]
    return [finding["fix"] for finding in report["findings"] if finding["check"] == "rights"]


@pytest.fixture
def upgraded_role(released, relay, old_database, new_role):
    """Gives a new role the released GRANTs for some settings, migrates, and returns its name and URL."""

    def create(settings):
        role, url = new_role(old_database)
        [grants] = missing_grants(released, role, database=old_database, settings=settings)
        old_database.execute(grants)
        relay.run("migrate", database=old_database, settings=settings)
        assert missing_grants(relay, role, database=old_database, settings=settings) == []
        return role, url

    return create


def assert_nothing_was_denied(relay):
    assert [
        p.describe() for p in relay.processes if "permission denied" in p.stderr or p.logs("outage")
    ] == []


@pytest.mark.parametrize("after_publish", ["mark", "delete"])
def test_a_publisher(relay, old_database, upgraded_role, topics, small_topic, after_publish):
    database = old_database
    settings = {"outbox": {"topic": small_topic, "after_publish": after_publish}, **NO_RETRIES}
    _, url = upgraded_role(settings)
    [too_large] = write(database, "stuck", padding=TOO_LARGE)
    write(database, "stuck")
    committed = Writers(database, transactions=50).run()

    relay.run("publish", "--drain", database=url, settings=settings, expect=3)
    small = relay.workspace.write("small.json", "{}")
    relay.run("parked", "retry", too_large, "--payload", small, database=database, settings=settings)
    relay.run("publish", "--drain", database=url, settings=settings)

    check_topic(committed, topics.read(small_topic)).assert_clean()
    assert_nothing_was_denied(relay)


def test_sinks(relay, old_database, upgraded_role, topic):
    database, storing = old_database, unique_name()
    database.execute("CREATE TABLE latest (id text PRIMARY KEY, number integer)")
    upsert = {"table": "latest", "key": ["id"], "columns": {"id": "aggregate_id", "number": "payload.number"}}
    sinks = {
        storing: {"topics": [topic], "retention": "7d"},
        unique_name(): {"topics": [topic], "python": HANDLER, "check_order": True},
        unique_name(): {"topics": [topic], "upsert": upsert},
    }
    settings = {"outbox": {"enabled": False}, "sinks": sinks, **NO_RETRIES}
    role, url = upgraded_role(settings)
    # Doctor leaves out what a handler's own statements need.
    database.execute(f"GRANT SELECT ON refused TO {role}; GRANT INSERT ON effects TO {role}")
    refused, held = write(database, "stuck", 2, refused=True)
    committed = Writers(database, transactions=50).run()
    relay.run("publish", "--drain", database=database, settings={"outbox": {"topic": topic}})

    relay.run("run", "--drain", database=url, settings=settings, expect=3)
    assert parked(relay, database=database, settings=settings) == {refused: "parked", held: "held"}
    database.execute("DELETE FROM refused")
    relay.run("parked", "retry", refused, database=database, settings=settings)
    relay.run("run", "--drain", database=url, settings=settings)

    check_inbox(committed, database, storing).assert_clean()
    check(committed, effects(database)).assert_clean()
    assert dict(database.execute("TABLE latest")) == dict(database.execute("TABLE written_orders"))
    assert_nothing_was_denied(relay)


def test_an_orchestrator(released, relay, old_database, upgraded_role, topics):
    database = old_database
    orchestrator, seats, cards = scenes.start_bookings(released, database, topics)
    [name], settings = orchestrator, {"sinks": orchestrator}
    _, url = upgraded_role(settings)

    daemon = relay.start("sink", name, database=url, settings=settings)
    relay.start("run", database=database, settings={"sinks": seats | cards})

    daemon.wait_for(lambda: scenes.sagas_have_ended(database))
    assert daemon.stop() == 0
    assert_nothing_was_denied(relay)
