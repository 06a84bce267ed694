-- The sink's queries. {sink} is its name and {table} is the inbox.

-- name: skip_repeats
ON CONFLICT (consumer_name, event_id) DO NOTHING;

-- name: store
-- Stores the events of a sink without a handler. Returns the new ids, or NULL if all are new, as is usual.
WITH new AS (
    INSERT INTO {table} (consumer_name, event_id, aggregate_type, aggregate_id, event_type,
                         kafka_topic, kafka_partition, kafka_offset, {content_columns}, headers, relay_fingerprint)
    SELECT {sink}, id, aggregate_type, aggregate_id, type, topic, partition, "offset", {contents},
           headers::jsonb, fingerprint
    FROM unnest(%(ids)s::text[], %(aggregate_types)s::text[], %(aggregate_ids)s::text[], %(types)s::text[],
                %(topics)s::text[], %(partitions)s::int[], %(offsets)s::bigint[], %(payloads)s::text[],
                %(raws)s::bytea[], %(headers)s::text[], %(fingerprints)s::bigint[])
         AS event(id, aggregate_type, aggregate_id, type, topic, partition, "offset", payload, raw, headers,
                  fingerprint)
    {on_conflict}
    RETURNING event_id
)
SELECT CASE WHEN count(*) < %(count)s THEN coalesce(array_agg(event_id::text), ARRAY[]::text[]) END FROM new;

-- name: claim
-- Writes the dedup records of a sink with a handler. Returns the same as `store`.
WITH new AS (
    INSERT INTO {table} (consumer_name, event_id, aggregate_type, aggregate_id, event_type,
                         kafka_topic, kafka_partition, kafka_offset, relay_fingerprint, processed_at)
    SELECT {sink}, *, now()
    FROM unnest(%(ids)s::text[], %(aggregate_types)s::text[], %(aggregate_ids)s::text[], %(types)s::text[],
                %(topics)s::text[], %(partitions)s::int[], %(offsets)s::bigint[], %(fingerprints)s::bigint[])
    {on_conflict}
    RETURNING event_id
)
SELECT CASE WHEN count(*) < %(count)s THEN coalesce(array_agg(event_id::text), ARRAY[]::text[]) END FROM new;

-- name: unclaim
DELETE FROM {table} WHERE consumer_name = {sink} AND event_id = ANY (%(ids)s::text[]);

-- name: seen
SELECT id FROM unnest(%(ids)s::text[]) AS id_of(id)
WHERE (SELECT true FROM {table} WHERE consumer_name = {sink} AND event_id = id_of.id);

-- name: fingerprints
SELECT id, first.* FROM unnest(%(ids)s::text[]) AS id_of(id)
CROSS JOIN LATERAL (
    SELECT relay_fingerprint, aggregate_id::text, event_type::text FROM {table}
    WHERE consumer_name = {sink} AND event_id = id_of.id
    UNION ALL
    SELECT fingerprint, aggregate_id, event_type FROM {schema}.sink_events WHERE sink = {sink} AND event_id = id_of.id
    LIMIT 1
) first;

-- name: keep_fingerprints
-- Keeps the original fingerprint of an event whose payload was corrected, since a repeat has the original payload.
UPDATE {table} i SET relay_fingerprint = e.fingerprint FROM {schema}.sink_events e
WHERE e.id = ANY (%(ids)s::bigint[]) AND i.consumer_name = {sink} AND i.event_id = e.event_id;

-- name: has_records
SELECT EXISTS (SELECT FROM {table} WHERE consumer_name = {sink});

-- name: had_handler
-- Whether the sink has run with a handler, judged by one dedup record. A handler's records have no headers, and
-- are processed at the moment they are received.
SELECT (SELECT processed_at = received_at AND headers IS NULL AND kafka_topic IS NOT NULL
        FROM {table} WHERE consumer_name = {sink} ORDER BY event_id DESC LIMIT 1)
    OR EXISTS (SELECT FROM {schema}.sink_holds WHERE sink = {sink} AND for_calls);

-- name: guard
-- Stops a handler from committing. COMMIT runs a cursor WITH HOLD to its end, and this one fails until it is closed.
DECLARE relay_guard NO SCROLL CURSOR WITH HOLD FOR
SELECT {schema}.refuse('a handler cannot commit: the sink ends the batch''s transaction');

-- name: begin_attempt
SAVEPOINT relay_attempt;

-- name: check_deferred
-- Deferred constraints would fail the whole batch at its commit. This checks them, and leaves them deferred.
SAVEPOINT relay_deferred;
SET CONSTRAINTS ALL IMMEDIATE;
ROLLBACK TO relay_deferred;

-- name: unguard
CLOSE relay_guard;

-- name: keep_attempt
RELEASE relay_attempt;

-- name: undo_attempt
ROLLBACK TO relay_attempt;
RELEASE relay_attempt;

-- name: set_trace
SELECT set_config('relay.trace', %(trace)s, true);

-- name: advance_sequences
-- Returns each aggregate's highest sequence as it was before this statement.
WITH incoming AS (SELECT * FROM unnest(%(aggregates)s::bytea[], %(sequences)s::bigint[]) AS i(aggregate, sequence)),
advanced AS (
    INSERT INTO {schema}.sink_sequences AS s SELECT {sink}, aggregate, sequence FROM incoming ORDER BY aggregate
    ON CONFLICT (sink, aggregate) DO UPDATE SET sequence = greatest(s.sequence, excluded.sequence)
)
SELECT aggregate, (SELECT sequence FROM {schema}.sink_sequences s WHERE sink = {sink} AND s.aggregate = i.aggregate)
FROM incoming i;

-- name: offsets
SELECT topic, partition, topic_id, next_offset, pruned_below, gap FROM {schema}.offsets WHERE sink = {sink};

-- name: lock_offsets
SELECT topic, partition, topic_id, next_offset
FROM {schema}.offsets
WHERE sink = {sink} AND (topic, partition) IN (SELECT * FROM unnest(%(topics)s::text[], %(partitions)s::int[]))
ORDER BY topic, partition
FOR UPDATE;

-- name: advance_offsets
UPDATE {schema}.offsets o SET next_offset = new.next_offset, updated_at = now()
FROM unnest(%(topics)s::text[], %(partitions)s::int[], %(offsets)s::bigint[]) AS new(topic, partition, next_offset)
WHERE o.sink = {sink} AND (o.topic, o.partition) = (new.topic, new.partition);

-- name: take_positioning_turn
SELECT pg_advisory_xact_lock(hashtextextended('outbox-relay sink ' || {sink}, 0));

-- name: set_offset
INSERT INTO {schema}.offsets AS o (sink, topic, partition, topic_id, next_offset)
VALUES ({sink}, %(topic)s, %(partition)s, %(topic_id)s, %(offset)s)
ON CONFLICT (sink, topic, partition) DO UPDATE
SET next_offset = excluded.next_offset, topic_id = excluded.topic_id, gap = NULL, updated_at = now(),
    pruned_below = CASE WHEN o.topic_id = excluded.topic_id THEN o.pruned_below ELSE 0 END;

-- name: set_gap
UPDATE {schema}.offsets SET gap = %(gap)s WHERE sink = {sink} AND topic = %(topic)s AND partition = %(partition)s;

-- name: anything_aside
-- Whether a hold is open, and the ids that are set aside or discarded, up to a limit.
SELECT (SELECT true FROM {schema}.sink_holds WHERE sink = {sink} LIMIT 1),
       ARRAY(SELECT event_id FROM {schema}.sink_events WHERE sink = {sink} LIMIT %(limit)s);

-- name: already_parked
SELECT id FROM unnest(%(ids)s::text[]) AS id_of(id)
WHERE (SELECT true FROM {schema}.sink_events WHERE sink = {sink} AND event_id = id_of.id);

-- name: lock_holds
SELECT h.hold FROM unnest(%(holds)s::bytea[]) AS wanted(hold)
CROSS JOIN LATERAL (SELECT hold FROM {schema}.sink_holds WHERE sink = {sink} AND hold = wanted.hold FOR UPDATE) h;

-- name: keep_holds_open
-- For a sink that calls out. Calls go on meanwhile, but cannot close a hold that is about to get more events.
SELECT h.hold FROM unnest(%(holds)s::bytea[]) AS wanted(hold)
CROSS JOIN LATERAL (SELECT hold FROM {schema}.sink_holds WHERE sink = {sink} AND hold = wanted.hold FOR KEY SHARE) h;

-- name: open_holds
-- If another batch has just opened one of these, its event stays the oldest; the update only takes the lock.
INSERT INTO {schema}.sink_holds AS h (sink, hold, error, traceback, attempts, retry_at, failed_at, for_calls)
SELECT {sink}, hold, error, traceback, attempts, clock_timestamp() + delay * interval '1 second',
       CASE WHEN error IS NOT NULL THEN now() END, %(for_calls)s
FROM unnest(%(holds)s::bytea[], %(errors)s::text[], %(tracebacks)s::text[], %(attempts)s::int[], %(delays)s::float8[])
     AS new(hold, error, traceback, attempts, delay)
ORDER BY hold
ON CONFLICT (sink, hold) DO UPDATE SET attempts = h.attempts;

-- name: set_aside
-- All events' headers come in two flat arrays, of which each event takes a slice. header_names is NULL for a
-- record without headers, and empty for one whose headers could not be read.
INSERT INTO {schema}.sink_events (sink, event_id, hold, aggregate_id, event_type, topic, partition, kafka_offset,
                                  kafka_timestamp, key, value, fingerprint, header_names, header_values)
SELECT {sink}, id, hold, left(aggregate_id, 1024), left(type, 1024), topic, partition, "offset", timestamp, key, value,
       fingerprint, CASE WHEN unreadable = 1 THEN ARRAY[]::bytea[] ELSE header.names END, header.values
FROM unnest(%(ids)s::text[], %(holds)s::bytea[], %(aggregate_ids)s::text[], %(types)s::text[], %(topics)s::text[],
            %(partitions)s::int[], %(offsets)s::bigint[], %(timestamps)s::bigint[], %(keys)s::bytea[],
            %(values)s::bytea[], %(fingerprints)s::bigint[], %(unreadable)s::int[])
     WITH ORDINALITY AS event(id, hold, aggregate_id, type, topic, partition, "offset", timestamp, key, value,
                              fingerprint, unreadable, place)
LEFT JOIN (
    SELECT place, array_agg(name ORDER BY n) AS names, array_agg(value ORDER BY n) AS values
    FROM unnest(%(header_places)s::bigint[], %(header_names)s::bytea[], %(header_values)s::bytea[])
         WITH ORDINALITY AS flat(place, name, value, n)
    GROUP BY place
) header USING (place)
ORDER BY place
ON CONFLICT (sink, event_id) DO NOTHING;

-- name: begin_retries
-- Claims the due holds and counts their retries in advance, so that a crash is counted too. The new retry_at keeps
-- other members away until the holds are locked. A hold whose last retry never finished is taken alone.
WITH due AS MATERIALIZED (
    SELECT hold, retry_at, unfinished_retries > 0 OR error = %(died)s AS alone FROM {schema}.sink_holds
    WHERE sink = {sink} AND retry_at <= now() AND (leased_until IS NULL OR leased_until < now())
    ORDER BY retry_at LIMIT %(limit)s
    FOR UPDATE SKIP LOCKED
), lone AS (SELECT hold FROM due WHERE alone ORDER BY retry_at LIMIT 1)
UPDATE {schema}.sink_holds
SET unfinished_retries = unfinished_retries + 1, retry_at = now() + interval '2 seconds'
WHERE sink = {sink} AND hold = ANY (ARRAY(SELECT hold FROM due WHERE hold = coalesce((TABLE lone), hold)))
RETURNING hold;

-- name: uncount_retries
-- Undoes begin_retries for holds whose retry did not finish although the process did not crash.
UPDATE {schema}.sink_holds SET unfinished_retries = unfinished_retries - 1, retry_at = now()
WHERE sink = {sink} AND hold = ANY (%(holds)s::bytea[]) AND unfinished_retries > 0;

-- name: lock_retried_holds
SELECT h.* FROM unnest(%(holds)s::bytea[]) AS wanted(hold)
CROSS JOIN LATERAL (
    SELECT hold, error, attempts, unfinished_retries - 1, accepts_collisions FROM {schema}.sink_holds
    WHERE sink = {sink} AND hold = wanted.hold AND unfinished_retries > 0 FOR UPDATE SKIP LOCKED
) h;

-- name: oldest_events
SELECT id, event_id, hold, topic, partition, kafka_offset, kafka_timestamp, key, coalesce(corrected_value, value),
       header_names, header_values, corrected_value IS NOT NULL
FROM (
    SELECT e.*, sum(coalesce(octet_length(coalesce(corrected_value, value)), 0) + coalesce(octet_length(key), 0))
                OVER (ORDER BY id ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS bytes_before
    FROM unnest(%(holds)s::bytea[], %(limits)s::int[]) AS due(hold, most)
    CROSS JOIN LATERAL (SELECT * FROM {schema}.sink_events
                        WHERE sink = {sink} AND hold = due.hold ORDER BY id LIMIT due.most) e
) oldest
WHERE coalesce(bytes_before, 0) < %(budget)s
ORDER BY id;

-- name: remove_events
-- A corrected payload can give an event another id. The old one is kept, so that a repeat is still a duplicate.
WITH emptied AS (
    UPDATE {schema}.sink_events
    SET (hold, key, value, corrected_value, header_names, header_values) = (NULL, NULL, NULL, NULL, NULL, NULL)
    WHERE id = ANY (%(renamed)s::bigint[])
)
DELETE FROM {schema}.sink_events WHERE id = ANY (%(ids)s::bigint[]);

-- name: update_holds
UPDATE {schema}.sink_holds h
SET error = new.error, attempts = new.attempts, retry_at = clock_timestamp() + new.delay * interval '1 second',
    traceback = coalesce(new.traceback, CASE WHEN new.error = h.error THEN h.traceback END),
    failed_at = CASE WHEN new.error IS NOT NULL THEN now() END, for_calls = false,
    unfinished_retries = 0, accepts_collisions = accepts_collisions OR h.hold = ANY (%(accepting)s::bytea[])
FROM unnest(%(holds)s::bytea[], %(errors)s::text[], %(tracebacks)s::text[], %(attempts)s::int[], %(delays)s::float8[])
     AS new(hold, error, traceback, attempts, delay)
WHERE h.sink = {sink} AND h.hold = new.hold;

-- name: close_empty_holds
DELETE FROM {schema}.sink_holds h
WHERE sink = {sink} AND hold = ANY (%(holds)s::bytea[])
  AND (SELECT true FROM {schema}.sink_events e WHERE e.sink = {sink} AND e.hold = h.hold LIMIT 1) IS NULL;

-- name: hold_counts
-- Counts stop at 100,000, so that their cost does not grow with an incident.
-- A waiting hold is never counted as due: it is retried without end.
WITH stopped AS MATERIALIZED (
    SELECT hold, error, attempts, unfinished_retries, since FROM {schema}.sink_holds
    WHERE sink = {sink} AND (NOT for_calls OR error IS NOT NULL) LIMIT 100000
), queued AS MATERIALIZED (
    SELECT hold FROM {schema}.sink_holds WHERE sink = {sink} AND for_calls AND error IS NULL
    ORDER BY retry_at LIMIT 100000
)
SELECT parked, greatest(held.events - parked, 0), oldest, due OR retrying, waiting, calls.events, calls.age
FROM (SELECT count(error) FILTER (WHERE attempts > 0) AS parked, count(error) FILTER (WHERE attempts = 0) AS waiting,
             coalesce(bool_or(unfinished_retries > 0 AND (error IS NULL OR attempts > 0)), false) AS retrying,
             coalesce(date_part('epoch', now() - min(since)), 0) AS oldest
      FROM stopped) holds,
     (SELECT count(*) AS events
      FROM (SELECT FROM stopped h, LATERAL (SELECT FROM {schema}.sink_events WHERE sink = {sink} AND hold = h.hold
                                            OFFSET 0) e LIMIT 100000) e) held,
     (SELECT count(*) AS events, coalesce(date_part('epoch', now() - min(received_at)), 0) AS age
      FROM (SELECT received_at FROM queued h,
                   LATERAL (SELECT received_at FROM {schema}.sink_events WHERE sink = {sink} AND hold = h.hold
                            ORDER BY id OFFSET 0) e LIMIT 100000) e) calls,
     (SELECT EXISTS (SELECT FROM {schema}.sink_holds
                     WHERE sink = {sink} AND retry_at <= now() AND (error IS NULL OR attempts > 0)) AS due) due;
