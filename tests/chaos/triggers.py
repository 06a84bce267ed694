"""What the suite installs in its databases: ways to make work fail, and a history of the relay's holds.

All of it is installed at the start, since DDL in the middle of a run would stop the writers. The history is
written in the relay's own transactions, so it has a hold that lasted a moment, or whose process was killed.
"""

_BOTH = """
CREATE TABLE antidotes (event_id text PRIMARY KEY);
CREATE TABLE hold_history (event_id text, event_type text, state text NOT NULL, error text);
CREATE TABLE outage (state text NOT NULL);
CREATE SEQUENCE outage_failures;
CREATE FUNCTION fail_in_an_outage() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    code text := (SELECT state FROM outage LIMIT 1);
BEGIN
    IF code IS NOT NULL THEN
        PERFORM nextval('outage_failures');
        RAISE 'an outage' USING ERRCODE = code;
    END IF;
END $$;
"""

SOURCE = f"""{_BOTH}
CREATE FUNCTION hinder_row() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF OLD.event_type = 'slow trigger' THEN
        PERFORM pg_sleep(0.02);
    ELSIF NOT EXISTS (SELECT FROM antidotes WHERE event_id = OLD.event_id) THEN
        RAISE SQLSTATE 'XX000';
    END IF;
    RETURN CASE TG_OP WHEN 'DELETE' THEN OLD ELSE NEW END;
END $$;
CREATE TRIGGER hinder_row BEFORE UPDATE OR DELETE ON outbox FOR EACH ROW
WHEN (OLD.event_type IN ('slow trigger', 'unmarkable row')) EXECUTE FUNCTION hinder_row();

CREATE FUNCTION hinder_all() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM fail_in_an_outage();
    RETURN NULL;
END $$;
CREATE TRIGGER hinder_all BEFORE UPDATE OF published_at OR DELETE ON outbox EXECUTE FUNCTION hinder_all();

CREATE FUNCTION record_hold() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO hold_history SELECT event_id, event_type, NEW.state, NEW.error FROM outbox WHERE id = NEW.head;
    RETURN NULL;
END $$;
CREATE TRIGGER record_hold AFTER INSERT OR UPDATE ON relay.outbox_holds FOR EACH ROW
WHEN (NEW.state = 'parked') EXECUTE FUNCTION record_hold()
"""

# A sender finishes its intent just before its Kafka commit, and commits that just after. A sequence at 1 ends the
# next session that gets there with a batch of its own. It is a sequence so that the rollback does not set it again.
TRANSACTIONAL_SOURCE = """
CREATE SEQUENCE end_session_before MINVALUE 0;
CREATE SEQUENCE end_session_after MINVALUE 0;
CREATE FUNCTION end_session() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF TG_WHEN = 'BEFORE' THEN
        SET CONSTRAINTS relay.end_session_after DEFERRED;  -- the publisher has made them all immediate
    END IF;
    IF pg_sequence_last_value(TG_NAME::text::regclass) = 1 AND NEW.token = (SELECT token FROM relay.owners) THEN
        PERFORM setval(TG_NAME::text::regclass, 0);
        PERFORM pg_terminate_backend(pg_backend_pid()), pg_sleep(60);
    END IF;
    RETURN NEW;
END $$;
CREATE TRIGGER end_session_before BEFORE UPDATE ON relay.intents
FOR EACH ROW WHEN (NEW.state = 'settled') EXECUTE FUNCTION end_session();
CREATE CONSTRAINT TRIGGER end_session_after AFTER UPDATE ON relay.intents
INITIALLY DEFERRED FOR EACH ROW WHEN (NEW.state = 'settled') EXECUTE FUNCTION end_session()
"""

# Deferred, because a sink opens a hold before it stores the hold's events.
TARGET = f"""{_BOTH}
CREATE FUNCTION record_hold() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO hold_history
    SELECT event_id, event_type, CASE WHEN NEW.attempts > 0 THEN 'parked' ELSE 'waiting' END, NEW.error
    FROM relay.sink_events WHERE sink = NEW.sink AND hold = NEW.hold ORDER BY id LIMIT 1;
    RETURN NULL;
END $$;
CREATE CONSTRAINT TRIGGER record_hold AFTER INSERT OR UPDATE OF error ON relay.sink_holds
INITIALLY DEFERRED FOR EACH ROW WHEN (NEW.error IS NOT NULL) EXECUTE FUNCTION record_hold()
"""
