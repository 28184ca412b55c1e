-- Templates' disks, volumes' versions and uploads. What refers to each is in `objects_in_use`.
CREATE TABLE stored_objects (
    id text PRIMARY KEY,
    kind text NOT NULL CHECK (kind IN ('disk', 'volume', 'upload')),
    organisation_id text NOT NULL REFERENCES organisations,
    -- Null until it is whole in the object store.
    bytes bigint,
    unused_since timestamptz
);
CREATE INDEX ON stored_objects (organisation_id);
CREATE INDEX ON stored_objects (unused_since) WHERE unused_since IS NOT NULL;

CREATE FUNCTION charge_for_object() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    change constant bigint :=
        coalesce(CASE WHEN NEW.unused_since IS NULL THEN NEW.bytes END, 0)
        - coalesce(CASE WHEN OLD.unused_since IS NULL THEN OLD.bytes END, 0);
BEGIN
    UPDATE organisations SET used_stored_bytes = used_stored_bytes + change
    WHERE id = NEW.organisation_id AND change <> 0;
    RETURN NULL;
END
$$;
CREATE TRIGGER charge_for_object AFTER INSERT OR UPDATE ON stored_objects
    FOR EACH ROW EXECUTE FUNCTION charge_for_object();

CREATE TABLE uploads (
    object_id text PRIMARY KEY,
    project_id text NOT NULL REFERENCES projects,
    sha256 text NOT NULL,
    used_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX ON uploads (project_id, sha256);

-- A name here hides the same one in `template_tags`, which every organisation shares.
CREATE TABLE project_tags (
    project_id text REFERENCES projects,
    name text,
    release_id text NOT NULL REFERENCES template_releases,
    PRIMARY KEY (project_id, name)
);
CREATE VIEW tags AS
    SELECT project_id, name, release_id FROM project_tags
    UNION ALL SELECT NULL, name, release_id FROM template_tags;

CREATE TABLE builds (
    id text PRIMARY KEY,
    organisation_id text NOT NULL REFERENCES organisations,
    project_id text NOT NULL REFERENCES projects,
    key_id text NOT NULL REFERENCES api_keys,
    name text NOT NULL,
    shared boolean NOT NULL,
    request jsonb NOT NULL,
    request_fingerprint text NOT NULL,
    -- Registries' passwords, until the build ends.
    sealed_logins jsonb,
    status text NOT NULL DEFAULT 'building'
        CHECK (status IN ('building', 'ready', 'failed', 'cancelled')),
    -- A replica that stops renewing its attempt loses the build to the leader.
    attempt integer NOT NULL DEFAULT 1,
    renewed_at timestamptz NOT NULL DEFAULT now(),
    release_id text REFERENCES template_releases,
    error text,
    failed_line integer,
    failed_step integer,
    steps_run integer NOT NULL DEFAULT 0,
    steps_cached integer NOT NULL DEFAULT 0,
    log_entries integer NOT NULL DEFAULT 0,
    created_at timestamptz NOT NULL DEFAULT now(),
    finished_at timestamptz
);
CREATE INDEX ON builds (project_id, created_at, id);
CREATE INDEX ON builds (release_id);
CREATE INDEX ON builds (finished_at);

CREATE TABLE build_logs (
    build_id text REFERENCES builds ON DELETE CASCADE,
    number integer,
    at timestamptz NOT NULL DEFAULT now(),
    kind text NOT NULL,
    text text NOT NULL,
    PRIMARY KEY (build_id, number)
);

-- A step is a snapshot, and the release that it descends from. An image, or a stage that has been
-- made into a disk, is a release alone.
CREATE TABLE build_cache (
    project_id text REFERENCES projects,
    key text,
    organisation_id text NOT NULL REFERENCES organisations,
    release_id text NOT NULL REFERENCES template_releases,
    snapshot_id text REFERENCES snapshots,
    entrypoint text[] NOT NULL DEFAULT '{}',
    created_at timestamptz NOT NULL DEFAULT now(),
    used_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (project_id, key)
);
CREATE INDEX ON build_cache (snapshot_id);
CREATE INDEX ON build_cache (used_at);
CREATE TRIGGER hold_snapshot AFTER INSERT OR UPDATE OF snapshot_id OR DELETE ON build_cache
    FOR EACH ROW EXECUTE FUNCTION hold_checkpoint_snapshot();

CREATE TABLE volumes (
    id text PRIMARY KEY,
    organisation_id text NOT NULL REFERENCES organisations,
    project_id text NOT NULL REFERENCES projects,
    name text NOT NULL,
    size_mib integer NOT NULL,
    version text REFERENCES stored_objects,
    created_at timestamptz NOT NULL DEFAULT now(),
    saved_at timestamptz,
    UNIQUE (project_id, name)
);
CREATE INDEX ON volumes (version);

CREATE TABLE attachments (
    sandbox_id text REFERENCES sandboxes ON DELETE CASCADE,
    slot integer,
    volume_id text NOT NULL REFERENCES volumes,
    is_writer boolean NOT NULL,
    PRIMARY KEY (sandbox_id, slot)
);
CREATE INDEX ON attachments (volume_id);

ALTER TABLE sandboxes ADD volumes jsonb NOT NULL DEFAULT '[]';
ALTER TABLE checkpoints ADD volumes jsonb NOT NULL DEFAULT '[]';
-- The version on each of its drives.
ALTER TABLE snapshots ADD volumes text[] NOT NULL DEFAULT '{}';

CREATE FUNCTION as_copies(volumes jsonb) RETURNS jsonb LANGUAGE sql IMMUTABLE AS $$
    SELECT coalesce(jsonb_agg(volume || '{"is_copy": true}' ORDER BY place), '[]')
    FROM jsonb_array_elements(volumes) WITH ORDINALITY AS listed (volume, place)
$$;

-- The statement that adds a sandbox also takes its volumes, in order of id.
CREATE FUNCTION attach_volumes() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    wanted record;
    other record;
BEGIN
    FOR wanted IN
        SELECT volume ->> 'id' AS id, volume ->> 'name' AS name, place - 1 AS slot,
            NOT (volume -> 'read_only')::boolean AS is_writer
        FROM jsonb_array_elements(NEW.volumes) WITH ORDINALITY AS listed (volume, place)
        WHERE NOT (volume -> 'is_copy')::boolean ORDER BY 1
    LOOP
        PERFORM FROM volumes WHERE id = wanted.id FOR NO KEY UPDATE;
        IF NOT FOUND THEN
            RAISE check_violation USING CONSTRAINT = 'volume_exists', DETAIL = wanted.name;
        END IF;
        SELECT * INTO other FROM attachments
        WHERE volume_id = wanted.id AND (is_writer OR wanted.is_writer) LIMIT 1;
        IF FOUND THEN
            RAISE check_violation USING CONSTRAINT = 'volume_is_free', DETAIL = format(
                'Sandbox %s has volume %s for %s.', other.sandbox_id, wanted.name,
                CASE WHEN other.is_writer THEN 'writing' ELSE 'reading' END
            );
        END IF;
        INSERT INTO attachments VALUES (NEW.id, wanted.slot, wanted.id, wanted.is_writer);
    END LOOP;
    RETURN NULL;
END
$$;
CREATE TRIGGER attach_volumes AFTER INSERT ON sandboxes
    FOR EACH ROW WHEN (NEW.volumes <> '[]') EXECUTE FUNCTION attach_volumes();

-- They are free once their sandbox's host has saved them, or has been fenced.
CREATE FUNCTION free_volumes() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM attachments WHERE sandbox_id = NEW.id;
    RETURN NULL;
END
$$;
CREATE TRIGGER free_volumes AFTER UPDATE OF state, operation, volumes ON sandboxes FOR EACH ROW
    WHEN (
        OLD.volumes <> '[]'
        AND (NEW.volumes = '[]' OR NEW.state = 'deleted' AND NEW.operation IS NULL)
    ) EXECUTE FUNCTION free_volumes();

CREATE VIEW objects_in_use (id) AS
    SELECT object_id FROM uploads
    UNION ALL SELECT version FROM volumes
    UNION ALL SELECT unnest(volumes) FROM snapshots WHERE discarded_at IS NULL
    UNION ALL SELECT release ->> 'disk_sha256' FROM template_releases WHERE id IN (
        SELECT release_id FROM tags
        UNION SELECT release_id FROM builds
        UNION SELECT release_id FROM build_cache
        UNION SELECT release_id FROM checkpoints
        UNION SELECT release_id FROM sandboxes WHERE state <> 'deleted'
    );
