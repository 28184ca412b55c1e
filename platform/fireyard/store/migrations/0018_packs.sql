-- Snapshots, boot snapshots, template disks and volume versions become manifests that share packs.
ALTER TABLE stored_objects
    DROP CONSTRAINT stored_objects_kind_check,
    ADD CHECK (kind IN ('snapshot', 'base', 'disk', 'volume', 'upload')),
    ADD is_free boolean NOT NULL DEFAULT false,
    ADD manifest text,
    ADD packs bigint[] NOT NULL DEFAULT '{}',
    ADD prefix text,
    ADD parent_id text REFERENCES stored_objects,
    ADD writable_until timestamptz;
CREATE INDEX ON stored_objects (parent_id) WHERE parent_id IS NOT NULL;

CREATE TABLE packs (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    key text COLLATE "C" NOT NULL UNIQUE,
    payer_id text REFERENCES organisations,
    bytes bigint NOT NULL,
    tag text NOT NULL,
    is_damaged boolean NOT NULL DEFAULT false
);

CREATE TABLE pack_uses (
    pack_id bigint NOT NULL REFERENCES packs,
    organisation_id text NOT NULL,
    holders integer NOT NULL,
    charges integer NOT NULL,
    PRIMARY KEY (pack_id, organisation_id)
);

CREATE TABLE storage_grants (
    object_id text NOT NULL,
    host text NOT NULL,
    may_write boolean NOT NULL,
    expires_at timestamptz NOT NULL,
    PRIMARY KEY (object_id, host)
);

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
    );

CREATE OR REPLACE FUNCTION charge_for_object() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    owner constant text := coalesce(NEW.organisation_id, OLD.organisation_id);
    was_charged constant integer := (OLD.unused_since IS NULL AND OLD.is_free IS FALSE)::integer;
    is_charged constant integer := (NEW.unused_since IS NULL AND NEW.is_free IS FALSE)::integer;
    change bigint := is_charged * coalesce(CASE WHEN NEW.manifest IS NULL THEN NEW.bytes END, 0)
        - was_charged * coalesce(CASE WHEN OLD.manifest IS NULL THEN OLD.bytes END, 0);
BEGIN
    IF was_charged <> is_charged OR OLD.packs IS DISTINCT FROM NEW.packs THEN
        WITH delta AS (
            SELECT pack_id, sum(holder) AS holders, sum(charge) AS charges FROM (
                SELECT unnest(OLD.packs), -1, -was_charged
                UNION ALL SELECT unnest(NEW.packs), 1, is_charged
            ) AS uses (pack_id, holder, charge)
            GROUP BY pack_id HAVING sum(holder) <> 0 OR sum(charge) <> 0
        ), counted AS (
            INSERT INTO pack_uses AS old_use SELECT pack_id, owner, holders, charges FROM delta
            ON CONFLICT (pack_id, organisation_id) DO UPDATE
            SET holders = old_use.holders + excluded.holders,
                charges = old_use.charges + excluded.charges
            RETURNING pack_id, charges
        ) SELECT change + coalesce(sum(
            bytes * ((counted.charges > 0)::integer - (counted.charges > delta.charges)::integer)
        ), 0) INTO change
        FROM counted JOIN delta USING (pack_id) JOIN packs ON id = pack_id AND payer_id = owner;
        DELETE FROM pack_uses
        WHERE pack_id = ANY (OLD.packs) AND organisation_id = owner AND holders = 0;
    END IF;
    UPDATE organisations SET used_stored_bytes = used_stored_bytes + change
    WHERE id = owner AND change <> 0;
    RETURN NULL;
END
$$;
CREATE OR REPLACE TRIGGER charge_for_object AFTER INSERT OR UPDATE OR DELETE ON stored_objects
    FOR EACH ROW EXECUTE FUNCTION charge_for_object();

CREATE FUNCTION release_snapshot_object() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    UPDATE stored_objects SET unused_since = now() WHERE id = NEW.id AND unused_since IS NULL;
    RETURN NULL;
END
$$;
CREATE TRIGGER release_snapshot_object AFTER UPDATE OF discarded_at ON snapshots FOR EACH ROW
    WHEN (OLD.discarded_at IS NULL AND NEW.discarded_at IS NOT NULL)
    EXECUTE FUNCTION release_snapshot_object();

-- Background saves. Setting checkpoint_every here instead would make a leader of release 0.1.0
-- upload every running sandbox in full, during the upgrade.
ALTER TABLE sandboxes
    ADD has_default_saves boolean NOT NULL DEFAULT true,
    ADD started_at timestamptz NOT NULL DEFAULT now();
ALTER TABLE snapshots ADD current_at timestamptz;

COMMENT ON TABLE stored_objects IS
    'Snapshots, boot snapshots, template disks, volume versions and uploads. A row exists from '
    'before its content is written until no backup of the database can need it. The view '
    'objects_in_use lists those that are needed now.';
COMMENT ON COLUMN stored_objects.bytes IS
    'The size of the content that the organisation pays for. Null until the content is stored.';
COMMENT ON COLUMN stored_objects.is_free IS
    'The platform saved this of its own accord, so it counts against no quota.';
COMMENT ON COLUMN stored_objects.manifest IS
    'The key of the manifest. Null for a whole object: an upload, or what release 0.1.0 stored.';
COMMENT ON COLUMN stored_objects.packs IS 'The manifest, and every pack that it refers to.';
COMMENT ON COLUMN stored_objects.prefix IS
    'Where a save in progress writes. Its packs get their rows when the prefix is cleared, and no '
    'prefix is used again, so the collector never meets a pack that is being written.';
COMMENT ON COLUMN stored_objects.parent_id IS
    'The object whose packs a save in progress reuses. It is not removed meanwhile.';
COMMENT ON COLUMN stored_objects.writable_until IS 'When the last link to the prefix expires.';
COMMENT ON TABLE packs IS
    'Packs and manifests in the object store. A row with no pack_uses is waiting to be deleted.';
COMMENT ON COLUMN packs.payer_id IS 'Null for boot snapshots and the base template.';
COMMENT ON COLUMN packs.tag IS 'The version that the object store reported for the intact pack.';
COMMENT ON TABLE pack_uses IS
    'How many stored_objects of an organisation have a pack. Each organisation has its own counts, '
    'so that saves from a shared template do not wait for each other.';
COMMENT ON COLUMN pack_uses.charges IS 'How many of the holders are in use, and not free.';
COMMENT ON TABLE storage_grants IS
    'What each host may read or write. An expired grant still lets the host use the object as the '
    'parent of a save, because the host has had its content.';
COMMENT ON TABLE bases IS 'The boot snapshots that the snapshots of release 0.1.0 depend on.';
COMMENT ON TABLE snapshots IS
    'Saved states of sandboxes. The content is the row of stored_objects with the same id, except '
    'for a snapshot that has a base_object, which release 0.1.0 stored.';
COMMENT ON COLUMN snapshots.bytes IS 'What is charged for a snapshot of release 0.1.0.';
COMMENT ON COLUMN snapshots.current_at IS
    'The last time that the sandbox was found not to have changed since this snapshot.';
COMMENT ON COLUMN sandboxes.has_default_saves IS
    'Release 0.1.0 created the sandbox, so a null checkpoint_every means the default, not never.';
COMMENT ON COLUMN sandboxes.started_at IS 'When the sandbox was last created or resumed.';
COMMENT ON TRIGGER charge_for_object ON stored_objects IS
    'Maintains pack_uses, and counts each pack and whole object that is in use once in '
    'organisations.used_stored_bytes.';
COMMENT ON TRIGGER release_snapshot_object ON snapshots IS
    'Marks the content of a discarded snapshot as unused.';
