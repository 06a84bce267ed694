-- The outboxes that `outbox.tables` matches, and the signs that one of them has work. Nothing here reads an outbox.

-- name: matching
-- A wildcard never reaches the relay's own schema.
SELECT n.nspname, c.relname, c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.relkind IN ('r', 'p') AND NOT c.relispartition AND c.relname LIKE ANY (%(tables)s::text[])
  AND EXISTS (SELECT FROM unnest(%(schemas)s::text[], %(tables)s::text[]) AS p(schema, name)
              WHERE c.relname LIKE p.name AND n.nspname !~ '^pg_' AND n.nspname <> 'information_schema'
                AND CASE WHEN p.schema IS NULL THEN pg_table_is_visible(c.oid) ELSE n.nspname LIKE p.schema END
                AND (n.nspname <> %(own)s OR strpos(p.schema, '%%') = 0))
ORDER BY 1, 2;

-- name: schemas_without
SELECT nspname FROM pg_namespace n
WHERE nspname LIKE %(schema)s AND nspname !~ '^pg_' AND nspname NOT IN ('information_schema', %(own)s)
  AND NOT EXISTS (SELECT FROM pg_class WHERE relnamespace = n.oid AND relname = %(table)s)
ORDER BY 1;

-- name: numbering
-- How many sequences fill the tables' integer columns of this name. An identity column has its own.
SELECT count(DISTINCT coalesce(pg_get_expr(adbin, adrelid), attrelid::text)) FROM pg_attribute
LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
WHERE attrelid = ANY (%(oids)s::oid[]) AND attname = %(column)s
  AND atttypid IN ('int2'::regtype, 'int4'::regtype, 'int8'::regtype) AND (atthasdef OR attidentity <> '');

-- name: survey
-- Statistics come seconds late, but they also show the writes that draw no id.
SELECT (SELECT sum(pg_stat_get_tuples_inserted(part) + pg_stat_get_tuples_updated(part) + pg_stat_get_tuples_deleted(part))
        FROM (SELECT t.oid UNION ALL SELECT inhrelid FROM pg_inherits WHERE inhparent = t.oid) parts(part))::bigint,
       (SELECT true FROM {schema}.outbox_holds h WHERE h.outbox = t.name ORDER BY h.outbox, h.hold LIMIT 1) IS TRUE
FROM unnest(%(names)s::text[], %(oids)s::oid[]) WITH ORDINALITY AS t(name, oid, place) ORDER BY place;

-- name: brief_locks
-- Reading a sequence waits for whoever is altering or dropping it, and one outbox must not hold up the others.
SELECT set_config('lock_timeout', '20ms', true);

-- name: last_ids
SELECT oid::bigint, CASE WHEN has_sequence_privilege(oid, 'SELECT, USAGE') THEN pg_sequence_last_value(oid) END
FROM unnest(%(sequences)s::oid[]) AS oid;

-- name: generations
SELECT outbox, generation FROM {schema}.outboxes;

-- name: lockers
-- nextval locks its sequence until the transaction ends. The second kind of lock is that of a change to the schema.
SELECT relation::bigint, virtualtransaction, mode <> 'RowExclusiveLock' FROM pg_locks
WHERE locktype = 'relation' AND pid IS DISTINCT FROM pg_backend_pid()
  AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
  AND CASE WHEN mode IN ('ShareRowExclusiveLock', 'ExclusiveLock', 'AccessExclusiveLock')
           THEN relation = ANY (%(sequences)s::oid[] || %(tables)s::oid[])
           ELSE mode = 'RowExclusiveLock' AND relation = ANY (%(sequences)s::oid[]) END;

-- name: touch
-- Fails soon if the table is locked. The checks that follow would wait until the connection's deadline.
SELECT FROM {table} LIMIT 0;

-- name: owners
SELECT outbox, identity::text, token, publisher, since, stopped,
       token IS NOT NULL AND NOT pg_try_advisory_xact_lock_shared(token)
FROM {schema}.owners WHERE outbox = ANY (%(names)s::text[]);

-- name: keep_tokens
SELECT count(pg_advisory_xact_lock(token)) FROM unnest(%(tokens)s::bigint[]) AS token;

-- name: valid_tokens
SELECT token FROM {schema}.owners WHERE token = ANY (%(tokens)s::bigint[]) AND stopped IS NULL;

-- name: not_dropped
SELECT outbox FROM {schema}.outboxes WHERE {schema}.outbox_table(outbox) IS NOT NULL;
