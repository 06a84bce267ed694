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
-- Returns how many events counted, and whether a row that was found could not be updated.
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
updated AS (UPDATE {table} t SET {assignments} FROM folded i WHERE i.found AND {same_key} AND {unchanged} RETURNING 1),
inserted AS (INSERT INTO {table} ({columns}) SELECT {new_values} FROM folded i WHERE i.found IS NULL)
SELECT coalesce(sum(events), 0), count(found) > (SELECT count(*) FROM updated) FROM folded;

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
-- Returns how many tombstones were not newer than their row.
WITH incoming AS MATERIALIZED ({incoming}),
deleted AS (DELETE FROM {table} t USING incoming i WHERE {same_key} AND {grows})
SELECT count(*) FROM incoming i JOIN {table} t ON {same_key} WHERE NOT ({grows});

-- name: grows
coalesce(i.{name} > t.{column}, true);

-- name: phases
-- For each event, how many tombstones of its key come before it.
SELECT array_agg(phase ORDER BY place)
FROM (SELECT place, count(*) FILTER (WHERE tombstone)
                    OVER (PARTITION BY {keys} ORDER BY place ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS phase
      FROM {sent}) counted;

-- name: either_key
CASE WHEN tombstone THEN {of_tombstone} ELSE {of_row} END;

-- name: path
(payload #> {path}::text[]);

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
CASE WHEN {value} <> 'null' THEN ARRAY(SELECT jsonb_array_elements_text({value}))::{type} END;

-- name: text_of
convert_from({value}, 'UTF8');

-- name: utc_of
({value}::timestamptz AT TIME ZONE 'UTC');

-- name: defaults
SELECT attname, coalesce(pg_get_expr(adbin, adrelid), (SELECT typdefault FROM pg_type WHERE oid = atttypid))
FROM pg_attribute LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
WHERE attrelid = %(oid)s AND attnum > 0;
