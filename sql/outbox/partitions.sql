-- Retention by whole partitions, for an outbox with a cursor. The outbox table, or one partition of it, is `o`.

-- name: key
-- The column by whose ranges the table is partitioned, if there is just one and this role may drop partitions.
SELECT attname
FROM pg_partitioned_table JOIN pg_attribute ON attrelid = partrelid AND attnum = partattrs[0]
JOIN pg_class ON pg_class.oid = partrelid
WHERE partrelid = {table_oid}::oid AND partstrat = 'r' AND partnatts = 1 AND pg_has_role(relowner, 'USAGE');

-- name: partitions
-- Each with its upper bound as text. The default partition has none, nor has one that ends at MAXVALUE.
SELECT nspname, relname, bound[1]
FROM pg_inherits JOIN pg_class c ON c.oid = inhrelid JOIN pg_namespace n ON n.oid = relnamespace,
     regexp_match(pg_get_expr(relpartbound, c.oid), ' TO \(''?([-0-9][^'')]*)''?\)$') AS bound
WHERE inhparent = {table_oid}::oid AND relkind IN ('r', 'p') AND bound IS NOT NULL
ORDER BY c.oid;

-- name: ended_by_time
SELECT {created_at} <= %(cutoff)s FROM (SELECT %(bound)s::text::{key_type} AS {key}) o;

-- name: ended_by_id
-- The cursor has passed the bound, and the newest row is old enough: only then is the partition worth a scan.
SELECT upper({all_ids} - {unpublished}) >= %(bound)s::text::bigint
       AND coalesce((SELECT {created_at} < %(cutoff)s FROM {partition} o ORDER BY {order} DESC LIMIT 1), true);

-- name: survey
SELECT count(*), coalesce(bool_and(({created_at} < %(cutoff)s) IS TRUE), true) FROM {partition} o;

-- name: has_unfinished_rows
-- Looks only where unpublished rows can be, so that it is quick enough to run under the table's lock.
WITH span AS (
    SELECT int8multirange(int8range(min({order}), max({order}), '[]')) AS ids FROM {partition} o HAVING min({order}) IS NOT NULL
), doubtful AS (
    SELECT unnest({unpublished} * ids) AS ids FROM span
    UNION ALL
    SELECT unnest(g.ids * span.ids) FROM span, {schema}.cursor_gaps g WHERE g.outbox = {outbox} AND g.ids && span.ids
    UNION ALL
    SELECT int8range(h.id, h.id, '[]') FROM span, {schema}.held_rows h
    WHERE h.outbox = {outbox} AND h.id >= lower(span.ids) AND h.id < upper(span.ids) AND h.hold IS NOT NULL
)
SELECT (SELECT {went_back} FROM {cursor} c)
       OR EXISTS (SELECT FROM doubtful r, LATERAL (SELECT FROM {partition} o WHERE {in_range} LIMIT 1) unfinished);

-- name: lock
-- Dropping a partition locks its table. The application's inserts queue behind this, so it gives up quickly.
SET LOCAL lock_timeout = '200ms';
SET LOCAL statement_timeout = '1s';
LOCK ONLY {table} IN ACCESS EXCLUSIVE MODE;
LOCK {partition} IN ACCESS EXCLUSIVE MODE;

-- name: drop
DROP TABLE {partition};
