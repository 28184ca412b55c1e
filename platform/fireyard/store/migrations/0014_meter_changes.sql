-- The first change to an organisation's meters in each minute. Nothing changed between `since` and
-- `at`, so a row gives the exact readings for every whole minute in that period.
CREATE TABLE meter_changes (
    organisation_id text REFERENCES organisations,
    since timestamptz NOT NULL,
    at timestamptz,
    -- The readings at `since`.
    starts bigint NOT NULL,
    sandbox_hours float NOT NULL,
    vcpu_hours float NOT NULL,
    memory_gib_hours float NOT NULL,
    stored_gib_hours float NOT NULL,
    -- What was in use during the period.
    used_sandboxes bigint NOT NULL,
    used_vcpus bigint NOT NULL,
    used_memory_mib bigint NOT NULL,
    used_stored_bytes bigint NOT NULL,
    PRIMARY KEY (organisation_id, at)
);
CREATE INDEX ON meter_changes (at);

CREATE FUNCTION note_meter_change() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO meter_changes VALUES (
        OLD.id, OLD.metered_at, NEW.metered_at, OLD.starts,
        OLD.sandbox_hours, OLD.vcpu_hours, OLD.memory_gib_hours, OLD.stored_gib_hours,
        OLD.used_sandboxes, OLD.used_vcpus, OLD.used_memory_mib, OLD.used_stored_bytes
    );
    RETURN NULL;
END
$$;
CREATE TRIGGER note_meter_change AFTER UPDATE ON organisations FOR EACH ROW
    WHEN (date_trunc('minute', NEW.metered_at) > OLD.metered_at)
    EXECUTE FUNCTION note_meter_change();
