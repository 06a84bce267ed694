-- Retention walks a table by ranges of pages, so it needs no index and a statement's work is bounded. The
-- table is `o`, {finished} is true of a row that may go once it is old, and {age} is the time it counts from.

-- name: extent
-- The pages of the longest partition, the number of partitions, and a value that changes when rows are moved.
SELECT coalesce(max(pg_relation_size(relid)), 0) / current_setting('block_size')::int, greatest(count(*), 1),
       sum(pg_relation_filenode(relid)::bigint)
FROM (SELECT relid FROM pg_partition_tree({table_name}::regclass) UNION SELECT {table_name}::regclass) tree
WHERE pg_relation_filenode(relid) IS NOT NULL;

-- name: survey
-- The rows that are due, and the seconds until the next one is.
SELECT count(*) FILTER (WHERE {finished} AND {age} < %(cutoff)s),
       date_part('epoch', min({age}) FILTER (WHERE {finished} AND {age} >= %(cutoff)s AND isfinite({age}))
                          - %(cutoff)s::timestamptz)
FROM {table} o WHERE o.ctid >= %(first)s::tid AND o.ctid < %(end)s::tid;

-- name: delete
-- coalesce hides the conditions from every index, and so leaves the range of pages as the only plan.
DELETE FROM {table} o
WHERE o.ctid >= %(first)s::tid AND o.ctid < %(end)s::tid AND coalesce({finished} AND {age} < %(cutoff)s, false);

-- name: processed
o.consumer_name = {sink} AND o.processed_at IS NOT NULL;

-- name: lock_offsets
-- In the order in which a batch locks them.
SELECT topic, partition, topic_id, next_offset, pruned_below, gap FROM {schema}.offsets
WHERE sink = {sink} ORDER BY topic, partition FOR UPDATE;

-- name: forget
-- Deletes dedup records and raises pruned_below past them. A row from before the inbox was adopted has no
-- offset, so it raises pruned_below to the sink's offset in every partition.
WITH gone AS (
    DELETE FROM {table} o
    WHERE o.ctid >= %(first)s::tid AND o.ctid < %(end)s::tid AND coalesce({finished} AND {age} < %(cutoff)s, false)
    RETURNING kafka_topic, kafka_partition, kafka_offset
), highest AS (
    SELECT kafka_topic, kafka_partition, max(kafka_offset) AS kafka_offset FROM gone GROUP BY 1, 2
), raised AS (
    UPDATE {schema}.offsets f
    SET pruned_below = greatest(f.pruned_below, (
        SELECT max(least(h.kafka_offset + 1, f.next_offset)) FROM highest h
        WHERE h.kafka_offset IS NULL OR (h.kafka_topic::text, h.kafka_partition) = (f.topic, f.partition)))
    WHERE f.sink = {sink}
)
SELECT count(*) FROM gone;

-- name: may_expire_keys
SELECT coalesce(has_table_privilege(to_regclass(%(table)s), 'DELETE'), false);

-- name: expired_keys
SELECT count(*) FROM {schema}.idempotency_keys WHERE expires_at < now();

-- name: expire_keys
-- Skips locked keys, which a request is using again.
DELETE FROM {schema}.idempotency_keys
WHERE ctid = ANY (ARRAY(SELECT ctid FROM {schema}.idempotency_keys WHERE expires_at < now()
                        ORDER BY expires_at LIMIT %(limit)s FOR UPDATE SKIP LOCKED));
