-- name: retired
-- A sink that has been given offsets again is no longer retired.
SELECT sink FROM {schema}.retired_sinks r WHERE NOT EXISTS (SELECT FROM {schema}.offsets WHERE sink = r.sink);
