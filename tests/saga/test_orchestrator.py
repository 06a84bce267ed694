import asyncio
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

import relay
from relay.errors import BadEvent, ConfigError
from relay.postgres.connection import connect
from relay.saga import Saga, Step, participant
from tests.saga.by_hand import Desk, checkout, handle
from tests.support.waiting import wait_until

FORWARD = ["Reserve", "Charge", "Ship", "Notify"]


def test_a_saga_starts_once_with_its_transaction_and_replies_add_to_its_data(desk):
    with desk.conn.transaction(force_rollback=True):
        assert checkout().start(desk.conn, 1, {"rolled": "back"})
    assert desk.tick() == []
    assert checkout().start(desk.conn, 1, {"price": 5}, traceparent="00-trace")
    assert not checkout().start(desk.conn, "1", {"price": 6})
    desk.database.execute(
        """UPDATE relay.saga_instance SET data = data || '{"exact": 0.100000000000000000010}'"""
    )

    with desk.conn.transaction():
        desk.orchestrator.fire_timer(desk.conn)
    assert desk.database.value("SELECT headers FROM outbox") == {"traceparent": "00-trace"}
    charge = desk.carry(until="Charge")
    assert b"0.100000000000000000010" in charge.raw
    assert (charge.aggregate_id, charge.payload) == (
        "1",
        {
            "saga": "checkout",
            "saga_id": "1",
            "step": "charge",
            "action": "do",
            "attempt": 1,
            "key": "checkout:charge:do:1",
            "undoes": None,
            "may_decline": True,
            "reply_to": "replies",
            "data": {"price": 5, "exact": 0.1, "Reserve": "checkout:reserve:do:1"},
        },
    )
    reply, repeat = desk.answer(charge), desk.answer(charge)
    address = {"saga": "checkout", "saga_id": "1", "step": "charge", "action": "do", "attempt": 1}
    assert reply.payload == address | {"outcome": "succeeded", "data": {"Charge": "checkout:charge:do:1"}}
    assert repeat.payload == reply.payload
    desk.hear(reply)
    desk.hear(repeat)
    desk.carry()
    desk.hear(repeat)
    assert (desk.status(), desk.effects()) == ("completed", FORWARD)
    [outcome] = desk.take("commands.outcomes")
    assert (outcome.type, outcome.payload["saga_id"]) == ("SagaCompleted", "1")


def test_starting_asynchronously_and_with_bad_arguments(desk):
    async def start_twice():
        async with await psycopg.AsyncConnection.connect(desk.database.url) as conn:
            return [await checkout().start_async(conn, "1") for _ in range(2)]

    assert asyncio.run(start_twice()) == [True, False]
    for saga_id, data in [("", {}), (None, {}), ("x" * 256, {}), ("2", [1])]:
        with pytest.raises(ValueError, match="a saga's"):
            checkout().start(desk.conn, saga_id, data)


def test_a_decline_undoes_the_earlier_steps_in_reverse(desk):
    desk.fail(Ship="decline")
    checkout().start(desk.conn, "1")
    desk.carry()
    assert (desk.status(), desk.effects()) == ("compensated", ["Reserve", "Charge", "Refund", "Release"])
    [outcome] = desk.take("commands.outcomes")
    assert (outcome.type, outcome.payload["cause"]) == ("SagaCompensated", "ship: no thanks")


def time_out(desk):
    """Lets the charge time out, and its retry too. Returns both, and the compensation."""
    checkout().start(desk.conn, "1")
    first = desk.carry(until="Charge")
    assert desk.wait() == []  # the backoff
    [second], [refund] = desk.wait(), desk.wait()
    assert second.payload == first.payload | {"attempt": 2}
    assert (refund.payload["key"], refund.payload["undoes"]) == (
        "checkout:charge:undo:1",
        first.payload["key"],
    )
    return first, second, refund


def test_a_success_that_arrives_late_is_undone(desk):
    charge, _, refund = time_out(desk)
    desk.hear(desk.answer(charge))
    assert (desk.status(), desk.tick()) == ("compensating", [])
    desk.answer(refund)
    desk.hear(desk.answer(refund))
    desk.carry()
    assert (desk.status(), desk.effects()) == ("compensated", ["Reserve", "Charge", "Refund", "Release"])
    assert "Charge" in desk.database.value("SELECT data FROM effects WHERE kind = 'Refund'")
    assert "Charge" not in desk.database.value("SELECT data FROM relay.saga_instance")


def test_a_compensation_that_arrives_first_keeps_its_command_from_running(desk):
    first, second, refund = time_out(desk)
    desk.hear(desk.answer(refund))
    desk.hear(desk.answer(first))
    desk.carry()
    assert desk.answer(second).payload["outcome"] == "declined"
    assert (desk.status(), desk.effects()) == ("compensated", ["Reserve", "Release"])


def test_a_compensation_waits_for_a_command_that_is_being_handled(desk):
    charge, _, refund = time_out(desk)
    with desk.database.connect() as other, other.transaction():
        handle(charge, other)
        with pytest.raises(relay.Unavailable, match=r"another transaction is handling checkout:.*:undo:1"):
            desk.answer(refund)
    desk.take("replies")
    desk.answer(refund)
    assert desk.effects() == ["Reserve", "Charge", "Refund"]


def test_after_the_pivot_a_decline_is_retried_and_nothing_is_undone(desk):
    desk.fail(Notify="decline")
    checkout().start(desk.conn, "1")
    desk.carry()
    desk.fail()
    desk.carry_until_still()
    assert (desk.status(), desk.effects()) == ("completed", FORWARD)


def test_a_silent_pivot_waits_for_an_operator_or_for_its_reply(desk):
    checkout().start(desk.conn, "1")
    reply = desk.answer(desk.carry(until="Ship"))
    assert [command.type for _ in range(4) for command in desk.wait()] == ["Ship"]
    assert desk.status() == "stuck"
    desk.hear(reply)
    desk.carry()
    assert (desk.status(), desk.effects()) == ("completed", FORWARD)


def test_running_sagas_finish_on_their_own_definition(desk):
    changed = Saga("checkout", [Step("notify", topic="commands", command="Notify")])
    assert changed.version != checkout().version
    checkout().start(desk.conn, "old")
    reply = desk.answer(desk.carry(until="Charge"))
    changed.start(desk.conn, "new")
    assert not changed.start(desk.conn, "old")
    desk.hear(reply)
    desk.carry()
    assert (desk.effects("old"), desk.effects("new")) == (FORWARD, ["Notify"])


def test_of_two_replicas_that_read_one_version_only_one_moves_the_saga(desk):
    checkout().start(desk.conn, "1")
    reply = desk.answer(desk.carry(until="Reserve"))
    with connect(desk.settings.database) as other, ThreadPoolExecutor(1) as pool:
        with desk.conn.transaction():
            desk.hear(reply)
            rival = pool.submit(desk.orchestrator.on_reply, reply, other)
            wait_until(lambda: desk.database.value("SELECT pg_blocking_pids(%s)", [other.info.backend_pid]))
        rival.result()
    assert [command.type for command in desk.tick()] == ["Charge"]
    timeline = desk.database.column("SELECT what FROM relay.saga_step ORDER BY id")
    assert timeline == ["sent", "succeeded", "sent", "ignored"]


def test_a_saga_that_cannot_send_holds_up_no_other(desk):
    desk.database.execute("ALTER TABLE outbox ADD CHECK (aggregate_id <> 'refused')")
    for saga_id in ("refused", "locked", "free"):
        checkout().start(desk.conn, saga_id)
    desk.conn.execute("SET lock_timeout = '50ms'")
    with desk.database.connect() as application:
        relay.emit(application, "order", "locked", "OrderChanged", {})
        desk.carry()
    assert [desk.status(each) for each in ("refused", "locked", "free")] == ["stuck", "running", "completed"]
    desk.carry_until_still()
    assert desk.effects("locked") == FORWARD


def test_events_that_break_the_contract_are_bad_events(desk):
    checkout().start(desk.conn, "1")
    command = desk.carry(until="Reserve")
    reply = desk.answer(command)
    for old, new, message in [
        (b'"succeeded"', b'"fine"', "not a saga reply: outcome"),
        (b'"saga_id": "1"', b'"saga_id": "2"', "no saga checkout with the id 2"),
        (reply.raw, b"[]", "not a JSON object"),
    ]:
        with pytest.raises(BadEvent, match=message):
            desk.hear(relay.Event("id", raw=reply.raw.replace(old, new)))
    with pytest.raises(BadEvent, match="no function for Unknown"):
        desk.answer(relay.Event("id", "Unknown", raw=command.raw))
    with pytest.raises(BadEvent, match="not a saga command: key"):
        desk.answer(relay.Event("id", "Reserve", raw=reply.raw))


def test_an_outbox_without_a_topic_column_is_refused_with_the_fix(desk):
    desk.database.execute("ALTER TABLE outbox DROP COLUMN topic")
    with pytest.raises(ConfigError, match="ADD COLUMN topic text"):
        desk.orchestrator.check(desk.conn)


def test_everything_works_in_a_schema_with_an_odd_name(relay, empty_database):
    schema = 'Our "state" 100%'
    relay.run("migrate", database=empty_database, env={"RELAY_DATABASE_SCHEMA": schema})
    desk = Desk(empty_database, RELAY_DATABASE_SCHEMA=schema)
    desk.handle = participant({"Notify": lambda command, conn: {"n": 1}}, schema=schema)
    notify = Saga("s", [Step("notify", topic="commands", command="Notify")], outcome_topic="outcomes")
    with desk.conn:
        notify.start(desk.conn, "'%s\\ é", schema=schema)
        desk.carry()
        [outcome] = desk.take("outcomes")
    assert (outcome.aggregate_id, outcome.payload["data"]) == ("'%s\\ é", {"n": 1})
