"""Each stop is shown by `status` and `doctor`, and ended by `relay transactions reset` under a running publisher."""

import copy

import pytest

from relay.errors import RelayError
from relay.kafka.cluster import Cluster
from relay.ops.doctor import examine
from relay.ops.transactions import TransactionReset
from tests.outbox.rig import delete, pending
from tests.support.databases import Database
from tests.support.proxy import Proxy
from tests.support.states import answer, relay_database

RESET = ("transactions", "reset")


def identity(scene):
    return scene.database.value("SELECT identity FROM relay.owners")


def attention(scene):
    found = answer(scene.run("status", "--json", "--max-age", "0s", expect=3))["attention"]
    return [(finding["kind"], finding["fix"]) for finding in found]


@pytest.fixture
def copy_of(postgres_url, relay):
    """Copies a scene's database as a template."""
    copies = []

    def make(scene):
        scene.database.close()
        scene.end_sessions()
        scene.database.make_template()
        twin = copy.copy(scene)
        twin.database, twin.written = Database(postgres_url, scene.database), list(scene.written)
        copies.append(twin.database)
        name = scene.database.name
        scene.database.execute(f"ALTER DATABASE {name} OWNER TO {name}", superuser=True)
        return twin

    yield make
    for database in copies:
        database.drop()


def test_a_copy_stops_beside_its_original_and_resumes_without_fencing_it(
    scene, copy_of, open_db, monkeypatch
):
    scene.write()
    scene.leave_in_doubt(monkeypatch, committed=True)
    scene.write(2)
    twin = copy_of(scene)
    original = scene.start()
    scene.assert_each_once_in_order()

    assert attention(twin) == [("transactions_stopped", "relay transactions reset")]
    report = examine(open_db(twin.database, outbox=twin.outbox).settings)
    [error] = [finding for finding in report.findings if finding.level != "note"]
    assert (error.fix.text, "is a copy" in error.problem) == ("relay transactions reset", True)
    publisher = twin.start()
    assert "is a copy" in publisher.wait_for_log("transactions_stopped")["problem"]
    preview = twin.run(*RESET).stdout
    for part in (
        "is a copy",
        "worker-1",
        f"{scene.topic} 0@5",
        "2 unpublished row(s) would be sent",
        "a preview",
    ):
        assert part in preview
    assert (identity(twin), len(pending(twin.database))) == (identity(scene), 8)

    # The topic has the open batch, and so the assumption is not used.
    done = answer(twin.run(*RESET, "--assume", "unpublished", "--reason", "restored", "--execute", "--json"))
    assert [(b["events"], b["outcome"], b["assumed"]) for b in done["batches"]] == [(6, "published", False)]
    publisher.wait_for(lambda: not pending(twin.database))
    scene.write()
    scene.wait_until_seen(original)
    original.wait_for(lambda: sorted(scene.seen()) == sorted([*scene.written, "e6", "e7"]))
    assert identity(twin) != identity(scene)
    assert (original.metric("relay_outbox_fenced_total"), len(original.logs("took_over"))) == (0, 1)
    assert publisher.metric("relay_outbox_transactions_stopped") == 0
    audit = twin.database.execute("SELECT action, subject, reason FROM relay.audit")
    assert audit == [("transactions reset", "public.outbox", "restored")]


def test_after_lost_commits_their_rows_are_sent_again(scene):
    scene.write()
    scene.run("publish", "--drain", workers=1)
    scene.database.execute(
        "UPDATE relay.intents SET number = number - 1 WHERE number > 0; UPDATE outbox SET published_at = NULL"
    )
    publisher = scene.start()
    publisher.wait_for_log("transactions_stopped")
    assert attention(scene) == [("transactions_stopped", "relay transactions reset")]

    done = scene.run(*RESET, "--execute").stdout

    assert "PostgreSQL has lost commits" in done and "6 unpublished row(s) will be sent" in done
    publisher.wait_for(lambda: sorted(scene.seen()) == sorted(2 * scene.written))
    owner = answer(scene.run("status", "--json"))["outbox"]["owner"]
    assert (owner["alive"], owner["stopped"]) == (True, None)
    assert owner["publisher"].endswith(f"process {publisher.pid}") and owner["since"]
    assert owner["publisher"] in scene.run("status").stdout
    assert "has not stopped" in scene.run(*RESET, "--execute", expect=1).stderr
    assert publisher.metric("relay_outbox_fenced_total") == 0


@pytest.mark.parametrize("assumed", ["published", pytest.param("unpublished", marks=pytest.mark.long)])
def test_a_batch_that_kafka_knows_nothing_of_takes_the_operator_s_word(scene, monkeypatch, assumed):
    scene.write()
    scene.leave_in_doubt(monkeypatch, committed=True)
    delete(scene.topics, scene.topic)
    scene.topics.create(scene.topic, partitions=1)
    scene.write(2)
    publisher = scene.start()
    publisher.wait_for_log("transactions_stopped")

    assert "Publishing will stop again" in scene.run(*RESET, "--execute").stdout
    publisher.wait_for(scene.stopped)
    assert f"{assumed} (assumed)" in scene.run(*RESET, "--assume", assumed, "--execute").stdout

    publisher.wait_for(lambda: not pending(scene.database))
    scene.written = scene.written[6:] if assumed == "published" else scene.written
    scene.assert_each_once_in_order()


def test_an_assumption_neither_overrules_kafka_nor_stands_in_for_its_answer(scene, open_db, monkeypatch):
    scene.write()
    scene.leave_in_doubt(monkeypatch, committed=False)
    db = open_db(scene.database, outbox=scene.outbox)
    with Proxy(int(db.settings.kafka.brokers.rpartition(":")[2])) as dead:
        dead.cut()
        away = relay_database(scene.database, f"127.0.0.1:{dead.port}", outbox=scene.outbox)
        monkeypatch.setattr(away, "conn", db.conn)
        [batch] = TransactionReset(away, Cluster(away.settings, 0.2), None).plan.batches
        assert (batch.outcome, "Kafka" in batch.error) == (None, True)
        with pytest.raises(RelayError, match="cannot say now"):
            TransactionReset(away, Cluster(away.settings, 0.2), "published")

    TransactionReset(db, Cluster(db.settings, 30), "published").execute(None)

    assert scene.intents() == {"worker-1": "aborted"}
    scene.rig().publish()
    scene.assert_each_once_in_order()


def test_a_reset_is_refused_if_a_publisher_has_taken_over_since_its_plan(scene, open_db):
    db, before = open_db(scene.database, outbox=scene.outbox), identity(scene)
    resetting = TransactionReset(db, Cluster(db.settings), None)
    scene.rig().take_over()
    with pytest.raises(RelayError, match="taken over or reset meanwhile"):
        resetting.execute(None)
    assert identity(scene) == before


def test_an_outbox_without_transactions_has_no_owner_and_no_reset(relay, database):
    refused = relay.run(*RESET, "--execute", database=database, expect=1)
    assert "is not published in Kafka transactions" in refused.stderr
    assert answer(relay.run("status", "--json", database=database))["outbox"]["owner"] is None
