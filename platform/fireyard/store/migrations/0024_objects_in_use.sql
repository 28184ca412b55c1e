-- The same rows as before. The garbage collector checks one object at a time, under the
-- organisation's lock. UNION and unnest both keep PostgreSQL from looking that object up by index.

CREATE OR REPLACE VIEW objects_in_use (id) AS
    SELECT object_id FROM uploads
    UNION ALL SELECT version FROM volumes
    UNION ALL SELECT id FROM snapshots WHERE discarded_at IS NULL
    UNION ALL SELECT unnest(volumes) FROM snapshots WHERE discarded_at IS NULL AND volumes <> '{}'
    UNION ALL SELECT release ->> 'disk_sha256' FROM template_releases WHERE id IN (
        SELECT release_id FROM tags
        UNION ALL SELECT release_id FROM builds
        UNION ALL SELECT release_id FROM build_cache
        UNION ALL SELECT release_id FROM checkpoints
        UNION ALL SELECT release_id FROM sandboxes WHERE state <> 'deleted'
        UNION ALL SELECT release_id FROM sandboxes
        WHERE id IN (SELECT sandbox_id FROM steps WHERE snapshot_id IS NOT NULL)
    );
