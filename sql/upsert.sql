-- The upsert handler. Column number i of the settings is c<i> here, and has<i> says that the event gives it.

-- name: in_utc
SET LOCAL TimeZone = 'UTC';

-- name: incoming
-- OFFSET 0 keeps the payload from being parsed once for each column.
SELECT place, {typed}
FROM (SELECT place, {sources} FROM unnest({arrays}) WITH ORDINALITY AS sent({names}, place) OFFSET 0) event
WHERE {required};

-- name: required
CASE WHEN {value} IS NULL THEN {schema}.refuse({message}) ELSE true END;

-- name: upsert
-- The result is that of applying the events one by one: an event counts if its version is above the row's
-- and above every earlier one of its key, and each column takes the last value that such an event gives.
-- Existing rows are updated, not upserted, so a column that no event gives is never written with an old value.
WITH incoming AS MATERIALIZED ({incoming}),
newer AS (
    SELECT i.*, old.found
    FROM ({ranked}) i
    LEFT JOIN LATERAL (SELECT true AS found, {stored_version} AS version FROM {table} t WHERE {same_key} LIMIT 1) old ON true
    WHERE {is_newer}
),
folded AS MATERIALIZED (
    SELECT {keys}, bool_or(found) AS found, count(*) AS events, {last_values} FROM newer GROUP BY {keys}
),
updated AS (UPDATE {table} t SET {assignments} FROM folded i WHERE i.found AND {same_key} AND {grows} RETURNING i.events),
inserted AS (INSERT INTO {table} ({columns}) SELECT {new_values} FROM folded i WHERE i.found IS NULL)
SELECT (SELECT coalesce(sum(events), 0) FROM updated) + (SELECT coalesce(sum(events), 0) FROM folded WHERE found IS NULL);

-- name: ranked
SELECT *, max({version}) OVER (PARTITION BY {keys} ORDER BY place ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)
          AS earlier_version
FROM incoming;

-- name: is_newer
coalesce(i.{version} > i.earlier_version, true) AND coalesce(i.{version} > old.version, true);

-- name: last_value
(array_agg({value}{as_text} ORDER BY place DESC) FILTER (WHERE {has}))[1]::{type} AS {value}, bool_or({has}) AS {has};

-- name: delete
-- Returns how many tombstones were not newer than their row.
WITH incoming AS MATERIALIZED ({incoming}),
deleted AS (DELETE FROM {table} t USING incoming i WHERE {same_key} AND {grows})
SELECT count(*) FROM incoming i JOIN {table} t ON {same_key} WHERE NOT ({grows});

-- name: path
(payload #> {path}::text[]);

-- name: scalar_of
({value} #>> ARRAY[]::text[]);

-- name: json_of
nullif({value}, 'null')::{type};

-- name: array_of
CASE WHEN {value} <> 'null' THEN ARRAY(SELECT jsonb_array_elements_text({value}))::{type} END;

-- name: utc_of
({value}::timestamptz AT TIME ZONE 'UTC');

-- name: defaults
SELECT attname, coalesce(pg_get_expr(adbin, adrelid), (SELECT typdefault FROM pg_type WHERE oid = atttypid))
FROM pg_attribute LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
WHERE attrelid = %(oid)s AND attnum > 0;
