-- An outbox's holds, in every store. The outbox table is always `o`.
-- A hold stores its lane plus `shift`, as `lanes` does.

-- name: hold
INSERT INTO {schema}.outbox_holds AS h
    (outbox, hold, lane, head, state, topic, partition, aggregate_id, event_id, error, attempts, retry_at)
SELECT {outbox}, {hold}, {lane} + {shift}, {order}, wanted.state, left({topic}, 300), wanted.partition,
       left({aggregate_id}, 1024), left({event_id}, 1024), wanted.error, wanted.attempts,
       clock_timestamp() + wanted.delay * interval '1 second'
FROM unnest(%(ctids)s::{addresses}, %(ids)s::bigint[], %(states)s::text[], %(partitions)s::int[], %(errors)s::text[],
            %(attempts)s::int[], %(delays)s::float8[]) AS wanted(ctid, id, state, partition, error, attempts, delay)
JOIN {table} o ON {is_wanted}
ON CONFLICT (outbox, hold) DO UPDATE
SET (head, state, partition, error, attempts, retry_at) =
    (excluded.head, excluded.state, excluded.partition, excluded.error, excluded.attempts, excluded.retry_at);

-- name: any_hold
SELECT EXISTS (SELECT FROM {schema}.outbox_holds WHERE outbox = {outbox});

-- name: due_lanes
SELECT DISTINCT lane - {shift} FROM (
    SELECT lane FROM {schema}.outbox_holds WHERE outbox = {outbox} AND retry_at <= now() ORDER BY retry_at LIMIT 200
) due;

-- name: due_holds
SELECT hold FROM {schema}.outbox_holds
WHERE outbox = {outbox} AND lane = %(lane)s + {shift} AND retry_at <= now() ORDER BY retry_at LIMIT 200;

-- name: postpone
UPDATE {schema}.outbox_holds SET retry_at = CASE WHEN retry_at IS NOT NULL THEN now() + interval '1 second' END
WHERE outbox = {outbox} AND hold = ANY (%(holds)s::bytea[]);

-- name: waiting_holds
SELECT lane - {shift}, hold, error FROM {schema}.outbox_holds
WHERE outbox = {outbox} AND state = 'waiting' AND topic = %(topic)s AND partition = %(partition)s
  AND lane > %(after)s + {shift}
ORDER BY lane LIMIT 50;

-- name: heads
-- A hold without a row was mended, published or deleted by hand. One that is no longer due was tried by
-- another publisher. OFFSET 0 keeps each lookup a probe of the index, whatever the statistics say.
SELECT h.hold, h.attempts, head.*
FROM unnest(%(holds)s::bytea[]) AS wanted(hold)
CROSS JOIN LATERAL (SELECT * FROM {schema}.outbox_holds WHERE outbox = {outbox} AND hold = wanted.hold OFFSET 0) h
LEFT JOIN LATERAL (
    SELECT {order}, {address} FROM {table} o
    WHERE {lane} = h.lane - {shift} AND {order} = h.head AND {pending} AND {hold} = h.hold LIMIT 1
) head ON true
WHERE h.state = 'waiting' OR h.retry_at <= now();

-- name: wake_orphans
-- Looks at one page of holds, and returns its last. A hold whose retries are over and whose row was changed or
-- deleted in SQL has no event that an operator could retry, so it is made due, ahead of the others.
WITH page AS MATERIALIZED (
    SELECT ctid AS address, hold, lane - {shift} AS lane, head, state = 'parked' AND retry_at IS NULL AS at_rest
    FROM {schema}.outbox_holds WHERE outbox = {outbox} AND hold > %(after)s ORDER BY hold LIMIT %(limit)s
), woken AS (
    UPDATE {schema}.outbox_holds SET retry_at = since
    WHERE ctid = ANY (ARRAY(
        SELECT address FROM page h
        WHERE at_rest AND (SELECT true FROM {table} o
                           WHERE {lane} = h.lane AND {order} = h.head AND {pending} AND {hold} = h.hold LIMIT 1) IS NULL))
)
SELECT hold FROM page OFFSET %(limit)s - 1;

-- name: destinations
-- One hold for each topic and partition that events wait for, by skipping along the index.
WITH RECURSIVE destination AS (
    (SELECT topic, partition, lane, hold, error FROM {schema}.outbox_holds
     WHERE outbox = {outbox} AND state = 'waiting' ORDER BY topic, partition LIMIT 1)
    UNION ALL
    SELECT next.* FROM destination CROSS JOIN LATERAL (
        SELECT topic, partition, lane, hold, error FROM {schema}.outbox_holds
        WHERE outbox = {outbox} AND state = 'waiting' AND (topic, partition) > (destination.topic, destination.partition)
        ORDER BY topic, partition LIMIT 1) next
)
SELECT topic, partition, lane - {shift}, hold, error FROM destination;

-- name: release
DELETE FROM {schema}.outbox_holds WHERE outbox = {outbox} AND hold = ANY (%(holds)s::bytea[]) RETURNING lane - {shift};

-- name: release_destination
WITH released AS (
    DELETE FROM {schema}.outbox_holds
    WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM {schema}.outbox_holds
        WHERE outbox = {outbox} AND state = 'waiting' AND topic = %(topic)s AND partition = %(partition)s
        ORDER BY lane LIMIT %(limit)s))
    RETURNING lane
)
SELECT DISTINCT lane - {shift} FROM released;

-- name: announce_release
-- In the same transaction as anything that makes a row ready again after polls have passed it. It drops the lanes'
-- floors, and the new generation keeps floors that were worked out before from being stored.
UPDATE {schema}.outboxes
SET generation = generation + 2,
    floors = ARRAY(SELECT CASE WHEN place - 1 = ANY (%(lanes)s::int[]) THEN '-9223372036854775808'::bigint ELSE floor END
                   FROM unnest(floors) WITH ORDINALITY AS old(floor, place) ORDER BY place)
WHERE outbox = {outbox};

-- name: parked
SELECT count(*), coalesce(date_part('epoch', now() - min(since)), 0), array_agg(DISTINCT lane - {shift})
FROM (SELECT since, lane FROM {schema}.outbox_holds WHERE outbox = {outbox} AND state = 'parked'
      ORDER BY since LIMIT 100000) oldest;

-- name: hold_counts
SELECT state, count(*), min(error) FROM {schema}.outbox_holds WHERE outbox = {outbox} GROUP BY state;

-- name: any_due_at
SELECT EXISTS (SELECT FROM {schema}.outbox_holds WHERE outbox = {outbox} AND state = 'parked' AND retry_at <= %(moment)s);
