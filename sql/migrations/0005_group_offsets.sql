-- skipped: pairs of a first and an end offset that jumps of the group's offset passed over.
-- inherited_offset: while it equals next_offset, the offset came from the group's earlier consumer, and the sink has
-- not been assigned the partition.
-- hold_settings: the settings by which the partition's last owner puts events in holds. Its events in sink_events,
-- up to the id holds_checked_to, are known to be in the holds that those settings give.
ALTER TABLE {schema}.offsets
    ADD COLUMN skipped bigint[],
    ADD COLUMN inherited_offset bigint,
    ADD COLUMN hold_settings jsonb,
    ADD COLUMN holds_checked_to bigint NOT NULL DEFAULT 0;

-- A sink's role has no right on the audit table. This lets a role that may move offsets write one kind of row there.
CREATE FUNCTION {schema}.audit_offset_jump(actor text, sink text, detail jsonb) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, {schema}, pg_temp AS $$
BEGIN
    IF NOT has_table_privilege(coalesce(nullif(current_setting('role'), 'none'), session_user), 'offsets', 'UPDATE') THEN
        RAISE insufficient_privilege USING MESSAGE = 'audit_offset_jump is for roles that may update the offsets';
    END IF;
    INSERT INTO audit (actor, action, subject, detail)
    VALUES (actor || ' as ' || session_user, 'offsets jump', sink, detail);
END $$;
GRANT EXECUTE ON FUNCTION {schema}.audit_offset_jump TO PUBLIC;
