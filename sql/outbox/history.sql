-- An outbox's rows, published or not. The outbox table is always `o`.

-- name: traced_columns
{order}, {event_id}, left({event_type}, 1024), left({aggregate_id}, 1024), left({topic}, 300), {created_at},
CASE WHEN {published} THEN 'published' WHEN {pending} THEN 'pending' ELSE 'not pending' END,
CASE WHEN {published} THEN {published_at} END,
(SELECT ARRAY[h.state, h.error, h.event_id, (h.head = {order})::text] FROM {schema}.outbox_holds h
 WHERE h.outbox = {outbox} AND h.hold = {hold} AND {pending});

-- name: by_id
SELECT {traced_columns} FROM {table} o WHERE {event_id_column} = ANY (%(ids)s::text[]::{event_id_type}[])
  AND NOT {is_discarded}
ORDER BY {order} DESC LIMIT %(limit)s;

-- name: by_aggregate
-- Reads the whole table, unless the application has an index for it.
SELECT {traced_columns} FROM {table} o WHERE {aggregate_id} = %(term)s AND NOT {is_discarded}
ORDER BY {order} DESC LIMIT %(limit)s;

-- name: pending
-- Reads only the backlog.
SELECT {traced_columns} FROM {backlog_rows}
WHERE %(term)s IN ({aggregate_id}, {event_id})
ORDER BY {order} DESC LIMIT %(limit)s;

-- name: discarded
SELECT subject, detail ->> 'event_type', detail ->> 'aggregate_id', detail ->> 'topic', at, reason
FROM {schema}.audit
WHERE action = 'discard' AND detail ->> 'side' = 'outbox' AND detail ->> 'name' = {outbox}
  AND %(term)s IN (subject, detail ->> 'aggregate_id')
ORDER BY id DESC LIMIT %(limit)s;

-- name: selected
({ids}::text[] IS NULL OR {event_id_column} = ANY ({ids}::text[]::{event_id_type}[]))
AND ({aggregate}::text IS NULL OR {aggregate_id} = {aggregate}::text)
AND ({topics}::text[] IS NULL OR {topic} = ANY ({topics}::text[]))
AND ({since}::timestamptz IS NULL OR {created_at} >= {since}::timestamptz)
AND ({until}::timestamptz IS NULL OR {created_at} < {until}::timestamptz);

-- name: begin_listing
BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY;

-- name: list_published
DECLARE listing NO SCROLL CURSOR FOR
SELECT {lane}, {order}, {address}, left({event_id}, 1024), left({topic}, 300), left({aggregate_id}, 1024),
       left({event_type}, 1024)
FROM {table} o WHERE {published} AND {selected} ORDER BY 1, 2;

-- name: list_written
-- `baselined` rows were marked without being sent, as far as the relay knows.
DECLARE listing NO SCROLL CURSOR FOR
SELECT left({topic}, 300), left({event_id}, 1024), left({aggregate_id}, 1024), {order},
       date_part('epoch', {created_at}), {published},
       coalesce({order} = 9223372036854775807 OR {order} <= (
           SELECT max((detail ->> 'newest_order')::bigint) FROM {schema}.audit
           WHERE action = 'baseline' AND subject = {outbox}), false) AS baselined
FROM {table} o
WHERE ({published} OR {pending}) AND {event_id} IS NOT NULL AND {selected};

-- name: next_batch
FETCH 2000 FROM listing;

-- name: recent_topics
SELECT topic, coalesce(max(size), 0)
FROM (SELECT {topic} AS topic, octet_length({payload}) AS size FROM {table} o WHERE ctid >= %(start)s::tid LIMIT 2000) sample
GROUP BY topic;
