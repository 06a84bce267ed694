-- Moving a sink's set-aside events to the holds that its present settings give them. {sink} is its name.

-- name: checked
SELECT topic, partition, hold_settings, holds_checked_to FROM {schema}.offsets WHERE sink = {sink};

-- name: set_checked
UPDATE {schema}.offsets
SET hold_settings = %(settings)s, holds_checked_to = (SELECT coalesce(max(id), 0) FROM {schema}.sink_events)
WHERE sink = {sink} AND (topic, partition) IN (SELECT * FROM unnest(%(topics)s::text[], %(partitions)s::int[]));

-- name: set_unchecked
UPDATE {schema}.offsets SET holds_checked_to = 0
WHERE sink = {sink} AND (topic, partition) IN (SELECT * FROM unnest(%(topics)s::text[], %(partitions)s::int[]));

-- name: events_after
SELECT id, coalesce(octet_length(key), 0) + coalesce(octet_length(value), 0)
FROM {schema}.sink_events
JOIN unnest(%(topics)s::text[], %(partitions)s::int[], %(after)s::bigint[]) AS p(topic, partition, after)
     USING (topic, partition)
WHERE sink = {sink} AND hold IS NOT NULL AND id > after AND id > %(lowest)s
ORDER BY id;

-- name: events_in_holds
SELECT id, coalesce(octet_length(key), 0) + coalesce(octet_length(value), 0)
FROM {schema}.sink_events WHERE sink = {sink} AND hold IN (SELECT unnest(%(holds)s::bytea[]))
ORDER BY id;

-- name: records
-- An event's hold follows from the record as it came, not from a corrected value.
SELECT id, event_id, hold, aggregate_id, topic, partition, kafka_offset, kafka_timestamp, key,
       CASE WHEN %(with_value)s THEN value END, header_names, header_values
FROM {schema}.sink_events WHERE id = ANY (%(ids)s::bigint[]) AND hold IS NOT NULL;

-- name: lock_holds
SELECT FROM {schema}.sink_holds WHERE sink = {sink} ORDER BY hold FOR UPDATE;

-- name: heads
SELECT min(id), hold FROM {schema}.sink_events
WHERE sink = {sink} AND hold IN (SELECT unnest(%(holds)s::bytea[])) GROUP BY hold;

-- name: move_events
UPDATE {schema}.sink_events e SET hold = new.hold, aggregate_id = left(new.aggregate_id, 1024)
FROM unnest(%(ids)s::bigint[], %(holds)s::bytea[], %(aggregate_ids)s::text[]) AS new(id, hold, aggregate_id)
WHERE e.id = new.id;

-- name: close_holds
DELETE FROM {schema}.sink_holds WHERE sink = {sink} AND hold IN (SELECT unnest(%(holds)s::bytea[]));

-- name: rename_holds
UPDATE {schema}.sink_holds h SET hold = renamed.new
FROM unnest(%(old)s::bytea[], %(new)s::bytea[]) AS renamed(old, new)
WHERE h.sink = {sink} AND h.hold = renamed.old;

-- name: release_holds
INSERT INTO {schema}.sink_holds (sink, hold, attempts, retry_at)
SELECT {sink}, unnest(%(holds)s::bytea[]), 0, now();
