-- The queries of the store that marks or deletes. The outbox table is always `o`, and a lane is `l.lane`.

-- name: backlog_rows
-- The condition on the lane lets the lane index serve.
(SELECT * FROM {table} o WHERE {pending} AND {lane} BETWEEN 0 AND {last_lane}) o;

-- name: rows_of_lane
{table} o WHERE {lane} = l.lane AND {pending} ORDER BY {order};

-- name: has_no_hold
-- A scalar subquery is never planned as a hash of every hold.
((SELECT NOT EXISTS (SELECT FROM {schema}.outbox_holds WHERE outbox = {outbox}))
 OR (SELECT true FROM {schema}.outbox_holds h WHERE h.outbox = {outbox} AND h.hold = {hold}) IS NULL);

-- name: unheld
{lane} = l.lane AND {pending} AND {has_no_hold};

-- name: ready
{unheld} AND {order} > coalesce({floors}[l.lane + 1], {bottom});

-- name: plain_address
o.ctid::text;

-- name: plain_is_at
o.ctid = wanted.ctid;

-- name: partitioned_address
-- Rows of two partitions can share both a ctid and an order value, which need not be unique.
(o.ctid::text || '@' || o.tableoid::text);

-- name: partitioned_is_at
o.ctid = split_part(wanted.ctid, '@', 1)::tid AND o.tableoid = split_part(wanted.ctid, '@', 2)::oid;

-- name: is_wanted
-- An address alone may by now be another row's. The subtraction hides the order from the lane index, which a
-- planner that believes the table empty would scan whole for every row.
{is_at} AND {order} - 0 = wanted.id;

-- name: plain_is_among
-- One scan for a batch: a join on `is_wanted` starts one for every row, and each asks the kernel for the table's
-- size. IS TRUE keeps the check of the order value a hashed filter, which the planner cannot make a join of.
o.ctid = ANY ((SELECT ctids FROM batch)::tid[])
AND ((o.ctid, {order}) IN (SELECT unnest(ctids), unnest(ids) FROM batch)) IS TRUE;

-- name: partitioned_is_among
o.ctid = ANY (ARRAY(SELECT split_part(unnest(ctids), '@', 1)::tid FROM batch))
AND (({address}, {order}) IN (SELECT unnest(ctids), unnest(ids) FROM batch)) IS TRUE;

-- name: claim
-- Only lanes with work are locked, so an idle poll writes nothing. The setting carries them to `read`, which is
-- sent before this has answered.
SELECT set_config('relay.lanes', ARRAY(
    SELECT l.lane
    FROM (SELECT lane - {shift} AS lane FROM {schema}.lanes WHERE outbox = {outbox}) l
    CROSS JOIN LATERAL (SELECT {order} AS id FROM {table} o WHERE {ready} ORDER BY 1 LIMIT 1) oldest
    ORDER BY oldest.id
    LIMIT %(lanes)s
    FOR UPDATE OF l SKIP LOCKED)::text, true)::int[];

-- name: read
-- A statement of its own, so that it sees what the lanes' last holders settled. It skips no row and locks
-- none. A heavy row comes without its fields, for `read_heavy`.
SELECT {order}, o.relay_ctid, o.relay_contended, {light_fields}, l.lane
FROM unnest((SELECT current_setting('relay.lanes')::int[])) AS l(lane)
CROSS JOIN LATERAL (
    SELECT o.*, {address} AS relay_ctid, o.xmax <> '0' AS relay_contended, {weight} <= {light_bytes} AS relay_light
    FROM {table} o WHERE {ready} ORDER BY {order}
    LIMIT (SELECT %(rows)s::int / cardinality(current_setting('relay.lanes')::int[]))
) o;

-- name: oldest
SELECT {order}, {address} FROM (SELECT %(lane)s::int) AS l(lane), {table} o WHERE {ready} ORDER BY 1 LIMIT 1;

-- name: newest
SELECT newest.* FROM generate_series(0, {last_lane}) AS l(lane)
CROSS JOIN LATERAL (SELECT {order}, {address} FROM {table} o WHERE {ready} AND {order} <= %(up_to)s::bigint
                    ORDER BY 1 DESC LIMIT 1) newest;

-- name: unmark_any
-- For a rehearsal, which rolls it back.
UPDATE {table} o SET {unmark}
FROM (SELECT * FROM (SELECT {address}::{address_type} AS ctid, {order} AS id FROM {table} o
                     WHERE ({pending}) IS NOT TRUE LIMIT 100) published
      ORDER BY random() LIMIT 1) wanted
WHERE {is_wanted}
RETURNING {order}, {address};

-- name: limit_time
SELECT set_config('statement_timeout', %(milliseconds)s, true);

-- name: unlocked
SELECT {order}, {address} FROM unnest(%(ctids)s::{addresses}, %(ids)s::bigint[]) AS wanted(ctid, id)
JOIN {table} o ON {is_wanted}
FOR {lock_strength} OF o SKIP LOCKED;

-- name: mark
-- Counts the rows that were settled, and those that a trigger kept pending.
WITH batch AS NOT MATERIALIZED (SELECT %(ctids)s::{addresses} AS ctids, %(ids)s::bigint[] AS ids),
marked AS (UPDATE {table} o SET {mark} WHERE {is_among} RETURNING {pending} AS pending)
SELECT count(*) FILTER (WHERE pending IS NOT TRUE), count(*) FILTER (WHERE pending) FROM marked;

-- name: delete
WITH batch AS NOT MATERIALIZED (SELECT %(ctids)s::{addresses} AS ctids, %(ids)s::bigint[] AS ids),
deleted AS (DELETE FROM {table} o WHERE {is_among} RETURNING 1)
SELECT count(*), 0 FROM deleted;

-- name: pending_among
SELECT found.* FROM generate_series(0, {last_lane}) AS l(lane)
CROSS JOIN LATERAL (SELECT {order}::bigint, {address}, {sent_event_id} FROM {table} o
                    WHERE {lane} = l.lane AND {pending} AND {order} = ANY (%(ids)s::bigint[]) OFFSET 0) found;

-- name: untouched
SELECT count(*) FROM unnest(%(ctids)s::{addresses}, %(ids)s::bigint[]) AS wanted(ctid, id)
JOIN {table} o ON {is_wanted};

-- name: backlog
-- Counts a sample in each lane, and beyond it takes the rest of the lane to be as dense. Floors spare it the
-- dead index entries, unless held rows may lie below them.
SELECT coalesce(sum(CASE WHEN sample.count < {sample} THEN sample.count
                         ELSE sample.count * (greatest(newest.id, sample.last) - sample.first + 1.0)
                                           / (sample.last - sample.first + 1.0)
                    END), 0)::bigint,
       greatest(date_part('epoch', now() - min(sample.oldest)), 0)
FROM (SELECT lane, coalesce(CASE WHEN NOT EXISTS (SELECT FROM {schema}.outbox_holds WHERE outbox = {outbox})
                                 THEN {floors}[lane + 1] END, {bottom}) AS floor
      FROM generate_series(0, {last_lane}) AS lane OFFSET 0) l
CROSS JOIN LATERAL (
    SELECT count(*), min(id)::numeric AS first, max(id)::numeric AS last, min(created_at) AS oldest
    FROM (SELECT {order} AS id, {created_at} AS created_at FROM {table} o
          WHERE {lane} = l.lane AND {pending} AND {order} > l.floor ORDER BY 1 LIMIT {sample}) oldest_rows
) sample
LEFT JOIN LATERAL (
    SELECT {order} AS id FROM {table} o
    WHERE {lane} = l.lane AND {pending} AND {order} > l.floor AND {order} < 9223372036854775807
    ORDER BY 1 DESC LIMIT 1
) newest ON true;

-- name: held
-- Looks at the oldest rows of each lane only, which is where held rows collect.
SELECT count(*)
FROM unnest(%(lanes)s::int[]) AS l(lane)
CROSS JOIN LATERAL (SELECT {order} AS id, {hold} AS hold FROM {table} o
                    WHERE {lane} = l.lane AND {pending} ORDER BY 1 LIMIT %(limit)s) oldest
WHERE (SELECT h.state = 'parked' AND h.head <> oldest.id FROM {schema}.outbox_holds h
       WHERE h.outbox = {outbox} AND h.hold = oldest.hold);

-- name: is_registered
SELECT count(*) = {last_lane} + 1 FROM {schema}.lanes WHERE outbox = {outbox} AND lane - {shift} <= {last_lane};

-- name: has_unordered_rows
SELECT EXISTS (SELECT FROM generate_series(0, {last_lane}) AS l(lane)
               CROSS JOIN LATERAL (SELECT FROM {table} o WHERE {unheld}
                                   AND {order} = 9223372036854775807 LIMIT 1) unordered);

-- name: has_ready_rows
-- Like `has_unheld_rows`, but it trusts the floors, and so does not read every held row.
SELECT EXISTS (SELECT FROM generate_series(0, {last_lane}) AS l(lane)
               CROSS JOIN LATERAL (SELECT FROM {table} o WHERE {ready} ORDER BY {order} LIMIT 1) oldest);

-- name: has_unheld_rows
SELECT EXISTS (SELECT FROM generate_series(0, {last_lane}) AS l(lane)
               CROSS JOIN LATERAL (SELECT FROM {table} o WHERE {unheld} ORDER BY {order} LIMIT 1) oldest);

-- name: oldest_ready
-- The age of the oldest row that nothing holds back: only a slow or absent publisher explains it.
SELECT count(*) > 0, greatest(date_part('epoch', now() - min(oldest.created_at)), 0)
FROM generate_series(0, {last_lane}) AS l(lane)
CROSS JOIN LATERAL (SELECT {created_at} AS created_at FROM {table} o WHERE {ready} ORDER BY {order} LIMIT 1) oldest;

-- name: pending_topics
SELECT topic, coalesce(max(size), 0)
FROM generate_series(0, {last_lane}) AS l(lane)
CROSS JOIN LATERAL (SELECT {topic} AS topic, octet_length({payload}) AS size FROM {table} o
                    WHERE {lane} = l.lane AND {pending} ORDER BY {order} LIMIT 100) sample
GROUP BY topic;

-- name: discard
DELETE FROM {table} o
WHERE {lane} = %(lane)s AND {order} = ANY (%(ids)s::bigint[]) AND {pending}
  AND (({order}, left({event_id}, 1024) IS NULL, coalesce(left({event_id}, 1024), '') COLLATE "C") IN (
      SELECT id, event_id IS NULL, coalesce(event_id, '')
      FROM unnest(%(ids)s::bigint[], %(event_ids)s::text[]) AS wanted(id, event_id))) IS TRUE;

-- name: make_pending
-- Returns how many rows, and the holds whose event now has an older one before it.
WITH unmarked AS (
    UPDATE {table} o SET {unmark} FROM unnest(%(ctids)s::{addresses}, %(ids)s::bigint[]) AS wanted(ctid, id)
    WHERE {is_wanted} AND {published}
    RETURNING {order} AS id, {hold} AS hold
)
SELECT count(*), array_agg(DISTINCT u.hold) FILTER (
    WHERE u.id < (SELECT head FROM {schema}.outbox_holds h WHERE h.outbox = {outbox} AND h.hold = u.hold))
FROM unmarked u;
