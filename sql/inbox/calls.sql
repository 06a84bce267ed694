-- The journal of handler calls, which outlives a process that dies in one. {sink} is the sink's name.

-- name: begin_call
-- The commit does not wait for the disk: the row must survive a crash of this process, but not of the server.
INSERT INTO {schema}.sink_calls (sink, event_ids, witnessed)
SELECT {sink}, %(ids)s::text[], %(witnessed)s FROM set_config('synchronous_commit', 'off', true)
RETURNING id;

-- name: end_calls
DELETE FROM {schema}.sink_calls WHERE id = ANY (%(calls)s::bigint[]);

-- name: unfinished_calls
WITH expired AS (DELETE FROM {schema}.sink_calls WHERE sink = {sink} AND at < now() - interval '1 day')
SELECT id, event_ids, witnessed, date_part('epoch', now() - at) FROM {schema}.sink_calls
WHERE sink = {sink} AND at >= now() - interval '1 day' ORDER BY id;
