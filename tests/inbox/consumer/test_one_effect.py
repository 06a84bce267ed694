"""One effect for each event, in order, with a handler that is not idempotent."""

import psycopg
from confluent_kafka import Producer
from psycopg import sql

from tests.inbox.consumer.scene import HeldCommit, assigned, wait_shared, waiting_queries
from tests.support.proxy import Proxy
from tests.support.topics import unique_name
from tests.support.waiting import wait_until


def test_through_sigkill_and_repeats(scene):
    with scene.load():
        survivor, victim = scene.start(), scene.start()
        wait_shared([survivor, victim], 3)
        scene.wait_for_progress(100)
        victim.kill()
        wait_shared([survivor], 3)
        gate = scene.send_gate(prefix="G")
        gate.wait_reached()
        survivor.kill()
        gate.open()
        last = scene.start()
        scene.wait_for_progress(100)
    scene.finish()
    assert last.metric("relay_sink_duplicates_total") > 0
    assert scene.topics.count(scene.topic) > len(scene.written)


def test_killed_between_the_database_commit_and_the_offset_commit(scene):
    sink = scene.start()
    scene.send(30)
    scene.wait_caught_up()
    wait_until(lambda: scene.committed() == scene.stored())
    commit = HeldCommit(scene.database)
    scene.send(30)
    commit.wait_reached()

    sink.kill()
    commit.release()
    wait_until(lambda: scene.count() > 30)
    assert sum(scene.stored().values()) > sum(scene.committed().values()) == 30

    # Without the ids, only the stored offsets stand between the next owner and a second effect.
    scene.database.execute("DELETE FROM inbox_events")
    scene.drain()
    scene.assert_once_in_order()
    assert scene.committed() == scene.stored()


def test_a_commit_whose_answer_is_lost(scene):
    with Proxy(scene.database.port) as proxy:
        sink = scene.start(database=scene.database.url_through(proxy.port))
        wait_until(scene.stored)
        commit = HeldCommit(scene.database)
        scene.send(60)
        commit.wait_reached()

        proxy.cut()
        sink.wait_for_log("outage", loop=f"sink-{scene.name}-writer")
        commit.release()
        wait_until(scene.count)
        scene.database.execute("DELETE FROM inbox_events")
        proxy.restore()

        scene.send(60)
        scene.finish()
        assert sink.logs("offsets_moved")


def test_a_sink_frozen_in_a_batch_wakes_after_its_partitions_were_read_by_another(scene):
    sleeper = scene.start(handler_timeout=3)
    scene.send(30)
    scene.wait_caught_up()
    with scene.load():
        gate = scene.send_gate(prefix="G")
        gate.wait_reached()
        sleeper.freeze()
        gate.open()
        other = scene.start()
        wait_until(lambda: "G0-1" in scene.effects(), what="the server to end the frozen transaction")
        scene.wait_for_progress(100)

        sleeper.thaw()
        sleeper.wait_for(lambda: sleeper.logs("lost") or sleeper.logs("revoked"))
        wait_shared([sleeper, other], 3)
        scene.wait_for_progress(100)
    scene.finish()


def test_a_frozen_sink_commits_its_batch_while_the_new_owner_waits_with_the_same_records(scene):
    sleeper = scene.start(handler_timeout=300)
    wait_until(lambda: assigned(sleeper))
    gate = scene.send_gate(prefix="G")
    scene.send(200)
    gate.wait_reached()
    sleeper.freeze()
    gate.open()

    other = scene.start()
    wait_until(lambda: waiting_queries(scene.database), what="the new owner to wait for the offsets")
    sleeper.thaw()

    other.wait_for(lambda: other.logs("offsets_moved") or other.logs("revoked"))
    scene.send(200)
    scene.finish()


def test_a_restored_database_reads_again_what_it_lost(scene, postgres_url):
    def on_server(statement, copy):
        names = {"live": sql.Identifier(scene.database.name), "copy": sql.Identifier(copy)}
        with psycopg.connect(postgres_url, autocommit=True) as conn:
            conn.execute(sql.SQL(statement).format(**names))

    def back_up():
        on_server("CREATE DATABASE {copy} TEMPLATE {live} OWNER {live}", copy := unique_name("backup"))
        return copy

    def restore(copy):
        on_server("DROP DATABASE {live} WITH (FORCE)", copy)
        on_server("ALTER DATABASE {copy} RENAME TO {live}", copy)

    before_the_sink = back_up()
    scene.send(50)
    scene.drain()
    first, second = back_up(), back_up()
    sink = scene.start()
    scene.send(50)
    scene.finish()

    restore(first)  # No new record comes to tell the running sink.
    scene.finish()
    assert sink.stop() == 0

    restore(second)
    assert (scene.count(), sum(scene.committed().values())) == (50, 100)
    scene.drain()
    scene.assert_once_in_order()

    restore(before_the_sink)
    scene.drain(start="latest")
    scene.assert_once_in_order()


def test_aborted_kafka_transactions_have_no_effect_and_leave_no_lag(scene):
    options = {"transactional.id": unique_name(), "partitioner": "murmur2", "transaction.timeout.ms": 300_000}
    producer = Producer(scene.topics.client_properties | options)
    producer.init_transactions(60)

    def begin(records):
        producer.begin_transaction()
        for record in records:
            producer.produce(scene.topic, **record)
        assert producer.flush(60) == 0

    def doomed():
        return [{"key": f"A{n}", "value": "{}", "headers": {"id": unique_name()}} for n in range(20)]

    sink = scene.start()
    begin(scene.records(20))
    producer.commit_transaction(60)
    scene.finish()

    begin(doomed())
    scene.send(20)  # These lie behind the open transaction.
    producer.abort_transaction(60)
    begin(scene.records(20))
    producer.commit_transaction(60)
    begin(doomed())
    producer.abort_transaction(60)

    wait_until(lambda: scene.topics.count(scene.topic) == 100 + 4 * 3, what="every marker")
    scene.finish()
    sink.wait_for(lambda: sink.metric("relay_sink_lag_records") == 0)
    wait_until(lambda: scene.committed() == scene.stored())
