-- name: begin
-- Settings are local to the transaction, so that a pooler in transaction mode can carry them. The server ends
-- the transaction of a frozen client: by the idle timeout, or by the TCP one if it froze while receiving rows.
BEGIN ISOLATION LEVEL READ COMMITTED;
SELECT set_config('statement_timeout', '{statement_ms}', true),
       set_config('lock_timeout', '{lock_ms}', true),
       set_config('idle_in_transaction_session_timeout', '{idle_ms}', true),
       set_config('tcp_user_timeout', '{idle_ms}', true),
       set_config('jit', 'off', true);

-- name: index_plans
-- Leaves the planner one good plan, whatever the statistics say about a table that fills and empties.
SELECT set_config('enable_seqscan', 'off', true),
       set_config('enable_bitmapscan', 'off', true),
       set_config('enable_sort', 'off', true),
       set_config('enable_hashjoin', 'off', true),
       set_config('enable_mergejoin', 'off', true),
       set_config('max_parallel_workers_per_gather', '0', true),
       set_config('plan_cache_mode', 'force_generic_plan', true);

-- name: snapshot
SELECT pg_current_snapshot()::text;

-- name: backend
SELECT pg_backend_pid();

-- name: ping
SELECT NOT pg_is_in_recovery();

-- name: columns
-- Domains are followed down to the type that they are built on.
WITH RECURSIVE typed AS (
    SELECT attnum, atttypid AS type, atttypmod AS modifier
    FROM pg_attribute WHERE attrelid = %(oid)s AND attnum > 0 AND NOT attisdropped
    UNION ALL
    SELECT attnum, typbasetype, typtypmod FROM typed JOIN pg_type t ON t.oid = type WHERE typtype = 'd'
)
SELECT a.attname,
       CASE WHEN t.typnamespace = 'pg_catalog'::regnamespace THEN format_type(t.oid, -1)
            ELSE t.typnamespace::regnamespace::text || '.' || quote_ident(t.typname) END,
       format_type(t.oid, typed.modifier), t.typcategory::text,
       NOT a.attnotnull, a.atthasdef OR a.attidentity <> '', a.attgenerated <> '' OR a.attidentity = 'a'
FROM typed
JOIN pg_type t ON t.oid = typed.type AND t.typtype <> 'd'
JOIN pg_attribute a ON a.attrelid = %(oid)s AND a.attnum = typed.attnum
ORDER BY a.attnum;

-- name: unique_keys
SELECT ARRAY(SELECT attname::text FROM pg_attribute
             WHERE attrelid = indrelid AND attnum = ANY ((indkey::int2[])[:indnkeyatts - 1]))
FROM pg_index
WHERE indrelid = %(oid)s AND indisunique AND indisvalid AND indpred IS NULL AND indexprs IS NULL;

-- name: parse_name
SELECT parse_ident(%(name)s), current_schema();
