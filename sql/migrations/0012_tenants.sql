-- The table names that emit looks for on its caller's search_path. Once there is one, emit, emit_at and
-- cancel_scheduled belong to no outbox, and call the functions of the one that they find.
CREATE TABLE {schema}.searched_tables (name text PRIMARY KEY);
GRANT SELECT ON {schema}.searched_tables TO PUBLIC;
GRANT SELECT (outbox, emit_function) ON {schema}.outboxes TO PUBLIC;

-- What follows "emit" in the name of that outbox's function. A table that has the name, but has not been set up, hides
-- the ones behind it, as it would from a query.
CREATE FUNCTION {schema}.searched_function_suffix() RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    outboxes text[];
    functions text[];
BEGIN
    SELECT array_agg(outbox ORDER BY outbox),
           array_agg((SELECT emit_function FROM {schema}.outboxes o WHERE o.outbox = seen.outbox) ORDER BY outbox)
    INTO outboxes, functions
    FROM (SELECT (nspname || '.' || t.name) COLLATE "default" AS outbox,
                 rank() OVER (ORDER BY array_position(current_schemas(true), nspname)) AS place
          FROM {schema}.searched_tables t,
               LATERAL (SELECT (SELECT nspname FROM pg_catalog.pg_namespace WHERE oid = relnamespace) FROM pg_catalog.pg_class
                        WHERE oid = to_regclass(quote_ident(t.name)) OFFSET 0) found(nspname)) seen
    WHERE place = 1;
    IF outboxes IS NULL THEN
        PERFORM {schema}.refuse(format('emit: the search_path (%s) has no outbox. Set it to the tenant''s schema, and run `relay migrate` if that is new',
                                       current_setting('search_path')));
    ELSIF cardinality(outboxes) > 1 THEN
        PERFORM {schema}.refuse(format('emit: the search_path has several outboxes (%s). Call the function of one: %s',
                                       array_to_string(outboxes[:3], ', '), array_to_string(functions[:3], ', ')));
    ELSIF functions[1] IS NULL THEN
        PERFORM {schema}.refuse(format('emit: %s is not set up. Run `relay migrate`', outboxes[1]));
    END IF;
    RETURN substr(functions[1], 5);
END $$;
