-- The queries of relay.testing.

-- name: events
SELECT {order}::bigint, {fields} FROM {table} o WHERE {order} > %(after)s ORDER BY 1;

-- name: last_event
SELECT coalesce(max({order}), 0)::bigint FROM {table} o;

-- name: move_scheduled
SELECT tried_event_id, failure
FROM {schema}.move_scheduled(%(outbox)s, %(lock_seed)s::bigint,
                             coalesce(%(due)s::timestamptz, clock_timestamp() + %(delay)s::interval));

-- name: delete_rows
DELETE FROM {table};

-- name: has_written
SELECT pg_current_xact_id_if_assigned() IS NOT NULL, current_setting('search_path');

-- name: set_search_path
SELECT set_config('search_path', %(path)s, false);

-- name: session_settings
SELECT jsonb_object_agg(name, setting)::text FROM pg_settings WHERE context = 'user';

-- name: restore_settings
SELECT set_config(name, value, true)
FROM pg_settings JOIN jsonb_each_text(%(settings)s::jsonb) ON key = name AND value <> setting;

-- name: make_holds_due
-- By the transaction's clock, which stands still in a test that is to be rolled back.
UPDATE {schema}.sink_holds SET retry_at = now() WHERE sink = %(sink)s AND (error IS NULL OR %(stopped_too)s);

-- name: make_saga_due
UPDATE {schema}.saga_instance SET due_at = now()
WHERE saga = %(saga)s AND saga_id = %(saga_id)s AND due_at IS NOT NULL;
