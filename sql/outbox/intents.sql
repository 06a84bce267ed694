-- The owner of a transactional outbox, and its senders' intents.

-- name: home
-- Differs in a copy that was made by dump and restore, from a template or by pg_upgrade, but not on a standby.
concat_ws('/', (SELECT system_identifier FROM pg_control_system()),
          (SELECT oid FROM pg_database WHERE datname = current_database()),
          (SELECT tableoid FROM {schema}.outboxes LIMIT 1));

-- name: turn_on
UPDATE {schema}.outboxes SET transactional = true, generation = generation + 2 + mod(generation, 2) WHERE outbox = {outbox};
UPDATE {schema}.lanes SET lane = lane + {shift} WHERE outbox = {outbox} AND lane < {shift};
UPDATE {schema}.outbox_holds SET lane = lane + {shift} WHERE outbox = {outbox} AND lane < {shift};
INSERT INTO {schema}.lanes (outbox, lane) VALUES ({outbox}, {extra_lane}) ON CONFLICT DO NOTHING;
INSERT INTO {schema}.owners (outbox, home) VALUES ({outbox}, {home}) ON CONFLICT DO NOTHING;

-- name: turn_off
-- The rows of an open intent are still unpublished, so at worst they are sent again.
UPDATE {schema}.outboxes SET transactional = false WHERE outbox = {outbox};
DELETE FROM {schema}.lanes WHERE outbox = {outbox} AND lane = {extra_lane};
UPDATE {schema}.lanes SET lane = lane - {shift} WHERE outbox = {outbox} AND lane >= {shift};
UPDATE {schema}.outbox_holds SET lane = lane - {shift} WHERE outbox = {outbox} AND lane >= {shift};
DELETE FROM {schema}.owners WHERE outbox = {outbox};

-- name: durable_commit
SET LOCAL synchronous_commit = on;

-- name: owner
-- The lock is only tried: it ends with this statement, unless the caller is in a transaction.
SELECT identity::text, token, publisher, since, stopped, token IS NOT NULL AND NOT pg_try_advisory_xact_lock_shared(token)
FROM {schema}.owners WHERE outbox = {outbox};

-- name: is_copy
SELECT home <> {home} FROM {schema}.owners WHERE outbox = {outbox};

-- name: keep_token
SELECT pg_advisory_xact_lock(%(token)s::bigint);

-- name: has_token
SELECT EXISTS (SELECT FROM {schema}.owners WHERE outbox = {outbox} AND token = %(token)s::bigint AND stopped IS NULL);

-- name: take_over
-- Waits for an intent that is being written. No later one has the old token.
UPDATE {schema}.owners SET (token, publisher, since) = (%(token)s, %(publisher)s, now())
WHERE outbox = {outbox} AND token IS NOT DISTINCT FROM %(old_token)s::bigint AND stopped IS NULL;

-- name: add_senders
INSERT INTO {schema}.intents (outbox, sender, number, state)
SELECT {outbox}, sender, 0, 'settled' FROM unnest(%(senders)s::text[]) AS sender
EXCEPT SELECT outbox, sender, 0, 'settled' FROM {schema}.intents WHERE outbox = {outbox};

-- name: stop
UPDATE {schema}.owners SET stopped = %(why)s WHERE outbox = {outbox} AND token = %(token)s;

-- name: last_intents
SELECT sender, number, state, token, producer, transactional_id, records, ids, checksums
FROM {schema}.intents WHERE outbox = {outbox} ORDER BY sender;

-- name: write
-- Writes nothing unless this is the owner, and every sender's finished batches still are. If a crash has undone a
-- settlement, this batch may have the same rows. The commit makes those settlements durable, since it comes later in the log.
WITH owner AS (
    SELECT outbox FROM {schema}.owners
    WHERE outbox = {outbox} AND token = %(token)s::bigint AND stopped IS NULL
      AND NOT EXISTS (
          SELECT FROM jsonb_each_text(%(finished)s::jsonb) AS finished (sender, number)
          WHERE (SELECT state FROM {schema}.intents
                 WHERE outbox = {outbox} AND sender = finished.sender AND number = finished.number::bigint)
                IN ('open', 'committed')
      )
    FOR SHARE
), previous AS (
    DELETE FROM {schema}.intents
    WHERE outbox = (SELECT outbox FROM owner) AND sender = %(sender)s::text AND number = %(number)s::bigint - 1
      AND state IN ('settled', 'aborted')
    RETURNING outbox
)
INSERT INTO {schema}.intents (outbox, sender, number, state, token, producer, transactional_id, records, ids, checksums)
SELECT outbox, %(sender)s::text, %(number)s::bigint, 'open', %(token)s::bigint, %(producer)s::int,
       %(transactional_id)s::text, %(records)s::jsonb, %(ids)s::bigint[], decode(%(checksums)s::text, 'hex')
FROM previous
RETURNING number;

-- name: finish
UPDATE {schema}.intents SET state = %(state)s::text
WHERE outbox = {outbox} AND sender = %(sender)s::text AND number = %(number)s::bigint AND state IN ('open', 'committed')
RETURNING number;

-- name: check_writable
UPDATE {schema}.owners SET token = token WHERE false;
INSERT INTO {schema}.intents SELECT * FROM {schema}.intents WHERE false;
UPDATE {schema}.intents SET state = state WHERE false;
DELETE FROM {schema}.intents WHERE false;

-- name: reset
-- An open intent stays, for the next owner to resolve from its topics. Its producer may be the original's.
UPDATE {schema}.owners SET (identity, home, token, publisher, since, stopped) = (DEFAULT, {home}, NULL, NULL, NULL, NULL)
WHERE outbox = {outbox};
UPDATE {schema}.intents SET transactional_id = NULL WHERE outbox = {outbox};

-- name: assume
UPDATE {schema}.intents SET state = %(state)s WHERE outbox = {outbox} AND state = 'open';
