-- What retention and the commands read about a database's sinks.

-- name: offsets
SELECT sink, topic, partition, topic_id, next_offset, pruned_below, gap FROM {schema}.offsets ORDER BY 1, 2, 3;

-- name: now
SELECT clock_timestamp();
