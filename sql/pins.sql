-- name: of_topics
SELECT topic, topic_id, partitions, coalesce(paused_until > clock_timestamp(), false)
FROM {schema}.pins WHERE topic = ANY (%(topics)s::text[]);

-- name: all
SELECT topic, topic_id, partitions, coalesce(paused_until > clock_timestamp(), false)
FROM {schema}.pins ORDER BY topic;

-- name: pin
-- Replaces only the pin that the caller saw, which belonged to a topic since deleted.
INSERT INTO {schema}.pins AS pin (topic, topic_id, partitions) VALUES (%(topic)s, %(topic_id)s, %(partitions)s)
ON CONFLICT (topic) DO UPDATE
SET (topic_id, partitions, pinned_at) = (excluded.topic_id, excluded.partitions, now())
WHERE pin.topic_id = %(old_topic_id)s;
