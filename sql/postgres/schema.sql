-- name: ledger
CREATE TABLE {schema}.migrations (
    version integer PRIMARY KEY,
    name text NOT NULL,
    applied_at timestamptz NOT NULL DEFAULT now()
);

-- name: create_schema
CREATE SCHEMA IF NOT EXISTS {schema};

-- name: state
SELECT EXISTS (SELECT FROM pg_namespace WHERE nspname = %(schema)s),
       EXISTS (SELECT FROM pg_tables WHERE schemaname = %(schema)s AND tablename = 'migrations');

-- name: versions
SELECT version FROM {schema}.migrations;

-- name: record
INSERT INTO {schema}.migrations (version, name) VALUES ({version}, {name});

-- name: try_lock
-- The lock is polled for, because a waiting statement holds a snapshot, which a concurrent index build waits for.
SELECT pg_try_advisory_xact_lock(hashtextextended('outbox-relay migrate', 0));

-- name: try_lock_in_transaction
-- Also says whether the lock's holder is building an index and waits for this transaction to end. PostgreSQL cannot
-- see that deadlock, since the holder keeps the lock on another connection.
SELECT pg_try_advisory_xact_lock(hashtextextended('outbox-relay migrate', 0)),
       EXISTS (SELECT FROM pg_locks
               WHERE locktype = 'virtualxid' AND NOT granted AND pg_backend_pid() = ANY (pg_blocking_pids(pid)));

-- name: run_step
DO {body};

-- name: step_body
-- The settings of begin_step, for this step alone: the rest of the transaction is the application's.
DECLARE
    their_lock_timeout text := current_setting('lock_timeout');
    their_jit text := current_setting('jit');
BEGIN
    PERFORM set_config('lock_timeout', '500ms', true), set_config('jit', 'off', true);
    EXECUTE {script};
    PERFORM set_config('lock_timeout', their_lock_timeout, true), set_config('jit', their_jit, true);
END;

-- name: table_bytes
SELECT pg_relation_size(%(table)s::text::regclass);

-- name: relay_tables
-- The relay's own tables, each outbox that is registered, and each inbox, which is known by its index.
SELECT n.nspname::text, c.relname::text, kind, pg_table_is_visible(c.oid)
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace,
LATERAL (SELECT CASE
    WHEN n.nspname = %(schema)s AND c.relname = ANY (string_to_array(%(own)s, ' ')) THEN 'own'
    WHEN n.nspname || '.' || c.relname IN ({outboxes}) THEN 'outbox'
    WHEN NOT c.relispartition AND EXISTS (
        SELECT FROM pg_index JOIN pg_class i ON i.oid = indexrelid
        WHERE indrelid = c.oid AND i.relname ~ '^relay_unprocessed_[0-9a-f]+$') THEN 'inbox'
END) AS found(kind)
WHERE c.relkind IN ('r', 'p') AND kind IS NOT NULL
ORDER BY 1, 2;

-- name: partitions
SELECT rn.nspname::text, r.relname::text, n.nspname::text, c.relname::text, pg_table_is_visible(c.oid)
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace,
     pg_class r JOIN pg_namespace rn ON rn.oid = r.relnamespace
WHERE c.relispartition AND c.relkind IN ('r', 'p') AND r.oid = pg_partition_root(c.oid);

-- name: outbox_names
SELECT outbox FROM {schema}.outboxes;

-- name: begin_lock
BEGIN ISOLATION LEVEL READ COMMITTED;
SET LOCAL idle_in_transaction_session_timeout = 0;

-- name: begin_step
-- A short wait for locks: the application's statements queue behind one that waits. Compiling a statement
-- can take a second, during which the step would keep its locks.
BEGIN;
SET LOCAL lock_timeout = '500ms';
SET LOCAL jit = off;

-- name: create_outbox
-- A mark adds a second entry to both unique indexes. They leave room for it, so that it need not split a page.
CREATE TABLE {table} (
    id bigserial PRIMARY KEY WITH (fillfactor = 45),
    aggregate_type text NOT NULL,
    aggregate_id text NOT NULL,
    event_type text NOT NULL,
    event_id text COLLATE "C" NOT NULL UNIQUE WITH (fillfactor = 45) DEFAULT {schema}.new_event_id()::text,
    payload jsonb,
    created_at timestamptz NOT NULL DEFAULT now(),
    published_at timestamptz,
    topic text,
    headers jsonb
);

-- name: emit_functions
SELECT outbox, emit_function FROM {schema}.outboxes;

-- name: function_body
SELECT prosrc FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace
WHERE nspname = %(schema)s AND proname = %(name)s AND proargtypes[3] = %(payload)s::text::regtype;

-- name: register_outbox
INSERT INTO {schema}.outboxes (outbox, emit_function) VALUES ({outbox}, {emit_function});
INSERT INTO {schema}.lanes (outbox, lane) SELECT {outbox}, generate_series(0, {last_lane});

-- name: table
SELECT c.oid, n.nspname, c.relname, c.relkind = 'p'
FROM parse_ident(%(table)s) AS parts, pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.relkind IN ('r', 'p') AND c.relname = parts[cardinality(parts)]::name
  AND CASE WHEN cardinality(parts) = 2 THEN n.nspname = parts[1]::name ELSE pg_table_is_visible(c.oid) END;

-- name: index_is_valid
SELECT indisvalid FROM pg_index JOIN pg_class c ON c.oid = indexrelid JOIN pg_namespace n ON n.oid = relnamespace
WHERE nspname = %(schema)s AND relname = %(name)s;

-- name: leaves
SELECT n.nspname, c.relname
FROM pg_partition_tree(%(oid)s::oid) tree
JOIN pg_class c ON c.oid = tree.relid JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE tree.isleaf;

-- name: create_index
CREATE INDEX {concurrently}{name} ON {table} {definition};

-- name: drop_index
DROP INDEX {concurrently}{index};

-- name: create_inbox
CREATE TABLE {table} (
    consumer_name text COLLATE "C" NOT NULL,
    event_id text COLLATE "C" NOT NULL,
    received_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (consumer_name, event_id)
);

-- name: add_column
ALTER TABLE {table} ADD COLUMN {column} {type};

-- name: add_inbox_id
-- In two steps, because a new column with a volatile default rewrites the table.
ALTER TABLE {table} ADD COLUMN id bigint;
CREATE SEQUENCE {sequence} OWNED BY {table}.id;
ALTER TABLE {table} ALTER COLUMN id SET DEFAULT nextval({sequence_name});

-- name: share_sequence
-- Roles that already insert into an adopted inbox need the new sequence too.
GRANT USAGE ON SEQUENCE {sequence} TO PUBLIC;

-- name: add_processed_at
-- Rows that are already there record work that is done. They take the default without a rewrite.
ALTER TABLE {table} ADD COLUMN processed_at timestamptz DEFAULT now();
ALTER TABLE {table} ALTER COLUMN processed_at DROP DEFAULT;

-- name: inbox_index
(consumer_name, id) WHERE processed_at IS NULL;

-- name: audit
INSERT INTO {schema}.audit (actor, action, subject, reason, detail)
VALUES (%(actor)s || ' as ' || session_user, %(action)s, %(subject)s, %(reason)s, %(detail)s);

-- name: last_pages
SELECT format('(%%s,0)', greatest(pg_relation_size(%(oid)s::oid) / current_setting('block_size')::int - 20, 0));
