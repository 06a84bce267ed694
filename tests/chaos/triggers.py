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
    RETURN NEW;
END $$;
CREATE TRIGGER hinder_row BEFORE UPDATE ON outbox FOR EACH ROW
WHEN (OLD.event_type IN ('slow trigger', 'unmarkable row')) EXECUTE FUNCTION hinder_row();

CREATE FUNCTION hinder_all() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM fail_in_an_outage();
    RETURN NULL;
END $$;
CREATE TRIGGER hinder_all BEFORE UPDATE OF published_at ON outbox EXECUTE FUNCTION hinder_all();

CREATE FUNCTION record_hold() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO hold_history SELECT event_id, event_type, NEW.state, NEW.error FROM outbox WHERE id = NEW.head;
    RETURN NULL;
END $$;
CREATE TRIGGER record_hold AFTER INSERT OR UPDATE ON relay.outbox_holds FOR EACH ROW
WHEN (NEW.state = 'parked') EXECUTE FUNCTION record_hold()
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
