-- What `relay doctor` reads of a table before it proposes settings.

-- name: values
-- Old rows and new ones, because a column may have come into use or gone out of it. The second limit is
-- above what the last pages can hold, and bounds a partitioned table, which has no pages of its own.
(SELECT left({column}::text, {length}) FROM {table} WHERE ctid < %(start)s::tid LIMIT 500)
UNION ALL
(SELECT left({column}::text, {length}) FROM {table} WHERE ctid >= %(start)s::tid LIMIT 6000);

-- name: any_large_object
SELECT EXISTS (SELECT FROM pg_largeobject_metadata WHERE oid = ANY (%(numbers)s::oid[]));
