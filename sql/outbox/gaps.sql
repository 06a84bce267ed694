-- The gaps of a cursor: ids below the highest seen that have no row. The outbox table is always `o`.

-- name: extent
-- The highest id that the cursor has passed, if it has a gap, and whether the sequence still hands ids out in order.
SELECT CASE WHEN lower(unpublished) < upper({all_ids} - unpublished) THEN upper({all_ids} - unpublished) - 1 END,
       EXISTS (SELECT FROM pg_sequence WHERE seqrelid = {sequence}::oid AND seqcache = 1 AND seqincrement = 1)
FROM {cursor} c;

-- name: sequence_holders
-- nextval locks its sequence until the transaction ends. A prepared transaction has no pid. A holder's transaction id
-- is given only if this snapshot lists it as running, so that a later one which does not proves that it has ended.
WITH locks AS MATERIALIZED (SELECT * FROM pg_locks WHERE pid IS DISTINCT FROM pg_backend_pid() AND granted)
SELECT virtualtransaction, pid IS NULL,
       (SELECT min(running::text) FROM locks own, unnest({running}) AS running
        WHERE own.virtualtransaction = held.virtualtransaction AND own.mode = 'ExclusiveLock'
          AND own.transactionid = running::xid)
FROM locks held
WHERE locktype = 'relation' AND relation = {sequence}::oid AND mode = 'RowExclusiveLock'
  AND database = (SELECT oid FROM pg_database WHERE datname = current_database());

-- name: is_empty
((SELECT true FROM {table} o WHERE {in_range} ORDER BY {order} LIMIT 1) IS NULL);

-- name: count_empty
SELECT count(*) FROM
(SELECT r.ids FROM unnest({unpublished} * int8multirange(int8range(NULL, %(up_to)s::bigint, '[]'))) AS r(ids)
 WHERE {is_empty} LIMIT %(limit)s) gaps;

-- name: take_out
-- Without writers the gaps are retired. Each row of cursor_gaps gets few enough to be stored inline.
WITH gaps AS MATERIALIZED (
    SELECT r.ids, (row_number() OVER () - 1) / 64 AS part
    FROM unnest({unpublished} * int8multirange(int8range(NULL, %(up_to)s::bigint, '[]'))) AS r(ids)
    WHERE {is_empty} LIMIT %(limit)s
), stored AS (
    INSERT INTO {schema}.cursor_gaps (outbox, ids, writers, retired_at)
    SELECT {outbox}, range_agg(ids), %(writers)s::xid8[], CASE WHEN cardinality(%(writers)s::xid8[]) = 0 THEN now() END
    FROM gaps GROUP BY part
)
UPDATE {schema}.cursors c
SET version = version + 1, unpublished = unpublished - (SELECT range_agg(ids) FROM gaps),
    writers = ARRAY(SELECT DISTINCT unnest(writers || %(writers)s::xid8[]))
WHERE {is_current} AND EXISTS (SELECT FROM gaps);

-- name: filled
-- Those gaps of `g` that have a row by now.
(SELECT coalesce(range_agg(r.ids), int8multirange()) FROM unnest(g.ids) AS r(ids)
 WHERE NOT {is_empty});

-- name: put_back
-- Ends a statement whose `looked_at` has a column `filled`.
UPDATE {schema}.cursors c
SET version = version + 1,
    unpublished = unpublished + coalesce((SELECT range_agg(ids) FROM looked_at, unnest(filled) AS ids), int8multirange())
WHERE {is_current};

-- name: wake
-- One snapshot says which writers have ended and shows their rows.
WITH looked_at AS MATERIALIZED (
    SELECT g.id, {filled} AS filled, ARRAY(SELECT xid FROM unnest(g.writers) AS xid WHERE xid = ANY ({running})) AS writers
    FROM (SELECT * FROM {schema}.cursor_gaps
          WHERE outbox = {outbox} AND retired_at IS NULL AND NOT writers <@ {running} LIMIT %(limit)s) g
), woken AS (
    UPDATE {schema}.cursor_gaps g
    SET ids = g.ids - l.filled, writers = l.writers, retired_at = CASE WHEN cardinality(l.writers) = 0 THEN now() END
    FROM looked_at l WHERE g.id = l.id
)
{put_back};

-- name: list_writers
UPDATE {schema}.cursors c
SET version = version + 1,
    writers = ARRAY(SELECT DISTINCT unnest(writers) FROM {schema}.cursor_gaps WHERE outbox = {outbox} AND retired_at IS NULL)
WHERE {is_current};

-- name: sweep
-- A page of the gaps that were retired between two ages, oldest first, and whether each row of it has been filled.
SELECT g.id, g.retired_at, NOT isempty({filled})
FROM (SELECT * FROM {schema}.cursor_gaps
      WHERE outbox = {outbox} AND retired_at <= now() - %(youngest)s * interval '1 second'
        AND (retired_at, id) > (coalesce(%(after_time)s::timestamptz, now() - %(oldest)s * interval '1 second'), %(after_id)s)
      ORDER BY retired_at, id LIMIT %(limit)s) g;

-- name: reopen
WITH looked_at AS MATERIALIZED (
    SELECT g.id, {filled} AS filled FROM {schema}.cursor_gaps g WHERE g.id = ANY (%(gaps)s::bigint[])
), reopened AS (
    UPDATE {schema}.cursor_gaps g SET ids = g.ids - l.filled FROM looked_at l WHERE g.id = l.id
)
{put_back};

-- name: forget
-- Row security may be what makes a gap look empty, so none is forgotten while it applies.
DELETE FROM {schema}.cursor_gaps g
WHERE g.id = ANY (%(gaps)s::bigint[]) AND isempty({filled}) AND NOT row_security_active({table_oid}::oid);

-- name: forget_discarded
-- Once retention has deleted their rows.
DELETE FROM {schema}.held_rows h
WHERE h.hold IS NULL AND h.outbox = {outbox} AND NOT row_security_active({table_oid}::oid)
  AND (SELECT true FROM {table} o WHERE {order} = h.id LIMIT 1) IS NULL;
