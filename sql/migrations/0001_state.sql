-- The relay's own state. The application's tables are set up by `relay migrate` around this file.

-- A floor is an order value at or below which every row of its lane is published or held. Floors count only
-- while floor_basis still describes the server, the sequence and the settings. Every write that may lower them
-- raises generation, so that floors worked out before a release are never stored after it.
CREATE TABLE {schema}.outboxes (
    outbox text PRIMARY KEY,
    emit_function text NOT NULL UNIQUE,
    floors bigint[],
    floor_basis text,
    generation bigint NOT NULL DEFAULT 0
);

-- These rows are only ever locked: holding one is the right to publish that lane.
CREATE TABLE {schema}.lanes (
    outbox text NOT NULL REFERENCES {schema}.outboxes ON DELETE CASCADE,
    lane integer NOT NULL,
    PRIMARY KEY (outbox, lane)
);

-- Shared by all outboxes of the database, which must agree on where a key goes.
CREATE TABLE {schema}.pins (
    topic text PRIMARY KEY,
    topic_id text NOT NULL,
    partitions integer NOT NULL CHECK (partitions > 0),
    paused_until timestamptz,
    pinned_at timestamptz NOT NULL DEFAULT now()
);

-- One row for each (topic, aggregate) whose events must stay in the outbox. Its event is tried or discarded
-- under its lane's lock. head is the order value of that event, which is 'parked' (it is bad), 'locked'
-- (another transaction has its row) or 'waiting' (for its topic, or for one partition if that is not -1).
CREATE TABLE {schema}.outbox_holds (
    outbox text NOT NULL,
    hold bytea NOT NULL,
    lane integer NOT NULL,
    head bigint NOT NULL,
    state text NOT NULL CHECK (state IN ('parked', 'locked', 'waiting')),
    topic text NOT NULL,
    partition integer NOT NULL,
    aggregate_id text,
    event_id text,
    error text NOT NULL,
    attempts integer NOT NULL,
    since timestamptz NOT NULL DEFAULT now(),
    retry_at timestamptz,
    PRIMARY KEY (outbox, hold)
);
CREATE INDEX outbox_holds_due ON {schema}.outbox_holds (outbox, retry_at) WHERE retry_at IS NOT NULL;
CREATE INDEX outbox_holds_parked ON {schema}.outbox_holds (outbox, since) WHERE state = 'parked';
CREATE INDEX outbox_holds_waiting ON {schema}.outbox_holds (outbox, topic, partition, lane)
    WHERE state = 'waiting';

-- Event ids of records below pruned_below may have been forgotten. gap says why a partition is stopped.
CREATE TABLE {schema}.offsets (
    sink text NOT NULL,
    topic text NOT NULL,
    partition integer NOT NULL,
    topic_id text NOT NULL,
    next_offset bigint NOT NULL,
    pruned_below bigint NOT NULL DEFAULT 0,
    gap text,
    updated_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (sink, topic, partition)
);

-- One row for each (topic, aggregate) that has events in sink_events. A batch, a retry and a discard take
-- turns by locking it. While error is set, the hold's oldest event is parked and the rest are held; while it
-- is NULL, they are all being released.
CREATE TABLE {schema}.sink_holds (
    sink text NOT NULL,
    hold bytea NOT NULL,
    error text,
    attempts integer NOT NULL,
    since timestamptz NOT NULL DEFAULT now(),
    retry_at timestamptz,
    PRIMARY KEY (sink, hold)
);
CREATE INDEX sink_holds_due ON {schema}.sink_holds (sink, retry_at) WHERE retry_at IS NOT NULL;

-- Parked and held records, as bytes. A discarded one stays, without hold and content, so that a repeat of it
-- is still a duplicate. corrected_value is an operator's replacement for value.
CREATE TABLE {schema}.sink_events (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    sink text NOT NULL,
    event_id text NOT NULL,
    hold bytea,
    aggregate_id text,
    event_type text,
    topic text NOT NULL,
    partition integer NOT NULL,
    kafka_offset bigint NOT NULL,
    kafka_timestamp bigint NOT NULL,
    key bytea,
    value bytea,
    corrected_value bytea,
    header_names bytea[],
    header_values bytea[],
    received_at timestamptz NOT NULL DEFAULT now(),
    UNIQUE (sink, event_id)
);
CREATE INDEX sink_events_by_hold ON {schema}.sink_events (sink, hold, id) WHERE hold IS NOT NULL;

-- The highest sequence applied for each (topic, aggregate), for sinks that check order.
CREATE TABLE {schema}.sink_sequences (
    sink text NOT NULL,
    aggregate bytea NOT NULL,
    sequence bigint NOT NULL,
    PRIMARY KEY (sink, aggregate)
);

CREATE TABLE {schema}.audit (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    at timestamptz NOT NULL DEFAULT now(),
    actor text NOT NULL,
    action text NOT NULL,
    subject text NOT NULL,
    reason text,
    detail jsonb NOT NULL
);

CREATE FUNCTION {schema}.refuse(message text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RAISE invalid_parameter_value USING MESSAGE = message;
END $$;

-- A version 7 UUID. Ids that grow with time keep the indexes on them compact.
CREATE FUNCTION {schema}.new_event_id() RETURNS uuid LANGUAGE sql VOLATILE AS $$
    SELECT (lpad(to_hex((date_part('epoch', clock_timestamp()) * 1000)::bigint), 12, '0')
            || '7' || substr(gen_random_uuid()::text, 16))::uuid
$$;
