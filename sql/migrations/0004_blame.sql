-- A row is committed before a Python handler is given these events, and deleted when the handler returns. So one
-- that stays names the events that a process died on. witnessed says that other events succeeded between an
-- earlier death on this event and this call.
CREATE TABLE {schema}.sink_calls (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    sink text NOT NULL,
    event_ids text[] NOT NULL,
    witnessed boolean NOT NULL,
    at timestamptz NOT NULL DEFAULT now()
);

-- Whoever may run a sink today still may.
DO $grants$
DECLARE
    holds regclass := (SELECT pg_typeof(NULL::{schema}.sink_holds)::text);
    calls regclass := (SELECT pg_typeof(NULL::{schema}.sink_calls)::text);
    given record;
BEGIN
    FOR given IN
        SELECT privilege_type, CASE WHEN grantee = 0 THEN 'PUBLIC' ELSE grantee::regrole::text END AS role
        FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner))) WHERE oid = holds
    LOOP
        EXECUTE format('GRANT %s ON %s TO %s', given.privilege_type, calls, given.role);
    END LOOP;
END $grants$;

-- A hold with an error and no attempts is waiting, not parked. unfinished_retries counts the retries that began
-- and recorded no result. accepts_collisions is set once an operator has retried an id collision of this hold.
ALTER TABLE {schema}.sink_holds
    ADD COLUMN unfinished_retries integer NOT NULL DEFAULT 0,
    ADD COLUMN accepts_collisions boolean NOT NULL DEFAULT false;

-- Tells a repeat from another event with the same id. The inbox has the same column.
ALTER TABLE {schema}.sink_events ADD COLUMN fingerprint bigint;
