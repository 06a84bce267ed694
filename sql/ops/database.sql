-- What the commands read about a database's outboxes.

-- name: outboxes
SELECT outbox FROM {schema}.outboxes ORDER BY outbox;

-- name: pins
SELECT topic, topic_id, partitions, coalesce(paused_until > clock_timestamp(), false) FROM {schema}.pins ORDER BY 1;
