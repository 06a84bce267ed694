-- name: begin_listing
BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY;

-- name: list
-- `baselined` rows were marked without being sent, as far as the relay knows.
DECLARE written NO SCROLL CURSOR FOR
SELECT left({topic}, 300), left({event_id}, 1024), left({aggregate_id}, 1024), {order},
       date_part('epoch', {created_at}), {published},
       coalesce({order} = 9223372036854775807 OR {order} <= (
           SELECT max((detail ->> 'newest_order')::bigint) FROM {schema}.audit
           WHERE action = 'baseline' AND subject = {outbox}), false) AS baselined
FROM {table} o
WHERE ({published} OR {pending}) AND {event_id} IS NOT NULL
  AND ({topics}::text[] IS NULL OR {topic} = ANY ({topics}::text[]))
  AND ({since}::timestamptz IS NULL OR {created_at} >= {since}::timestamptz)
  AND ({until}::timestamptz IS NULL OR {created_at} < {until}::timestamptz);

-- name: next_batch
FETCH 2000 FROM written;
