"""Every tool on a table that shares no name, type or marker with the relay's own."""

from datetime import UTC, datetime, timedelta

from relay.kafka.cluster import Cluster
from relay.ops.status import read_status
from relay.ops.trace import Tracer
from relay.ops.verify import Scope, Verifier
from tests.support.states import ADOPTED_TABLE, adopted, answer


def test_the_tools_work_on_an_adopted_table(relay, database, topics, topic, open_db):
    database.execute(ADOPTED_TABLE)
    options = {"database": database, "settings": {"outbox": adopted(topic)}}
    relay.run("migrate", **options)
    ids = database.column(
        """INSERT INTO "Shop"."Out%box" ("Order", "Body", "State", "Made")
           SELECT 7, '{}', state, (now() - age::interval) AT TIME ZONE 'Asia/Tokyo'
           FROM (VALUES ('FAILED', '9h'), ('NEW', '5h'), ('NEW', '1h'), ('NEW', '1h')) AS v(state, age)
           RETURNING "Id"::text"""
    )
    states = """SELECT "State" FROM "Shop"."Out%box" ORDER BY "Seq" """
    db = open_db(database, outbox=adopted(topic))

    outbox = read_status(db, Cluster(db.settings), 60).outbox
    assert outbox.backlog == 3 and 5 * 3600 <= outbox.oldest_age < 6 * 3600
    relay.run("publish", "--drain", **options)

    def trace(term):
        return [
            (e.event_id, e.outbox.state, len(e.records)) for e in Tracer([db], db.settings, term).run().events
        ]

    assert trace("7") == [(ids[0], "not pending", 0), *((id, "published", 1) for id in ids[1:])]
    assert trace(ids[2]) == [(ids[2], "published", 1)]
    report = Verifier([db], db.settings, Scope(since=datetime.now(UTC) - timedelta(hours=2))).run()
    assert (report.ok, report.published, report.in_topics) == (True, 2, 2)

    assert (
        answer(relay.run("replay", ids[3], "--since", "2h", "--execute", "--json", **options))["replayed"]
        == 1
    )
    relay.run("prune", "--outbox", "--older-than", "3h", **options)
    assert database.column(states) == ["FAILED", "SENT", "NEW"]
