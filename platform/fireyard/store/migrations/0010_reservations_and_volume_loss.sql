-- The hosts that already had room when a resume was refused. The resume could not use them, so no
-- room is reserved there.
ALTER TABLE refusals ADD unsuitable_hosts text[] NOT NULL DEFAULT '{}';

CREATE VIEW free_room AS
    SELECT name AS host, memory_mib - used_memory_mib AS memory_mib,
        max_sandboxes - used_sandboxes AS sandboxes
    FROM hosts WHERE status = 'in_service' AND lost_at IS NULL;

-- A resume that was refused keeps its reservation for as long as its caller keeps retrying.
CREATE VIEW reserving_resumes AS
    SELECT refusals.*, organisation_id FROM refusals JOIN sandboxes ON id = key
    WHERE is_resume AND refused_at > now() - interval '15 seconds'
        AND state = 'suspended' AND NOT holds_host;

-- Each has the first claim on room that has appeared since it was refused. It reserves nothing
-- while no host can hold it.
CREATE VIEW reserved_room AS
    SELECT fullest.host, sum(refusal.memory_mib) AS memory_mib, count(*) AS sandboxes
    FROM reserving_resumes AS refusal, LATERAL (
        SELECT host FROM free_room AS free
        WHERE free.memory_mib >= refusal.memory_mib AND free.sandboxes > 0
            AND host <> ALL (unsuitable_hosts)
        ORDER BY free.memory_mib, host LIMIT 1
    ) AS fullest
    GROUP BY 1;

-- Why the volumes that the sandbox writes may lack its latest writes. A complete save clears it.
ALTER TABLE sandboxes ADD volume_loss text;

-- Set when a worker proves that this database is from a backup: the hosts that were in the fleet
-- then, until each has reported or has been fenced.
ALTER TABLE continuity ADD restored_at timestamptz, ADD unheard_hosts text[] NOT NULL DEFAULT '{}';
