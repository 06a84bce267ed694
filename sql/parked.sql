-- Every listing returns the fields of tools.parked.Entry, and filters by event ids and by aggregate.

-- name: of_sinks
SELECT 'sink', e.sink, CASE WHEN e.id = head.id AND h.error IS NOT NULL THEN 'parked' ELSE 'held' END,
       e.event_id, e.event_type, e.aggregate_id, e.topic, h.error, h.attempts,
       CASE WHEN e.id = head.id THEN h.since ELSE e.received_at END, h.retry_at,
       CASE WHEN h.error IS NOT NULL THEN nullif(head.event_id, e.event_id) END, h.hold, e.id, NULL::int
FROM {schema}.sink_holds h
CROSS JOIN LATERAL (SELECT id, event_id FROM {schema}.sink_events
                    WHERE sink = h.sink AND hold = h.hold ORDER BY id LIMIT 1) head
JOIN {schema}.sink_events e ON (e.sink, e.hold) = (h.sink, h.hold)
WHERE (%(sink)s::text IS NULL OR h.sink = %(sink)s)
  AND (%(ids)s::text[] IS NULL OR e.event_id = ANY (%(ids)s::text[]))
  AND (%(aggregate)s::text IS NULL OR e.aggregate_id = %(aggregate)s)
ORDER BY e.sink, head.id, e.id;

-- name: outboxes_with_holds
SELECT outbox FROM {schema}.outboxes b
WHERE EXISTS (SELECT FROM {schema}.outbox_holds h WHERE h.outbox = b.outbox AND state = 'parked');

-- name: heads_of_outbox
-- For an outbox that the settings do not describe, so that its held rows cannot be found.
SELECT 'outbox', outbox, 'parked', event_id, NULL, aggregate_id, topic, error, attempts, since, retry_at, NULL,
       hold, head, lane
FROM {schema}.outbox_holds
WHERE outbox = %(outbox)s AND state = 'parked'
  AND (%(ids)s::text[] IS NULL OR event_id = ANY (%(ids)s::text[]))
  AND (%(aggregate)s::text IS NULL OR aggregate_id = %(aggregate)s)
ORDER BY head;

-- name: of_outbox
-- The head is also found by its order value, in case these settings name its topic differently.
WITH holds AS MATERIALIZED (
    SELECT * FROM {schema}.outbox_holds
    WHERE outbox = {outbox} AND state = 'parked' AND (%(aggregate)s::text IS NULL OR aggregate_id = %(aggregate)s)
), rows AS (
    SELECT o.* FROM (SELECT DISTINCT lane FROM holds) l
    CROSS JOIN LATERAL (
        SELECT l.lane, {order} AS id, {hold} AS hold, left({event_id}, 1024) AS event_id,
               left({event_type}, 1024) AS event_type, {created_at} AS created_at
        FROM {table} o WHERE {lane} = l.lane AND {pending} ORDER BY {order}
    ) o
), matched AS (
    SELECT h.*, true AS is_head, r.id, r.event_id AS own_id, r.event_type, r.created_at
    FROM holds h JOIN rows r ON (r.lane, r.id) = (h.lane, h.head) AND r.event_id IS NOT DISTINCT FROM h.event_id
    UNION ALL
    SELECT h.*, false, r.id, r.event_id, r.event_type, r.created_at
    FROM holds h JOIN rows r ON r.hold = h.hold AND (r.id <> h.head OR r.event_id IS DISTINCT FROM h.event_id)
)
SELECT 'outbox', outbox, CASE WHEN is_head THEN 'parked' ELSE 'held' END, own_id, event_type, aggregate_id, topic,
       error, attempts, CASE WHEN is_head THEN since ELSE greatest(since, created_at) END, retry_at,
       CASE WHEN NOT is_head THEN event_id END, hold, id, lane
FROM matched
WHERE %(ids)s::text[] IS NULL OR own_id = ANY (%(ids)s::text[])
ORDER BY head, id;

-- name: record
SELECT partition, kafka_offset, kafka_timestamp, key, value, corrected_value, header_names, header_values
FROM {schema}.sink_events WHERE id = %(id)s AND hold IS NOT NULL;

-- name: lock_sink_hold
SELECT FROM {schema}.sink_holds WHERE sink = %(name)s AND hold = %(hold)s FOR UPDATE;

-- name: retry_in_sink
UPDATE {schema}.sink_holds SET retry_at = now() WHERE sink = %(name)s AND hold = %(hold)s;

-- name: correct_in_sink
UPDATE {schema}.sink_events SET corrected_value = %(payload)s WHERE id = %(id)s;

-- name: discard_in_sink
-- The hold goes with its last event. If its parked event goes, a daemon releases the rest.
WITH discarded AS (
    UPDATE {schema}.sink_events
    SET (hold, key, value, corrected_value, header_names, header_values) = (NULL, NULL, NULL, NULL, NULL, NULL)
    WHERE id = %(id)s
), rest AS (
    SELECT min(id) AS oldest FROM {schema}.sink_events WHERE sink = %(name)s AND hold = %(hold)s AND id <> %(id)s
), closed AS (
    DELETE FROM {schema}.sink_holds USING rest WHERE sink = %(name)s AND hold = %(hold)s AND oldest IS NULL
)
UPDATE {schema}.sink_holds SET error = NULL, attempts = 0, retry_at = now()
FROM rest WHERE sink = %(name)s AND hold = %(hold)s AND oldest > %(id)s;

-- name: retry_in_outbox
UPDATE {schema}.outbox_holds SET retry_at = now() WHERE outbox = %(name)s AND hold = %(hold)s AND state = 'parked';

-- name: heads_its_hold
SELECT head = %(id)s FROM {schema}.outbox_holds WHERE outbox = %(name)s AND hold = %(hold)s;

-- name: row
-- Each column as text, which no value can refuse.
SELECT {columns} FROM {table} o
WHERE {lane} = %(lane)s AND {order} = %(id)s AND {pending}
  AND left({event_id}, 1024) IS NOT DISTINCT FROM %(event_id)s::text LIMIT 1;

-- name: correct_in_outbox
UPDATE {table} o SET {payload} = %(payload)s
WHERE {lane} = %(lane)s AND {order} = %(id)s AND {pending}
  AND left({event_id}, 1024) IS NOT DISTINCT FROM %(event_id)s::text;

-- name: discard_in_outbox
DELETE FROM {table} o
WHERE {lane} = %(lane)s AND {order} = %(id)s AND {pending}
  AND left({event_id}, 1024) IS NOT DISTINCT FROM %(event_id)s::text;
