-- The sagas' queries. PostgreSQL merges and sends a saga's data, and Python never parses it, so numbers stay exact.

-- name: start
-- relay.trace is set by a sink for the event that it is handling.
INSERT INTO {schema}.saga_instance (saga_id, saga, definition, data, trace)
VALUES (%(saga_id)s, %(saga)s, %(definition)s::text::jsonb, %(data)s::text::jsonb,
        coalesce(%(trace)s::text, nullif(current_setting('relay.trace', true), ''))::jsonb)
ON CONFLICT DO NOTHING
RETURNING true;

-- name: columns
saga_id, definition::text, version, clock_timestamp(), started_at, finished_at,
status, action, position, attempt, setbacks, awaiting, due_at, first_sent_at, cause, error;

-- name: by_id
SELECT {columns} FROM {schema}.saga_instance
WHERE saga_id = %(saga_id)s AND saga = coalesce(%(saga)s, saga) ORDER BY saga;

-- name: any_due
SELECT true FROM {schema}.saga_instance WHERE due_at <= now() AND (timer_error IS NOT NULL) = %(postponed)s
ORDER BY due_at LIMIT 1;

-- name: claim_due
SELECT {columns} FROM {schema}.saga_instance
WHERE due_at <= coalesce(%(by)s, now()) AND (timer_error IS NOT NULL) = %(postponed)s
ORDER BY due_at LIMIT 1
FOR NO KEY UPDATE SKIP LOCKED;

-- name: set_statement_timeout
SELECT set_config('statement_timeout', %(milliseconds)s::text, true);

-- name: postpone
-- Not a transition, so the version stays. The saga is still due, behind those that failed before it.
UPDATE {schema}.saga_instance SET timer_error = %(error)s, due_at = clock_timestamp()
WHERE (saga_id, saga) = (
    SELECT saga_id, saga FROM {schema}.saga_instance
    WHERE saga_id = %(saga_id)s AND saga = %(saga)s AND version = %(version)s FOR NO KEY UPDATE SKIP LOCKED);

-- name: save
-- Returns no row, and writes nothing, if another transition came first.
WITH moved AS (
    UPDATE {schema}.saga_instance
    SET version = version + 1, status = %(status)s, action = %(action)s, position = %(position)s,
        attempt = %(attempt)s, setbacks = %(setbacks)s, awaiting = %(awaiting)s, due_at = %(due_at)s,
        first_sent_at = %(first_sent_at)s, cause = %(cause)s, error = %(error)s, timer_error = NULL,
        finished_at = CASE WHEN %(finished)s THEN coalesce(finished_at, clock_timestamp()) END,
        data = coalesce(data || nullif(%(reply)s::jsonb -> 'data', 'null'), data)
    WHERE saga_id = %(saga_id)s AND saga = %(saga)s AND version = %(version)s
    RETURNING saga_id, saga
), noted AS (
    INSERT INTO {schema}.saga_step (saga_id, saga, what, step, action, attempt, detail)
    SELECT saga_id, saga, note ->> 0, note ->> 1, note ->> 2, (note ->> 3)::integer, note ->> 4
    FROM moved, jsonb_array_elements(%(notes)s::jsonb) WITH ORDINALITY AS notes(note, place)
    ORDER BY place
)
SELECT true FROM moved;

-- name: send
SELECT {emit}(%(aggregate_type)s::text, saga_id COLLATE "default", %(event_type)s::text,
              %(envelope)s::jsonb || jsonb_build_object('data', data), trace, %(topic)s::text)
FROM {schema}.saga_instance WHERE saga_id = %(saga_id)s AND saga = %(saga)s;

-- name: open_counts
SELECT saga, count(*) FILTER (WHERE status <> 'stuck'), count(*) FILTER (WHERE status = 'stuck'), sum(version)::bigint
FROM {schema}.saga_instance WHERE finished_at IS NULL GROUP BY saga ORDER BY saga;

-- name: list
SELECT {columns} FROM {schema}.saga_instance
WHERE saga = coalesce(%(saga)s, saga) AND status = ANY (%(statuses)s::text[])
  AND (finished_at IS NULL OR %(finished)s)
ORDER BY status = 'stuck' DESC, started_at DESC, saga_id
LIMIT %(limit)s;

-- name: data
SELECT data::text FROM {schema}.saga_instance WHERE saga_id = %(saga_id)s AND saga = %(saga)s;

-- name: timeline
SELECT at, what, step, action, attempt, detail FROM {schema}.saga_step
WHERE saga_id = %(saga_id)s AND saga = %(saga)s ORDER BY id;
