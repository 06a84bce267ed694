-- The queries that a sink runs on its offsets when it is assigned partitions. {sink} is its name.

-- name: lock
SELECT FROM {schema}.offsets
WHERE sink = {sink} AND (topic, partition) IN (SELECT * FROM unnest(%(topics)s::text[], %(partitions)s::int[]))
ORDER BY topic, partition
FOR UPDATE;

-- name: inherit
-- Marks offsets as copied from the group's earlier consumer, which may still be reading those partitions.
UPDATE {schema}.offsets SET inherited_offset = next_offset
WHERE sink = {sink} AND (topic, partition) IN (SELECT * FROM unnest(%(topics)s::text[], %(partitions)s::int[]));

-- name: inherited
SELECT topic, partition FROM {schema}.offsets WHERE sink = {sink} AND inherited_offset = next_offset;

-- name: own
-- Clears that mark, once the sink has been assigned the partitions.
UPDATE {schema}.offsets SET inherited_offset = NULL
WHERE sink = {sink} AND inherited_offset IS NOT NULL
  AND (topic, partition) IN (SELECT * FROM unnest(%(topics)s::text[], %(partitions)s::int[]));

-- name: jumps
SELECT topic, partition, skipped FROM {schema}.offsets WHERE sink = {sink} AND skipped IS NOT NULL ORDER BY 1, 2;

-- name: set_skipped
UPDATE {schema}.offsets SET skipped = %(skipped)s::bigint[]
WHERE sink = {sink} AND topic = %(topic)s AND partition = %(partition)s;

-- name: audit_jump
SELECT {schema}.audit_offset_jump(%(actor)s, {sink}, %(detail)s);
