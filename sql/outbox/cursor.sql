-- The queries of the store that leaves its rows alone. The outbox table is always `o`, and its cursor `c`.
-- Whatever updates the cursor holds the lock on lane 32.

-- name: all_ids
int8multirange(int8range('-9223372036854775808', '9223372036854775807'));

-- name: cursor
(SELECT * FROM {schema}.cursors WHERE outbox = {outbox} ORDER BY version DESC LIMIT 1);

-- name: is_current
-- For an update of the cursor.
c.outbox = {outbox} AND c.version = (SELECT version FROM {cursor} newest);

-- name: unpublished
(SELECT unpublished FROM {cursor} c);

-- name: in_range
{order} >= lower(r.ids) AND {order} < upper(r.ids);

-- name: pending
({order}::bigint <@ {unpublished}
 OR (SELECT hold IS NOT NULL FROM {schema}.held_rows WHERE outbox = {outbox} AND id = {order}) IS TRUE
 OR (SELECT true FROM {schema}.cursor_gaps WHERE ids @> {order}::bigint AND (outbox = {outbox}) IS TRUE LIMIT 1) IS TRUE);

-- name: finished
-- Published or discarded. Once the sequence has gone back, the cursor cannot tell that of any row.
(NOT {pending} AND {order} IS NOT NULL AND NOT (SELECT {went_back} FROM {cursor} c));

-- name: published
({finished} AND (SELECT true FROM {schema}.held_rows WHERE outbox = {outbox} AND id = {order}) IS NULL);

-- name: is_discarded
(SELECT hold IS NULL FROM {schema}.held_rows WHERE outbox = {outbox} AND id = {order}) IS TRUE;

-- name: is_held
-- Whether an earlier row of the aggregate is still out of the cursor, even if its hold has been released.
(SELECT true FROM {schema}.held_rows h WHERE h.hold = {hold} AND h.outbox = {outbox} AND h.id < {order}
 ORDER BY h.hold DESC, h.outbox DESC, h.id DESC LIMIT 1) IS TRUE;

-- name: ready_rows
-- The first rows that polls read.
(SELECT o.* FROM unnest({unpublished}) WITH ORDINALITY AS r(ids, place)
 CROSS JOIN LATERAL (SELECT * FROM {table} o WHERE {in_range} ORDER BY {order} LIMIT {sample}) o
 ORDER BY r.place LIMIT {sample}) o;

-- name: backlog_rows
(SELECT o.* FROM {schema}.held_rows h CROSS JOIN LATERAL (SELECT * FROM {table} o WHERE {order} = h.id OFFSET 0) o
 WHERE h.outbox = {outbox} AND h.hold IS NOT NULL
 UNION ALL
 SELECT o.* FROM unnest({unpublished}) AS r(ids) CROSS JOIN LATERAL (SELECT * FROM {table} o WHERE {in_range} OFFSET 0) o
) o;

-- name: has_released_rows
c.generation <> (SELECT generation FROM {schema}.outboxes WHERE outbox = {outbox});

-- name: running
ARRAY(SELECT pg_snapshot_xip(pg_current_snapshot()));

-- name: writer_has_ended
CASE WHEN cardinality(c.writers) > 0 THEN NOT c.writers <@ {running} ELSE false END;

-- name: went_back
-- The sequence is below the last published id, or that id is now another event's. Or the sequence has a new file, as
-- after a restart or a restore, and the last row has other content, or is gone while rows below it are not.
(c.stopped OR (c.last_id IS NOT NULL AND (
    coalesce({last_value} < c.last_id, false)
    OR (SELECT left({event_id}, 1024) IS DISTINCT FROM c.last_event_id
        FROM {table} o WHERE {order} = c.last_id LIMIT 1) IS TRUE
    OR CASE WHEN c.sequence_file <> pg_relation_filenode({sequence}::oid) THEN coalesce(
        (SELECT {checksum} IS DISTINCT FROM c.last_checksum FROM {table} o WHERE {order} = c.last_id LIMIT 1),
        (SELECT true FROM {table} o
         WHERE {order} < c.last_id AND NOT {order}::bigint <@ c.unpublished
           AND (SELECT true FROM {schema}.held_rows WHERE outbox = {outbox} AND id = {order}) IS NULL
         ORDER BY {order} DESC LIMIT 1),
        false) ELSE false END)));

-- name: checksum
-- Tells rows apart whose event ids are numbers, which start again with the sequence.
md5(concat({aggregate_id}, date_part('epoch', {created_at}), {payload}));

-- name: has_work
-- New rows are looked for first, which spares a busy poll the gaps.
NOT c.stopped AND (
    (SELECT true FROM {table} o WHERE {order} >= upper({all_ids} - c.unpublished) ORDER BY {order} LIMIT 1) IS TRUE
    OR {has_released_rows} OR {writer_has_ended}
    OR (SELECT true FROM unnest(c.unpublished) AS r(ids)
        CROSS JOIN LATERAL (SELECT FROM {table} o WHERE {in_range} ORDER BY {order} LIMIT 1) oldest LIMIT 1) IS TRUE);

-- name: claim
-- The lane is locked only if there is work, so an idle poll writes nothing. The setting carries the answer to the
-- statements that are sent before this has answered.
SELECT set_config('relay.claimed', (cardinality(ARRAY(
    SELECT lane FROM {schema}.lanes
    WHERE outbox = {outbox} AND lane = {cursor_lane} + {shift} AND (SELECT {has_work} FROM {cursor} c)
    FOR UPDATE SKIP LOCKED)) > 0)::text, true)::boolean;

-- name: read
-- One statement, so one snapshot: if it shows an aggregate's later row, it shows the earlier ones too, whichever gap
-- they are in. A held or heavy row comes without its fields. Each aggregate's first held row is looked up once, since
-- an open snapshot may keep many dead ones before it.
WITH lowest AS NOT MATERIALIZED (
    SELECT o.*
    FROM unnest((SELECT unpublished - %(skipped)s::int8multirange FROM {cursor} c
                 WHERE current_setting('relay.claimed')::boolean)) WITH ORDINALITY AS r(ids, place)
    CROSS JOIN LATERAL (SELECT * FROM {table} o WHERE {in_range} ORDER BY {order} LIMIT %(rows)s::int) o
    ORDER BY r.place LIMIT %(rows)s::int
), flagged AS (
    SELECT o.*, NULL::bytea AS relay_hold, 0::bigint AS relay_place, false AS relay_held
    FROM lowest o WHERE NOT (SELECT has_held_rows FROM {cursor} c)
    UNION ALL
    (SELECT o.*, ({order} > min(CASE WHEN o.relay_place = 1 THEN (
                SELECT id FROM {schema}.held_rows h WHERE h.hold = o.relay_hold AND h.outbox = {outbox}
                ORDER BY h.hold, h.outbox, h.id LIMIT 1) END) OVER (PARTITION BY o.relay_hold)) IS TRUE
     FROM (SELECT o.*, {hold} AS relay_hold, row_number() OVER (PARTITION BY {hold}) AS relay_place
           FROM lowest o WHERE (SELECT has_held_rows FROM {cursor} c)) o
     ORDER BY {order})
)
SELECT {order}::bigint, '', o.relay_held, {light_fields}, NULL::int
FROM (SELECT o.*, NOT o.relay_held AND {weight} <= %(light_bytes)s::int AS relay_light FROM flagged o OFFSET 0) o;

-- name: state
-- Must follow `read`: a writer that is still running here had not committed there.
SELECT version, {has_released_rows}, {writer_has_ended}, {went_back}
FROM {cursor} c WHERE current_setting('relay.claimed')::boolean;

-- name: begin_read_ahead
SAVEPOINT read_ahead;

-- name: undo_read_ahead
ROLLBACK TO read_ahead;

-- name: advance
UPDATE {schema}.cursors c
SET version = version + 1, unpublished = unpublished - %(passed)s::int8multirange,
    published = published + %(published)s::int, has_held_rows = has_held_rows OR %(held)s::boolean,
    sequence_file = pg_relation_filenode({sequence}::oid),
    (last_id, last_event_id, last_checksum) = (
        (SELECT {order}::bigint, left({event_id}, 1024), {checksum} FROM {table} o
         WHERE {order} = %(last)s::bigint AND (c.last_id >= %(last)s::bigint) IS NOT TRUE)
        UNION ALL SELECT c.last_id, c.last_event_id, c.last_checksum
        ORDER BY 1 DESC NULLS LAST LIMIT 1)
WHERE c.outbox = {outbox} AND c.version = %(version)s::bigint
RETURNING version;

-- name: version
SELECT version FROM {cursor} c;

-- name: pending_among
SELECT {order}::bigint, '', {sent_event_id} FROM {table} o WHERE {order} = ANY (%(ids)s::bigint[]) AND {pending};

-- name: hold_rows
INSERT INTO {schema}.held_rows (outbox, id, hold)
SELECT {outbox}, wanted.id, o.hold FROM unnest(%(ids)s::bigint[]) AS wanted(id)
CROSS JOIN LATERAL (SELECT {hold} AS hold FROM {table} o WHERE {order} = wanted.id LIMIT 1) o
ON CONFLICT (outbox, id) DO NOTHING;

-- name: forget_held_rows
DELETE FROM {schema}.held_rows
WHERE ctid = ANY (ARRAY(SELECT (SELECT ctid FROM {schema}.held_rows WHERE outbox = {outbox} AND id = wanted.id)
                        FROM unnest(%(ids)s::bigint[]) AS wanted(id)));

-- name: take_back_released
-- The lowest first, and a batch at a time so that the cursor stays small. Those left still hold later rows.
WITH released AS (
    DELETE FROM {schema}.held_rows
    WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM {schema}.held_rows r
        WHERE r.outbox = {outbox} AND (r.hold IS NOT NULL) IS TRUE
          AND (SELECT true FROM {schema}.outbox_holds h WHERE h.outbox = {outbox} AND h.hold = r.hold) IS NULL
        ORDER BY r.id LIMIT %(limit)s))
    RETURNING id
)
UPDATE {schema}.cursors c
SET version = version + 1,
    unpublished = unpublished + coalesce((SELECT range_agg(int8range(id, id, '[]')) FROM released), int8multirange()),
    generation = CASE WHEN EXISTS (SELECT FROM released) THEN -1
                      ELSE (SELECT generation FROM {schema}.outboxes WHERE outbox = {outbox}) END,
    has_held_rows = EXISTS (SELECT FROM {schema}.held_rows WHERE outbox = {outbox} AND hold IS NOT NULL)
WHERE {is_current};

-- name: has_stranded_rows
-- Rows whose hold was deleted in SQL, which tells no publisher. It skips from hold to hold along the index.
WITH RECURSIVE held AS (
    (SELECT hold FROM {schema}.held_rows WHERE outbox = {outbox} AND hold IS NOT NULL ORDER BY hold LIMIT 1)
    UNION ALL
    SELECT (SELECT hold FROM {schema}.held_rows WHERE outbox = {outbox} AND hold > held.hold ORDER BY hold LIMIT 1)
    FROM held WHERE hold IS NOT NULL
)
SELECT (SELECT has_held_rows AND NOT {has_released_rows} FROM {cursor} c) AND EXISTS (
    SELECT FROM held
    WHERE hold IS NOT NULL AND (SELECT true FROM {schema}.outbox_holds h WHERE h.outbox = {outbox} AND h.hold = held.hold) IS NULL);

-- name: is_stopped
SELECT stopped, {went_back} FROM {cursor} c;

-- name: stop
UPDATE {schema}.cursors c SET version = version + 1, stopped = true WHERE {is_current} AND {went_back};

-- name: check_writable
UPDATE {schema}.cursors SET version = version WHERE false;
INSERT INTO {schema}.cursor_gaps (outbox, ids, writers) SELECT outbox, ids, writers FROM {schema}.cursor_gaps WHERE false;
UPDATE {schema}.cursor_gaps SET ids = ids WHERE false;
DELETE FROM {schema}.cursor_gaps WHERE false;

-- name: published_count
SELECT published FROM {cursor} c;

-- name: newest
-- Any row will do as a control for a read.
SELECT {order}, '' FROM {table} o WHERE {order} <= %(up_to)s::bigint ORDER BY 1 DESC LIMIT 1;

-- name: backlog
-- Counts a sample, and takes the rest of the cursor's ids, up to the newest row, to be as dense.
WITH sample AS (
    SELECT count(*), min({order}) AS first, max({order}) AS last, min({created_at}) AS oldest FROM {ready_rows}
), held AS (
    SELECT count(*), min(id) AS first
    FROM (SELECT id FROM {schema}.held_rows WHERE outbox = {outbox} AND (hold IS NOT NULL) IS TRUE
          ORDER BY id LIMIT 100000) oldest
)
SELECT held.count + CASE WHEN sample.count < {sample} THEN sample.count ELSE (
           SELECT (sample.count * sum(upper(ids) - lower(ids))
                   / sum(greatest(least(upper(ids), sample.last + 1) - lower(ids), 0)))::bigint
           FROM unnest({unpublished} * int8multirange(int8range(
               sample.first, (SELECT {order} FROM {table} o WHERE {order} IS NOT NULL ORDER BY 1 DESC LIMIT 1), '[]'))) AS ids
       ) END,
       greatest(date_part('epoch', now() - least(
           sample.oldest, (SELECT {created_at} FROM {table} o WHERE {order} = held.first LIMIT 1))), 0)
FROM sample, held;

-- name: held
SELECT count(*)
FROM (SELECT id, hold FROM {schema}.held_rows WHERE outbox = {outbox} ORDER BY id LIMIT %(limit)s) oldest
WHERE (SELECT h.state = 'parked' AND h.head <> oldest.id FROM {schema}.outbox_holds h
       WHERE h.outbox = {outbox} AND h.hold = oldest.hold);

-- name: oldest_ready
SELECT count(*) > 0, greatest(date_part('epoch', now() - min({created_at})), 0) FROM {ready_rows} WHERE NOT {is_held};

-- name: has_ready_rows
SELECT {has_work} FROM {cursor} c;

-- name: has_unheld_rows
-- Also looks for late rows in the most recent gaps, which a sweep is about to find.
SELECT {has_work} OR (NOT c.stopped AND EXISTS (
    SELECT FROM (SELECT ids FROM {schema}.cursor_gaps WHERE outbox = {outbox} ORDER BY retired_at DESC LIMIT 2000) g,
                unnest(g.ids) AS r(ids),
                LATERAL (SELECT FROM {table} o WHERE {in_range} ORDER BY {order} LIMIT 1) late))
FROM {cursor} c;

-- name: pending_topics
SELECT {topic}, coalesce(max(octet_length({payload})), 0) FROM {ready_rows} GROUP BY 1;

-- name: discard
-- The row stays in the outbox. Returns one row for each that was discarded.
WITH discarded AS (
    SELECT {order}::bigint AS id FROM {table} o WHERE {order} = ANY (%(ids)s::bigint[]) AND {pending}
), noted AS (
    INSERT INTO {schema}.held_rows (outbox, id) SELECT DISTINCT {outbox}, id FROM discarded
    ON CONFLICT (outbox, id) DO UPDATE SET hold = NULL
), passed AS (
    UPDATE {schema}.cursors c
    SET version = version + 1,
        unpublished = unpublished - coalesce((SELECT range_agg(int8range(id, id, '[]')) FROM discarded), int8multirange())
    WHERE {is_current}
)
SELECT id FROM discarded;

-- name: make_pending
-- The rows join the released ones, which keeps later rows behind them. Returns how many, and the holds that they are in.
WITH added AS (
    INSERT INTO {schema}.held_rows (outbox, id, hold)
    SELECT {outbox}, wanted.id, o.hold FROM unnest(%(ids)s::bigint[]) AS wanted(id)
    CROSS JOIN LATERAL (SELECT {hold} AS hold FROM {table} o WHERE {order} = wanted.id AND {published} LIMIT 1) o
    ON CONFLICT (outbox, id) DO NOTHING
    RETURNING id, hold
), noted AS (
    UPDATE {schema}.cursors c SET version = version + 1, has_held_rows = true WHERE {is_current}
)
SELECT count(*), array_agg(DISTINCT a.hold) FILTER (
    WHERE a.id < (SELECT head FROM {schema}.outbox_holds h WHERE h.outbox = {outbox} AND h.hold = a.hold))
FROM added a;

-- name: fitness
-- Whether an index starts with the order column, and whether a constraint keeps NULL out of it.
SELECT EXISTS (SELECT FROM pg_index i JOIN pg_class x ON x.oid = indexrelid JOIN pg_am ON pg_am.oid = x.relam
               WHERE indrelid = attrelid AND indkey[0] = attnum AND indisvalid AND indpred IS NULL AND amname = 'btree'),
       attnotnull OR EXISTS (SELECT FROM pg_constraint WHERE conrelid = attrelid AND contype = 'c'
                             AND pg_get_expr(conbin, conrelid) = '(' || quote_ident(attname) || ' IS NOT NULL)')
FROM pg_attribute WHERE attrelid = %(oid)s AND attname = %(column)s;
