-- name: outboxes
SELECT outbox FROM {schema}.outboxes ORDER BY outbox;

-- name: offsets
SELECT sink, topic, partition, topic_id, next_offset, pruned_below, gap FROM {schema}.offsets ORDER BY 1, 2, 3;

-- name: pins
SELECT topic, topic_id, partitions, coalesce(paused_until > clock_timestamp(), false) FROM {schema}.pins ORDER BY 1;

-- name: now
SELECT clock_timestamp();
