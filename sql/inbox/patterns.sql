-- The topic patterns that sinks have started with.

-- name: all
SELECT sink, pattern, first_topics, consumer_group, in_use FROM {schema}.sink_patterns ORDER BY sink, pattern;

-- name: add
-- Of several members that start at once, the first decides for all.
INSERT INTO {schema}.sink_patterns (sink, pattern, first_topics, consumer_group)
VALUES (%(sink)s, %(pattern)s, %(first_topics)s, %(group)s)
ON CONFLICT (sink, pattern) DO NOTHING;

-- name: use
UPDATE {schema}.sink_patterns SET in_use = pattern = ANY (%(patterns)s::text[]), consumer_group = %(group)s
WHERE sink = %(sink)s;
