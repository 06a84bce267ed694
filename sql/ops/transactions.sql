-- `relay transactions reset`.

-- name: lock_owner
-- Waits for an intent that is being written, and keeps any publisher from taking over until the commit.
SELECT identity::text, token FROM {schema}.owners WHERE outbox = %(outbox)s FOR UPDATE;

-- name: decide
UPDATE {schema}.intents SET state = %(state)s
WHERE outbox = %(outbox)s AND sender = %(sender)s AND number = %(number)s AND state = 'open';
