-- No sandbox may change between counting the hosts' vCPUs and replacing the trigger that counts them.
LOCK TABLE sandboxes IN SHARE ROW EXCLUSIVE MODE;

ALTER TABLE hosts ADD vcpus integer, ADD used_vcpus integer NOT NULL DEFAULT 0;
COMMENT ON COLUMN hosts.vcpus IS
    'The vCPUs that the host offers to sandboxes. Null, for no limit, with a worker of release 0.1.0.';
UPDATE hosts SET used_vcpus = held.vcpus FROM (
    SELECT host, sum(vcpus) AS vcpus FROM (
        SELECT host, vcpus FROM sandboxes WHERE holds_host
        UNION ALL SELECT next_host, vcpus FROM sandboxes WHERE operation = 'move'
    ) AS places GROUP BY host
) AS held WHERE name = held.host;

CREATE OR REPLACE VIEW free_room AS
    SELECT name AS host, memory_mib - used_memory_mib AS memory_mib,
        max_sandboxes - used_sandboxes AS sandboxes,
        coalesce(vcpus - used_vcpus, 1000000) AS vcpus
    FROM hosts WHERE status = 'in_service' AND lost_at IS NULL;
COMMENT ON VIEW free_room IS
    'The memory, sandbox slots and vCPUs that are free on each host in service.';

CREATE OR REPLACE VIEW reserved_room AS
    SELECT fullest.host, sum(refusal.memory_mib) AS memory_mib, count(*) AS sandboxes,
        sum(refusal.vcpus) AS vcpus
    FROM reserving_resumes AS refusal, LATERAL (
        SELECT host FROM free_room AS free
        WHERE free.memory_mib >= refusal.memory_mib AND free.vcpus >= refusal.vcpus
            AND free.sandboxes > 0 AND host <> ALL (unsuitable_hosts)
        ORDER BY free.memory_mib, host LIMIT 1
    ) AS fullest
    GROUP BY 1;

CREATE FUNCTION take_quota(organisation text, count integer, each_vcpus integer, each_mib integer)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    exceeded text;
BEGIN
    UPDATE organisations
    SET used_sandboxes = used_sandboxes + count, used_vcpus = used_vcpus + count * each_vcpus,
        used_memory_mib = used_memory_mib + count * each_mib
    WHERE id = organisation
    RETURNING CASE
        WHEN used_sandboxes > max_sandboxes THEN format('%s sandboxes', max_sandboxes)
        WHEN used_vcpus > max_vcpus THEN format('%s vCPUs', max_vcpus)
        WHEN used_memory_mib > max_memory_mib THEN format('%s MiB of memory', max_memory_mib)
    END INTO exceeded;
    IF count > 0 AND exceeded IS NOT NULL THEN
        RAISE check_violation USING CONSTRAINT = 'organisation_quota', DETAIL = exceeded;
    END IF;
END
$$;

DROP FUNCTION take_room;
CREATE FUNCTION take_room(host text, count integer, each_vcpus integer, each_mib integer)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    is_refused boolean;
BEGIN
    UPDATE hosts
    SET used_sandboxes = used_sandboxes + count, used_vcpus = used_vcpus + count * each_vcpus,
        used_memory_mib = used_memory_mib + count * each_mib
    WHERE name = host
    RETURNING used_sandboxes > max_sandboxes OR used_memory_mib > memory_mib
        OR used_vcpus > vcpus OR status IN ('ending', 'ended')
    INTO is_refused;
    IF count > 0 AND is_refused THEN
        RAISE check_violation USING CONSTRAINT = 'host_capacity', DETAIL = host;
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION account_for_sandbox() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    counted constant text[] := '{creating, running, paused}';
    share constant integer :=
        (NEW.state = ANY (counted) OR NEW.operation = 'resume' IS TRUE)::integer
        - (OLD.state = ANY (counted) IS TRUE OR OLD.operation = 'resume' IS TRUE)::integer;
    is_move constant boolean := 'move' IN (OLD.operation, NEW.operation) IS TRUE;
    room record;
BEGIN
    -- One statement adds a whole fork or batch. Its first row takes quota and room for all the rows.
    IF TG_OP = 'INSERT' AND NEW.fork_id IS NOT NULL THEN
        IF NEW.id = NEW.fork_id THEN
            PERFORM take_quota(NEW.organisation_id, count(*)::integer, NEW.vcpus, NEW.memory_mib)
            FROM sandboxes WHERE fork_id = NEW.id;
            FOR room IN
                SELECT host, count(*)::integer AS count FROM sandboxes WHERE fork_id = NEW.id
                GROUP BY host ORDER BY host
            LOOP
                PERFORM take_room(room.host, room.count, NEW.vcpus, NEW.memory_mib);
            END LOOP;
        END IF;
        RETURN NULL;
    END IF;
    -- A move's snapshot locks the organisation, and that must come before any host.
    IF is_move THEN
        PERFORM FROM organisations WHERE id = NEW.organisation_id FOR NO KEY UPDATE;
    END IF;
    -- A sandbox gives back the size that it took, even if the same statement changes its size.
    IF share > 0 THEN
        PERFORM take_quota(NEW.organisation_id, 1, NEW.vcpus, NEW.memory_mib);
    ELSIF share < 0 THEN
        PERFORM take_quota(NEW.organisation_id, -1, OLD.vcpus, OLD.memory_mib);
    END IF;
    IF NEW.host = OLD.host AND NEW.holds_host = OLD.holds_host AND NOT is_move THEN
        RETURN NULL;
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
        IF room.count > 0 THEN
            PERFORM take_room(room.host, room.count, NEW.vcpus, NEW.memory_mib);
        ELSE
            PERFORM take_room(room.host, room.count, OLD.vcpus, OLD.memory_mib);
        END IF;
    END LOOP;
    RETURN NULL;
END
$$;
COMMENT ON COLUMN sandboxes.fork_id IS
    'The id of the first sandbox of the fork or the batch that created this sandbox.';

CREATE TABLE waiting_creates (
    project_id text NOT NULL REFERENCES projects,
    key text NOT NULL,
    organisation_id text NOT NULL,
    number bigint GENERATED ALWAYS AS IDENTITY,
    holder text NOT NULL,
    sandboxes integer NOT NULL,
    vcpus integer NOT NULL,
    memory_mib integer NOT NULL,
    is_queued boolean NOT NULL,
    leased_until timestamptz NOT NULL,
    skipped_until timestamptz NOT NULL DEFAULT '-infinity',
    PRIMARY KEY (project_id, key)
);
CREATE INDEX ON waiting_creates (organisation_id, number);
CREATE INDEX ON waiting_creates (holder);
COMMENT ON TABLE waiting_creates IS
    'The creates that have `wait`, by idempotency key. A retry keeps the row, and so its place.';
COMMENT ON COLUMN waiting_creates.holder IS 'Identifies the open request that renews the lease.';
COMMENT ON COLUMN waiting_creates.vcpus IS 'With memory_mib, the size of each sandbox.';
COMMENT ON COLUMN waiting_creates.is_queued IS 'False during a first attempt that did not queue.';
COMMENT ON COLUMN waiting_creates.skipped_until IS 'Set when a turn has found no room after all.';

CREATE TABLE cached_disks (
    disk_id text NOT NULL,
    host text NOT NULL REFERENCES hosts ON DELETE CASCADE,
    PRIMARY KEY (disk_id, host)
);
CREATE INDEX ON cached_disks (host);
COMMENT ON TABLE cached_disks IS 'The template disks that each host has. Only placement reads this.';

CREATE TABLE image_layers (
    project_id text NOT NULL,
    chain text NOT NULL,
    key text NOT NULL,
    PRIMARY KEY (project_id, chain, key),
    FOREIGN KEY (project_id, key) REFERENCES build_cache ON DELETE CASCADE
);
CREATE INDEX ON image_layers (project_id, key);
COMMENT ON TABLE image_layers IS 'The layers of each converted image in build_cache.';
COMMENT ON COLUMN image_layers.chain IS 'A hash of one layer and of all the layers below it.';

CREATE TABLE image_conversions (
    project_id text NOT NULL REFERENCES projects,
    subject text NOT NULL,
    holder text NOT NULL,
    leased_until timestamptz NOT NULL,
    PRIMARY KEY (project_id, subject)
);
COMMENT ON TABLE image_conversions IS 'The conversions in progress, which other requests wait for.';
COMMENT ON COLUMN image_conversions.subject IS
    'The lowest chain that no converted image has, or else the image itself.';

ALTER TABLE pooled_vms ADD generic_shape text;
ALTER TABLE pools ADD generic_shape text;
COMMENT ON COLUMN pooled_vms.generic_shape IS
    'Set if the VM can take another root disk. It identifies the vCPUs and memory.';
CREATE INDEX ON pooled_vms (generic_shape, host, created_at) WHERE state = 'ready';

CREATE INDEX ON project_tags (release_id);
CREATE INDEX ON project_tags (project_id, split_part(name, ':', 1));
CREATE INDEX ON build_cache (release_id);
CREATE INDEX ON template_releases ((release ->> 'disk_sha256'));
