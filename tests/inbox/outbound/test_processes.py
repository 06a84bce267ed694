"""Sinks that call out, as real processes."""

import json
import threading

import pytest

from tests.inbox.harness import record
from tests.inbox.outbound.test_dispatcher import in_order, orders
from tests.support.proxy import Proxy
from tests.support.runner import QUICK_SESSIONS
from tests.support.topics import unique_name
from tests.support.waiting import wait_until

CRASHING = """
import os

def notify(event):
    if event.id == "bomb":
        os._exit(9)
    with open("called", "a") as file:
        print(event.id, file=file)
"""


@pytest.fixture
def scene(relay, database, topic, endpoint):
    class Scene:
        name = unique_name("hooks")
        own = {"topics": [topic], "webhook": {"url": endpoint.url}, "concurrency": 4}  # noqa: RUF012

        def options(self, database=database):
            return {"database": database, "settings": {"sinks": {self.name: self.own}}, "env": QUICK_SESSIONS}

        def start(self, **options):
            return relay.start("sink", self.name, **self.options(**options))

        def run(self, *arguments, expect=0):
            return relay.run(*arguments, expect=expect, **self.options())

        def done(self):
            return database.value("SELECT count(*) FROM inbox_events")

    return Scene()


def test_processes_share_the_calls_and_a_stop_repeats_none(scene, topics, topic, endpoint):
    released = threading.Event()
    endpoint.answer = lambda _: released.wait(100) and 200
    scene.own["webhook"]["timeout"] = 100
    topics.produce(topic, orders(range(20), each=10))
    first, second = scene.start(), scene.start()
    wait_until(lambda: endpoint.open == 8)
    second.wait_for(lambda: second.metric("relay_sink_queued_calls") == 200)
    assert (
        second.metric("relay_held_events") == 0 < second.metric("relay_sink_oldest_queued_call_age_seconds")
    )

    status = json.loads(scene.run("status", "--json", "--max-age", "0s", expect=3).stdout)
    assert (status["sinks"][0]["queued"], [f["kind"] for f in status["attention"]]) == (200, ["calls"])
    assert "queued" in scene.run("trace", "3-9", expect=None).stdout
    assert json.loads(scene.run("verify", "--json").stdout)["sinks"][0]["events"] == {"queued": 200}

    first.signal(15)
    first.wait_for_log("stopping")
    released.set()
    assert first.wait(60) == 0
    second.wait_for(lambda: scene.done() == 200)
    assert endpoint.accepted() == in_order(range(20), 10)
    assert second.metric("relay_sink_call_seconds_count") == 196
    assert json.loads(scene.run("verify", "--json").stdout)["sinks"][0]["events"] == {"applied": 200}


def test_a_kill_repeats_only_the_calls_that_were_under_way(scene, topics, topic, endpoint):
    killed = threading.Event()
    endpoint.answer = lambda request: (request.id[-1] < "2" or killed.wait(100)) and 200
    topics.produce(topic, orders(range(4), each=5))
    first = scene.start()
    first.wait_for(lambda: endpoint.open == 4 and len(endpoint.requests) == 12)
    first.kill()
    killed.set()
    scene.run("sink", scene.name, "--drain")
    for aggregate in range(4):
        assert [r.id[-1] for r in endpoint.requests if r.aggregate == str(aggregate)] == list("012234")


def test_a_sink_with_queued_calls_is_not_run_without_its_settings(
    scene, relay, database, topics, topic, endpoint
):
    endpoint.answer = lambda _: 503
    topics.produce(topic, orders(range(9)))
    sink = scene.start()
    assert "answered 503" in sink.wait_for_log("outage", loop=f"sink-{scene.name}-endpoint")["error"]
    assert sink.metric("relay_sink_failed_calls_total") >= 5
    sink.stop()
    refused = relay.run("sink", scene.name, "--topic", topic, database=database, expect=78)
    assert "has run with a handler" in refused.stderr


def test_doctor_checks_a_webhook_without_calling_it(scene, endpoint):
    scene.own["webhook"]["timeout"] = 60
    assert 'grace = "65s"' in scene.run("doctor", expect=None).stdout
    scene.own["webhook"]["secret_file"] = "absent"
    report = scene.run("doctor", expect=None)
    assert report.returncode and "webhook.secret_file" in report.stdout and not endpoint.requests


@pytest.mark.long
def test_a_database_outage_longer_than_a_lease_repeats_no_call(scene, database, topics, topic, endpoint):
    released = threading.Event()
    endpoint.answer = lambda _: released.wait(100) and 200
    scene.own["webhook"]["timeout"] = 100
    topics.produce(topic, orders(range(6), each=3))
    with Proxy(database.port) as proxy:
        sinks = [scene.start(database=database.url_through(proxy.port)) for _ in range(2)]
        wait_until(lambda: endpoint.open == 6)
        proxy.cut()
        released.set()
        wait_until(lambda: not database.value("SELECT bool_or(leased_until > now()) FROM relay.sink_holds"))
        proxy.restore()
        sinks[0].wait_for(lambda: scene.done() == 18)
    assert endpoint.accepted() == in_order(range(6), 3)


@pytest.mark.long
def test_an_event_that_kills_the_process_is_parked_and_no_other(scene, relay, topics, topic):
    relay.workspace.write("crashing.py", CRASHING)
    scene.own = {"topics": [topic], "call": "crashing:notify"}
    topics.produce(topic, [record("bomb", "bomb"), *orders(range(10), each=20)])
    codes = [scene.run("sink", scene.name, "--drain", expect=None).returncode for _ in range(4)]
    assert codes == [9, 9, 9, 3]
    [parked] = json.loads(scene.run("parked", "list", "--json").stdout)
    assert (parked["event_id"], parked["error"][:16], scene.done()) == ("bomb", "the process died", 200)
