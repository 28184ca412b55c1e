ALTER TABLE sandboxes ADD history boolean NOT NULL DEFAULT false;
ALTER TABLE snapshots ADD after_step integer;
COMMENT ON COLUMN snapshots.after_step IS
    'The latest step of the sandbox when the snapshot was taken, if the sandbox has history.';

CREATE TABLE command_log (
    number bigint GENERATED ALWAYS AS IDENTITY,
    sandbox_id text NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    organisation_id text NOT NULL,
    id text NOT NULL,
    timeline integer NOT NULL,
    key_id text NOT NULL,
    command text NOT NULL,
    "user" text NOT NULL,
    cwd text NOT NULL,
    env_names text[] NOT NULL,
    started_at timestamptz NOT NULL DEFAULT now(),
    ended_at timestamptz,
    exit_code integer,
    reason text,
    PRIMARY KEY (sandbox_id, number),
    UNIQUE (sandbox_id, id, timeline)
);
COMMENT ON TABLE command_log IS 'The commands that users have run in sandboxes.';
COMMENT ON COLUMN command_log.reason IS 'Null while the command is believed to be running.';
CREATE INDEX ON command_log (organisation_id, number);

CREATE TABLE steps (
    sandbox_id text NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    step integer NOT NULL,
    organisation_id text NOT NULL,
    timeline integer NOT NULL,
    previous integer,
    is_abandoned boolean NOT NULL DEFAULT false,
    status text NOT NULL DEFAULT 'pending' CHECK (
        status IN ('pending', 'uploading', 'stored', 'thinned', 'over_quota', 'lost', 'deleted')
    ),
    problem text,
    command_id text,
    key_id text,
    command text,
    "user" text,
    cwd text,
    started_at timestamptz NOT NULL DEFAULT now(),
    ended_at timestamptz NOT NULL DEFAULT now(),
    exit_code integer,
    reason text,
    output text,
    overlaps_with text[] NOT NULL DEFAULT '{}',
    captured_at timestamptz,
    retry_at timestamptz NOT NULL DEFAULT now(),
    snapshot_id text REFERENCES snapshots,
    settings jsonb,
    PRIMARY KEY (sandbox_id, step)
);
COMMENT ON TABLE steps IS
    'The state of a sandbox with history after each command. A step has its own copy of its entry in command_log, because the two tables are trimmed separately.';
COMMENT ON COLUMN steps.settings IS
    'The size, environment and volumes that a fork of the step gets. Null once the step is not kept.';
CREATE INDEX ON steps (organisation_id, ended_at);
CREATE INDEX ON steps (snapshot_id) WHERE snapshot_id IS NOT NULL;
CREATE INDEX ON steps (sandbox_id, step) WHERE status IN ('pending', 'uploading');

CREATE TRIGGER hold_snapshot AFTER DELETE OR UPDATE OF snapshot_id ON steps FOR EACH ROW
    EXECUTE FUNCTION hold_checkpoint_snapshot();
COMMENT ON TRIGGER hold_snapshot ON steps IS 'Counts snapshot_id in snapshots.holders.';

CREATE FUNCTION record_first_step() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO steps (sandbox_id, step, organisation_id, timeline)
    VALUES (NEW.id, 0, NEW.organisation_id, NEW.timeline);
    RETURN NULL;
END
$$;
CREATE TRIGGER record_first_step AFTER INSERT ON sandboxes FOR EACH ROW WHEN (NEW.history)
    EXECUTE FUNCTION record_first_step();
COMMENT ON TRIGGER record_first_step ON sandboxes IS 'Adds step 0 of a sandbox with history.';

CREATE OR REPLACE VIEW objects_in_use (id) AS
    SELECT object_id FROM uploads
    UNION ALL SELECT version FROM volumes
    UNION ALL SELECT unnest(id || volumes) FROM snapshots WHERE discarded_at IS NULL
    UNION ALL SELECT release ->> 'disk_sha256' FROM template_releases WHERE id IN (
        SELECT release_id FROM tags
        UNION SELECT release_id FROM builds
        UNION SELECT release_id FROM build_cache
        UNION SELECT release_id FROM checkpoints
        UNION SELECT release_id FROM sandboxes WHERE state <> 'deleted'
        UNION SELECT release_id FROM sandboxes
        WHERE id IN (SELECT sandbox_id FROM steps WHERE snapshot_id IS NOT NULL)
    );
