-- Idempotency keys. docs/idempotency.md describes the two functions.

-- Always empty. A running key refers to it by a deferred constraint, so no transaction can commit one.
CREATE TABLE {schema}.idempotency_unfinished (
    running boolean PRIMARY KEY CHECK (false)
);

CREATE TABLE {schema}.idempotency_keys (
    scope text COLLATE "C" NOT NULL,
    key text COLLATE "C" NOT NULL,
    request_hash bytea NOT NULL,
    status text NOT NULL CHECK (status IN ('running', 'finished')),
    response jsonb,
    created_at timestamptz NOT NULL DEFAULT now(),
    finished_at timestamptz,
    expires_at timestamptz,
    running boolean GENERATED ALWAYS AS (nullif(status = 'running', false)) STORED
        CONSTRAINT call_idempotency_finish_in_the_same_transaction
        REFERENCES {schema}.idempotency_unfinished DEFERRABLE INITIALLY DEFERRED,
    PRIMARY KEY (scope, key)
);
CREATE INDEX idempotency_keys_expiry ON {schema}.idempotency_keys (expires_at) WHERE expires_at IS NOT NULL;

-- Other transactions cannot see a running key, and inserting it again would wait. The advisory lock lets them
-- know at once, and ends with the transaction, however that ends.
CREATE FUNCTION {schema}.idempotency_begin(
    scope text, key text, request text, keep interval DEFAULT '24 hours',
    OUT repeated boolean, OUT response jsonb
) LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    hash bytea := sha256(convert_to(request, 'UTF8'));
    stored record;
BEGIN
    IF (octet_length(scope) BETWEEN 1 AND 255 AND octet_length(key) BETWEEN 1 AND 1024) IS NOT TRUE THEN
        PERFORM {schema}.refuse('idempotency_begin: a scope has 1 to 255 bytes, and a key 1 to 1,024');
    ELSIF request IS NULL THEN
        PERFORM {schema}.refuse('idempotency_begin: request is NULL. Pass the text that a repeat must match');
    ELSIF keep <= interval '0' THEN
        PERFORM {schema}.refuse('idempotency_begin: keep must be above zero, or NULL to keep the key for ever');
    END IF;
    LOOP
        -- Before the lock, so that repeats of a finished request never stand in each other's way.
        SELECT k.status, k.request_hash, k.response INTO stored
        FROM {schema}.idempotency_keys k WHERE k.scope = scope AND k.key = key;
        IF stored.status = 'finished' THEN
            IF stored.request_hash <> hash THEN
                RAISE 'this idempotency key was used with another request'
                    USING ERRCODE = 'RL422', HINT = 'Give each new request a new key.';
            END IF;
            repeated := true;
            response := stored.response;
            RETURN;
        END IF;
        IF FOUND OR NOT pg_try_advisory_xact_lock(hashtextextended(key, hashtextextended(scope, 0))) THEN
            RAISE 'the first request with this idempotency key is still running'
                USING ERRCODE = 'RL409', HINT = 'Send it again later.';
        END IF;
        INSERT INTO {schema}.idempotency_keys (scope, key, request_hash, status, expires_at)
        VALUES (scope, key, hash, 'running', now() + keep)
        ON CONFLICT DO NOTHING;
        EXIT WHEN FOUND;
    END LOOP;
    -- A caller whose host vanishes would otherwise keep the key until TCP gives up, which takes hours.
    IF current_setting('idle_in_transaction_session_timeout') = '0' THEN
        PERFORM set_config('idle_in_transaction_session_timeout', '1min', true);
    END IF;
    repeated := false;
END $$;

CREATE FUNCTION {schema}.idempotency_finish(scope text, key text, response jsonb)
RETURNS jsonb LANGUAGE plpgsql AS $$
#variable_conflict use_variable
BEGIN
    UPDATE {schema}.idempotency_keys k
    SET status = 'finished', response = response, finished_at = clock_timestamp()
    WHERE k.scope = scope AND k.key = key AND k.status = 'running';
    IF NOT FOUND THEN
        PERFORM {schema}.refuse('idempotency_finish: this transaction has not begun this key, or has finished it');
    END IF;
    RETURN response;
END $$;
