-- What every store does with rows that it already knows the addresses of. The outbox table is always `o`.

-- name: relaxed_commit
-- A mark that a crash loses only repeats its event. One that a constraint refuses must fail before the commit.
SET LOCAL synchronous_commit = off;
SET CONSTRAINTS ALL IMMEDIATE;

-- name: lock_lane
SELECT lane FROM {schema}.lanes WHERE outbox = {outbox} AND lane = %(lane)s + {shift} FOR UPDATE;

-- name: lock_lanes
SELECT FROM {schema}.lanes WHERE outbox = {outbox} ORDER BY lane FOR UPDATE;

-- name: lowest_lane
SELECT min(lane) FROM {schema}.lanes WHERE outbox = {outbox};

-- name: read_heavy
-- Reads row after row and stops at the budget, so no more than one row past it is ever rendered.
WITH RECURSIVE taken AS (
    SELECT 0 AS place, 0::bigint AS total, NULL::bigint AS id, NULL::text AS ctid, NULL::boolean AS contended,
           {fields}
    FROM (SELECT) AS one LEFT JOIN {table} o ON false
    UNION ALL
    SELECT place + 1, total + coalesce(octet_length(next.payload), 0) + coalesce(octet_length(next.headers), 0)
                            + coalesce(octet_length(next.key), 0), next.*
    FROM taken
    LEFT JOIN LATERAL (
        SELECT {order}::bigint, {address}, o.xmax <> '0', {fields}
        FROM (SELECT (%(ctids)s::{addresses})[place + 1], (%(ids)s::bigint[])[place + 1]) AS wanted(ctid, id), {table} o
        WHERE {is_at}
          AND CASE WHEN {pending} THEN {order} END = wanted.id
        LIMIT 1
    ) next ON true
    WHERE total < %(budget)s AND place < cardinality(%(ids)s::bigint[])
)
SELECT id, ctid, contended, {field_names}, NULL::int AS lane FROM taken WHERE place > 0 ORDER BY place;

-- name: render
SELECT {fields} FROM unnest(%(ctids)s::{addresses}, %(ids)s::bigint[]) AS wanted(ctid, id)
JOIN {table} o ON {is_wanted};

-- name: any_rows
SELECT {order}, {address} FROM {table} o LIMIT 8;

-- name: now
SELECT now();

-- name: check_mapping
-- Planning it checks the marker's values and the time zone.
SELECT now() AT TIME ZONE {zone}, {fields} FROM (SELECT) AS one LEFT JOIN {table} o ON false AND {pending};
