-- name: of_topics
-- The statement's time is never later than its snapshot, so a renewal that commits in time leaves no gap.
SELECT topic, topic_id, partitions, coalesce(paused_until > statement_timestamp(), false)
FROM {schema}.pins WHERE topic = ANY (%(topics)s::text[]);

-- name: all
SELECT topic, topic_id, partitions, coalesce(paused_until > statement_timestamp(), false)
FROM {schema}.pins ORDER BY topic;

-- name: pin
-- Replaces only the pin that the caller saw, which belonged to a topic since deleted.
INSERT INTO {schema}.pins AS pin (topic, topic_id, partitions) VALUES (%(topic)s, %(topic_id)s, %(partitions)s)
ON CONFLICT (topic) DO UPDATE
SET (topic_id, partitions, pinned_at) = (excluded.topic_id, excluded.partitions, now())
WHERE pin.topic_id = %(old_topic_id)s;

-- name: busy_lanes
-- Those that are locked now. Hundreds of outboxes have too many lanes to try each in a transaction of its own.
WITH free AS MATERIALIZED (SELECT outbox, lane FROM {schema}.lanes FOR UPDATE SKIP LOCKED)
SELECT outbox, lane FROM {schema}.lanes EXCEPT TABLE free ORDER BY outbox, lane;

-- name: lock_lane
SELECT FROM {schema}.lanes WHERE outbox = %(outbox)s AND lane = %(lane)s FOR UPDATE;

-- name: lock_all_lanes
SELECT FROM {schema}.lanes ORDER BY outbox, lane FOR UPDATE;

-- name: pause
-- The expiry time is also the pause's identity: only whoever set it can renew or end it.
UPDATE {schema}.pins SET paused_until = clock_timestamp() + %(lease)s * interval '1 second'
WHERE topic = %(topic)s AND coalesce(paused_until <= clock_timestamp(), true)
RETURNING paused_until;

-- name: renew
UPDATE {schema}.pins SET paused_until = clock_timestamp() + %(lease)s * interval '1 second'
WHERE topic = %(topic)s AND paused_until = %(until)s
RETURNING paused_until;

-- name: is_ahead
SELECT %(until)s > clock_timestamp();

-- name: switch
UPDATE {schema}.pins SET (partitions, paused_until, pinned_at) = (%(partitions)s, NULL, now())
WHERE topic = %(topic)s AND topic_id = %(topic_id)s AND paused_until = %(until)s AND paused_until > clock_timestamp();

-- name: resume
UPDATE {schema}.pins SET paused_until = NULL WHERE topic = %(topic)s AND paused_until = %(until)s;
