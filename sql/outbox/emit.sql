-- name: call
SELECT {function}(%(aggregate_type)s::text, %(aggregate_id)s::text, %(event_type)s::text, %(payload)s::{payload},
                  %(headers)s::text::jsonb, %(topic)s::text, %(event_id)s::text);

-- name: call_at
SELECT {function}(coalesce(%(due)s::text::timestamptz, clock_timestamp() + %(delay)s::text::interval),
                  %(aggregate_type)s::text, %(aggregate_id)s::text, %(event_type)s::text, %(payload)s::{payload},
                  %(headers)s::text::jsonb, %(topic)s::text, %(event_id)s::text, %(schedule_key)s::text);

-- name: call_cancel
SELECT {function}(%(schedule_key)s::text);

-- name: function
CREATE OR REPLACE FUNCTION {function}(
    aggregate_type {text}, aggregate_id text, event_type text, payload {payload},
    headers jsonb DEFAULT NULL, topic text DEFAULT NULL, event_id text DEFAULT NULL
) RETURNS text LANGUAGE plpgsql AS {body};

-- name: body
-- Of both emit and emit_at. relay.trace is set by a sink for the event that it is handling. The limits are
-- those of relay/config/limits.py.
<<emit>>
DECLARE
    new_id text := coalesce(event_id, {schema}.new_event_id()::text);
    all_headers jsonb := headers;
    trace jsonb := nullif(current_setting('relay.trace', true), '')::jsonb;
    excess text := CASE
        WHEN octet_length(event_id) > 1024 THEN 'event_id is longer than the limit of 1,024 bytes'
        WHEN octet_length(aggregate_id) > 1024 THEN 'aggregate_id is longer than the limit of 1,024 bytes'
        WHEN octet_length(headers::text) > 262144 THEN 'headers are longer than the limit of 262,144 bytes'
        WHEN octet_length({payload}) > 33554432 THEN 'payload is longer than the limit of 33,554,432 bytes'
    END;
BEGIN
    IF jsonb_typeof(headers) <> 'object' THEN
        PERFORM {schema}.refuse('emit: headers must be a JSON object');
    END IF;
    IF event_id = '' THEN
        PERFORM {schema}.refuse('emit: event_id is empty. Leave it out to get a new one');
    END IF;
    IF excess IS NOT NULL THEN
        PERFORM {schema}.refuse('emit: ' || excess);
    END IF;
    {checks}
    IF trace IS NOT NULL AND NOT coalesce(headers ? 'traceparent', false) THEN
        all_headers := trace || coalesce(headers, jsonb_build_object());
    END IF;
    {write};
    RETURN new_id;
END;

-- name: write_now
-- The lock is taken before the row draws its id and lasts until the commit, so within an aggregate outbox
-- order is commit order.
PERFORM pg_advisory_xact_lock(hashtextextended(aggregate_id, {lock_seed}));
    INSERT INTO {table} AS o ({columns}) VALUES ({values}) RETURNING {event_id}::text INTO new_id;

-- name: write_later
-- The values are cast now, so that one which its column cannot take fails the caller and not the move.
PERFORM {values};
    new_id := {event_id};
    PERFORM {schema}.schedule_event({outbox}, schedule_key, due, aggregate_type, aggregate_id, event_type,
                                    {payloads}, all_headers, topic, new_id);

-- name: function_at
CREATE OR REPLACE FUNCTION {function}(
    due timestamptz, aggregate_type {text}, aggregate_id text, event_type text, payload {payload},
    headers jsonb DEFAULT NULL, topic text DEFAULT NULL, event_id text DEFAULT NULL, schedule_key text DEFAULT NULL
) RETURNS text LANGUAGE plpgsql AS {body};

-- name: function_cancel
CREATE OR REPLACE FUNCTION {function}(schedule_key text) RETURNS boolean LANGUAGE plpgsql AS {body};

-- name: cancel_body
BEGIN RETURN {schema}.unschedule_event({outbox}, schedule_key); END;

-- name: bodies
SELECT prosrc FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace
WHERE nspname = %(schema)s AND proname = %(name)s::name;

-- name: check
IF {condition} THEN PERFORM {schema}.refuse({message}); END IF;

-- name: dispatching_body
DECLARE
    result {result};
BEGIN
    EXECUTE format('SELECT %s.%I({places})', {schema_name}, {name} || {schema}.searched_function_suffix())
    INTO result USING {arguments};
    RETURN result;
END;

-- name: searched_tables
SELECT name FROM {schema}.searched_tables;

-- name: search_for
INSERT INTO {schema}.searched_tables SELECT unnest({names}::text[]) ON CONFLICT DO NOTHING;

-- name: give_up_emit
-- The outbox that has had the plain names keeps its functions, and their grants, under others.
INSERT INTO {schema}.searched_tables
SELECT relname FROM pg_class WHERE oid = {schema}.outbox_table({outbox}) ON CONFLICT DO NOTHING;
UPDATE {schema}.outboxes SET emit_function = 'emit' || {suffix} WHERE outbox = {outbox};
DO {renaming};

-- name: renaming
DECLARE
    own record;
BEGIN
    FOR own IN
        SELECT p.oid::regprocedure AS signature, proname FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace
        WHERE nspname = {schema_name} AND proname IN ('emit', 'emit_at', 'cancel_scheduled')
    LOOP
        EXECUTE format('ALTER FUNCTION %s RENAME TO %I', own.signature, own.proname || {suffix});
    END LOOP;
END;

-- name: forget_outbox
DELETE FROM {schema}.outbox_holds WHERE outbox = {outbox};
DELETE FROM {schema}.held_rows WHERE outbox = {outbox};
DELETE FROM {schema}.outboxes WHERE outbox = {outbox};

-- name: scheduled_for
SELECT count(*) FROM {schema}.scheduled_events WHERE outbox = {outbox};

-- name: forget_scheduled
DELETE FROM {schema}.scheduled_events WHERE outbox = {outbox};

-- name: namesakes
-- The outboxes that share a table name for which emit does not search.
SELECT relname, array_agg(outbox ORDER BY outbox), (SELECT outbox FROM {schema}.outboxes WHERE emit_function = 'emit')
FROM {schema}.outboxes JOIN pg_class c ON c.oid = {schema}.outbox_table(outbox)
WHERE relname::text COLLATE "default" NOT IN (SELECT name FROM {schema}.searched_tables)
GROUP BY relname HAVING count(*) > 1 ORDER BY 1;
