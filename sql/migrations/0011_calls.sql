-- A sink that calls out keeps each event in its aggregate's hold until the call has succeeded. Such a hold is
-- for_calls, and while it has no error its events are only queued. caller is the process that is calling its oldest
-- event, and no other may until leased_until. failures counts that event's failures while other calls succeeded.
ALTER TABLE {schema}.sink_holds
    ADD COLUMN for_calls boolean NOT NULL DEFAULT false,
    ADD COLUMN caller uuid,
    ADD COLUMN leased_until timestamptz,
    ADD COLUMN failed_at timestamptz,
    ADD COLUMN failures integer NOT NULL DEFAULT 0,
    ADD COLUMN traceback text;

-- Every hold is in one of these, so that a long queue does not slow the search for the others, nor they the queue.
CREATE INDEX sink_holds_queued ON {schema}.sink_holds (sink, retry_at) WHERE for_calls AND error IS NULL;
CREATE INDEX sink_holds_stopped ON {schema}.sink_holds (sink, retry_at) WHERE NOT for_calls OR error IS NOT NULL;
