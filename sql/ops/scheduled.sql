-- name: waiting
SELECT o.outbox, count(*), min(due)
FROM {schema}.outboxes o, LATERAL (
    (SELECT due FROM {schema}.scheduled_events WHERE outbox = o.outbox COLLATE "C" AND retry_at IS NULL ORDER BY due LIMIT %(most)s)
    UNION ALL
    (SELECT due FROM {schema}.scheduled_events WHERE outbox = o.outbox COLLATE "C" AND retry_at IS NOT NULL
     ORDER BY retry_at LIMIT %(most)s)
) AS soonest
GROUP BY o.outbox ORDER BY o.outbox;

-- name: columns
id, outbox, schedule_key, event_id, aggregate_type, aggregate_id, event_type, topic, due, scheduled_at,
CASE WHEN refused THEN 'refused' WHEN error IS NOT NULL THEN 'failing'
     WHEN greatest(due, scheduled_at) < now() - interval '1 s' THEN 'overdue' ELSE 'scheduled' END AS state,
attempts, error;

-- name: find
-- In two parts, as the indexes are. An event that has not failed is not refused, but the planner must be told.
SELECT found.* FROM unnest(%(outboxes)s::text[]) AS name, LATERAL (
    (SELECT {columns} FROM {schema}.scheduled_events
     WHERE outbox = name AND retry_at IS NULL AND NOT refused AND {condition} ORDER BY due, id LIMIT %(limit)s)
    UNION ALL
    (SELECT {columns} FROM {schema}.scheduled_events
     WHERE outbox = name AND retry_at IS NOT NULL AND {condition} ORDER BY due, id LIMIT %(limit)s)
) AS found
ORDER BY due, id LIMIT %(limit)s;

-- name: cancel
DELETE FROM {schema}.scheduled_events WHERE id = %(id)s AND outbox = %(outbox)s
RETURNING headers::text, payload::text, encode(payload_bytes, 'base64');

-- name: inserts_itself
-- Whether a publisher with this role would move waiting events with its own rights. See move_scheduled_as_owner.
SELECT EXISTS (SELECT FROM {schema}.scheduled_events WHERE outbox = %(outbox)s)
       AND (has_any_column_privilege(%(role)s, %(oid)s::oid, 'INSERT') OR NOT {schema}.owner_may_move(%(outbox)s));
