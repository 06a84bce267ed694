"""The causes of parked events, and selecting by cause and topic, in the outbox and in sinks."""

import json
import re
import shlex

import pytest

from relay.config import Settings
from relay.ops.causes import count_causes, read_failures
from relay.ops.parked import Parked, causes_among
from relay.postgres.connection import connect
from relay.postgres.migrations import schema_of

HOLDS = """
WITH holds AS (
    INSERT INTO relay.sink_holds (sink, hold, error, attempts, since, failed_at)
    SELECT %(sink)s, sha256((%(name)s || n)::bytea), replace(%(error)s, '{}', n::text), %(attempts)s,
           '2026-03-01Z'::timestamptz + n * interval '1 s', '2026-03-02Z'::timestamptz - n * interval '1 s'
    FROM generate_series(1, %(count)s) n)
INSERT INTO relay.sink_events
    (sink, event_id, hold, aggregate_id, topic, partition, kafka_offset, kafka_timestamp, value)
SELECT %(sink)s, %(name)s || place || n, sha256((%(name)s || n)::bytea), %(name)s || n, %(topic)s, 0, n, 0, '{}'
FROM unnest('{-first-,-second-}'::text[]) place, generate_series(1, %(count)s) n ORDER BY place, n
"""


def park(database, name, count, error, sink="billing", topic="orders", attempts=1):
    values = {
        "name": name,
        "count": count,
        "error": error,
        "sink": sink,
        "topic": topic,
        "attempts": attempts,
    }
    database.execute(HOLDS, values)


@pytest.fixture
def parked(relay, database):
    return lambda *arguments, **options: relay.run("parked", *arguments, database=database, **options)


def due(database):
    return database.value("SELECT count(*) FROM relay.sink_holds WHERE retry_at IS NOT NULL")


def test_causes_are_summed_over_sinks_and_cover_more_than_the_first_page(database, parked):
    park(database, "a", 60, "KeyError: 'order-{}'")
    park(database, "b", 3, "KeyError: 'order-{}'", sink="mail", attempts=0)
    park(database, "c", 1, "ValueError: late")
    assert parked("list").stdout.splitlines()[:9] == [
        "2 cause(s) stop 64 event(s):",
        "  63  KeyError: '#'",
        "      60 parked and 3 waiting in sink billing (60), sink mail (3); "
        "first 2026-03-01 00:00:01Z, last 2026-03-01 23:59:59Z",
        "      for example event a-first-1 of a1: KeyError: 'order-1'",
        "      once it is fixed: relay parked retry --error \"KeyError: '#'\"",
        "   1  ValueError: late",
        "      parked in sink billing; first 2026-03-01 00:00:01Z, last 2026-03-01 23:59:59Z",
        "      for example event c-first-1 of c1",
        "",
    ]
    settings = Settings.model_validate({"database": {"url": database.url}})
    with connect(settings.database) as conn:
        for_status = count_causes(read_failures(conn, schema_of(settings.database)))
        for_list = causes_among(Parked(conn, settings).find())
    assert for_status == for_list


@pytest.mark.parametrize(
    "error",
    ["ValueError: bad", "100% of _ .* \\ $HOME `x` ! 'a' \"b\" {}", "--all \x1b[2J\u202e {}", "long " * 300],
    ids=["prefix", "special", "escapes", "long"],
)
def test_a_printed_cause_and_its_command_pick_what_was_counted(database, parked, error):
    park(database, "a", 3, error)
    park(database, "b", 2, "ValueError: bad total")
    park(database, "c", 4, error, topic="refunds")
    text = parked("list", "--topic", "orders").stdout
    assert text.replace("\n", "").isprintable()
    cause = text.splitlines()[1].removeprefix("  3  ")
    listed = json.loads(parked("list", "--error", cause, "--json").stdout)
    assert len(listed) == 14 and {entry["cause"] for entry in listed} == {cause}
    assert "3 event(s)" in parked(*shlex.split(re.search("fixed: relay parked (.*)", text)[1])).stdout
    assert due(database) == 3


def test_error_is_plain_text_and_combines_with_the_other_selectors(database, parked):
    park(database, "a", 3, "KeyError: 'order-{}'")
    park(database, "b", 2, "KeyError: 'sku'", topic="refunds")
    park(database, "c", 1, "KeyError: 'sku'", sink="mail")

    def blocked(*selectors):
        listed = json.loads(parked("list", "--json", *selectors).stdout)
        return [entry["aggregate_id"] for entry in listed if entry["state"] == "parked"]

    assert blocked("--error", "order-2") == ["a2"]
    assert blocked("--error", "sku", "--topic", "orders") == ["c1"]
    assert blocked("--error", "sku", "--sink", "billing", "--aggregate", "b2") == ["b2"]
    assert blocked("--topic", "ref*") == ["b1", "b2"]
    assert blocked("--error", "Key%") == blocked("--error", "Key.*") == blocked("--topic", "order") == []
    assert "once it is fixed" not in parked("list", "--error", "order-").stdout  # the cause may have others
    assert "--error is empty" in parked("discard", "--error", " ", "--execute", expect=1).stderr
    assert "No parked event matches" in parked("retry", "--error", "sku", "--outbox").stdout
    assert "3 event(s) would move" in parked("discard", "--error", "sku").stdout
    assert (due(database), database.value("SELECT count(*) FROM relay.audit")) == (0, 0)
    parked("discard", "--topic", "refunds", "--execute")
    assert sorted(database.execute("SELECT subject, reason FROM relay.audit")) == [
        ("b-first-1", "KeyError: 'sku'"),
        ("b-first-2", "KeyError: 'sku'"),
    ]


def test_the_outbox_has_causes_in_its_log_and_its_listing(relay, database, topics):
    topic = topics.create(config={"max.message.bytes": "2000"})
    database.execute(
        "INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload, topic) "
        "SELECT 'order', 'order-' || n, 'Placed', to_jsonb(repeat('x', 9000 + n)), "
        "CASE WHEN n <= 40 THEN 'not legal' END FROM generate_series(1, 43) n"
    )
    options = {"database": database, "settings": {"outbox": {"topic": topic}, "retry": {"attempts": 1}}}
    named = [line["error"] for line in relay.run("publish", "--drain", expect=3, **options).logs("new_cause")]
    assert sorted("max.message.bytes" in error for error in named) == [False, True]
    assert any(error.startswith("'not legal' is not a legal topic") for error in named)
    causes = re.findall(r"^ +(\d+)  (.*)", relay.run("parked", "list", **options).stdout, re.MULTILINE)
    assert [count for count, _ in causes] == ["40", "3"]
    assert "40 event(s)" in relay.run("parked", "retry", "--topic", "not legal", **options).stdout
    assert (
        "Discarded 3"
        in relay.run("parked", "discard", "--error", causes[1][1], "--execute", **options).stdout
    )
    assert database.column("SELECT DISTINCT topic FROM relay.outbox_holds") == ["not legal"]
