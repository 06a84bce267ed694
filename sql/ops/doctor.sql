-- name: server
SELECT pg_backend_pid(), current_user, current_setting('server_version_num')::int / 10000,
       ARRAY(SELECT name FROM pg_settings WHERE name IN ('fsync', 'synchronous_commit') AND setting = 'off');

-- name: role_exists
SELECT true FROM pg_roles WHERE rolname = %(role)s;

-- name: has_schema_right
-- This and has_right return no row if the object does not exist.
SELECT has_schema_privilege(%(role)s, oid, 'USAGE') FROM pg_namespace WHERE nspname = %(schema)s;

-- name: has_right
SELECT CASE WHEN relkind = 'S' AND %(privilege)s = 'SELECT' THEN has_sequence_privilege(%(role)s, c.oid, 'SELECT, USAGE')
            WHEN relkind = 'S' THEN has_sequence_privilege(%(role)s, c.oid, %(privilege)s)
            WHEN %(column)s::text IS NULL THEN has_table_privilege(%(role)s, c.oid, %(privilege)s)
            ELSE has_column_privilege(%(role)s, c.oid, %(column)s::text, %(privilege)s) END
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
WHERE nspname = %(schema)s AND relname = %(name)s;

-- name: default_sequences
-- The sequences that the table's column defaults use. Identity columns' need no right, and are left out.
SELECT nspname, relname
FROM pg_attrdef d
JOIN pg_depend ON classid = 'pg_attrdef'::regclass AND objid = d.oid AND refclassid = 'pg_class'::regclass
JOIN pg_class c ON c.oid = refobjid AND relkind = 'S' JOIN pg_namespace n ON n.oid = relnamespace
WHERE adrelid = %(oid)s;

-- name: grant
GRANT {privileges} ON {kind}{object} TO {role};

-- name: likely_outboxes
SELECT format('%%I.%%I', nspname, relname) FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
WHERE relkind IN ('r', 'p') AND NOT relispartition AND relname ILIKE '%%outbox%%'
  AND NOT EXISTS (SELECT FROM pg_class WHERE relnamespace = n.oid AND relname = 'outbox_holds'
                                         AND c.relname IN ('outboxes', 'outbox_holds'))
ORDER BY length(relname), 1;

-- name: table_traits
SELECT relpersistence = 'u',
       ARRAY(SELECT indexrelid::regclass::text FROM pg_index JOIN pg_class i ON i.oid = indexrelid
             WHERE indrelid = c.oid AND i.relname ~ '^relay_lanes_[0-9a-f]+$' AND i.relname <> %(index)s)
FROM pg_class c WHERE oid = %(oid)s;

-- name: sequence_traits
SELECT seqcycle, seqmax, CASE WHEN has_sequence_privilege(seqrelid, 'SELECT, USAGE') THEN pg_sequence_last_value(seqrelid) END
FROM pg_sequence WHERE seqrelid = %(oid)s;

-- name: default_of
SELECT pg_get_expr(adbin, adrelid) FROM pg_attrdef JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum)
WHERE adrelid = %(oid)s AND attname = %(column)s;

-- name: is_numbered
-- Whether the column is an identity, calls nextval, or is generated from a column that does either.
WITH numbered AS (
    SELECT attnum FROM pg_attribute LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
    WHERE attrelid = %(oid)s AND (attidentity <> '' OR pg_get_expr(adbin, adrelid) ~ '\mnextval\(')
)
SELECT a.attnum IN (TABLE numbered) OR EXISTS (
    SELECT FROM pg_attrdef d JOIN pg_depend p
      ON (p.classid, p.objid, p.objsubid) IN (('pg_attrdef'::regclass, d.oid, 0), ('pg_class'::regclass, d.adrelid, d.adnum))
    WHERE (d.adrelid, d.adnum) = (a.attrelid, a.attnum) AND p.refclassid = 'pg_class'::regclass
      AND p.refobjid = a.attrelid AND p.refobjsubid IN (TABLE numbered))
FROM pg_attribute a WHERE a.attrelid = %(oid)s AND a.attname = %(column)s;

-- name: add_event_id
-- In two steps, because adding a column with a volatile default rewrites the table.
BEGIN;
SET LOCAL lock_timeout = '2s';
ALTER TABLE {table} ADD COLUMN {column} uuid;
ALTER TABLE {table} ALTER COLUMN {column} SET DEFAULT gen_random_uuid();
COMMIT;

-- name: labels
SELECT enumlabel::text FROM pg_enum JOIN pg_attribute ON atttypid = enumtypid
WHERE attrelid = %(oid)s AND attname = %(column)s ORDER BY enumsortorder;

-- name: values_in_use
SELECT DISTINCT value FROM (SELECT {column}::text AS value FROM {table} LIMIT 10000) sample
WHERE value IS NOT NULL ORDER BY 1 LIMIT 50;

-- name: pins
SELECT topic, topic_id, partitions, date_part('epoch', pinned_at) FROM {schema}.pins;

-- name: pin
INSERT INTO {schema}.pins (topic, topic_id, partitions) VALUES ({topic}, {topic_id}, {partitions})
ON CONFLICT (topic) DO UPDATE SET (topic_id, partitions, pinned_at) = (excluded.topic_id, excluded.partitions, now());

-- name: add_marker
ALTER TABLE {table} ADD COLUMN published_at timestamptz;
