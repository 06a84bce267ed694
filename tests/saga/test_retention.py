"""Finished sagas go after `sagas.retention`, and no others."""

import json
import tomllib

from relay.saga import Saga, Step
from tests.support.adoption import findings
from tests.support.topics import unique_name

IDS = "SELECT saga_id FROM relay.saga_instance ORDER BY 1"
KEPT = ["recent", "running", "stuck"]


def add_sagas(database, topic):
    saga = Saga("ship", [Step("pack", topic=topic, command="Pack")])
    with database.connect() as conn:
        for name, status, days in [
            ("done", "completed", 9),
            ("undone", "compensated", 9),
            ("recent", "completed", 1),
            ("running", "running", None),
            ("stuck", "stuck", None),
        ]:
            saga.start(conn, name, {})
            conn.execute(
                """UPDATE relay.saga_instance SET status = %s, due_at = NULL, started_at = '2001-01-01',
                   finished_at = now() - %s::int * interval '1 day' WHERE saga_id = %s""",
                [status, days, name],
            )
        conn.execute(
            "INSERT INTO relay.saga_step (saga_id, saga, what) SELECT saga_id, saga, 'sent' FROM relay.saga_instance"
        )
    return saga


def test_prune_takes_finished_sagas_with_their_timelines(relay, database, topic):
    saga, options = (
        add_sagas(database, topic),
        {"database": database, "settings": {"sagas": {"retention": "7d"}}},
    )
    relay.run("prune", database=database)
    assert "sagas.retention is not set" in relay.run("prune", "--sagas", database=database, expect=1).stderr
    [counted] = json.loads(relay.run("prune", "--sagas", "--dry-run", "--json", **options).stdout)["pruned"]
    assert (counted["rows"], len(database.column(IDS))) == (2, 5)

    relay.run("prune", **options)
    assert database.column(IDS) == database.column(IDS.replace("instance", "step")) == KEPT
    relay.run("prune", "--sagas", "--older-than", "1h", **options)
    assert database.column(IDS) == ["running", "stuck"]
    with database.connect() as conn:
        assert saga.start(conn, "done", {})


def test_the_orchestrator_prunes_with_the_printed_right_and_parks_a_late_reply(
    relay,
    database,
    topics,
    topic,
    brokers,
    new_role,
):
    add_sagas(database, topic)
    _, url = new_role(database)
    toml = f'sinks.{unique_name()} = {{topics = "{topic}", sagas = true}}'
    database.execute(findings(url, brokers, toml)[0].fix.text)
    toml += '\nsagas.retention = "7d"'
    [finding] = findings(url, brokers, toml)
    assert finding.fix.text.startswith('GRANT DELETE ON "relay"."saga_instance"')
    database.execute(finding.fix.text)

    daemon = relay.start("run", database=url, settings=tomllib.loads(toml))
    daemon.wait_for(lambda: database.column(IDS) == KEPT)
    late = {
        "saga": "ship",
        "saga_id": "done",
        "step": "pack",
        "action": "do",
        "attempt": 2,
        "outcome": "succeeded",
    }
    topics.produce(topic, [{"key": "done", "value": json.dumps(late)}])
    daemon.wait_for(lambda: database.column("SELECT 1 FROM relay.sink_holds WHERE error ~ 'was pruned'"))
    assert database.column(IDS) == KEPT
    assert "permission denied" not in daemon.stderr
