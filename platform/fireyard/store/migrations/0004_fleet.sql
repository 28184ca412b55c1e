ALTER TABLE hosts
    ADD status text NOT NULL DEFAULT 'in_service'
        CHECK (status IN ('on_trial', 'in_service', 'cordoned', 'draining', 'ending', 'ended')),
    ADD cause text,
    ADD problem text,
    -- Names are used again. A host whose volume is new is another host.
    ADD volume_id text,
    ADD joined_at timestamptz NOT NULL DEFAULT now(),
    ADD instance_id text,
    ADD usage jsonb;

-- A host with `to_kernel` has been seen to load a snapshot that was made under `from_kernel`.
CREATE TABLE proven_kernels (
    cpu_model text,
    from_kernel text,
    to_kernel text,
    proven_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (cpu_model, to_kernel, from_kernel)
);

CREATE TABLE pools (
    name text PRIMARY KEY,
    spec jsonb NOT NULL,
    -- What the settings said when they were last read. Only a change to that replaces `spec`.
    declared jsonb,
    -- What its VMs are made from now. It changes when a template's name moves to a new release.
    shape text,
    size jsonb,
    hits bigint NOT NULL DEFAULT 0,
    misses bigint NOT NULL DEFAULT 0,
    -- These are what the controller last made of the two counts above.
    arrivals_seen bigint NOT NULL DEFAULT 0,
    observed_at timestamptz NOT NULL DEFAULT now(),
    demand jsonb NOT NULL DEFAULT '{}',
    target integer NOT NULL DEFAULT 0,
    problem text,
    -- The time that its latest VM took to start, until the controller has read it.
    refill_seconds float,
    start_error text,
    start_again_at timestamptz
);

-- A pooled VM belongs to nobody, and reserves no room: it gives way to any sandbox. A create turns
-- its row into a sandbox's, with the same id.
CREATE TABLE pooled_vms (
    id text PRIMARY KEY,
    pool text NOT NULL,
    shape text NOT NULL,
    memory_mib integer NOT NULL,
    host text NOT NULL REFERENCES hosts,
    state text NOT NULL DEFAULT 'starting' CHECK (state IN ('starting', 'ready', 'leaving')),
    created_at timestamptz NOT NULL DEFAULT now(),
    ready_at timestamptz
);
CREATE INDEX ON pooled_vms (shape) WHERE state = 'ready';
CREATE INDEX ON pooled_vms (host);

-- Requests for which there was no room. A retry has the same key, and so counts once.
CREATE TABLE refusals (
    project_id text REFERENCES projects,
    key text,
    sandboxes integer NOT NULL,
    vcpus bigint NOT NULL,
    memory_mib bigint NOT NULL,
    is_resume boolean NOT NULL,
    refused_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (project_id, key)
);

-- They have the first claim on any room that appears, for as long as their callers keep asking.
CREATE INDEX ON refusals (refused_at) WHERE is_resume;
CREATE VIEW waiting_resumes AS
    SELECT refusals.memory_mib FROM refusals JOIN sandboxes ON id = key
    WHERE is_resume AND refused_at > now() - interval '15 seconds'
        AND state = 'suspended' AND NOT holds_host;

CREATE TABLE fleet (
    floor jsonb,
    growing text NOT NULL DEFAULT 'on',
    retiring text NOT NULL DEFAULT 'on',
    memory jsonb NOT NULL DEFAULT '{}',
    decision jsonb,
    groups jsonb NOT NULL DEFAULT '[]',
    alerts jsonb NOT NULL DEFAULT '{}'
);
INSERT INTO fleet DEFAULT VALUES;

CREATE TABLE fleet_events (
    at timestamptz NOT NULL DEFAULT clock_timestamp(),
    kind text NOT NULL,
    detail text NOT NULL,
    is_dry_run boolean NOT NULL
);
CREATE INDEX ON fleet_events (at);

CREATE TABLE rolls (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    state text NOT NULL DEFAULT 'running'
        CHECK (state IN ('running', 'paused', 'failed', 'done', 'cancelled')),
    replaces_all boolean NOT NULL,
    batch integer NOT NULL,
    may_strand boolean NOT NULL DEFAULT false,
    progress jsonb NOT NULL DEFAULT '{}',
    reason text NOT NULL DEFAULT 'It is about to begin.',
    stranded jsonb,
    started_at timestamptz NOT NULL DEFAULT now()
);
CREATE UNIQUE INDEX one_roll ON rolls ((true)) WHERE state IN ('running', 'paused', 'failed');

ALTER TABLE sandboxes
    DROP CONSTRAINT sandboxes_operation_check,
    ADD CHECK (operation IN (
        'create', 'pause', 'unpause', 'save', 'suspend', 'release', 'resume', 'stop', 'delete',
        'move'
    )),
    -- Where it is moving to; or, with no such operation, where it last failed to move to.
    ADD next_host text REFERENCES hosts,
    -- That of the latest copy that a move began. A generation is never given out twice.
    ADD copy_generation integer NOT NULL DEFAULT 0;

CREATE FUNCTION take_room(host text, count integer, each_mib integer)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    is_refused boolean;
BEGIN
    UPDATE hosts
    SET used_sandboxes = used_sandboxes + count,
        used_memory_mib = used_memory_mib + count * each_mib
    WHERE name = host
    RETURNING used_sandboxes > max_sandboxes OR used_memory_mib > memory_mib
        OR status IN ('ending', 'ended')
    INTO is_refused;
    IF count > 0 AND is_refused THEN
        RAISE check_violation USING CONSTRAINT = 'host_capacity', DETAIL = host;
    END IF;
END
$$;

-- A sandbox now has room on two hosts while it moves. They are locked in order of name.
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
            used_vcpus = used_vcpus + share * NEW.vcpus,
            used_memory_mib = used_memory_mib + share * NEW.memory_mib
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
        PERFORM take_room(room.host, room.count, NEW.memory_mib);
    END LOOP;
    RETURN NULL;
END
$$;
