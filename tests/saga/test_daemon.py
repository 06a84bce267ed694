"""Sagas on real daemons and real Kafka."""

import json
import os
import subprocess
import sys
import tomllib

from tests.saga.by_hand import TABLES, checkout
from tests.support.proxy import Proxy
from tests.support.runner import QUICK_SESSIONS, ROOT
from tests.support.topics import unique_name

STATUSES = "SELECT saga_id, status FROM relay.saga_instance"
EFFECTS = "SELECT kind FROM effects WHERE saga_id = %s ORDER BY id"


def start_checkout(event, conn):
    checkout(event.payload["topic"]).start(conn, event.aggregate_id)


def test_two_replicas_run_sagas_started_by_events_and_report_a_stuck_one(relay, new_database, topics):
    orders, shop = new_database(), new_database()
    shop.execute(TABLES)
    placed, commands, replies = (topics.create() for _ in range(3))
    outcomes = topics.create(f"{commands}.outcomes")
    sinks = {
        unique_name(): {"topics": [replies], "sagas": True},
        unique_name(): {"topics": [placed], "python": f"{__name__}:start_checkout"},
    }
    relay.env |= QUICK_SESSIONS
    replicas = [relay.start("run", database=orders, settings={"sinks": sinks}) for _ in range(2)]
    participant = {unique_name(): {"topics": [commands], "python": "tests.saga.by_hand:handle"}}
    relay.start("run", database=shop, settings={"sinks": participant})
    topics.produce(replies, [{"key": "junk", "value": b'{"saga": "checkout"}'}])
    ids = [f"order-{number}" for number in range(20)]
    topics.produce(placed, [{"key": id_, "value": json.dumps({"topic": commands})} for id_ in ids * 2])
    first, second = replicas

    def total(name, **labels):
        return sum(replica.metric(name, saga="checkout", **labels) or 0 for replica in replicas)

    first.wait_for(lambda: topics.count(outcomes) >= len(ids), 120)
    assert dict(orders.execute(STATUSES)) == dict.fromkeys(ids, "completed")
    assert {tuple(shop.column(EFFECTS, [id_])) for id_ in ids} == {("Reserve", "Charge", "Ship", "Notify")}
    assert orders.value("SELECT count(*) FROM outbox") == 5 * len(ids)
    assert total("relay_saga_finished_total", outcome="completed") >= len(ids)
    assert total("relay_saga_step_seconds_count") >= 4 * len(ids)
    first.wait_for(lambda: orders.column("SELECT 1 FROM relay.sink_holds WHERE error ~ 'not a saga reply'"))

    shop.execute("INSERT INTO faults VALUES ('Ship', 'decline'), ('Refund', 'the bank is closed')")
    checkout(commands, backoff=0.01).start(orders.connect(autocommit=True), "unlucky")
    second.wait_for(lambda: second.metric("relay_saga_stuck", saga="checkout") == 1)
    assert total("relay_saga_retries_total") >= 1
    assert total("relay_saga_compensations_total") >= 1
    lines = [line for process in relay.processes for line in process.logs("saga_")]
    assert {"saga_completed", "saga_stuck", "saga_command_failed"} <= {line["event"] for line in lines}
    assert all(line["saga_id"] for line in lines)

    assert first.stop() == 0
    shop.execute("DELETE FROM faults")
    relay.run("saga", "retry", "unlucky", database=orders)
    second.wait_for(lambda: dict(orders.execute(STATUSES))["unlucky"] == "compensated")
    assert shop.column(EFFECTS, ["unlucky"]) == ["Reserve", "Charge", "Refund", "Release"]
    second.wait_for(lambda: second.metric("relay_saga_stuck", saga="checkout") == 0)


def test_a_timeout_outlives_its_daemon_and_waits_for_kafka(relay, desk, topics):
    database, commands, sink = desk.database, topics.create(), unique_name()
    own = {"database": database, "settings": {"sinks": {sink: {"topics": [topics.create()], "sagas": True}}}}
    checkout(commands, retries=0).start(desk.conn, "1")
    drain = relay.run("run", "--drain", expect=3, **own)
    assert drain.logs("needs_attention", what="saga checkout: 1 waiting and 0 stuck")

    database.execute("UPDATE relay.saga_instance SET due_at = now()")
    with Proxy(int(relay.brokers.rpartition(":")[2])) as proxy:
        proxy.cut()
        daemon = relay.start("run", env={"RELAY_KAFKA_BROKERS": f"127.0.0.1:{proxy.port}"}, **own)
        daemon.wait_for_log("outage", loop=f"sink-{sink}-saga-timers")
        assert desk.status() == "running"
        proxy.restore()
        daemon.wait_for(lambda: topics.count(commands) >= 2)
    assert [record.header("eventType") for record in topics.read(commands)] == ["Reserve", "Release"]


def test_the_example(relay, database, topics):
    example = ROOT / "examples" / "saga"
    database.execute((example / "schema.sql").read_text())
    for sink in tomllib.loads((example / "relay.toml").read_text())["sinks"].values():
        topics.create(*sink["topics"], partitions=1)
    groups = {f"RELAY_SINKS_{name}_GROUP": unique_name() for name in ("BOOKING", "SEATS", "CARDS")}
    for arguments in (["b-1", "120"], ["b-2", "900"]):
        env = os.environ | {"RELAY_DATABASE_URL": database.url}
        subprocess.run([sys.executable, example / "booking.py", *arguments], env=env, check=True)
    relay.run("--config", example / "relay.toml", "run", "--drain", database=database, env=groups)
    assert dict(database.execute(STATUSES)) == {"b-1": "completed", "b-2": "compensated"}
    assert database.execute("SELECT booking, price FROM held_seats FULL JOIN card_charges USING (seat)") == [
        ("b-1", 120)
    ]
