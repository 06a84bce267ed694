-- Every listing returns the fields of ops.parked.Entry, and filters by event ids and by aggregate.

-- name: of_sinks
-- A hold with an error and no attempts is waiting, not parked: its handler raised Unavailable. OFFSET 0 keeps
-- each lookup a probe of an index, whatever the statistics say about tables that have only just filled.
SELECT 'sink', h.sink,
       CASE WHEN e.id <> e.head OR h.error IS NULL THEN 'held' WHEN h.attempts = 0 THEN 'waiting' ELSE 'parked' END,
       e.event_id, e.event_type, e.aggregate_id, e.topic, h.error, h.attempts,
       CASE WHEN e.id = e.head THEN h.since ELSE e.received_at END, h.retry_at,
       CASE WHEN h.error IS NOT NULL THEN nullif(e.head_event_id, e.event_id) END, h.hold, e.id, NULL::int, h.failed_at
FROM {schema}.sink_holds h
CROSS JOIN LATERAL (
    SELECT id, event_id, event_type, aggregate_id, topic, received_at,
           first_value(id) OVER in_order AS head, first_value(event_id) OVER in_order AS head_event_id
    FROM {schema}.sink_events WHERE sink = h.sink AND hold = h.hold WINDOW in_order AS (ORDER BY id) OFFSET 0
) e
WHERE (NOT h.for_calls OR h.error IS NOT NULL)
  AND (%(sink)s::text IS NULL OR h.sink = %(sink)s)
  AND (%(ids)s::text[] IS NULL OR e.event_id = ANY (%(ids)s::text[]))
  AND (%(aggregate)s::text IS NULL OR e.aggregate_id = %(aggregate)s)
ORDER BY h.sink, e.head, e.id;

-- name: outboxes
SELECT outbox FROM {schema}.outboxes;

-- name: outboxes_with_holds
SELECT outbox FROM {schema}.outboxes b
WHERE EXISTS (SELECT FROM {schema}.outbox_holds h WHERE h.outbox = b.outbox AND state = 'parked')
ORDER BY outbox;

-- name: heads_of_outbox
-- Lists only the parked events, for an outbox whose held rows cannot be read without its settings.
SELECT 'outbox', outbox, 'parked', event_id, NULL, aggregate_id, topic, error, attempts, since, retry_at, NULL,
       hold, head, lane
FROM {schema}.outbox_holds
WHERE outbox = %(outbox)s AND state = 'parked'
  AND (%(ids)s::text[] IS NULL OR event_id = ANY (%(ids)s::text[]))
  AND (%(aggregate)s::text IS NULL OR aggregate_id = %(aggregate)s)
ORDER BY head;

-- name: failures
-- The fields of ops.causes.Failure, for the event that blocks each hold.
SELECT 'outbox ' || outbox, false, error, aggregate_id, event_id, since, NULL
FROM {schema}.outbox_holds WHERE state = 'parked'
UNION ALL
SELECT 'sink ' || h.sink, h.attempts = 0, h.error, e.aggregate_id, e.event_id, h.since, h.failed_at
FROM {schema}.sink_holds h
CROSS JOIN LATERAL (
    SELECT aggregate_id, event_id FROM {schema}.sink_events WHERE sink = h.sink AND hold = h.hold ORDER BY id LIMIT 1) e
WHERE h.error IS NOT NULL;

-- name: records
-- This and the queries below take a group of events of one sink or one lane. `place` counts them from 1.
SELECT place, e.*
FROM unnest(%(ids)s::bigint[]) WITH ORDINALITY AS wanted(id, place)
CROSS JOIN LATERAL (
    SELECT partition, kafka_offset, kafka_timestamp, key, value, corrected_value, header_names, header_values
    FROM {schema}.sink_events WHERE id = wanted.id AND (hold IS NOT NULL) IS TRUE OFFSET 0) e;

-- name: tracebacks
-- A hold that has failed in another way since it was listed has none for that listing.
SELECT place, h.traceback
FROM unnest(%(holds)s::bytea[], %(errors)s::text[]) WITH ORDINALITY AS wanted(hold, error, place)
CROSS JOIN LATERAL (
    SELECT error, traceback FROM {schema}.sink_holds WHERE sink = %(name)s AND hold = wanted.hold OFFSET 0) h
WHERE h.error = wanted.error AND h.traceback IS NOT NULL;

-- name: lock_sink_holds
-- Returns their ctids, which cannot change while locked. With `hold = ANY`, the planner may read every hold of the sink.
SELECT h.hold, h.ctid::text
FROM unnest(%(holds)s::bytea[]) AS wanted(hold)
CROSS JOIN LATERAL (
    SELECT hold, ctid FROM {schema}.sink_holds WHERE sink = %(name)s AND hold = wanted.hold FOR UPDATE) h;

-- name: retry_in_sink
UPDATE {schema}.sink_holds SET retry_at = now() WHERE ctid = ANY (%(ctids)s::tid[]);

-- name: correct_in_sink
UPDATE {schema}.sink_events SET corrected_value = %(payload)s WHERE id = %(id)s;

-- name: discard_in_sink
-- Returns the holds that lost their oldest event.
WITH discarded AS (
    UPDATE {schema}.sink_events
    SET (hold, key, value, corrected_value, header_names, header_values) = (NULL, NULL, NULL, NULL, NULL, NULL)
    WHERE id = ANY (%(ids)s::bigint[])
)
SELECT wanted.hold FROM unnest(%(holds)s::bytea[], %(ids)s::bigint[]) AS wanted(hold, id)
WHERE wanted.id = (SELECT id FROM {schema}.sink_events WHERE sink = %(name)s AND hold = wanted.hold ORDER BY id LIMIT 1);

-- name: release_in_sink
-- Deletes each hold that is now empty, and makes the others due so that a daemon releases their events.
WITH rest AS MATERIALIZED (
    SELECT wanted.address,
           (SELECT id FROM {schema}.sink_events WHERE sink = %(name)s AND hold = wanted.hold ORDER BY id LIMIT 1)
    FROM unnest(%(holds)s::bytea[], %(ctids)s::tid[]) AS wanted(hold, address)
), closed AS (
    DELETE FROM {schema}.sink_holds WHERE ctid = ANY (ARRAY(SELECT address FROM rest WHERE id IS NULL))
)
UPDATE {schema}.sink_holds SET error = NULL, traceback = NULL, attempts = 0, failures = 0, retry_at = now()
WHERE ctid = ANY (ARRAY(SELECT address FROM rest WHERE id IS NOT NULL));

-- name: retry_in_outbox
-- IS TRUE keeps the planner from reading the index of every parked hold.
UPDATE {schema}.outbox_holds SET retry_at = now()
WHERE outbox = %(name)s AND hold = ANY (%(holds)s::bytea[]) AND (state = 'parked') IS TRUE;

-- name: audit
INSERT INTO {schema}.audit (actor, action, subject, reason, detail)
SELECT %(actor)s || ' as ' || session_user, %(action)s, subject, reason, detail
FROM unnest(%(subjects)b::text[], %(reasons)b::text[], %(details)b::jsonb[]) AS entry(subject, reason, detail);
