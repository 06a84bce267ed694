-- What the relay needs to notice rows that were deleted before they were sent.
-- own_deletes counts the rows that retention and `relay baseline` deleted, foreign_deletes those that seem lost,
-- and delete_checkpoint holds the table's statistics as they were last judged.
ALTER TABLE {schema}.outboxes
    ADD COLUMN own_deletes bigint NOT NULL DEFAULT 0,
    ADD COLUMN foreign_deletes bigint NOT NULL DEFAULT 0,
    ADD COLUMN delete_checkpoint jsonb;

-- Nobody counted the relay's own deletes until now, so a table that it has served is judged from here on.
-- This checkpoint has no count of reads: under after_publish = "delete", the next one is the first that serves.
UPDATE {schema}.outboxes o
SET delete_checkpoint = served.checkpoint
FROM (
    SELECT n.nspname || '.' || c.relname AS outbox,
           jsonb_build_object('partitions', jsonb_object_agg(s.relid, ARRAY[
               s.n_tup_ins, s.n_tup_upd, s.n_tup_del, s.n_live_tup,
               s.vacuum_count + s.autovacuum_count + s.analyze_count + s.autoanalyze_count])) AS checkpoint
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    CROSS JOIN LATERAL (SELECT relid::oid FROM pg_partition_tree(c.oid) WHERE isleaf
                        UNION SELECT c.oid WHERE c.relkind = 'r') leaf
    JOIN pg_stat_all_tables s ON s.relid = leaf.relid
    WHERE n.nspname || '.' || c.relname IN (SELECT outbox FROM {schema}.outboxes)
    GROUP BY 1
    HAVING sum(s.n_tup_upd) > 0 OR bool_or(EXISTS (
        SELECT FROM pg_stat_all_indexes i
        WHERE i.relid = s.relid AND i.indexrelname ~ '^relay_lanes_' AND i.idx_tup_fetch > 0))
        OR bool_or(EXISTS (SELECT FROM {schema}.audit a
                           WHERE a.action = 'baseline' AND a.subject = n.nspname || '.' || c.relname))
) served
WHERE served.outbox = o.outbox;

-- Set while a saga is postponed: its timer failed, and is tried again apart from the other sagas' timers.
ALTER TABLE {schema}.saga_instance ADD COLUMN timer_error text;
