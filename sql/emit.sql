-- name: call
SELECT {function}(%(aggregate_type)s::text, %(aggregate_id)s::text, %(event_type)s::text, %(payload)s::jsonb,
                  %(headers)s::jsonb, %(topic)s::text, %(event_id)s::text);

-- name: function
CREATE OR REPLACE FUNCTION {function}(
    aggregate_type text, aggregate_id text, event_type text, payload jsonb,
    headers jsonb DEFAULT NULL, topic text DEFAULT NULL, event_id text DEFAULT NULL
) RETURNS text LANGUAGE plpgsql AS {body};

-- name: body
-- The lock is taken before the row draws its id and lasts until the commit, so within an aggregate outbox
-- order is commit order. relay.trace is set by a sink for the event that it is handling.
<<emit>>
DECLARE
    new_id text := coalesce(event_id, {schema}.new_event_id()::text);
    all_headers jsonb := headers;
    trace jsonb := nullif(current_setting('relay.trace', true), '')::jsonb;
BEGIN
    IF jsonb_typeof(headers) <> 'object' THEN
        PERFORM {schema}.refuse('emit: headers must be a JSON object');
    END IF;
    {checks}
    IF trace IS NOT NULL AND NOT coalesce(headers ? 'traceparent', false) THEN
        all_headers := trace || coalesce(headers, jsonb_build_object());
    END IF;
    PERFORM pg_advisory_xact_lock(hashtextextended(aggregate_id, {lock_seed}));
    INSERT INTO {table} AS o ({columns}) VALUES ({values}) RETURNING {event_id}::text INTO new_id;
    RETURN new_id;
END;

-- name: check
IF {condition} THEN PERFORM {schema}.refuse({message}); END IF;
