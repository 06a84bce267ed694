-- The rows in an outbox's parked holds. `list` returns the fields of an entry of `relay parked list`.

-- name: list
-- The head is found by its order value, in case these settings name its topic differently. Every join is a probe
-- of an index: with no statistics on a flood of holds, the planner would compare each with every row.
WITH holds AS MATERIALIZED (
    SELECT * FROM {schema}.outbox_holds
    WHERE outbox = {outbox} AND state = 'parked' AND (%(aggregate)s::text IS NULL OR aggregate_id = %(aggregate)s)
), matched AS (
    SELECT h.*, true AS is_head, r.*
    FROM holds h CROSS JOIN LATERAL (
        SELECT {order} AS id, h.event_id AS own_id, left({event_type}, 1024) AS event_type, {created_at} AS created_at
        FROM {table} o
        WHERE {lane} = h.lane - {shift} AND {order} = h.head AND {pending}
          AND left({event_id}, 1024) IS NOT DISTINCT FROM h.event_id OFFSET 0
    ) r
    UNION ALL
    SELECT h.*, false, r.id, r.event_id, r.event_type, r.created_at
    FROM (SELECT DISTINCT lane - {shift} AS lane FROM holds) l
    CROSS JOIN LATERAL (
        SELECT {order} AS id, {hold} AS hold, left({event_id}, 1024) AS event_id,
               left({event_type}, 1024) AS event_type, {created_at} AS created_at
        FROM {rows_of_lane} OFFSET 0
    ) r
    CROSS JOIN LATERAL (SELECT * FROM {schema}.outbox_holds WHERE outbox = {outbox} AND hold = r.hold OFFSET 0) h
    WHERE h.state = 'parked' AND (%(aggregate)s::text IS NULL OR h.aggregate_id = %(aggregate)s)
      AND (r.id <> h.head OR r.event_id IS DISTINCT FROM h.event_id)
)
SELECT 'outbox', outbox, CASE WHEN is_head THEN 'parked' ELSE 'held' END, own_id, event_type, aggregate_id, topic,
       error, attempts, CASE WHEN is_head THEN since ELSE greatest(since, created_at) END, retry_at,
       CASE WHEN NOT is_head THEN event_id END, hold, id, lane - {shift}
FROM matched
WHERE %(ids)s::text[] IS NULL OR own_id = ANY (%(ids)s::text[])
ORDER BY head, id;

-- name: holds_headed
SELECT wanted.hold FROM unnest(%(holds)s::bytea[], %(ids)s::bigint[]) AS wanted(hold, id)
WHERE wanted.id = (SELECT head FROM {schema}.outbox_holds WHERE outbox = {outbox} AND hold = wanted.hold);

-- name: rows
-- Each column as text, which no value can refuse. `place` counts the rows asked for from 1.
SELECT wanted.place, found.*
FROM unnest(%(ids)s::bigint[], %(event_ids)s::text[]) WITH ORDINALITY AS wanted(id, event_id, place)
CROSS JOIN LATERAL (
    SELECT {columns} FROM {table} o
    WHERE {lane} = %(lane)s AND {order} = wanted.id AND {pending}
      AND left({event_id}, 1024) IS NOT DISTINCT FROM wanted.event_id) found;

-- name: correct
UPDATE {table} o SET {payload_column} = %(payload)s
WHERE {lane} = %(lane)s AND {order} = %(id)s AND {pending}
  AND left({event_id}, 1024) IS NOT DISTINCT FROM %(event_id)s::text;
