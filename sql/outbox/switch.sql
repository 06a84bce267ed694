-- Moves an outbox between a cursor and lanes, and moves a cursor by hand. The outbox table is always `o`.
-- `is_marked_pending` is what the lanes go by, and `pending` what the cursor does.

-- name: take_lanes
-- Publishers finish the batches that they have, and get no more.
SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
SELECT FROM {schema}.lanes WHERE outbox = {outbox} ORDER BY lane FOR UPDATE;

-- name: current_shift
-- A switch of the store leaves the outbox as transactional as it was.
(SELECT CASE WHEN transactional THEN {shift} ELSE 0 END FROM {schema}.outboxes WHERE outbox = {outbox});

-- name: id_ranges
-- The ids of the rows that meet a condition. Runs of ids are found first, so that memory does not grow with the rows.
(SELECT coalesce(range_agg(int8range(first, last, '[]')), int8multirange())
 FROM (SELECT min(id) AS first, max(id) AS last
       FROM (SELECT id, id - dense_rank() OVER (ORDER BY id)::numeric AS run
             FROM (SELECT {order}::bigint AS id FROM {table} o WHERE {order} IS NOT NULL AND {condition}) chosen) numbered
       GROUP BY run) runs);

-- name: note_last_row
UPDATE {schema}.cursors c
SET version = version + 1, sequence_file = pg_relation_filenode({sequence}::oid), (last_id, last_event_id, last_checksum) = (
    SELECT {order}, left({event_id}, 1024), {checksum} FROM {table} o
    WHERE {order} < upper({all_ids} - c.unpublished) AND NOT {order}::bigint <@ c.unpublished
      AND (SELECT true FROM {schema}.held_rows WHERE outbox = {outbox} AND id = {order}) IS NULL
    ORDER BY {order} DESC LIMIT 1)
WHERE c.outbox = {outbox};

-- name: to_cursor
-- Every id that is not known to be done is in the cursor, so a transaction that is still open loses nothing.
DELETE FROM {schema}.lanes WHERE outbox = {outbox} AND lane <> {extra_lane};
INSERT INTO {schema}.lanes (outbox, lane) VALUES ({outbox}, {cursor_lane} + {shift}), ({outbox}, {lane} + {shift});
UPDATE {schema}.outbox_holds SET lane = {lane} + {shift} WHERE outbox = {outbox};
INSERT INTO {schema}.held_rows (outbox, id, hold)
SELECT {outbox}, {order}, {hold} FROM {table} o
WHERE EXISTS (SELECT FROM {schema}.outbox_holds WHERE outbox = {outbox}) AND {is_marked_pending} AND {order} IS NOT NULL
  AND {hold} IN (SELECT hold FROM {schema}.outbox_holds WHERE outbox = {outbox})
ON CONFLICT DO NOTHING;
INSERT INTO {schema}.cursors (outbox, unpublished, has_held_rows)
SELECT {outbox}, {all_ids} - {marked_ids} - coalesce(range_agg(int8range(id, id, '[]')), int8multirange()), count(*) > 0
FROM {schema}.held_rows WHERE outbox = {outbox};
{note_last_row};
UPDATE {schema}.outboxes SET floors = NULL, generation = generation + 2 WHERE outbox = {outbox};

-- name: mark_published
UPDATE {table} o SET {mark} WHERE {is_marked_pending} AND {published};

-- name: delete_published
WITH deleted AS (DELETE FROM {table} o WHERE {published} RETURNING 1)
UPDATE {schema}.outboxes SET own_deletes = own_deletes + (SELECT count(*) FROM deleted) WHERE outbox = {outbox};

-- name: unmark_pending
-- Such as a row that was marked before the cursor came, and replayed since.
UPDATE {table} o SET {unmark}
WHERE {order} IN (SELECT {order} FROM {backlog_rows} WHERE ({is_marked_pending}) IS NOT TRUE);

-- name: to_lanes
DELETE FROM {table} o WHERE {order} IN (SELECT id FROM {schema}.held_rows WHERE outbox = {outbox} AND hold IS NULL);
UPDATE {schema}.outbox_holds h
SET lane = coalesce((SELECT {hashed_lane} FROM {table} o WHERE {order} = h.head LIMIT 1), 0) + {shift}
WHERE h.outbox = {outbox};
DELETE FROM {schema}.held_rows WHERE outbox = {outbox};
DELETE FROM {schema}.cursor_gaps WHERE outbox = {outbox};
DELETE FROM {schema}.cursors WHERE outbox = {outbox};
DELETE FROM {schema}.lanes WHERE outbox = {outbox} AND lane <> {extra_lane};
INSERT INTO {schema}.lanes (outbox, lane) SELECT {outbox}, generate_series(0, {last_lane}) + {shift};
UPDATE {schema}.outboxes SET floors = NULL, generation = generation + 2 WHERE outbox = {outbox};

-- name: list_history
SELECT {history_ids}::text;

-- name: pass_history
-- Takes ids out of everything that counts them as unpublished.
WITH history AS (SELECT %(ids)s::int8multirange AS ids),
released AS (
    DELETE FROM {schema}.held_rows WHERE outbox = {outbox} AND hold IS NOT NULL AND id <@ (SELECT ids FROM history)
), filled AS (
    UPDATE {schema}.cursor_gaps SET ids = ids - (SELECT ids FROM history)
    WHERE outbox = {outbox} AND ids && (SELECT ids FROM history)
)
UPDATE {schema}.cursors c
SET version = version + 1, unpublished = unpublished - (SELECT ids FROM history), published = published + %(rows)s
WHERE c.outbox = {outbox};

-- name: restart_summary
SELECT count(*), max({order}), max({created_at}), coalesce(max({order}) > {last_value}, false) FROM {table} o;

-- name: restart
-- A row stays discarded only if its id is still that event's.
DELETE FROM {schema}.held_rows h
WHERE h.outbox = {outbox} AND NOT (h.hold IS NULL AND EXISTS (
    SELECT FROM {table} o JOIN {schema}.audit a ON a.action = 'discard' AND a.subject = left({event_id}, 1024)
    WHERE {order} = h.id));
DELETE FROM {schema}.outbox_holds WHERE outbox = {outbox};
DELETE FROM {schema}.cursor_gaps WHERE outbox = {outbox};
UPDATE {schema}.cursors c
SET version = version + 1, writers = DEFAULT, has_held_rows = false, last_id = NULL, last_event_id = NULL, stopped = false,
    unpublished = {all_ids} - coalesce(
        (SELECT range_agg(int8range(id, id, '[]')) FROM {schema}.held_rows WHERE outbox = {outbox}), int8multirange())
WHERE c.outbox = {outbox};
