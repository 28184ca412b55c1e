-- A sandbox's vCPUs and memory can change when it boots from its disk.
ALTER TABLE snapshots ADD vcpus integer, ADD memory_mib integer;
COMMENT ON COLUMN snapshots.memory_mib IS
    'With vcpus, the size of the VM in the snapshot. Set when a sandbox is resized away from it.';

CREATE FUNCTION match_snapshot_size() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    SELECT coalesce(max(vcpus), NEW.vcpus), coalesce(max(memory_mib), NEW.memory_mib)
    INTO NEW.vcpus, NEW.memory_mib FROM snapshots WHERE id = NEW.snapshot_id;
    RETURN NEW;
END
$$;
CREATE TRIGGER match_snapshot_size BEFORE UPDATE OF state, holds_host ON sandboxes FOR EACH ROW
    WHEN (NEW.state = 'suspended' AND NOT NEW.holds_host) EXECUTE FUNCTION match_snapshot_size();
COMMENT ON TRIGGER match_snapshot_size ON sandboxes IS
    'Ensures that a suspended sandbox has the vCPUs and memory of the VM in its snapshot.';

-- A sandbox gives back the size that it took, even if the same statement changes its size.
CREATE OR REPLACE FUNCTION account_for_sandbox() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    counted constant text[] := '{creating, running, paused}';
    share constant integer :=
        (NEW.state = ANY (counted) OR NEW.operation = 'resume' IS TRUE)::integer
        - (OLD.state = ANY (counted) IS TRUE OR OLD.operation = 'resume' IS TRUE)::integer;
    exceeded text;
    room record;
BEGIN
    -- A move's snapshot locks the organisation, and that must come before any host.
    IF 'move' IN (OLD.operation, NEW.operation) THEN
        PERFORM FROM organisations WHERE id = NEW.organisation_id FOR NO KEY UPDATE;
    END IF;
    IF share <> 0 THEN
        UPDATE organisations
        SET used_sandboxes = used_sandboxes + share,
            used_vcpus = used_vcpus + share * CASE share WHEN 1 THEN NEW.vcpus ELSE OLD.vcpus END,
            used_memory_mib = used_memory_mib
                + share * CASE share WHEN 1 THEN NEW.memory_mib ELSE OLD.memory_mib END
        WHERE id = NEW.organisation_id
        RETURNING CASE
            WHEN used_sandboxes > max_sandboxes THEN format('%s sandboxes', max_sandboxes)
            WHEN used_vcpus > max_vcpus THEN format('%s vCPUs', max_vcpus)
            WHEN used_memory_mib > max_memory_mib THEN format('%s MiB of memory', max_memory_mib)
        END INTO exceeded;
        IF share > 0 AND exceeded IS NOT NULL THEN
            RAISE check_violation USING CONSTRAINT = 'organisation_quota', DETAIL = exceeded;
        END IF;
    END IF;
    FOR room IN
        SELECT host, sum(count)::integer AS count FROM (VALUES
            (CASE WHEN OLD.holds_host THEN OLD.host END, -1),
            (CASE WHEN NEW.holds_host THEN NEW.host END, 1),
            (CASE OLD.operation WHEN 'move' THEN OLD.next_host END, -1),
            (CASE NEW.operation WHEN 'move' THEN NEW.next_host END, 1)
        ) AS changes (host, count)
        WHERE host IS NOT NULL GROUP BY host HAVING sum(count) <> 0 ORDER BY host
    LOOP
        PERFORM take_room(
            room.host, room.count, CASE room.count WHEN 1 THEN NEW.memory_mib ELSE OLD.memory_mib END
        );
    END LOOP;
    RETURN NULL;
END
$$;

ALTER TABLE exposed_ports ADD keeps_host boolean NOT NULL DEFAULT true;
COMMENT ON COLUMN exposed_ports.keeps_host IS
    'The server gets the Host header that the client sent, and not localhost.';
