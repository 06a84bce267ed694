-- The state of an outbox with transactional = true. Such an outbox adds 64 to the lane numbers of its lanes and holds,
-- so a publisher without the setting, of any release, finds nothing to claim or retry. It also has a lane 127, since
-- the first release starts only if it counts 32 lanes. That release raises generation by 1, and later ones by 2: the
-- constraint stops one that was left running, and tells it why.
ALTER TABLE {schema}.outboxes
    ADD COLUMN transactional boolean NOT NULL DEFAULT false,
    ADD CONSTRAINT outbox_is_transactional_so_stop_this_publisher CHECK (NOT transactional OR mod(generation, 2) = 0);

-- One row for each transactional outbox. identity is part of its transactional ids and groups, and home says which
-- database that identity was made for. token is drawn anew by each publisher that takes over, which then keeps an
-- advisory lock on it. stopped says why publishing waits for an operator.
CREATE TABLE {schema}.owners (
    outbox text PRIMARY KEY REFERENCES {schema}.outboxes ON DELETE CASCADE,
    identity uuid NOT NULL DEFAULT gen_random_uuid(),
    home text NOT NULL,
    token bigint,
    publisher text,
    since timestamptz,
    stopped text
);

-- The last batch of each of the owner's senders. It is 'open' from before its Kafka commit until its rows are
-- 'settled' or it is found 'aborted'. An operator can declare it 'committed'. Its number is committed in Kafka as an
-- offset of partition 0 of the first of its records' topics. checksums has four bytes for each row's event id.
-- A new row replaces the last, so that no lookup visits the dead rows that an open snapshot keeps.
CREATE TABLE {schema}.intents (
    outbox text NOT NULL REFERENCES {schema}.owners ON DELETE CASCADE,
    sender text NOT NULL,
    number bigint NOT NULL,
    state text NOT NULL CHECK (state IN ('open', 'committed', 'settled', 'aborted')),
    token bigint,
    producer integer NOT NULL DEFAULT 0,
    transactional_id text,
    records jsonb NOT NULL DEFAULT '[]',
    ids bigint[] NOT NULL DEFAULT ARRAY[]::bigint[],
    checksums bytea NOT NULL DEFAULT '',
    PRIMARY KEY (outbox, sender, number)
);
ALTER TABLE {schema}.intents ALTER checksums SET STORAGE EXTERNAL, ALTER ids SET STORAGE EXTERNAL;
