-- name: history
-- A row without an order value was there before the order column, and so is below every bound.
{pending}
AND ({up_to}::bigint IS NULL OR {order_column} IS NULL OR {order_column} <= {up_to}::bigint)
AND ({before}::timestamptz IS NULL OR {created_at} < {before}::timestamptz);

-- name: in_zone
SELECT %(time)s::timestamp AT TIME ZONE %(zone)s;

-- name: summary
SELECT count(*) FILTER (WHERE {history}), count(*) - count(*) FILTER (WHERE {history}),
       max({order_column}) FILTER (WHERE {history}), max({created_at}) FILTER (WHERE {history})
FROM {table} o WHERE {pending};

-- name: begin_listing
BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY;

-- name: list
DECLARE history NO SCROLL CURSOR FOR
SELECT o.tableoid::text, o.ctid::text, o.xmin::text FROM {table} o WHERE {history};

-- name: next_batch
FETCH {batch} FROM history;

-- name: wal_position
-- Read after the listing, so every listed row committed below it.
SELECT pg_current_wal_insert_lsn()::text;

-- name: slot_has_passed
SELECT coalesce(confirmed_flush_lsn >= %(position)s::pg_lsn, false) FROM pg_replication_slots
WHERE slot_name = %(slot)s AND database = current_database();

-- name: slots
SELECT slot_name FROM pg_replication_slots WHERE database = current_database() ORDER BY 1;

-- name: listed
-- A ctid alone may by now be another row's, or another partition's.
o.ctid = listed.ctid AND o.tableoid = listed.relation AND o.xmin::text = listed.writer AND {history};

-- name: mark
UPDATE {table} o SET {mark}
FROM unnest(%(relations)s::oid[], %(ctids)s::tid[], %(writers)s::text[]) AS listed(relation, ctid, writer)
WHERE {listed};

-- name: delete
DELETE FROM {table} o
USING unnest(%(relations)s::oid[], %(ctids)s::tid[], %(writers)s::text[]) AS listed(relation, ctid, writer)
WHERE {listed};
