import json

import pytest
from click.testing import CliRunner

from relay.cli import main
from relay.saga import Saga, Step
from tests.saga.by_hand import checkout


@pytest.fixture
def saga(desk, monkeypatch):
    monkeypatch.setattr("relay.cli.common.configure_logging", lambda settings: None)

    def run(*arguments, expect=0):
        result = CliRunner().invoke(main, ["--database-url", desk.database.url, "saga", *arguments])
        assert result.exit_code == expect, (result.output, result.exception)
        return json.loads(result.stdout) if "--json" in arguments else result.output

    return run


def stick(desk, *ids, **faults):
    desk.fail(**faults)
    for saga_id in ids:
        checkout().start(desk.conn, saga_id)
    desk.carry_until_still()
    assert {desk.status(saga_id) for saga_id in ids} == {"stuck"}


def audit(desk):
    return desk.database.execute("SELECT action, subject, reason FROM relay.audit ORDER BY id")


def test_a_failing_compensation_is_listed_shown_and_retried(desk, saga):
    assert "No saga is unfinished" in saga("list")
    checkout().start(desk.conn, "fine")
    desk.carry()
    stick(desk, "1", "2", Ship="decline", Refund="[bold]bank\x1b[2J is closed")
    assert [outcome.aggregate_id for outcome in desk.take("commands.outcomes")] == ["fine"]

    listed = saga("list", "--json")
    assert [(each["saga_id"], each["step"], each["finished_at"]) for each in listed] == [
        ("2", "charge", None),
        ("1", "charge", None),
    ]
    assert [each["saga_id"] for each in saga("list", "--all", "--json")] == ["2", "1", "fine"]
    assert [each["saga_id"] for each in saga("list", "--status", "completed", "--json")] == ["fine"]
    assert saga("list", "--saga", "other", "--json") == []
    assert "Raise --limit" in saga("list", "--limit", "1")
    for text in (saga("list"), saga("show", "1")):
        assert "[bold]bank\\x1b[2J is closed" in text
    timeline = saga("show", "1", "--json")["timeline"]
    assert [(line["what"], line["step"], line["action"], line["attempt"]) for line in timeline[-6:]] == [
        ("declined", "ship", "do", 1),
        ("sent", "charge", "undo", 1),
        ("failed", "charge", "undo", 1),
        ("sent", "charge", "undo", 2),
        ("failed", "charge", "undo", 2),
        ("stuck", "charge", "undo", 2),
    ]

    assert "Only a stuck saga" in saga("retry", "fine", expect=1)
    assert "No saga has the id" in saga("show", "3", expect=1)
    saga("retry", expect=2)
    desk.fail()
    saga(*saga("show", "1").split("relay saga ")[1].split())
    assert "1 saga(s)" in saga("retry", "--all")
    desk.carry()
    for saga_id in "12":
        assert desk.status(saga_id) == "compensated"
        assert desk.effects(saga_id) == ["Reserve", "Charge", "Refund", "Release"]
    assert audit(desk) == [("saga retry", "1", None), ("saga retry", "2", None)]


def test_resolving_a_compensation_previews_then_goes_on_with_the_rest(desk, saga):
    stick(desk, "1", Ship="decline", Refund="closed")
    resolve = ["resolve", "1", "--reason", "refunded by hand", "--as"]
    assert "cannot be declined" in saga(*resolve, "declined", "--execute", expect=1)
    assert "Next: reserve (Release)" in saga(*resolve, "succeeded")
    assert (desk.status(), audit(desk)) == ("stuck", [])
    saga(*resolve, "succeeded", "--execute")
    desk.carry()
    assert (desk.status(), desk.effects()) == ("compensated", ["Reserve", "Charge", "Release"])
    assert audit(desk) == [("saga resolve", "1", "refunded by hand")]
    assert "as succeeded: refunded by hand" in saga("show", "1")


def test_an_operator_decides_which_way_an_unknown_pivot_went(desk, saga):
    stick(desk, "1", "2", Ship="closed")
    Saga("other", [Step("notify", topic="elsewhere", command="Notify")]).start(desk.conn, "2")
    resolve = ["resolve", "--reason", "asked the carrier", "--execute", "--as"]
    saga(*resolve, "succeeded", "1", "--data", "[]", expect=2)
    saga(*resolve, "succeeded", "1", "--data", '{"label": "A17"}')
    assert "Choose with --saga" in saga(*resolve, "declined", "2", expect=1)
    saga(*resolve, "declined", "2", "--saga", "checkout")
    desk.carry()
    assert desk.effects("1") == ["Reserve", "Charge", "Notify"]
    assert desk.database.value("SELECT data ->> 'label' FROM effects WHERE kind = 'Notify'") == "A17"
    assert desk.effects("2") == ["Reserve", "Charge", "Refund", "Release"]
