"""Everything that the released version offered is still there, unchanged. Additions are allowed."""

import contextlib
import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.released import application, scenes, surface
from tests.released.scenes import HANDLER, NO_RETRIES, TOO_LARGE, write
from tests.support import released as released_support
from tests.support.released import ReleasedRelay, run_python
from tests.support.runner import Relay
from tests.support.topics import unique_name

ROWS = r"""
INSERT INTO outbox (aggregate_type, aggregate_id, event_type, event_id, payload, headers, created_at)
SELECT 'Order', aggregate, 'Paid', event_id, payload::jsonb, headers::jsonb, '2026-03-01 10:30:00.123456+01'
FROM (VALUES
  ('a', 'ORD-1', '{"amount": 12.500, "note": "é \"\\ \n 😀", "big": 12345678901234567890123}', NULL),
  ('b', 'ORD-1', '[1, null, {"nested": [true]}]', '{"traceparent": "00-ab-cd-01", "id": "not mine"}'),
  ('c', 'ключ "2"', '"text"', '{"n": 1.50, "none": null, "list": [1], "é": "ü"}'),
  ('d', '', 'null', '{"content-type": "text/plain", "ce_tenant": "t"}'),
  ('e', '42', NULL, '{}')
) AS rows (event_id, aggregate, payload, headers)
"""


def assert_kept(old, new):
    """Both are {name: fact}."""
    __tracebackhide__ = True
    assert old
    assert {name: new.get(name, "MISSING") for name in old} == old


@pytest.fixture(scope="module")
def surfaces():
    """The released description, and today's."""
    with contextlib.closing(ReleasedRelay()) as released, contextlib.closing(Relay()) as relay:
        return [json.loads(run_python(version, "-m", surface.__name__)) for version in (released, relay)]


@pytest.mark.parametrize(
    ("part", "example"),
    [
        ("api", "relay.saga.Saga.start(conn)"),
        ("commands", "relay parked discard --reason"),
        ("defaults", "sinks.NAME.upsert.version"),
    ],
)
def test_the_api_commands_and_settings(surfaces, part, example):
    old, new = (each[part] for each in surfaces)
    assert example in old
    assert_kept(old, new)


def test_every_released_choice_and_range_of_a_setting_is_accepted(surfaces):
    allowed = surfaces[0]["allowed_values"]
    assert "cloudevents" in allowed["outbox.format"]
    assert allowed["sinks.NAME.workers"] == [1, 32]
    for key, values in allowed.items():
        for value in values:
            surface.validate(key, value)


def metrics_of(daemon):
    """Each metric's type, and the names, labels and buckets of its samples."""
    return {
        family.name: (
            family.type,
            {(s.name, frozenset(s.labels), s.labels.get("le")) for s in family.samples},
        )
        for family in text_string_to_metric_families(daemon.get("/metrics")[1])
        if family.name.startswith("relay_")
    }


def test_metrics(released, relay, new_database, topics):
    def scrape(version):
        database = new_database()
        database.execute(application.TABLES)
        orchestrator, seats, cards = scenes.start_bookings(version, database, topics)
        daemon = version.start("run", database=database, settings={"sinks": orchestrator | seats | cards})
        daemon.wait_for(lambda: scenes.sagas_have_ended(database))
        return daemon

    old, new = scrape(released), scrape(relay)
    # A metric shows its labels only once it has a sample.
    old.wait_for(lambda: all(samples for _, samples in metrics_of(old).values()), what="a sample of each")
    expected = metrics_of(old)
    with contextlib.suppress(AssertionError):  # The comparison below says what differs.
        new.wait_for(lambda: expected.items() <= metrics_of(new).items(), timeout=30)
    assert_kept(expected, metrics_of(new))


def shape(value, path="$"):
    """{path: JSON type} for everything in a document. The items of an array share a path."""
    found = {f"{path} is {'number' if type(value) in (int, float) else type(value).__name__}": True}
    if isinstance(value, dict):
        for key, item in value.items():
            found |= shape(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            found |= shape(item, f"{path}[]")
    return found


def test_json_output_and_exit_codes(released, relay, old_database, topics, small_topic):
    database = old_database
    orchestrator, _, _ = scenes.start_bookings(released, database, topics)
    sinks = orchestrator | {unique_name(): {"topics": [small_topic], "python": HANDLER}}
    own = {"database": database, "settings": {"outbox": {"topic": small_topic}, "sinks": sinks, **NO_RETRIES}}
    too_large, _ = write(database, "too-large", 2, padding=TOO_LARGE)
    refused, _ = write(database, "refused", 2, refused=True)
    released.run("run", "--drain", expect=3, **own)
    commands = [["status"], ["parked", "list"], ["parked", "show", refused], ["saga", "show", "paid"]]

    def outputs(version):
        found = {}
        for command in commands:
            done = version.run(*command, "--json", expect=None, **own)
            name = " ".join(command[:2])
            found |= {f"{name} exits": done.returncode} | shape(json.loads(done.stdout), name)
        # The word after the flag is an event's id, and no name of an outbox.
        shown = version.run("parked", "show", "--outbox", too_large, "--json", **own)
        return found | {"ids after --outbox": [entry["event_id"] for entry in json.loads(shown.stdout)]}

    old = outputs(released)
    relay.run("migrate", **own)

    for part in ("stops", "pins", "sinks[].partitions", "sagas", "attention"):
        assert f"status.{part}[] is dict" in old
    assert "parked list[].blocked_by is str" in old and too_large in old["ids after --outbox"]
    assert_kept(old, outputs(relay))


@pytest.mark.parametrize(
    ("value_format", "key_format"),
    [
        ("plain", "plain"),
        ("cloudevents", "plain"),
        ("connect", "connect"),
        ("connect-schema", "connect-schema"),
    ],
)
def test_the_bytes_of_records(released, relay, new_database, topics, value_format, key_format):
    def published(version):
        database, topic = new_database(), topics.create()
        database.execute(ROWS)
        outbox = {"topic": topic, "format": value_format, "key_format": key_format}
        version.run("publish", "--drain", database=database, settings={"outbox": outbox})
        return [record._replace(timestamp=None) for record in topics.read(topic)]

    old = published(released)
    assert len(old) == 5
    assert published(relay) == old


def test_a_clone_without_the_released_commit_fails_with_the_fix(monkeypatch):
    monkeypatch.setattr(released_support, "COMMIT", "1" * 40)
    with pytest.raises(RuntimeError, match="git fetch --unshallow"):
        released_support.released_source.__wrapped__()
