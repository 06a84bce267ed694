-- For a payload column that holds the number of a large object.

-- name: add_copy
-- One transaction, because a row left without its copy would be sent as a tombstone. Published rows get one too,
-- for a replay, if their object still exists. The trigger runs as the writer, who owns the object. `emit` writes
-- the copy alone, so the number must be optional.
BEGIN;
SET LOCAL lock_timeout = '2s';
ALTER TABLE {table} ADD COLUMN relay_payload bytea, ALTER COLUMN {column} DROP NOT NULL;
CREATE FUNCTION {function}() RETURNS trigger LANGUAGE plpgsql AS {body};
CREATE TRIGGER relay_payload BEFORE INSERT OR UPDATE OF {column} ON {table}
    FOR EACH ROW WHEN (NEW.{column} IS NOT NULL) EXECUTE FUNCTION {function}();
UPDATE {table} AS o SET relay_payload = lo_get(o.{column}::oid)
WHERE {pending} OR o.{column}::oid IN (SELECT oid FROM pg_largeobject_metadata);
COMMIT;

-- name: trigger_body
BEGIN NEW.relay_payload := lo_get(NEW.{column}::oid); RETURN NEW; END;
