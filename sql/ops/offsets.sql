-- Queries of `relay offsets reset`. {sink} is the sink's name and {table} is the inbox.

-- name: lock
SELECT FROM {schema}.offsets WHERE sink = {sink} ORDER BY topic, partition FOR UPDATE;

-- name: count_ids
-- starts maps a topic and a partition to its new offset. Rows from before an inbox was adopted have no position.
SELECT count(*), count(*) FILTER (WHERE processed_at IS NULL) FROM {table}
WHERE consumer_name = {sink}
  AND (kafka_offset >= (%(starts)s::jsonb -> kafka_topic ->> kafka_partition::text)::bigint
       OR (kafka_topic IS NULL AND %(everything)s));

-- name: forget_ids
DELETE FROM {table}
WHERE consumer_name = {sink}
  AND (kafka_offset >= (%(starts)s::jsonb -> kafka_topic ->> kafka_partition::text)::bigint
       OR (kafka_topic IS NULL AND %(everything)s));

-- name: forget_sequences
DELETE FROM {schema}.sink_sequences WHERE sink = {sink};

-- name: count_set_aside
SELECT count(*) FROM {schema}.sink_events
WHERE sink = {sink} AND hold IS NOT NULL
  AND kafka_offset >= (%(starts)s::jsonb -> topic ->> partition::text)::bigint;

-- name: lower_pruned
UPDATE {schema}.offsets SET pruned_below = next_offset
WHERE sink = {sink} AND pruned_below > next_offset AND %(starts)s::jsonb -> topic ? partition::text;
