-- What shows that the publisher does not get to see every row of its outbox.

-- name: leaves
SELECT relid::oid FROM pg_partition_tree({oid}::oid) WHERE isleaf
UNION SELECT oid FROM pg_class WHERE oid = {oid}::oid AND relkind = 'r';

-- name: partitions
-- In the order of deletes.Counters. Functions, since pg_stat_all_tables would be computed for every table.
SELECT relid::text, ARRAY[
    pg_stat_get_tuples_inserted(relid), pg_stat_get_tuples_updated(relid), pg_stat_get_tuples_deleted(relid),
    pg_stat_get_live_tuples(relid),
    pg_stat_get_vacuum_count(relid) + pg_stat_get_autovacuum_count(relid)
    + pg_stat_get_analyze_count(relid) + pg_stat_get_autoanalyze_count(relid)]
FROM ({leaves}) leaf;

-- name: reads
-- The live rows fetched through each lane index. A partition that is added later names its index by itself.
SELECT indexrelid::text, pg_stat_get_tuples_fetched(indexrelid)
FROM pg_index
WHERE indrelid IN ({leaves})
  AND (SELECT relname FROM pg_class WHERE oid = coalesce(pg_partition_root(indexrelid), indexrelid)) ~ '^relay_lanes_';

-- name: ledger
SELECT own_deletes, pg_stat_get_tuples_inserted({audit}::regclass),
       (SELECT date_part('epoch', stats_reset) FROM pg_stat_database WHERE datname = current_database()),
       date_part('epoch', clock_timestamp())
FROM {schema}.outboxes WHERE outbox = {outbox};

-- name: stored
SELECT foreign_deletes, delete_checkpoint FROM {schema}.outboxes WHERE outbox = {outbox};

-- name: advance
-- Of several publishers that judged the same span, one counts it.
UPDATE {schema}.outboxes SET foreign_deletes = foreign_deletes + %(lost)s, delete_checkpoint = %(new)s::jsonb
WHERE outbox = {outbox} AND delete_checkpoint IS NOT DISTINCT FROM %(old)s::jsonb;

-- name: clear
UPDATE {schema}.outboxes SET foreign_deletes = 0, delete_checkpoint = %(new)s::jsonb WHERE outbox = {outbox};

-- name: count_own
UPDATE {schema}.outboxes SET own_deletes = own_deletes + %(rows)s WHERE outbox = %(outbox)s;

-- name: is_filtered
-- The role, whether it is the one that is connected, and whether row security applies to it.
SELECT rolname, rolname = current_user,
       relrowsecurity AND NOT (rolsuper OR rolbypassrls)
       AND (relforcerowsecurity OR NOT pg_has_role(r.oid, relowner, 'USAGE'))
FROM pg_roles r, pg_class c WHERE rolname = coalesce(%(role)s, current_user) AND c.oid = {oid}::oid;

-- name: policies
SELECT polname, polcmd::text, polpermissive, pg_get_expr(polqual, polrelid), pg_get_expr(polwithcheck, polrelid),
       EXISTS (SELECT FROM unnest(polroles) AS member
               WHERE CASE WHEN member = 0 THEN true ELSE pg_has_role(%(role)s, member, 'USAGE') END)
FROM pg_policy WHERE polrelid = {oid}::oid ORDER BY polname;

-- name: read_only
SET TRANSACTION READ ONLY;

-- name: size
SELECT coalesce(sum(pg_stat_get_live_tuples(relid)), 0)::bigint,
       coalesce(sum(pg_relation_size(relid)), 0)::bigint / current_setting('block_size')::int
FROM ({leaves}) leaf;

-- name: visible
SELECT count(*) FROM {table} TABLESAMPLE SYSTEM (%(percent)s::real);
