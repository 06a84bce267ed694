-- name: next_due
-- Two index lookups for each outbox, however many events wait. Outboxes with none are left out.
SELECT name, date_part('epoch', next - coalesce({as_of}::timestamptz, clock_timestamp()))
FROM unnest({outboxes}::text[]) AS name, least(
    (SELECT min(due) FROM {schema}.scheduled_events WHERE outbox = name AND retry_at IS NULL),
    (SELECT min(retry_at) FROM {schema}.scheduled_events WHERE outbox = name AND retry_at IS NOT NULL)
) AS next
WHERE next IS NOT NULL ORDER BY next;

-- name: move
SELECT * FROM {schema}.move_scheduled({outbox}, {lock_seed}, {as_of});

-- name: move_as_owner
SELECT * FROM {schema}.move_scheduled_as_owner({outbox}, {lock_seed});

-- name: after_queueing
SELECT {schema}.queue_for_aggregate({outbox}, {lock_seed});
{statement};

-- name: needs_owner
SELECT NOT has_any_column_privilege({schema}.outbox_table({outbox}), 'INSERT') AND {schema}.owner_may_move({outbox});

-- name: whole_transaction
-- One message, so that a daemon which freezes or loses its link holds no lock. A deferred constraint must fail
-- its own event, and not the commit of the batch.
{begin};
SET CONSTRAINTS ALL IMMEDIATE;
{statement};
COMMIT;

-- name: overdue
-- An event that was scheduled for the past is late only since it was scheduled.
SELECT name, count(*), max(date_part('epoch', now() - greatest(due, scheduled_at))), count(error),
       (array_agg(error ORDER BY due) FILTER (WHERE error IS NOT NULL))[1]
FROM unnest({outboxes}::text[]) AS name, LATERAL (
    (SELECT due, scheduled_at, error FROM {schema}.scheduled_events
     WHERE outbox = name AND retry_at IS NULL AND due <= now() - {grace} * interval '1 s' ORDER BY due LIMIT {most})
    UNION ALL
    (SELECT due, scheduled_at, error FROM {schema}.scheduled_events
     WHERE outbox = name AND retry_at IS NOT NULL ORDER BY retry_at LIMIT {most})
) AS late
GROUP BY name;
