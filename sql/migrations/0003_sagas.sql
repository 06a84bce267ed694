-- A saga keeps a copy of its definition, so it finishes as it began, whatever is deployed meanwhile.
-- version counts its transitions: each is an update on condition that version is still what was read.
-- The columns from status to error are relay.saga.machine.State.
CREATE TABLE {schema}.saga_instance (
    saga_id text COLLATE "C" NOT NULL,
    saga text COLLATE "C" NOT NULL,
    definition jsonb NOT NULL,
    data jsonb NOT NULL CHECK (jsonb_typeof(data) = 'object'),
    trace jsonb,
    version bigint NOT NULL DEFAULT 0,
    status text NOT NULL DEFAULT 'running'
        CHECK (status IN ('running', 'compensating', 'stuck', 'completed', 'compensated')),
    action text NOT NULL DEFAULT 'do' CHECK (action IN ('do', 'undo')),
    position integer NOT NULL DEFAULT 0,
    attempt integer NOT NULL DEFAULT 0,
    setbacks integer NOT NULL DEFAULT 0,
    awaiting boolean NOT NULL DEFAULT false,
    due_at timestamptz DEFAULT now(),
    first_sent_at timestamptz,
    cause text,
    error text,
    started_at timestamptz NOT NULL DEFAULT now(),
    finished_at timestamptz,
    PRIMARY KEY (saga_id, saga)
);
CREATE INDEX saga_instance_due ON {schema}.saga_instance (due_at) WHERE due_at IS NOT NULL;
CREATE INDEX saga_instance_open ON {schema}.saga_instance (saga, status) WHERE finished_at IS NULL;

-- The timeline: a row for each thing that happened. Nothing is decided from it.
CREATE TABLE {schema}.saga_step (
    saga_id text COLLATE "C" NOT NULL,
    saga text COLLATE "C" NOT NULL,
    id bigint GENERATED ALWAYS AS IDENTITY,
    at timestamptz NOT NULL DEFAULT clock_timestamp(),
    what text NOT NULL,
    step text,
    action text,
    attempt integer,
    detail text,
    PRIMARY KEY (saga_id, saga, id),
    FOREIGN KEY (saga_id, saga) REFERENCES {schema}.saga_instance ON DELETE CASCADE
);
