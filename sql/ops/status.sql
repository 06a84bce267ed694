-- The queries of `relay status`. To stay cheap, none reads a published row or a dedup record.

-- name: stops
SELECT outbox, state, CASE WHEN state = 'waiting' THEN topic END,
       CASE WHEN state = 'waiting' THEN nullif(partition, -1) END,
       count(*), date_part('epoch', now() - min(since)), (array_agg(error ORDER BY since))[1]
FROM (SELECT * FROM {schema}.outbox_holds LIMIT 100000) h
GROUP BY 1, 2, 3, 4 ORDER BY 1, 2, 3, 4;

-- name: oldest_error
SELECT error FROM (SELECT * FROM {schema}.sink_holds WHERE sink = %(sink)s LIMIT 100000) h
WHERE error IS NOT NULL AND (attempts > 0) = %(parked)s ORDER BY since LIMIT 1;

-- name: sagas
SELECT saga, count(*) FILTER (WHERE status = 'running'), count(*) FILTER (WHERE status = 'compensating'),
       count(*) FILTER (WHERE status = 'stuck'), count(*) FILTER (WHERE due_at < now() - %(late)s * interval '1 second'),
       count(timer_error) FILTER (WHERE due_at <= now()), min(timer_error) FILTER (WHERE due_at <= now())
FROM {schema}.saga_instance WHERE finished_at IS NULL GROUP BY saga ORDER BY saga;
