-- The state of an outbox with after_publish = "leave". Such an outbox has lanes 32 and 33 in place of 0 to 31, so a
-- publisher in another mode, of any release, finds nothing to claim.

-- One row for each outbox. unpublished is the ids that polls read: all above the highest seen, and the gaps below it.
-- Every update raises version. Readers take the highest, and so never visit the dead rows that an open snapshot keeps.
-- writers are the transactions that gaps were set aside for. generation is that of outboxes when the last released
-- row was taken back. The last published row and sequence_file show whether the sequence has gone back.
CREATE TABLE {schema}.cursors (
    outbox text NOT NULL REFERENCES {schema}.outboxes ON DELETE CASCADE,
    version bigint NOT NULL DEFAULT 0,
    unpublished int8multirange NOT NULL,
    writers xid8[] NOT NULL DEFAULT ARRAY[]::xid8[],
    has_held_rows boolean NOT NULL DEFAULT false,
    generation bigint NOT NULL DEFAULT -1,
    published bigint NOT NULL DEFAULT 0,
    last_id bigint,
    last_event_id text,
    last_checksum text,
    sequence_file oid,
    stopped boolean NOT NULL DEFAULT false,
    PRIMARY KEY (outbox, version)
);

-- Gaps that polls no longer read. They are set aside until their writers have ended, and retired from then on.
CREATE TABLE {schema}.cursor_gaps (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    outbox text NOT NULL REFERENCES {schema}.outboxes ON DELETE CASCADE,
    ids int8multirange NOT NULL,
    writers xid8[] NOT NULL,
    retired_at timestamptz
);
CREATE INDEX cursor_gaps_by_age ON {schema}.cursor_gaps (outbox, retired_at, id);
CREATE INDEX cursor_gaps_by_ids ON {schema}.cursor_gaps USING gist (ids);

-- Unpublished rows that the cursor has passed. They go back to it once outbox_holds has no row for their hold.
-- A row without a hold was discarded.
CREATE TABLE {schema}.held_rows (
    outbox text NOT NULL,
    id bigint NOT NULL,
    hold bytea,
    PRIMARY KEY (outbox, id)
);
CREATE INDEX held_rows_by_hold ON {schema}.held_rows (hold, outbox, id);
