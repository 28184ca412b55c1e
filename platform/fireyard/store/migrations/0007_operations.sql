ALTER TABLE sandboxes ADD quarantine jsonb;
CREATE INDEX ON sandboxes (id) WHERE quarantine IS NOT NULL;

-- Whatever the route, a quarantined sandbox is not woken, rewound, edited, copied or deleted.
CREATE FUNCTION keep_quarantine() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF NEW.state = 'deleted'
        OR OLD.operation IS NULL AND NEW.operation IN ('unpause', 'resume')
        OR NEW.state = 'suspended' AND NEW.timeline <> OLD.timeline
        OR (NEW.env, NEW.metadata, NEW.network) <> (OLD.env, OLD.metadata, OLD.network)
    THEN
        RAISE check_violation USING CONSTRAINT = 'not_quarantined', DETAIL = OLD.id;
    END IF;
    RETURN NEW;
END
$$;
CREATE TRIGGER keep_quarantine BEFORE UPDATE ON sandboxes FOR EACH ROW
    WHEN (OLD.quarantine IS NOT NULL AND NEW.quarantine IS NOT NULL)
    EXECUTE FUNCTION keep_quarantine();

-- A sandbox's first event is read from its own row, so that a create writes nothing here.
CREATE TABLE sandbox_events (
    sandbox_id text REFERENCES sandboxes ON DELETE CASCADE,
    kind text NOT NULL,
    detail text NOT NULL,
    at timestamptz NOT NULL DEFAULT clock_timestamp(),
    number bigint GENERATED ALWAYS AS IDENTITY (START 2),
    PRIMARY KEY (sandbox_id, number)
);
CREATE INDEX ON sandbox_events (at);

CREATE FUNCTION note_sandbox_change() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    went_back constant boolean := NEW.state = 'suspended' AND NEW.timeline <> OLD.timeline;
    has_become constant text := CASE WHEN NEW.state <> OLD.state AND NOT went_back
        THEN NEW.state END;
BEGIN
    INSERT INTO sandbox_events SELECT NEW.id, kind, detail FROM (VALUES
        (has_become = 'running', CASE OLD.state WHEN 'creating' THEN 'started' ELSE 'resumed' END,
            format('On %s.', NEW.host)),
        (has_become = 'paused', 'paused', format('On %s.', NEW.host)),
        (has_become = 'suspended', 'suspended', format('From %s.', NEW.host)),
        (has_become = 'failed', 'failed', coalesce(NEW.reason, '')),
        (has_become = 'deleted', 'deleted',
            CASE WHEN OLD.expires_at < now() THEN 'Its lifetime was over.' ELSE '' END),
        (went_back, 'rolled_back', ''),
        (OLD.operation = 'move' AND NEW.host <> OLD.host, 'moved',
            format('From %s to %s.', OLD.host, NEW.host)),
        (NEW.network <> OLD.network, 'network_changed', left(NEW.network::text, 1000)),
        (OLD.quarantine IS NULL AND NEW.quarantine IS NOT NULL, 'quarantined',
            NEW.quarantine ->> 'reason'),
        (OLD.quarantine IS NOT NULL AND NEW.quarantine IS NULL, 'released', '')
    ) AS events (has_happened, kind, detail) WHERE has_happened;
    RETURN NULL;
END
$$;
CREATE TRIGGER note_change AFTER UPDATE OF state, host, timeline, network, quarantine ON sandboxes
    FOR EACH ROW EXECUTE FUNCTION note_sandbox_change();

CREATE FUNCTION note_fork() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM sandboxes WHERE id = NEW.parent AND quarantine IS NOT NULL) THEN
        RAISE check_violation USING CONSTRAINT = 'not_quarantined', DETAIL = NEW.parent;
    END IF;
    INSERT INTO sandbox_events VALUES (NEW.parent, 'forked', format('Into %s.', NEW.id));
    RETURN NULL;
END
$$;
CREATE TRIGGER note_fork AFTER INSERT ON sandboxes
    FOR EACH ROW WHEN (NEW.parent IS NOT NULL) EXECUTE FUNCTION note_fork();

CREATE FUNCTION note_checkpoint() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO sandbox_events VALUES (NEW.sandbox, 'checkpointed', NEW.name);
    RETURN NULL;
END
$$;
CREATE TRIGGER note_checkpoint AFTER INSERT ON checkpoints
    FOR EACH ROW EXECUTE FUNCTION note_checkpoint();

CREATE TABLE audit_log (
    number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    at timestamptz NOT NULL DEFAULT now(),
    key_id text NOT NULL REFERENCES api_keys,
    organisation_id text NOT NULL,
    request_id text NOT NULL,
    action text NOT NULL,
    path text NOT NULL,
    body text,
    -- The row is written before the deed, and this after it.
    outcome text NOT NULL DEFAULT 'unknown'
);
CREATE INDEX ON audit_log (organisation_id, number);
CREATE INDEX ON audit_log (at);

-- Each meter is the integral over time of one of the counters that quotas use.
ALTER TABLE organisations
    ADD metered_since timestamptz NOT NULL DEFAULT now(),
    ADD metered_at timestamptz NOT NULL DEFAULT now(),
    ADD starts bigint NOT NULL DEFAULT 0,
    ADD sandbox_hours float NOT NULL DEFAULT 0,
    ADD vcpu_hours float NOT NULL DEFAULT 0,
    ADD memory_gib_hours float NOT NULL DEFAULT 0,
    ADD stored_gib_hours float NOT NULL DEFAULT 0;

CREATE FUNCTION advance_meters() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    hours float;
BEGIN
    NEW.metered_at := greatest(OLD.metered_at, clock_timestamp());
    hours := date_part('epoch', NEW.metered_at - OLD.metered_at) / 3600;
    NEW.starts := OLD.starts + greatest(0, NEW.used_sandboxes - OLD.used_sandboxes);
    NEW.sandbox_hours := OLD.sandbox_hours + hours * OLD.used_sandboxes;
    NEW.vcpu_hours := OLD.vcpu_hours + hours * OLD.used_vcpus;
    NEW.memory_gib_hours := OLD.memory_gib_hours + hours * OLD.used_memory_mib / 2 ^ 10;
    NEW.stored_gib_hours := OLD.stored_gib_hours + hours * OLD.used_stored_bytes / 2 ^ 30;
    RETURN NEW;
END
$$;
CREATE TRIGGER advance_meters BEFORE UPDATE OF used_sandboxes, used_stored_bytes, metered_at
    ON organisations FOR EACH ROW EXECUTE FUNCTION advance_meters();

CREATE TABLE meter_readings (
    organisation_id text REFERENCES organisations,
    at timestamptz,
    starts bigint NOT NULL,
    sandbox_hours float NOT NULL,
    vcpu_hours float NOT NULL,
    memory_gib_hours float NOT NULL,
    stored_gib_hours float NOT NULL,
    PRIMARY KEY (organisation_id, at)
);
CREATE INDEX ON meter_readings (at);
