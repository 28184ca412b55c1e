-- A stored copy of the disks that a failed sandbox left. It has no memory, and can only be booted.
ALTER TABLE sandboxes ADD disk_snapshot_id text REFERENCES snapshots;
CREATE INDEX ON sandboxes (disk_snapshot_id) WHERE disk_snapshot_id IS NOT NULL;
CREATE INDEX ON sandboxes (host) WHERE left_disk;

-- A trigger does this so that it also happens when an older replica deletes or recovers the sandbox.
CREATE FUNCTION drop_disk_snapshot() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    NEW.disk_snapshot_id := NULL;
    RETURN NEW;
END
$$;
CREATE TRIGGER drop_disk_snapshot BEFORE UPDATE OF state ON sandboxes FOR EACH ROW
    WHEN (NEW.disk_snapshot_id IS NOT NULL AND NEW.state <> 'failed')
    EXECUTE FUNCTION drop_disk_snapshot();

CREATE FUNCTION hold_disk_snapshot() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM move_snapshot_holds(
        NEW.organisation_id, ARRAY[OLD.disk_snapshot_id], ARRAY[NEW.disk_snapshot_id]
    );
    RETURN NULL;
END
$$;
-- Triggers fire in order of name. This one must take the snapshot before `hold_snapshots` lets go
-- of it as the pending snapshot.
CREATE TRIGGER hold_disk_snapshot AFTER UPDATE OF state, disk_snapshot_id ON sandboxes FOR EACH ROW
    WHEN (OLD.disk_snapshot_id IS DISTINCT FROM NEW.disk_snapshot_id)
    EXECUTE FUNCTION hold_disk_snapshot();

-- A backup holds what a rollback or a recovery removed from the volume that it names.
ALTER TABLE volumes ADD backup_of text REFERENCES volumes ON DELETE CASCADE;
CREATE INDEX ON volumes (backup_of) WHERE backup_of IS NOT NULL;

-- Once a sandbox mounts a backup it is an ordinary volume, and is never deleted automatically.
CREATE FUNCTION keep_mounted_backup() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    UPDATE volumes SET backup_of = NULL WHERE id = NEW.volume_id AND backup_of IS NOT NULL;
    RETURN NULL;
END
$$;
CREATE TRIGGER keep_mounted_backup AFTER INSERT ON attachments
    FOR EACH ROW EXECUTE FUNCTION keep_mounted_backup();
