"""Each event is in Kafka once, wherever a publisher stops and whichever answer is lost."""

import contextlib

import psycopg
import pytest

from relay.outbox import owner as owning
from relay.outbox.delivery.transactional_producer import TransactionalProducer
from relay.outbox.store import Store
from relay.sandbox import Postgres
from tests.outbox.rig import delete, holds, insert, pending
from tests.outbox.transactions.freezing import STEPS, is_frozen
from tests.outbox.transactions.scene import MODES
from tests.support.databases import Database
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until

long = pytest.mark.long
IN_DOUBT = {"intent": [False], "kafka-commit": [True]}
# Every poll and renewal uses no transaction id, and so writes nothing.
LAST_WRITES = """
SELECT ARRAY(SELECT concat(xmin, '/', xmax) FROM relay.lanes UNION ALL SELECT concat(xmin, '/', xmax) FROM relay.owners
             UNION ALL SELECT concat(xmin, '/', xmax) FROM relay.intents ORDER BY 1)
"""


def resolved(process):
    return [line["committed"] for line in process.logs("batch_resolved")]


@pytest.mark.parametrize(
    "mode", ["mark", pytest.param("delete", marks=long), pytest.param("leave", marks=long)]
)
def test_a_kill_after_each_step(new_scene, mode):
    scene = new_scene(mode, workers=1, produce_timeout=20)
    for step in STEPS:
        scene.write()
        killed = scene.start(freezing_after=step)
        killed.wait_for(lambda: is_frozen(killed), what=step)  # noqa: B023
        killed.kill()
        scene.write()
        successor = scene.run("publish", "--drain")
        assert resolved(successor) == IN_DOUBT.get(step, []), step
        scene.assert_each_once_in_order()


@pytest.mark.parametrize(
    "mode", ["leave", pytest.param("mark", marks=long), pytest.param("delete", marks=long)]
)
def test_a_publisher_that_wakes_after_each_step_sends_nothing_and_fences_nobody(new_scene, mode):
    scene = new_scene(mode, workers=1, produce_timeout=20)
    for step in STEPS:
        scene.write()
        frozen = scene.start(freezing_after=step)
        frozen.wait_for(lambda: is_frozen(frozen), what=step)  # noqa: B023
        scene.end_sessions()  # as their timeout would
        scene.write()
        successor = scene.start()
        scene.wait_until_seen(successor)
        frozen.thaw()
        frozen.wait_for_log("standing_by")
        scene.write()
        scene.assert_each_once_in_order()
        assert (frozen.metric("relay_outbox_owner"), successor.metric("relay_outbox_owner")) == (0, 1), step
        assert frozen.metric("relay_outbox_fenced_total") == (step != "takeover"), step
        assert (len(successor.logs("took_over")), successor.logs("fenced")) == (1, []), step
        assert (frozen.stop(), successor.stop()) == (0, 0)
    scene.assert_each_once_in_order()


def test_a_standby_needs_no_help_to_replace_a_frozen_owner(scene):
    scene.write()
    frozen = scene.start(freezing_after="intent", produce_timeout=2)
    frozen.wait_for(lambda: is_frozen(frozen))
    standby = scene.start()
    scene.assert_each_once_in_order()
    assert resolved(standby) == [False]


def test_a_takeover_opens_its_connection_before_its_lease_begins(scene, monkeypatch):
    """On a slow server, opening took the whole lease, and so each term was over when it began."""
    rig, locks = scene.rig(), []
    held = """SELECT count(*) FROM pg_locks JOIN pg_database d ON d.oid = database
              WHERE locktype = 'advisory' AND datname = current_database()"""

    class WatchedLink(owning.StoreLink):
        def open(self):
            locks.append(scene.database.value(held))
            return super().open()

    monkeypatch.setattr(owning, "StoreLink", WatchedLink)
    rig.take_over()
    assert (set(locks), scene.database.value(held)) == ({0}, 1)


def test_an_owner_whose_lock_is_back_at_the_last_look_is_not_replaced(scene):
    """The standby is given what two looks see if both fall into a slow renewal."""
    first, second = scene.rig(), scene.rig()
    term, store = first.take_over(), second.owner.link.open()
    second.owner._take_over(store, store.intents.owner()._replace(is_alive=False))
    assert store.intents.owner().token == term.token


def test_idle_publishers_write_nothing_and_keep_their_roles(scene):
    owner = scene.start()
    owner.wait_for_log("took_over")
    standby = scene.start()
    standby.wait_for_log("standing_by")
    scene.write()
    owner.wait_for(lambda: owner.metric("relay_outbox_published_total") == 6)
    scene.assert_each_once_in_order()

    def writes():
        return scene.database.value(LAST_WRITES), scene.topics.end_offsets(scene.topic)

    def last_cycle():
        return standby.metric("relay_last_cycle_timestamp_seconds", loop="outbox-owner")

    before, since = writes(), last_cycle()
    standby.wait_for(lambda: last_cycle() > since + 3)
    assert writes() == before
    assert not standby.logs("took_over")
    # The lock's transaction keeps no row from vacuum.
    holding = "SELECT backend_xmin FROM pg_stat_activity WHERE datname = current_database() AND state ~ 'idle in tr'"
    assert wait_until(lambda: scene.database.column(holding) == [None])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("committed", [True, False])
def test_a_kafka_commit_without_an_answer(new_scene, monkeypatch, mode, committed):
    scene = new_scene(mode)
    scene.write()
    scene.leave_in_doubt(monkeypatch, committed=committed)
    scene.write()
    rig = scene.rig()
    rig.publish()
    scene.assert_each_once_in_order()
    assert rig.store.backlog().events == 0


@pytest.mark.parametrize("lost", ["intent", "store-commit"])
def test_a_postgres_commit_without_an_answer(scene, monkeypatch, lost):
    owner, name = (TransactionalProducer, "commit") if lost == "store-commit" else (Store, "settle")
    original = getattr(owner, name)
    with Proxy(scene.database.port) as proxy:
        scene.database.url, direct = scene.database.url_through(proxy.port), scene.database.url
        rig = scene.rig(timeout=2)
        scene.database.url = direct
        scene.write()
        rig.publish()
        scene.write()
        with monkeypatch.context() as patch, pytest.raises(psycopg.OperationalError, match="no answer"):
            patch.setattr(owner, name, lambda *a: (original(*a), proxy.silence(requests=False)))
            rig.publish()
        assert scene.intents() == {"worker-1": "open" if lost == "intent" else "settled"}
        proxy.restore()
        rig.worker.recover()
        rig.publish()
    scene.assert_each_once_in_order()


@pytest.mark.parametrize("mode", ["mark", pytest.param("leave", marks=long)])
def test_a_postgres_crash_that_loses_a_settlement(new_scene, mode):
    # The settlement's commit does not wait for the disk, and here nothing else writes it there.
    with Postgres({"wal_writer_delay": "10s", "autovacuum": "off", "bgwriter_lru_maxpages": 0}) as postgres:
        scene = new_scene(mode, database=Database(postgres.superuser_url))
        rig = scene.rig()

        def loses_a_settlement():
            rig.close()
            scene.write()
            rig.publish()
            postgres.crash()
            postgres.start()
            return scene.intents()["worker-1"] == "open"

        wait_until(loses_a_settlement)
        # The other worker is the first to come back, before the owner's loop has noticed anything.
        rig.spare.recover()
        rig.spare.step()
        assert rig.spare._delivery._producer.aborts == 1
        rig.close()
        rig.publish()
        assert rig.store.backlog().events == 0
        rig.close()
    scene.assert_each_once_in_order()


def test_a_locked_row_of_a_batch_in_doubt_is_named_and_waited_for(scene, monkeypatch):
    scene.write()
    scene.leave_in_doubt(monkeypatch, committed=True)
    with scene.database.connect() as conn, conn.transaction():
        conn.execute("SELECT FROM outbox WHERE event_id = 'e0' FOR UPDATE")
        successor = scene.start()
        successor.wait_for(lambda: "has locked one of its rows (ids 1 to 6)" in successor.stderr)
    scene.write()
    scene.assert_each_once_in_order()


@pytest.mark.parametrize("mode", ["mark", "leave"])
def test_a_retry_in_doubt_is_not_sent_again(new_scene, topics, monkeypatch, mode):
    scene = new_scene(mode, topic=f"{topics.create()}-later")
    scene.write(aggregates=1)
    with contextlib.closing(scene.rig()) as rig:
        rig.publish()
    assert holds(scene.database) == {"e0": "waiting"}
    topics.create(scene.topic)
    scene.leave_in_doubt(monkeypatch, committed=True)
    assert scene.intents() == {"retrier": "open"}
    rig = scene.rig()
    rig.take_over()
    rig.run_until(lambda: not holds(scene.database) and not rig.store.backlog().events)
    scene.assert_each_once_in_order()


def test_a_worker_does_not_send_the_rows_of_another_that_has_lost_its_lanes(scene, monkeypatch):
    rig, commit = scene.rig(), TransactionalProducer.commit
    scene.write()
    rig.publish()
    rig.spare.step()

    def lose_lanes(producer, timeout):
        monkeypatch.undo()
        commit(producer, timeout)
        scene.database.execute("SELECT pg_terminate_backend(%s, 30000)", [rig.store.conn.info.backend_pid])
        rig.spare._pace.backlog, rig.spare._recovering = True, True
        rig.spare.step()
        assert rig.spare._delivery._producer.aborts == 1

    monkeypatch.setattr(TransactionalProducer, "commit", lose_lanes)
    scene.write()
    with pytest.raises(psycopg.OperationalError):
        rig.publish()
    rig.worker.recover()
    rig.publish()
    scene.assert_each_once_in_order()


def test_only_the_rows_that_were_sent_are_settled_though_their_order_values_are_shared(scene, monkeypatch):
    scene.write()
    scene.leave_in_doubt(monkeypatch, committed=True)
    scene.database.execute("ALTER TABLE outbox DROP CONSTRAINT outbox_pkey")
    insert(scene.database, "B", "twin")
    scene.database.execute("UPDATE outbox SET id = 1 WHERE event_id = 'twin'")
    scene.database.execute("VACUUM FULL outbox")
    scene.written.append("twin")
    scene.rig(floor=False).publish()
    scene.assert_each_once_in_order()


@pytest.mark.parametrize("committed", [True, False])
def test_a_batch_whose_number_has_expired_is_resolved_from_its_topic(scene, monkeypatch, committed):
    scene.write()
    scene.rig().publish()
    scene.end_sessions()
    scene.write()
    scene.leave_in_doubt(monkeypatch, committed=committed)
    group = scene.group()
    wait_until(lambda: scene.topics.admin.delete_consumer_groups([group])[group].exception(60) is None)
    scene.rig().publish()
    scene.assert_each_once_in_order()


def test_a_batch_that_kafka_knows_nothing_of_stops_publishing(scene, monkeypatch):
    scene.write()
    scene.leave_in_doubt(monkeypatch, committed=True)
    delete(scene.topics, scene.topic)
    scene.topics.create(scene.topic)
    drain = scene.run("publish", "--drain", expect=3)
    assert "cannot say whether those 6 event(s)" in drain.logs("transactions_stopped")[0]["problem"]
    assert (scene.seen(), len(pending(scene.database))) == ([], 6)


def test_commits_that_postgres_has_lost_stop_publishing(scene):
    scene.write()
    scene.run("publish", "--drain", workers=1)
    scene.database.execute(
        "UPDATE relay.intents SET number = number - 1 WHERE number > 0; UPDATE outbox SET published_at = NULL"
    )
    publisher = scene.start()
    assert "PostgreSQL has lost commits" in publisher.wait_for_log("transactions_stopped")["problem"]
    assert publisher.metric("relay_outbox_transactions_stopped") == 1
    scene.assert_each_once_in_order()
