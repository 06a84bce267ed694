-- Expressions that turn a user's columns into ours. None may raise on any value: the lane and the order are
-- in an index on the application's table, and one error would fail a whole read.

-- name: order
-- An expression, so that no other index can serve it and no plan can walk the history by primary key.
coalesce({column} + 0::bigint, 9223372036854775807);

-- name: lane
coalesce({hash} & {last_lane}, 0);

-- name: text_hash
hashtextextended({value} COLLATE "C", 0);

-- name: value_hash
-- For types whose text depends on the session, and so cannot be indexed.
hash_array_extended(ARRAY[{value}], 0);

-- name: text
({value})::text;

-- name: bytes
convert_to({value}, {encoding});

-- name: json_path
({value} #>> {path}::text[]);

-- name: text_json_path
{schema}.json_key({value}, {path}::text[]);

-- name: readable_json
-- The json type stores escapes that its own operators refuse: NUL and half surrogates. Escaped backslashes
-- are spelled another way first, so that every backslash left starts an escape.
regexp_replace(replace({value}::text, E'\\\\', E'\\u005c'),
    E'\\\\u0000|\\\\ud[89ab][0-9a-f][0-9a-f](?!\\\\ud[c-f])|(?<!\\\\ud[89ab]..)\\\\ud[c-f][0-9a-f][0-9a-f]',
    E'\\\\ufffd', 'gi');

-- name: hold
-- An event without a key holds nothing but itself.
sha256({topic} || coalesce(decode('00', 'hex') || {key}, decode('01', 'hex') || int8send({order})));

-- name: is_published
coalesce({marked} AND ({pending}) IS NOT TRUE, false);

-- name: local_time
CASE WHEN {value} BETWEEN '0001-01-02' AND '9999-12-30' THEN {value} AT TIME ZONE {zone} END;

-- name: zoned_time
CASE WHEN {value} BETWEEN '0001-01-02' AND '9999-12-30' THEN {value} END;

-- name: epoch_time
CASE WHEN {value} BETWEEN 0 AND 253402000000000 THEN to_timestamp({value}::float8 / 1000) END;

-- name: zoned_now
now();

-- name: local_now
now() AT TIME ZONE {zone};

-- name: epoch_now
(date_part('epoch', now()) * 1000)::bigint;

-- name: rfc3339
-- An offset, since a zone's name would be looked up for every row.
to_char(({value}) AT TIME ZONE interval '0', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"');

-- name: text_weight
coalesce(octet_length({value}), 0)::bigint;

-- name: stored_weight
-- The size of a compressed value is not known without reading it.
CASE WHEN pg_column_compression({value}) IS NULL THEN coalesce(pg_column_size({value}), 0) ELSE 1e9::bigint END;

-- name: when_light
CASE WHEN o.relay_light THEN {value} END;

-- name: sequence
-- The sequence behind the order column's default or identity, and whether its ids may carry a floor.
SELECT s.seqrelid, s.seqrelid::regclass::text, s.seqcache, s.seqincrement,
       has_sequence_privilege(s.seqrelid, 'SELECT, USAGE'),
       (SELECT ARRAY[nspname, relname] FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = s.seqrelid)
FROM pg_attribute a
LEFT JOIN pg_attrdef d ON (d.adrelid, d.adnum) = (a.attrelid, a.attnum)
JOIN pg_sequence s ON s.seqrelid IN (
    SELECT refobjid FROM pg_depend
    WHERE classid = 'pg_attrdef'::regclass AND objid = d.oid AND refclassid = 'pg_class'::regclass
      AND pg_get_expr(d.adbin, d.adrelid) ~ '^nextval\([^()]*\)$'
    UNION ALL
    SELECT objid FROM pg_depend
    WHERE classid = 'pg_class'::regclass AND refobjid = a.attrelid AND refobjsubid = a.attnum AND deptype = 'i')
WHERE a.attrelid = %(oid)s AND a.attname = %(column)s;

-- name: add_order_column
-- The default comes second, because a new column with a volatile one rewrites the table. Without the grant,
-- every role but the owner would fail to insert.
BEGIN;
SET LOCAL lock_timeout = '2s';
ALTER TABLE {table} ADD COLUMN relay_seq bigint;
CREATE SEQUENCE {sequence} OWNED BY {table}.relay_seq;
GRANT USAGE ON SEQUENCE {sequence} TO PUBLIC;
ALTER TABLE {table} ALTER COLUMN relay_seq SET DEFAULT nextval({sequence_name});
COMMIT;

-- name: check_values
-- Reads no row, and needs no right on the table.
SELECT now() AT TIME ZONE {zone}, {values};

-- name: check_hashable
SELECT hash_array_extended(ARRAY[NULL::{type}], 0);

-- name: number_rows
-- Counts down from zero, so that these rows come before every row that drew from the sequence.
UPDATE {table} AS o SET {column} = -numbered.place
FROM (SELECT tableoid, ctid, row_number() OVER (ORDER BY {age} DESC, ctid DESC) AS place
      FROM {table} AS o WHERE o.{column} IS NULL AND {pending}) AS numbered
WHERE (o.tableoid, o.ctid) = (numbered.tableoid, numbered.ctid);

-- name: lane_index
(({lane}), ({order})) WHERE {pending};
