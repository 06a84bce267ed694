-- name: columns
{order}, {event_id}, left({event_type}, 1024), left({aggregate_id}, 1024), left({topic}, 300), {created_at},
CASE WHEN {published} THEN 'published' WHEN {pending} THEN 'pending' ELSE 'not pending' END,
CASE WHEN {published} THEN {published_at} END,
(SELECT ARRAY[h.state, h.error, h.event_id, (h.head = {order})::text] FROM {schema}.outbox_holds h
 WHERE h.outbox = {outbox} AND h.hold = {hold} AND {pending});

-- name: by_id
SELECT {columns} FROM {table} o WHERE {event_id_column} = ANY (%(ids)s::text[]::{event_id_type}[])
ORDER BY {order} DESC LIMIT %(limit)s;

-- name: by_aggregate
-- Reads the whole table, unless the application has an index for it.
SELECT {columns} FROM {table} o WHERE {aggregate_id} = %(term)s ORDER BY {order} DESC LIMIT %(limit)s;

-- name: pending
-- Reads only the backlog.
SELECT {columns} FROM {table} o
WHERE {pending} AND {lane} BETWEEN 0 AND {last_lane} AND %(term)s IN ({aggregate_id}, {event_id})
ORDER BY {order} DESC LIMIT %(limit)s;

-- name: discarded
SELECT subject, detail ->> 'event_type', detail ->> 'aggregate_id', detail ->> 'topic', at, reason
FROM {schema}.audit
WHERE action = 'discard' AND detail ->> 'side' = 'outbox' AND detail ->> 'name' = {outbox}
  AND %(term)s IN (subject, detail ->> 'aggregate_id')
ORDER BY id DESC LIMIT %(limit)s;
