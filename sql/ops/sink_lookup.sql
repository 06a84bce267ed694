-- name: by_ids
-- One statement, so that an event that moves from parked to applied meanwhile is not missed.
SELECT i.event_id::text, CASE WHEN i.processed_at IS NULL THEN 'stored' ELSE 'applied' END,
       i.received_at::timestamptz, i.aggregate_id::text, i.event_type::text, i.kafka_topic::text, i.kafka_partition,
       i.kafka_offset, {arrival}
FROM unnest(%(ids)s::text[]) AS wanted(id)
CROSS JOIN LATERAL (SELECT * FROM {table} WHERE consumer_name = %(sink)s AND event_id = wanted.id LIMIT 1) i
UNION ALL
SELECT e.event_id,
       CASE WHEN e.hold IS NULL THEN 'discarded'
            WHEN (SELECT for_calls AND error IS NULL FROM {schema}.sink_holds WHERE sink = e.sink AND hold = e.hold)
            THEN 'queued' ELSE 'held' END,
       e.received_at, e.aggregate_id, e.event_type, e.topic, e.partition, e.kafka_offset, NULL
FROM unnest(%(ids)s::text[]) AS wanted(id)
CROSS JOIN LATERAL (SELECT * FROM {schema}.sink_events WHERE sink = %(sink)s AND event_id = wanted.id LIMIT 1) e;

-- name: ids_of_aggregate
-- A full scan: neither table has an index on aggregate_id.
SELECT event_id FROM (
    SELECT event_id::text, received_at::timestamptz, kafka_offset FROM {table}
    WHERE consumer_name = %(sink)s AND aggregate_id::text = ANY (%(keys)s::text[])
    UNION ALL
    SELECT event_id, received_at, kafka_offset FROM {schema}.sink_events
    WHERE sink = %(sink)s AND aggregate_id::text = ANY (%(keys)s::text[])
) received ORDER BY received_at DESC, kafka_offset DESC LIMIT %(limit)s;
