-- Floors: in each lane, an id at or below which every row is published or held.

-- name: bottom
'-9223372036854775808'::bigint;

-- name: basis
-- Changes with a restart or failover, with a restore or any change to the sequence, and with the settings.
concat_ws('/', date_part('epoch', pg_postmaster_start_time()), pg_relation_filenode({sequence}::oid),
          {fingerprint});

-- name: stored_floors
(SELECT floors FROM {schema}.outboxes
 WHERE outbox = {outbox} AND floor_basis = {basis} AND pg_sequence_last_value({sequence}::oid) >= ALL (floors));

-- name: no_floors
(NULL::bigint[]);

-- name: sequence_state
SELECT pg_sequence_last_value(seqrelid), {basis}
FROM pg_sequence WHERE seqrelid = {sequence}::oid AND seqcache = 1 AND seqincrement = 1;

-- name: sequence_holders
-- nextval locks its sequence until the transaction ends. A prepared transaction has no pid.
SELECT virtualtransaction, pid IS NULL FROM pg_locks
WHERE locktype = 'relation' AND relation = {sequence}::oid AND pid IS DISTINCT FROM pg_backend_pid()
  AND database = (SELECT oid FROM pg_database WHERE datname = current_database());

-- name: possible_floors
-- For each lane: its floor, how far it is published or held, and whether the read stopped only at its limit of rows.
-- Rows that all share one id cannot be passed in steps, so there the lane ends.
-- A stored floor above our horizon was safe for whoever stored it. A sweep starts at `swept`, and so finds a ready
-- row under a floor. No read starts above the floor, which a release may have dropped meanwhile.
SELECT generation, {basis}, floors IS NOT NULL, {floors}, found.reached, found.cut_short
FROM {schema}.outboxes, (
    SELECT array_agg(coalesce(stop.id - 1, l.ceiling) ORDER BY l.lane) AS reached,
           array_agg(stop.is_ready IS FALSE AND stop.id - 1 > l.start ORDER BY l.lane) AS cut_short
    FROM (SELECT lane, least(floor, (%(swept)s::bigint[])[lane + 1]) AS start,
                 greatest(floor, %(horizon)s::bigint) AS ceiling
          FROM generate_series(0, {last_lane}) AS lane, coalesce({floors}[lane + 1], {bottom}) AS floor OFFSET 0) l
    LEFT JOIN LATERAL (
        SELECT id, is_ready
        FROM (SELECT {order} AS id, {has_no_hold} AS is_ready,
                     row_number() OVER (ORDER BY {order} ROWS CURRENT ROW) AS place
              FROM {table} o WHERE {lane} = l.lane AND {pending} AND {order} > l.start AND {order} <= l.ceiling
              ORDER BY {order} LIMIT %(rows)s::int) passed
        WHERE is_ready OR place = %(rows)s::int LIMIT 1
    ) stop ON true
) found
WHERE outbox = {outbox};

-- name: store_floors
UPDATE {schema}.outboxes SET generation = generation + 2, floors = %(floors)s::bigint[], floor_basis = %(basis)s
WHERE outbox = {outbox} AND generation = %(generation)s;

-- name: floor_generation
SELECT generation FROM {schema}.outboxes WHERE outbox = {outbox};

-- name: raise_over_batch
-- Lowers none, and so leaves the generation alone. It waits for nobody: the next batch makes up for a miss.
UPDATE {schema}.outboxes
SET floors = ARRAY(SELECT greatest(old, new)
                   FROM unnest(floors, %(floors)s::bigint[]) WITH ORDINALITY AS lane(old, new, place) ORDER BY place)
WHERE outbox = (
    SELECT outbox FROM {schema}.outboxes
    WHERE outbox = {outbox} AND generation = %(generation)s AND floor_basis = %(basis)s AND {floors} IS NOT NULL
      AND EXISTS (SELECT FROM unnest(floors, %(floors)s::bigint[]) AS lane(old, new) WHERE new >= old + %(least)s)
    FOR NO KEY UPDATE SKIP LOCKED);
