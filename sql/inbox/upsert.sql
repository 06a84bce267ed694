-- The upsert handler. Column number i of the settings is c<i> here, and has<i> says that the event gives it.

-- name: begin
-- The savepoint needs no RELEASE: it ends with the enclosing attempt's savepoint.
SET LOCAL TimeZone = 'UTC';
SAVEPOINT relay_upsert;

-- name: undo
ROLLBACK TO relay_upsert;

-- name: sent
-- OFFSET 0 keeps the payload from being parsed once for each column.
(SELECT place, {sources} FROM unnest({arrays}) WITH ORDINALITY AS sent({names}, place) OFFSET 0) event;

-- name: incoming
SELECT place, {typed} FROM {sent} WHERE {required};

-- name: typed
{typed} AS {name}, {value} IS NOT NULL AS {has};

-- name: required
CASE WHEN {value} IS NULL THEN {schema}.refuse({message}) ELSE true END;

-- name: upsert
-- The result is that of applying the events one by one: an event counts if its version is above the row's
-- and above every earlier one of its key, and each column takes the last value that such an event gives.
-- Existing rows are updated, not upserted, so a column that no event gives is never written with an old value.
-- Returns how many events counted, whether a row that was found could not be updated, and which events those were.
WITH incoming AS MATERIALIZED ({incoming}),
newer AS (
    SELECT i.*, stored.found, stored.version AS stored_version
    FROM ({ranked}) i
    LEFT JOIN LATERAL (SELECT true AS found, {stored_version} AS version FROM {table} t WHERE {same_key} LIMIT 1 {lock})
         stored ON true
    WHERE {is_newer}
),
folded AS MATERIALIZED (
    SELECT {keys}, bool_or(found) AS found, max(stored_version) AS stored_version, count(*) AS events, {last_values}
    FROM newer GROUP BY {keys}
),
updated AS ({update}),
inserted AS (
    INSERT INTO {table} ({columns}) OVERRIDING SYSTEM VALUE SELECT {new_values} FROM folded i WHERE i.found IS NULL
)
SELECT coalesce(sum(events), 0), count(found) > (SELECT count(*) FROM updated), {places} FROM folded;

-- name: update
UPDATE {table} t SET {assignments} FROM folded i WHERE i.found AND {same_key} AND {unchanged} RETURNING 1;

-- name: only_lock
-- For a table in which there is nothing to set: its only column is a key that is always generated.
SELECT FROM {table} t, folded i WHERE i.found AND {same_key} FOR NO KEY UPDATE OF t;

-- name: places
ARRAY(SELECT place FROM newer ORDER BY place);

-- name: ranked
SELECT *, max({version}) OVER (PARTITION BY {keys} ORDER BY place ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)
          AS earlier_version
FROM incoming;

-- name: is_newer
coalesce(i.{version} > i.earlier_version, true) AND coalesce(i.{version} > stored.version, true);

-- name: unchanged
{stored_version} IS NOT DISTINCT FROM i.stored_version;

-- name: last_value
-- The two arrays are in the same order, whichever that is. An ORDER BY in here would sort once for each key.
(array_agg({value}{as_text}))[array_position(array_agg(place), max(place) FILTER (WHERE {has}))]::{type} AS {value},
bool_or({has}) AS {has};

-- name: given_or
CASE WHEN i.{has} THEN i.{name} ELSE {otherwise} END;

-- name: delete
-- Returns how many of the events were not newer than their row. Foreign keys are checked after the whole statement.
WITH incoming AS MATERIALIZED ({incoming}),
deleted AS (DELETE FROM {table} t USING incoming i WHERE {same_key} AND {grows} RETURNING {parent_columns})
{orphans}
SELECT count(*) FROM incoming i JOIN {table} t ON {same_key} WHERE NOT ({grows});

-- name: orphans
, {name} AS (DELETE FROM {child} c USING deleted t WHERE {same_parent});

-- name: unless_tombstone
CASE WHEN tombstone THEN true ELSE {test} END;

-- name: last_arrays
-- Each parent's last event that has the array.
SELECT DISTINCT ON ({keys}) {typed_keys}, event.* FROM {sent} WHERE {array} IS NOT NULL ORDER BY {keys}, place DESC;

-- name: delete_children
WITH parents AS MATERIALIZED ({last_arrays}),
deleted AS (DELETE FROM {child} c USING parents i JOIN {table} t ON {same_key} WHERE {same_parent})
SELECT 1;

-- name: insert_children
WITH parents AS MATERIALIZED ({last_arrays}),
items AS MATERIALIZED (
    SELECT place, index, {keys}, {typed}
    FROM parents, LATERAL (
        SELECT item, (ordinal - 1)::int AS index
        FROM jsonb_array_elements(
            CASE jsonb_typeof({array}) WHEN 'array' THEN {array} WHEN 'null' THEN jsonb_build_array()
            ELSE to_jsonb({schema}.refuse({message})) END
        ) WITH ORDINALITY AS elements(item, ordinal)
    ) element
),
inserted AS (
    INSERT INTO {child} ({columns}) OVERRIDING SYSTEM VALUE
    SELECT {new_values} FROM items i JOIN {table} t ON {same_key} ORDER BY i.place, i.index
)
SELECT 1;

-- name: grows
coalesce(i.{name} > t.{column}, true);

-- name: phases
-- For each event, how many deletes of its key come before it.
SELECT array_agg(phase ORDER BY place)
FROM (SELECT place, count(*) FILTER (WHERE {deletes})
                    OVER (PARTITION BY {keys} ORDER BY place ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS phase
      FROM {sent}) counted;

-- name: deletes
(tombstone OR event_type = ANY ({types}::text[]));

-- name: column_text
-- For a value of a schema's type that the payload's JSON would give wrongly. See column_text.py.
(column_texts ->> {number}::text);

-- name: item_text
(column_texts -> {number}::text ->> index);

-- name: text_or
coalesce({text}::{type}, {otherwise});

-- name: epoch_of
-- Days are added apart, since an interval is multiplied as a float.
(timestamptz 'epoch' + div({count}::numeric * {unit}, 86400000000) * interval '1 day'
                     + round(mod({count}::numeric * {unit}, 86400000000)) * interval '1 microsecond')::{type};

-- name: bit_of
-- Debezium sends a single bit as a boolean.
CASE {value} WHEN 'true' THEN '1' WHEN 'false' THEN '0' ELSE {value} END;

-- name: path
({object} #> {path}::text[]);

-- name: if_null
-- Everything below a null is null, not absent.
CASE WHEN {value} = 'null' THEN 'null'::jsonb END;

-- name: member
({object} -> {name}::text);

-- name: scalar_member
({object} ->> {name}::text);

-- name: scalar_of
({value} #>> ARRAY[]::text[]);

-- name: json_of
nullif({value}, 'null')::{type};

-- name: array_of
CASE WHEN jsonb_typeof({value} -> 0) = 'array' THEN {schema}.array_literal({value})::{type}
     WHEN {value} <> 'null' THEN ARRAY(SELECT jsonb_array_elements_text({value}))::{type} END;

-- name: json_array_of
-- An array inside it is one of its JSON values.
CASE WHEN {value} <> 'null' THEN ARRAY(SELECT jsonb_array_elements_text({value}))::{type} END;

-- name: text_of
convert_from({value}, 'UTF8');

-- name: utc_of
({value}::timestamptz AT TIME ZONE 'UTC');

-- name: defaults
SELECT attname, coalesce(pg_get_expr(adbin, adrelid), (SELECT typdefault FROM pg_type WHERE oid = atttypid))
FROM pg_attribute LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
WHERE attrelid = %(oid)s AND attnum > 0;
