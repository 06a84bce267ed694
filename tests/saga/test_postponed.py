"""A timer that fails holds up no other saga, and an outage fails none."""

import json

import pytest

from tests.saga.by_hand import checkout
from tests.support.topics import unique_name

SENT = "SELECT aggregate_id FROM outbox ORDER BY 1"
POSTPONED = "SELECT saga_id FROM relay.saga_instance WHERE timer_error IS NOT NULL ORDER BY 1"
STATES = "SELECT DISTINCT status, attempt, setbacks FROM relay.saga_instance"
# A saga meets the fault that `faults` has for its id.
FAULTS = """
CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    found_fault text := (SELECT fault FROM faults WHERE kind = NEW.aggregate_id);
BEGIN
    IF (found_fault = 'at commit') <> (TG_NAME = 'late') OR found_fault IS NULL THEN
        RETURN NULL;
    END IF;
    CASE found_fault
        WHEN 'hang' THEN PERFORM pg_sleep(60);
        WHEN 'slow' THEN PERFORM pg_sleep(1.2);
        WHEN 'disconnect' THEN PERFORM pg_terminate_backend(pg_backend_pid());
        WHEN 'at commit' THEN RAISE deadlock_detected;
        ELSE RAISE USING ERRCODE = found_fault;
    END CASE;
    RETURN NULL;
END $$;
CREATE TRIGGER early AFTER INSERT ON outbox FOR EACH ROW EXECUTE FUNCTION fail();
CREATE CONSTRAINT TRIGGER late AFTER INSERT ON outbox INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION fail()"""


@pytest.fixture
def options(desk, topics):
    desk.database.execute(FAULTS)
    sinks = {unique_name(): {"topics": [topics.create()], "sagas": True}}
    return {"database": desk.database, "settings": {"sinks": sinks, "database": {"timeout": "4s"}}}


def test_sagas_whose_timers_fail_hold_up_no_other_and_go_on_when_cured(relay, desk, topic, options):
    database, healthy = desk.database, ["ok-1", "ok-2", "slow"]
    faults = {fault: fault for fault in ("40P01", "42501", "XX000", "at commit", "disconnect", "hang")}
    desk.fail(**faults, slow="slow")
    for saga_id in (*faults, *healthy):
        checkout(topic).start(desk.conn, saga_id)

    daemon = relay.start("run", **options)
    daemon.wait_for(lambda: database.column(SENT) == healthy)
    assert database.column(POSTPONED) == sorted(faults)
    assert {line["saga_id"] for line in daemon.logs("saga_postponed")} == {*faults, "slow"}

    desk.fail()
    daemon.wait_for(lambda: sorted(database.column(SENT)) == sorted([*faults, *healthy]))
    assert (database.column(POSTPONED), database.execute(STATES)) == ([], [("running", 1, 0)])


@pytest.mark.parametrize("state", ["53100", "HV00N"])
def test_an_outage_fails_no_saga_and_is_reported(relay, desk, topic, options, state):
    database, ids = desk.database, [f"order-{number}" for number in range(5)]
    desk.fail(**dict.fromkeys(ids, state))
    for saga_id in ids:
        checkout(topic, retries=0).start(desk.conn, saga_id)

    drain = relay.run("run", "--drain", expect=3, **options)
    assert drain.logs("needs_attention", what="saga checkout: 5 waiting and 0 stuck")
    daemon, [sink] = relay.start("run", **options), options["settings"]["sinks"]
    daemon.wait_for_log("outage", loop=f"sink-{sink}-saga-postponed")
    attention = json.loads(relay.run("status", "--json", expect=3, **options).stdout)["attention"]
    [why] = [finding["why"] for finding in attention if finding["kind"] == "postponed_saga"]
    assert why.startswith("5 are") and state in why
    assert database.execute(STATES) == [("running", 0, 0)]

    desk.fail()
    daemon.wait_for_log("outage_over", loop=f"sink-{sink}-saga-postponed")
    daemon.wait_for(lambda: database.column(SENT) == ids)
    assert database.execute(STATES) == [("running", 1, 0)]
