-- name: chosen
{published}
AND ({ids}::text[] IS NULL OR {event_id_column} = ANY ({ids}::text[]::{event_id_type}[]))
AND ({aggregate}::text IS NULL OR {aggregate_id} = {aggregate}::text)
AND ({topics}::text[] IS NULL OR {topic} = ANY ({topics}::text[]))
AND ({since}::timestamptz IS NULL OR {created_at} >= {since}::timestamptz)
AND ({until}::timestamptz IS NULL OR {created_at} < {until}::timestamptz);

-- name: begin_listing
BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY;

-- name: list
DECLARE chosen NO SCROLL CURSOR FOR
SELECT {lane}, {order}, {address}, left({event_id}, 1024), left({topic}, 300), left({aggregate_id}, 1024),
       left({event_type}, 1024)
FROM {table} o WHERE {chosen} ORDER BY 1, 2;

-- name: next_batch
FETCH {batch} FROM chosen;

-- name: unmark
-- Returns how many rows, and the holds whose event now has an older one before it.
WITH unmarked AS (
    UPDATE {table} o SET {unmark} FROM unnest(%(ctids)s::{addresses}, %(ids)s::bigint[]) AS wanted(ctid, id)
    WHERE {is_wanted} AND {published}
    RETURNING {order} AS id, {hold} AS hold
)
SELECT count(*), array_agg(DISTINCT u.hold) FILTER (
    WHERE u.id < (SELECT head FROM {schema}.outbox_holds h WHERE h.outbox = {outbox} AND h.hold = u.hold))
FROM unmarked u;
