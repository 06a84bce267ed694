-- The publisher's queries. The outbox table is always `o`, and a lane is `l.lane`.

-- name: basis
-- Changes with a restart or failover, with a restore or any change to the sequence, and with the settings.
concat_ws('/', date_part('epoch', pg_postmaster_start_time()), pg_relation_filenode({sequence}::oid),
          {fingerprint});

-- name: stored_floors
(SELECT floors FROM {schema}.outboxes
 WHERE outbox = {outbox} AND floor_basis = {basis} AND pg_sequence_last_value({sequence}::oid) >= ALL (floors));

-- name: unheld
-- A scalar subquery is never planned as a hash of every hold.
{lane} = l.lane AND {pending}
AND ((SELECT NOT EXISTS (SELECT FROM {schema}.outbox_holds WHERE outbox = {outbox}))
     OR (SELECT true FROM {schema}.outbox_holds h WHERE h.outbox = {outbox} AND h.hold = {hold}) IS NULL);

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

-- name: relaxed_commit
-- A mark that a crash loses only repeats its event. One that a constraint refuses must fail before the commit.
SET LOCAL synchronous_commit = off;
SET CONSTRAINTS ALL IMMEDIATE;

-- name: claim
-- Only lanes with work are locked, so an idle poll writes nothing. The setting carries them to `read`, which is
-- sent before this has answered.
SELECT set_config('relay.lanes', ARRAY(
    SELECT l.lane
    FROM {schema}.lanes l
    CROSS JOIN LATERAL (SELECT {order} AS id FROM {table} o WHERE {ready} ORDER BY 1 LIMIT 1) oldest
    WHERE l.outbox = {outbox}
    ORDER BY oldest.id
    LIMIT %(lanes)s
    FOR UPDATE OF l SKIP LOCKED)::text, true)::int[];

-- name: lock_lane
SELECT lane FROM {schema}.lanes WHERE outbox = {outbox} AND lane = %(lane)s FOR UPDATE;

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

-- name: any_rows
SELECT {order}, {address} FROM {table} o LIMIT 8;

-- name: unmark_any
-- For a rehearsal, which rolls it back.
UPDATE {table} o SET {pending_again}
FROM (SELECT * FROM (SELECT {address}::{address_type} AS ctid, {order} AS id FROM {table} o
                     WHERE ({pending}) IS NOT TRUE LIMIT 100) published
      ORDER BY random() LIMIT 1) wanted
WHERE {is_wanted}
RETURNING {order}, {address};

-- name: render
SELECT {fields} FROM unnest(%(ctids)s::{addresses}, %(ids)s::bigint[]) AS wanted(ctid, id)
JOIN {table} o ON {is_wanted};

-- name: limit_time
SELECT set_config('statement_timeout', %(milliseconds)s, true);

-- name: read_heavy
-- Reads row after row and stops at the budget, so no more than one row past it is ever rendered.
WITH RECURSIVE taken AS (
    SELECT 0 AS place, 0::bigint AS total, NULL::bigint AS id, NULL::text AS ctid, NULL::boolean AS contended,
           {fields}
    FROM (SELECT) AS one LEFT JOIN {table} o ON false
    UNION ALL
    SELECT place + 1, total + coalesce(octet_length(next.payload), 0) + coalesce(octet_length(next.headers), 0)
                            + coalesce(octet_length(next.key), 0), next.*
    FROM taken
    LEFT JOIN LATERAL (
        SELECT {order}, {address}, o.xmax <> '0', {fields}
        FROM (SELECT (%(ctids)s::{addresses})[place + 1]) AS wanted(ctid), {table} o
        WHERE {is_at}
          AND CASE WHEN {pending} THEN {order} END = (%(ids)s::bigint[])[place + 1]
        LIMIT 1
    ) next ON true
    WHERE total < %(budget)s AND place < cardinality(%(ids)s::bigint[])
)
SELECT id, ctid, contended, {field_names}, NULL::int AS lane FROM taken WHERE place > 0 ORDER BY place;

-- name: unlocked
SELECT {address}, {order} FROM unnest(%(ctids)s::{addresses}, %(ids)s::bigint[]) AS wanted(ctid, id)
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

-- name: untouched
SELECT count(*) FROM unnest(%(ctids)s::{addresses}, %(ids)s::bigint[]) AS wanted(ctid, id)
JOIN {table} o ON {is_wanted};

-- name: hold
INSERT INTO {schema}.outbox_holds AS h
    (outbox, hold, lane, head, state, topic, partition, aggregate_id, event_id, error, attempts, retry_at)
SELECT {outbox}, {hold}, {lane}, {order}, wanted.state, left({topic}, 300), wanted.partition,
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
SELECT DISTINCT lane FROM (
    SELECT lane FROM {schema}.outbox_holds WHERE outbox = {outbox} AND retry_at <= now() ORDER BY retry_at LIMIT 200
) due;

-- name: due_holds
SELECT hold FROM {schema}.outbox_holds
WHERE outbox = {outbox} AND lane = %(lane)s AND retry_at <= now() ORDER BY retry_at LIMIT 200;

-- name: postpone
UPDATE {schema}.outbox_holds SET retry_at = CASE WHEN retry_at IS NOT NULL THEN now() + interval '1 second' END
WHERE outbox = {outbox} AND hold = ANY (%(holds)s::bytea[]);

-- name: waiting_holds
SELECT lane, hold FROM {schema}.outbox_holds
WHERE outbox = {outbox} AND state = 'waiting' AND topic = %(topic)s AND partition = %(partition)s
  AND lane > %(after)s
ORDER BY lane LIMIT 50;

-- name: heads
-- A hold without a row was mended, published or deleted by hand. One that is no longer due was tried by
-- another publisher.
SELECT h.hold, h.attempts, head.*
FROM {schema}.outbox_holds h
LEFT JOIN LATERAL (
    SELECT {order}, {address} FROM {table} o
    WHERE {lane} = h.lane AND {order} = h.head AND {pending} AND {hold} = h.hold LIMIT 1
) head ON true
WHERE h.outbox = {outbox} AND h.hold = ANY (%(holds)s::bytea[]) AND (h.state = 'waiting' OR h.retry_at <= now()) IS TRUE;

-- name: wake_orphans
-- Looks at one page of holds, and returns its last. A hold whose retries are over and whose row was changed or
-- deleted in SQL has no event that an operator could retry, so it is made due, ahead of the others.
WITH page AS MATERIALIZED (
    SELECT ctid AS address, hold, lane, head, state = 'parked' AND retry_at IS NULL AS at_rest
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
SELECT * FROM destination;

-- name: release
DELETE FROM {schema}.outbox_holds WHERE outbox = {outbox} AND hold = ANY (%(holds)s::bytea[]) RETURNING lane;

-- name: release_destination
WITH released AS (
    DELETE FROM {schema}.outbox_holds
    WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM {schema}.outbox_holds
        WHERE outbox = {outbox} AND state = 'waiting' AND topic = %(topic)s AND partition = %(partition)s
        ORDER BY lane LIMIT %(limit)s))
    RETURNING lane
)
SELECT DISTINCT lane FROM released;

-- name: reset_floors
-- In the same transaction as anything that makes a row below a floor ready again.
UPDATE {schema}.outboxes
SET generation = generation + 1,
    floors = ARRAY(SELECT CASE WHEN place - 1 = ANY (%(lanes)s::int[]) THEN {bottom} ELSE floor END
                   FROM unnest(floors) WITH ORDINALITY AS old(floor, place) ORDER BY place)
WHERE outbox = {outbox};

-- name: sequence_state
SELECT pg_sequence_last_value(seqrelid), {basis}
FROM pg_sequence WHERE seqrelid = {sequence}::oid AND seqcache = 1 AND seqincrement = 1;

-- name: sequence_holders
-- nextval locks its sequence until the transaction ends. A prepared transaction has no pid.
SELECT virtualtransaction, pid IS NULL FROM pg_locks
WHERE locktype = 'relation' AND relation = {sequence}::oid AND pid IS DISTINCT FROM pg_backend_pid()
  AND database = (SELECT oid FROM pg_database WHERE datname = current_database());

-- name: possible_floors
-- A stored floor above our horizon was safe for whoever stored it. A sweep starts from the bottom, and so
-- lowers a floor that has a ready row under it.
SELECT generation, {basis}, floors IS NOT NULL, {floors},
       ARRAY(SELECT least(l.ceiling, (
                 SELECT {order} - 1 FROM {table} o
                 WHERE {unheld} AND {order} <= l.ceiling AND {order} > CASE WHEN %(sweep)s THEN {bottom} ELSE l.floor END
                 ORDER BY {order} LIMIT 1))
             FROM (SELECT lane, floor, greatest(floor, %(horizon)s::bigint) AS ceiling
                   FROM generate_series(0, {last_lane}) AS lane, coalesce({floors}[lane + 1], {bottom}) AS floor) l
             ORDER BY l.lane)
FROM {schema}.outboxes WHERE outbox = {outbox};

-- name: store_floors
UPDATE {schema}.outboxes SET generation = generation + 1, floors = %(floors)s::bigint[], floor_basis = %(basis)s
WHERE outbox = {outbox} AND generation = %(generation)s;

-- name: floor_generation
SELECT generation FROM {schema}.outboxes WHERE outbox = {outbox};

-- name: lift_floors
-- Lowers none, and so leaves the generation alone. It waits for nobody: the next batch makes up for a miss.
UPDATE {schema}.outboxes
SET floors = ARRAY(SELECT greatest(old, new)
                   FROM unnest(floors, %(floors)s::bigint[]) WITH ORDINALITY AS lane(old, new, place) ORDER BY place)
WHERE outbox = (
    SELECT outbox FROM {schema}.outboxes
    WHERE outbox = {outbox} AND generation = %(generation)s AND floor_basis = %(basis)s AND {floors} IS NOT NULL
      AND EXISTS (SELECT FROM unnest(floors, %(floors)s::bigint[]) AS lane(old, new) WHERE new >= old + %(least)s)
    FOR NO KEY UPDATE SKIP LOCKED);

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

-- name: parked
SELECT count(*), coalesce(date_part('epoch', now() - min(since)), 0), array_agg(DISTINCT lane)
FROM (SELECT since, lane FROM {schema}.outbox_holds WHERE outbox = {outbox} AND state = 'parked'
      ORDER BY since LIMIT 100000) oldest;

-- name: held
-- Looks at the oldest rows of each lane only, which is where held rows collect.
SELECT count(*)
FROM unnest(%(lanes)s::int[]) AS l(lane)
CROSS JOIN LATERAL (SELECT {order} AS id, {hold} AS hold FROM {table} o
                    WHERE {lane} = l.lane AND {pending} ORDER BY 1 LIMIT %(limit)s) oldest
WHERE (SELECT h.state = 'parked' AND h.head <> oldest.id FROM {schema}.outbox_holds h
       WHERE h.outbox = {outbox} AND h.hold = oldest.hold);

-- name: now
SELECT now();

-- name: has_work
-- Like `outstanding`, but it trusts the floors, and so does not read every held row.
SELECT EXISTS (SELECT FROM {schema}.outbox_holds WHERE outbox = {outbox} AND state = 'parked' AND retry_at <= %(began)s)
       OR EXISTS (SELECT FROM generate_series(0, {last_lane}) AS l(lane)
                  CROSS JOIN LATERAL (SELECT FROM {table} o WHERE {ready} ORDER BY {order} LIMIT 1) oldest);

-- name: outstanding
SELECT EXISTS (SELECT FROM generate_series(0, {last_lane}) AS l(lane)
               CROSS JOIN LATERAL (SELECT FROM {table} o WHERE {unheld} ORDER BY {order} LIMIT 1) oldest)
       OR EXISTS (SELECT FROM {schema}.outbox_holds WHERE outbox = {outbox} AND state = 'parked' AND retry_at <= %(began)s);

-- name: hold_counts
SELECT state, count(*), min(error) FROM {schema}.outbox_holds WHERE outbox = {outbox} GROUP BY state;

-- name: is_registered
SELECT count(*) = {last_lane} + 1 FROM {schema}.lanes WHERE outbox = {outbox};

-- name: has_unordered_rows
SELECT EXISTS (SELECT FROM generate_series(0, {last_lane}) AS l(lane)
               CROSS JOIN LATERAL (SELECT FROM {table} o WHERE {unheld}
                                   AND {order} = 9223372036854775807 LIMIT 1) unordered);

-- name: check_mapping
-- Planning it checks the marker's values and the time zone.
SELECT now() AT TIME ZONE {zone}, {fields} FROM (SELECT) AS one LEFT JOIN {table} o ON false AND {pending};
