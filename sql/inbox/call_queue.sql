-- The queue of a sink that calls out. {sink} is its name. A batch that adds events to a hold takes only a key-share
-- lock, which stops nothing here but the hold's removal. Any other lock is skipped, and tried again later.

-- name: queued
for_calls AND error IS NULL;

-- name: stopped
(NOT for_calls OR error IS NOT NULL);

-- name: claim
-- Leases the holds that are due. A call is counted before it is made, so that a crash is counted too, except for one
-- that is to be made alone. failed_at is compared with the caller's own clock, so it goes as an age.
UPDATE {schema}.sink_holds h
SET for_calls = true, caller = %(caller)s, leased_until = now() + %(lease)s * interval '1 second',
    unfinished_retries = due.deaths + (NOT due.alone)::int
FROM (
    SELECT ctid, deaths, deaths >= 2 OR error IS NOT DISTINCT FROM %(died)s AS alone
    FROM {schema}.sink_holds, LATERAL (SELECT CASE WHEN %(may_crash)s THEN unfinished_retries ELSE 0 END) d(deaths)
    WHERE sink = {sink} AND {which} AND retry_at <= now() AND hold <> ALL (%(own)s::bytea[])
      AND (leased_until IS NULL OR (leased_until < now() AND %(may_take_over)s))
    ORDER BY retry_at {direction} LIMIT %(limit)s
    FOR NO KEY UPDATE OF sink_holds SKIP LOCKED
) due
WHERE h.ctid = due.ctid
RETURNING h.hold, h.error, h.attempts, due.deaths, h.accepts_collisions, h.failures,
          date_part('epoch', now() - h.failed_at), due.alone;

-- name: count_call
UPDATE {schema}.sink_holds SET unfinished_retries = %(deaths)s + 1
WHERE sink = {sink} AND hold = %(hold)s AND caller = %(caller)s;

-- name: renew
UPDATE {schema}.sink_holds SET leased_until = now() + %(lease)s * interval '1 second'
WHERE ctid = ANY (ARRAY(
    SELECT h.ctid FROM unnest(%(holds)s::bytea[]) AS own(hold)
    CROSS JOIN LATERAL (SELECT ctid FROM {schema}.sink_holds WHERE sink = {sink} AND hold = own.hold
                        AND caller = %(caller)s FOR NO KEY UPDATE SKIP LOCKED) h));

-- name: lock
-- Returns the holds that another transaction has locked.
SELECT hold FROM unnest(%(holds)s::bytea[]) AS own(hold)
WHERE (SELECT true FROM {schema}.sink_holds WHERE sink = {sink} AND hold = own.hold
       FOR NO KEY UPDATE SKIP LOCKED) IS NULL
  AND (SELECT true FROM {schema}.sink_holds WHERE sink = {sink} AND hold = own.hold);

-- name: settle
-- Ends the leases. An error counts only if its event is still the hold's oldest: an operator may have discarded it.
-- Otherwise the hold goes to the back of the queue, so that aggregates take turns. Returns the empty ones.
UPDATE {schema}.sink_holds h
SET caller = NULL, leased_until = NULL, unfinished_retries = 0,
    accepts_collisions = accepts_collisions OR h.hold = ANY (%(accepting)s::bytea[]),
    error = CASE WHEN new.fails THEN new.error END,
    traceback = CASE WHEN new.fails THEN coalesce(new.traceback, CASE WHEN new.error = h.error THEN h.traceback END) END,
    attempts = CASE WHEN new.fails THEN new.attempts ELSE 0 END,
    failures = CASE WHEN new.fails THEN new.failures ELSE 0 END,
    failed_at = CASE WHEN new.fails THEN now() END,
    since = CASE WHEN new.fails AND h.error IS NOT NULL THEN h.since ELSE now() END,
    retry_at = now() + CASE WHEN new.fails THEN new.delay ELSE 0 END * interval '1 second'
FROM (
    SELECT given.*, oldest, error IS NOT NULL AND id IS NOT DISTINCT FROM oldest AS fails,
           (SELECT ctid FROM {schema}.sink_holds WHERE sink = {sink} AND hold = given.hold AND caller = %(caller)s)
    FROM unnest(%(holds)s::bytea[], %(ids)s::bigint[], %(errors)s::text[], %(tracebacks)s::text[], %(attempts)s::int[],
                %(failures)s::int[], %(delays)s::float8[]) AS given(hold, id, error, traceback, attempts, failures, delay)
    LEFT JOIN LATERAL (SELECT id FROM {schema}.sink_events
                       WHERE sink = {sink} AND hold = given.hold ORDER BY id LIMIT 1) e(oldest) ON true
    OFFSET 0
) new
WHERE h.ctid = new.ctid
RETURNING CASE WHEN new.oldest IS NULL THEN h.hold END;

-- name: lock_to_close
SELECT h.hold FROM unnest(%(holds)s::bytea[]) AS own(hold)
CROSS JOIN LATERAL (SELECT hold FROM {schema}.sink_holds WHERE sink = {sink} AND hold = own.hold
                    FOR UPDATE SKIP LOCKED) h;

-- name: give_back
UPDATE {schema}.sink_holds SET caller = NULL, leased_until = NULL, unfinished_retries = unfinished_retries * %(keeps_count)s::int
WHERE sink = {sink} AND hold = ANY (%(holds)s::bytea[]) AND caller = %(caller)s;

-- name: unpark
-- For the first events of an outage, which were parked before it showed.
UPDATE {schema}.sink_holds SET attempts = 0, retry_at = now() + interval '1 second'
WHERE ctid = ANY (ARRAY(SELECT ctid FROM {schema}.sink_holds
                        WHERE sink = {sink} AND hold = ANY (%(holds)s::bytea[]) AND attempts > 0 AND caller IS NULL
                        FOR NO KEY UPDATE SKIP LOCKED));

-- name: anything_to_call
SELECT EXISTS (SELECT FROM {schema}.sink_holds WHERE sink = {sink} AND for_calls AND error IS NULL)
    OR EXISTS (SELECT FROM {schema}.sink_holds WHERE sink = {sink} AND error IS NOT NULL AND attempts = 0);
