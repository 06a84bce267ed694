-- name: set_aside
-- The events that the sink has read and not applied, other than those past the ends that are waited for. `ends` maps
-- a topic and a partition to an offset.
SELECT count(*) FROM (
    SELECT FROM {schema}.sink_events
    WHERE sink = %(sink)s AND hold IS NOT NULL
      AND coalesce(kafka_offset < (%(ends)s::jsonb -> topic ->> partition::text)::bigint, true)
    LIMIT 100000
) unapplied;
