-- SQLite's dialect, for the temporary file in which `relay verify` compares what it has read.
-- Each fault query returns the topic, the event, its aggregate, and then the figures of its explanation.

-- name: create
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
PRAGMA temp_store = FILE;
PRAGMA cache_size = -16000;
CREATE TABLE written (source, tenant, topic, id, aggregate, sequence, created, published, baselined);
CREATE TABLE records (topic, id, part, pos, key, sequence, created, sent, outbox);
CREATE TABLE readings (sink, topic, part, pos, id, wanted, PRIMARY KEY (sink, topic, part, pos)) WITHOUT ROWID;
CREATE TABLE topics (topic PRIMARY KEY, horizon, compacted, whole);
CREATE TABLE sink_entries (topic, part, pos, id, key, state, aggregate, at_topic, at_part, at_pos, arrival);
CREATE TABLE offsets (topic, part, next, pruned_below, began, PRIMARY KEY (topic, part));

-- name: add_written
INSERT INTO written VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?);

-- name: add_record
INSERT INTO records VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?);

-- name: add_reading
INSERT OR IGNORE INTO readings VALUES (?, ?, ?, ?, ?, ?);

-- name: add_topic
INSERT INTO topics VALUES (?, ?, ?, ?);

-- name: add_sink_entry
INSERT INTO sink_entries VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?);

-- name: add_offset
-- A sink that did not start at the earliest offset is assumed to have begun with the first record that it has.
INSERT INTO offsets
SELECT *, CASE WHEN ? THEN 0 ELSE coalesce(
    (SELECT min(at_pos) FROM sink_entries WHERE (at_topic, at_part) = (new.topic, new.part)), next) END
FROM (SELECT ? AS topic, ? AS part, ? AS next, ? AS pruned_below) new;

-- name: index
CREATE INDEX IF NOT EXISTS written_by_id ON written (topic, id);
CREATE INDEX IF NOT EXISTS records_by_id ON records (topic, id, part);

-- name: written_topics
SELECT DISTINCT topic FROM written WHERE published;

-- name: unfound_topics
SELECT DISTINCT topic FROM written w
WHERE published AND NOT baselined AND NOT EXISTS (SELECT 1 FROM records r WHERE (r.topic, r.id) = (w.topic, w.id));

-- name: firsts
-- Each event of the range, where it first appears: by offset within a partition, and by time between them.
-- Beside min(), SQLite takes the other columns from the row that has the minimum.
CREATE TABLE firsts AS
SELECT r.*, w.source, coalesce(w.sequence, r.sequence) AS place
FROM (SELECT topic, id, part, pos, key, sequence, created, outbox, min(sent) AS sent, sum(copies) AS copies
      FROM (SELECT topic, id, part, min(pos) AS pos, key, sequence, created, sent, outbox, count(*) AS copies
            FROM records GROUP BY topic, id, part)
      GROUP BY topic, id) r
LEFT JOIN written w ON w.rowid = (SELECT rowid FROM written WHERE (topic, id) = (r.topic, r.id))
WHERE w.id IS NOT NULL OR coalesce(r.created, r.sent) >= :since AND coalesce(r.created, r.sent) < :until;

-- name: totals
SELECT (SELECT count(*) FROM written WHERE published), (SELECT count(*) FROM written WHERE NOT published),
       (SELECT count(*) FROM firsts), (SELECT count(*) FROM firsts WHERE source IS NULL);

-- name: unfound
FROM written w JOIN topics t USING (topic)
WHERE published AND NOT EXISTS (SELECT 1 FROM records r WHERE (r.topic, r.id) = (w.topic, w.id));

-- name: excused
-- True if a published row's absence from its topic proves nothing. A topic's horizon is the time up to which
-- retention may have deleted its records.
(w.baselined OR t.compacted OR NOT t.whole OR t.horizon IS NOT NULL AND coalesce(w.created <= t.horizon, true));

-- name: unverifiable
SELECT count(*) {unfound} AND {excused};

-- name: missing_in_topic
SELECT w.topic, w.id, w.aggregate, w.sequence {unfound} AND NOT {excused} ORDER BY w.sequence;

-- name: repeated_in_topic
SELECT topic, id, key, copies, part, pos FROM firsts WHERE copies > 1 ORDER BY topic, part, pos;

-- name: disorder_in_topic
-- An event older than the topic's horizon may be a repeat of a record that has expired.
SELECT topic, id, key, place, part, pos, highest FROM (
    SELECT f.*, max(place) OVER (PARTITION BY topic, part, key, coalesce(source, outbox) ORDER BY pos) AS highest
    FROM firsts f JOIN topics t USING (topic)
    WHERE key IS NOT NULL AND place IS NOT NULL AND NOT t.compacted
      AND (t.horizon IS NULL OR f.created > t.horizon)
) WHERE place < highest ORDER BY topic, part, pos;

-- name: begin_sink
DELETE FROM sink_entries;
DELETE FROM offsets;

-- name: expected
SELECT f.topic, f.part, f.pos, coalesce(r.id, f.id), f.key
FROM firsts f LEFT JOIN readings r ON (r.sink, r.topic, r.part, r.pos) = (:sink, f.topic, f.part, f.pos)
WHERE f.topic = :topic AND coalesce(r.wanted, true);

-- name: judged
FROM (SELECT t.*, pruned_below, began, coalesce(state, CASE
          WHEN pos >= coalesce(next, 0) THEN 'unread' WHEN pos < pruned_below THEN 'pruned'
          WHEN pos < began THEN 'before_start' ELSE 'missing' END) AS verdict
      FROM sink_entries t LEFT JOIN offsets USING (topic, part));

-- name: verdicts
SELECT verdict, count(*) {judged} GROUP BY verdict ORDER BY verdict;

-- name: missing_in_sink
SELECT topic, id, key, part, pos {judged} WHERE verdict = 'missing' ORDER BY topic, part, pos;

-- name: repeated_in_sink
-- The sink applied a later copy of the event, after pruning the first copy's id.
SELECT topic, id, key, part, at_pos, pos {judged}
WHERE (at_topic, at_part) = (topic, part) AND at_pos > pos AND pos < pruned_below AND pos >= began
ORDER BY topic, part, pos;

-- name: disorder_in_sink
SELECT topic, id, aggregate, part, pos, highest FROM (
    SELECT *, max(pos) OVER (PARTITION BY topic, part, aggregate ORDER BY arrival) AS highest FROM sink_entries
    WHERE aggregate IS NOT NULL AND arrival IS NOT NULL AND (at_topic, at_part) = (topic, part)
      AND (at_pos = pos OR pos >= (SELECT max(pruned_below, began) FROM offsets o
                                   WHERE (o.topic, o.part) = (sink_entries.topic, sink_entries.part)))
) WHERE pos < highest ORDER BY topic, part, pos;

-- name: shared_in_sink
-- Several of `outbox.tables` have published an event with one id, and the sink takes all but the first for repeats.
SELECT min(topic), id, NULL, count(DISTINCT tenant), min(tenant), max(tenant) FROM written
WHERE tenant IS NOT NULL AND published AND NOT baselined AND topic IN (SELECT topic FROM sink_entries)
GROUP BY id HAVING count(DISTINCT tenant) > 1 ORDER BY min(sequence);
