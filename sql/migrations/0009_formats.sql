-- What outbox.key_path, nested arrays in an upsert, and emit() with bytes need. It changes no table.

-- The key in JSON that a text column holds. The lane index calls this, so text that is not JSON must give NULL:
-- an error would fail the application's insert.
CREATE FUNCTION {schema}.json_key(document text, path text[]) RETURNS text LANGUAGE plpgsql IMMUTABLE STRICT AS $$
BEGIN
    RETURN document::json #>> path;
EXCEPTION WHEN data_exception OR program_limit_exceeded THEN
    RETURN NULL;
END $$;

-- A JSON array of arrays, as the text of an array with as many dimensions.
CREATE FUNCTION {schema}.array_literal(nested jsonb) RETURNS text
LANGUAGE plpgsql IMMUTABLE STRICT SET search_path = {schema} AS $$
BEGIN
    RETURN chr(123) || coalesce((
        SELECT string_agg(CASE jsonb_typeof(element)
            WHEN 'array' THEN array_literal(element)
            WHEN 'null' THEN 'NULL'
            ELSE '"' || replace(replace(element #>> ARRAY[]::text[], E'\\', E'\\\\'), '"', E'\\"') || '"'
        END, ',' ORDER BY place)
        FROM jsonb_array_elements(nested) WITH ORDINALITY AS elements(element, place)
    ), '') || chr(125);
END $$;

-- The first argument of the emit() that takes bytes. PostgreSQL prefers text to it, so a call whose payload is a
-- quoted literal or NULL still goes to the emit() that takes jsonb, and is not ambiguous.
CREATE DOMAIN {schema}.aggregate_type AS text;
