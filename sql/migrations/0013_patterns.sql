-- One row for each topic pattern that a sink has started with. first_topics maps the name of each topic that matched
-- at that first start to its id, and never changes: any other matching topic is new, and is read from its beginning.
-- in_use and consumer_group are as of the sink's latest start, for commands that lack its settings.
CREATE TABLE {schema}.sink_patterns (
    sink text NOT NULL,
    pattern text NOT NULL,
    first_topics jsonb NOT NULL,
    consumer_group text NOT NULL,
    in_use boolean NOT NULL DEFAULT true,
    since timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (sink, pattern)
);

-- A sink that is named here and has no offsets may not start: without its dedup records it would apply everything again.
CREATE TABLE {schema}.retired_sinks (
    sink text PRIMARY KEY,
    at timestamptz NOT NULL DEFAULT now()
);

-- Every sink reads both when it starts, also under a role that was set up by a script older than these tables.
-- They hold only names, and USAGE on the schema is still needed.
GRANT SELECT ON {schema}.sink_patterns, {schema}.retired_sinks TO PUBLIC;

-- Whoever may run a sink today may give it a pattern.
DO $grants$
DECLARE
    offsets regclass := (SELECT pg_typeof(NULL::{schema}.offsets)::text);
    patterns regclass := (SELECT pg_typeof(NULL::{schema}.sink_patterns)::text);
    retired regclass := (SELECT pg_typeof(NULL::{schema}.retired_sinks)::text);
    given record;
BEGIN
    FOR given IN
        SELECT privilege_type, CASE WHEN grantee = 0 THEN 'PUBLIC' ELSE grantee::regrole::text END AS role
        FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner))) WHERE oid = offsets
    LOOP
        EXECUTE format('GRANT %s ON %s, %s TO %s', given.privilege_type, patterns, retired, given.role);
    END LOOP;
END $grants$;
