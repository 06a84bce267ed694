"""A sink waits out either server, and parks nothing."""

import contextlib
import time

from relay.sandbox import Kafka
from tests.inbox.consumer.scene import Scene, assigned
from tests.support.proxy import Proxy
from tests.support.topics import Topics
from tests.support.waiting import wait_until


def outages(scene, sink):
    return sink.logs("outage", loop=f"sink-{scene.name}-writer", level="error")


def lag(sink):
    return sink.metric("relay_sink_lag_records")


def test_the_database_is_down_for_longer_than_the_poll_interval_and_at_an_assignment(scene):
    with Proxy(scene.database.port) as proxy:
        url = scene.database.url_through(proxy.port)
        sink = scene.start(database=url, batch_size=10, properties={"max.poll.interval.ms": 4000})
        scene.send(30)
        scene.wait_caught_up()
        sink.wait_for(lambda: lag(sink) == 0)
        [member], stored = scene.group().members, scene.stored()

        proxy.cut()
        scene.send(100)
        sink.wait_for(lambda: outages(scene, sink))
        evicted_by = time.monotonic() + 6
        sink.wait_for(lambda: lag(sink) == 100)
        scene.add_partitions(5)
        for number in (3, 4):
            scene.send(20, prefix=f"new{number}-", partition=number)
        wait_until(lambda: assigned(sink) == 5)
        wait_until(lambda: time.monotonic() > evicted_by)
        scene.send(100, prefix="paused", partition=0)
        sink.wait_for(lambda: lag(sink) == 200, what="the lag to grow while the sink is paused")
        assert [each.member_id for each in scene.group().members] == [member.member_id]
        assert (scene.stored(), len(outages(scene, sink))) == (stored, 1)

        proxy.restore()
        scene.finish()
        sink.wait_for(lambda: lag(sink) == 0)
        assert not sink.logs("lost")


def test_the_database_is_down_at_start_then_silent_then_refuses_writes(scene):
    with Proxy(scene.database.port) as proxy:
        proxy.cut()
        scene.send(30)
        sink = scene.start(database=scene.database.url_through(proxy.port), handler_timeout=2)
        sink.wait_for_log("outage", loop=f"sink-{scene.name}")
        proxy.restore()
        scene.finish()

        def fails_until_mended(harm, mend):
            sink.wait_for(lambda: sink.metric("relay_outage", loop=f"sink-{scene.name}-writer") == 0)
            before, stored = len(outages(scene, sink)), scene.stored()
            harm()
            scene.send(30)
            sink.wait_for(lambda: len(outages(scene, sink)) > before)
            assert scene.stored() == stored
            mend()
            scene.finish()

        def statement(text):
            return lambda: scene.database.execute(text)

        fails_until_mended(proxy.silence, proxy.restore)
        fails_until_mended(
            statement("REVOKE INSERT ON effects FROM CURRENT_USER"),
            statement("GRANT INSERT ON effects TO CURRENT_USER"),
        )
        fails_until_mended(
            statement("ALTER TABLE inbox_events RENAME TO away"),
            statement("ALTER TABLE away RENAME TO inbox_events"),
        )


def test_kafka_is_down_at_start_then_silent_then_killed(relay, database):
    with contextlib.ExitStack() as cleanup:
        proxies = []

        def behind_proxy(port):
            proxies.append(cleanup.enter_context(Proxy(port)))
            return proxies[-1].port

        kafka = cleanup.enter_context(Kafka(advertise=behind_proxy))
        [proxy], [broker] = proxies, kafka.brokers
        relay.brokers = kafka.bootstrap
        scene = Scene(relay, database, Topics(kafka.listener("INTERNAL"), {"log_level": 0}))

        def wait_for_kafka(up):
            sink.wait_for(lambda: sink.metric("relay_dependency_up", dependency="kafka") == up)

        proxy.cut()
        scene.send(30)
        sink = scene.start()
        sink.wait_for_log("outage", kind="kafka")
        proxy.restore()
        scene.finish()

        wait_for_kafka(up=1)
        proxy.silence()
        scene.send(30)
        wait_for_kafka(up=0)
        sink.wait_for_log("lost")
        proxy.restore()
        scene.finish()

        wait_for_kafka(up=1)
        broker.kill()
        wait_for_kafka(up=0)
        assert sink.get("/healthz")[0] == 200
        broker.start()
        scene.send(30)
        scene.finish()

        proxy.silence()
        assert sink.stop() == 0
        assert sink.logs("stopped")
        assert not sink.logs("offsets_committed")
        assert len(sink.logs()) < 80
