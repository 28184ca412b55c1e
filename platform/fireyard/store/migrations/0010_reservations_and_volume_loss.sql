-- The hosts that already had room when a resume was refused. The resume could not use them, so no
-- room is reserved there.
ALTER TABLE refusals ADD unsuitable_hosts text[] NOT NULL DEFAULT '{}';

CREATE VIEW free_room AS
    SELECT name AS host, memory_mib - used_memory_mib AS memory_mib,
        max_sandboxes - used_sandboxes AS sandboxes
    FROM hosts WHERE status = 'in_service' AND lost_at IS NULL;

-- A resume that was refused has the first claim on room that has appeared since, until its caller
-- stops retrying. It reserves nothing while no host can hold it.
CREATE VIEW reserved_room AS
    SELECT fullest.host, sum(refusal.memory_mib) AS memory_mib, count(*) AS sandboxes
    FROM refusals AS refusal JOIN sandboxes AS sandbox ON sandbox.id = refusal.key, LATERAL (
        SELECT host FROM free_room AS free
        WHERE free.memory_mib >= refusal.memory_mib AND free.sandboxes > 0
            AND host <> ALL (unsuitable_hosts)
        ORDER BY free.memory_mib, host LIMIT 1
    ) AS fullest
    WHERE is_resume AND refused_at > now() - interval '15 seconds'
        AND state = 'suspended' AND NOT holds_host
    GROUP BY 1;

-- Why the volumes that the sandbox writes may lack its latest writes. A complete save clears it.
ALTER TABLE sandboxes ADD volume_loss text;
