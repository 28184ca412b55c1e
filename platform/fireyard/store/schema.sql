-- The current schema, for reading: tables, then views, then functions. It is not a script to run.
-- scripts/schema generates this file from migrations/, whose COMMENT statements give the comments.


-- API keys. Only a hash and the last four characters of each key are stored.
CREATE TABLE api_keys (
    id text NOT NULL,
    project_id text NOT NULL,
    name text NOT NULL,
    role text NOT NULL,
    hash bytea NOT NULL,
    hint text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    revoked_at timestamptz,
    created_by_key text,
    can_approve boolean NOT NULL DEFAULT false,
    UNIQUE (hash),
    PRIMARY KEY (id),
    FOREIGN KEY (project_id) REFERENCES projects(id),
    CHECK (role = ANY (ARRAY['admin', 'user']))
);
CREATE INDEX api_keys_created_by_key_idx ON api_keys (created_by_key);
CREATE INDEX api_keys_project_id_idx ON api_keys (project_id);


-- The requests that gateways have held for a person to answer.
CREATE TABLE approvals (
    id text NOT NULL,
    sandbox_id text NOT NULL,
    organisation_id text NOT NULL,
    project_id text NOT NULL,
    -- Identifies the requests that an answer with remember allows.
    scope text NOT NULL,
    shown jsonb NOT NULL,
    status text NOT NULL DEFAULT 'pending',
    -- On a pending row, the key that has allowed the request. The next poll makes the row allowed.
    answered_by text,
    remember boolean NOT NULL DEFAULT false,
    created_at timestamptz NOT NULL DEFAULT now(),
    expires_at timestamptz NOT NULL,
    polled_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (id),
    FOREIGN KEY (sandbox_id) REFERENCES sandboxes(id) ON DELETE CASCADE,
    CHECK (status = ANY (ARRAY['pending', 'allowed', 'denied', 'expired', 'abandoned']))
);
CREATE INDEX approvals_organisation_id_created_at_id_idx ON approvals (organisation_id, created_at,
    id);
CREATE INDEX approvals_organisation_id_idx ON approvals (organisation_id) WHERE status = 'pending';
CREATE INDEX approvals_sandbox_id_created_at_idx ON approvals (sandbox_id, created_at);


-- Which sandbox has which volume, and in which drive slot. A volume has one writer or any number of
-- readers.
CREATE TABLE attachments (
    sandbox_id text NOT NULL,
    slot integer NOT NULL,
    volume_id text NOT NULL,
    is_writer boolean NOT NULL,
    PRIMARY KEY (sandbox_id, slot),
    FOREIGN KEY (sandbox_id) REFERENCES sandboxes(id) ON DELETE CASCADE,
    FOREIGN KEY (volume_id) REFERENCES volumes(id)
);
CREATE INDEX attachments_volume_id_idx ON attachments (volume_id);
-- Ensures that an attached volume is not marked as a backup, which could be deleted automatically.
CREATE TRIGGER keep_mounted_backup AFTER INSERT ON attachments FOR EACH ROW EXECUTE FUNCTION
    keep_mounted_backup();


-- Administrative requests. A row is written before the action, and its outcome afterwards.
CREATE TABLE audit_log (
    number bigint NOT NULL GENERATED ALWAYS AS IDENTITY,
    at timestamptz NOT NULL DEFAULT now(),
    key_id text NOT NULL,
    organisation_id text NOT NULL,
    request_id text NOT NULL,
    action text NOT NULL,
    path text NOT NULL,
    body text,
    outcome text NOT NULL DEFAULT 'unknown',
    PRIMARY KEY (number),
    FOREIGN KEY (key_id) REFERENCES api_keys(id)
);
CREATE INDEX audit_log_at_idx ON audit_log (at);
CREATE INDEX audit_log_organisation_id_number_idx ON audit_log (organisation_id, number);
-- Removes API keys from the row.
CREATE TRIGGER redact BEFORE INSERT ON audit_log FOR EACH ROW WHEN (concat(new.path, new.body,
    new.request_id) ~* 'e2b_') EXECUTE FUNCTION redact_row();


-- The boot snapshots that the snapshots of release 0.1.0 depend on.
CREATE TABLE bases (
    object_id text NOT NULL,
    -- Identifies the content. The same content gets a new object_id if it is stored again.
    base_id text NOT NULL,
    used_at timestamptz NOT NULL DEFAULT now(),
    is_discarded boolean NOT NULL DEFAULT false,
    PRIMARY KEY (object_id)
);
CREATE UNIQUE INDEX bases_base_id_idx ON bases (base_id) WHERE NOT is_discarded;


-- The results of build steps, by a hash of their inputs. A step has a snapshot. An image or a
-- finished stage has only a template version.
CREATE TABLE build_cache (
    project_id text NOT NULL,
    key text NOT NULL,
    organisation_id text NOT NULL,
    release_id text NOT NULL,
    snapshot_id text,
    entrypoint text[] NOT NULL DEFAULT '{}',
    created_at timestamptz NOT NULL DEFAULT now(),
    used_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (project_id, key),
    FOREIGN KEY (organisation_id) REFERENCES organisations(id),
    FOREIGN KEY (project_id) REFERENCES projects(id),
    FOREIGN KEY (release_id) REFERENCES template_releases(id),
    FOREIGN KEY (snapshot_id) REFERENCES snapshots(id)
);
CREATE INDEX build_cache_release_id_idx ON build_cache (release_id);
CREATE INDEX build_cache_snapshot_id_idx ON build_cache (snapshot_id);
CREATE INDEX build_cache_used_at_idx ON build_cache (used_at);
-- Counts snapshot_id in snapshots.holders.
CREATE TRIGGER hold_snapshot AFTER INSERT OR DELETE OR UPDATE OF snapshot_id ON build_cache FOR
    EACH ROW EXECUTE FUNCTION hold_checkpoint_snapshot();


-- The log entries of each build.
CREATE TABLE build_logs (
    build_id text NOT NULL,
    number integer NOT NULL,
    at timestamptz NOT NULL DEFAULT now(),
    kind text NOT NULL,
    text text NOT NULL,
    PRIMARY KEY (build_id, number),
    FOREIGN KEY (build_id) REFERENCES builds(id) ON DELETE CASCADE
);
-- Removes API keys from the row.
CREATE TRIGGER redact BEFORE INSERT ON build_logs FOR EACH ROW WHEN (new.text ~* 'e2b_') EXECUTE
    FUNCTION redact_row();


-- Template builds. A replica that stops renewing its attempt loses the build to the leader.
CREATE TABLE builds (
    id text NOT NULL,
    organisation_id text NOT NULL,
    project_id text NOT NULL,
    key_id text NOT NULL,
    name text NOT NULL,
    shared boolean NOT NULL,
    request jsonb NOT NULL,
    request_fingerprint text NOT NULL,
    sealed_logins jsonb,
    status text NOT NULL DEFAULT 'building',
    attempt integer NOT NULL DEFAULT 1,
    renewed_at timestamptz NOT NULL DEFAULT now(),
    release_id text,
    error text,
    failed_line integer,
    failed_step integer,
    steps_run integer NOT NULL DEFAULT 0,
    steps_cached integer NOT NULL DEFAULT 0,
    log_entries integer NOT NULL DEFAULT 0,
    created_at timestamptz NOT NULL DEFAULT now(),
    finished_at timestamptz,
    PRIMARY KEY (id),
    FOREIGN KEY (key_id) REFERENCES api_keys(id),
    FOREIGN KEY (organisation_id) REFERENCES organisations(id),
    FOREIGN KEY (project_id) REFERENCES projects(id),
    FOREIGN KEY (release_id) REFERENCES template_releases(id),
    CHECK (status = ANY (ARRAY['building', 'ready', 'failed', 'cancelled']))
);
CREATE INDEX builds_finished_at_idx ON builds (finished_at);
CREATE INDEX builds_project_id_created_at_id_idx ON builds (project_id, created_at, id);
CREATE INDEX builds_release_id_idx ON builds (release_id);


-- The template disks that each host has. Only placement reads this.
CREATE TABLE cached_disks (
    disk_id text NOT NULL,
    host text NOT NULL,
    PRIMARY KEY (disk_id, host),
    FOREIGN KEY (host) REFERENCES hosts(name) ON DELETE CASCADE
);
CREATE INDEX cached_disks_host_idx ON cached_disks (host);


-- Named snapshots. All but the periodic checkpoint outlive their sandbox.
CREATE TABLE checkpoints (
    id text NOT NULL,
    name text NOT NULL,
    sandbox text NOT NULL,
    organisation_id text NOT NULL,
    project_id text NOT NULL,
    snapshot_id text NOT NULL,
    template text NOT NULL,
    release_id text NOT NULL,
    vcpus integer NOT NULL,
    memory_mib integer NOT NULL,
    disk_mib integer NOT NULL,
    env jsonb NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    volumes jsonb NOT NULL DEFAULT '[]',
    UNIQUE (sandbox, name),
    PRIMARY KEY (id),
    FOREIGN KEY (organisation_id) REFERENCES organisations(id),
    FOREIGN KEY (project_id) REFERENCES projects(id),
    FOREIGN KEY (release_id) REFERENCES template_releases(id),
    FOREIGN KEY (snapshot_id) REFERENCES snapshots(id)
);
CREATE INDEX checkpoints_organisation_id_created_at_id_idx ON checkpoints (organisation_id,
    created_at, id);
CREATE INDEX checkpoints_project_id_name_idx ON checkpoints (project_id, name);
CREATE INDEX checkpoints_snapshot_id_idx ON checkpoints (snapshot_id);
-- Counts snapshot_id in snapshots.holders.
CREATE TRIGGER hold_snapshot AFTER INSERT OR DELETE OR UPDATE OF snapshot_id ON checkpoints FOR
    EACH ROW EXECUTE FUNCTION hold_checkpoint_snapshot();
-- Records a new checkpoint in sandbox_events.
CREATE TRIGGER record_checkpoint_event AFTER INSERT ON checkpoints FOR EACH ROW EXECUTE FUNCTION
    record_checkpoint_event();


-- The commands that users have run in sandboxes.
CREATE TABLE command_log (
    number bigint NOT NULL GENERATED ALWAYS AS IDENTITY,
    sandbox_id text NOT NULL,
    organisation_id text NOT NULL,
    id text NOT NULL,
    timeline integer NOT NULL,
    key_id text NOT NULL,
    command text NOT NULL,
    user text NOT NULL,
    cwd text NOT NULL,
    env_names text[] NOT NULL,
    started_at timestamptz NOT NULL DEFAULT now(),
    ended_at timestamptz,
    exit_code integer,
    -- Null while the command is believed to be running.
    reason text,
    UNIQUE (sandbox_id, id, timeline),
    PRIMARY KEY (sandbox_id, number),
    FOREIGN KEY (sandbox_id) REFERENCES sandboxes(id) ON DELETE CASCADE
);
CREATE INDEX command_log_organisation_id_number_idx ON command_log (organisation_id, number);


-- One row, for detecting outages and restores from a backup. A gap in the updates of ticked_at is
-- an outage.
CREATE TABLE continuity (
    ticked_at timestamptz,
    gap_ended_at timestamptz,
    restored_at timestamptz,
    unheard_hosts text[] NOT NULL DEFAULT '{}'
);


-- Each request for which a gateway asked for a credential, with its outcome.
CREATE TABLE credential_uses (
    number bigint NOT NULL GENERATED ALWAYS AS IDENTITY,
    credential_id text NOT NULL,
    at timestamptz NOT NULL DEFAULT now(),
    sandbox text NOT NULL,
    project_id text NOT NULL,
    version integer NOT NULL,
    host text NOT NULL,
    port integer NOT NULL,
    method text NOT NULL,
    path text NOT NULL,
    outcome text NOT NULL,
    PRIMARY KEY (number),
    FOREIGN KEY (credential_id) REFERENCES credentials(id) ON DELETE CASCADE
);
CREATE INDEX credential_uses_at_idx ON credential_uses (at);
CREATE INDEX credential_uses_credential_id_number_idx ON credential_uses (credential_id, number);
-- Removes API keys from the row.
CREATE TRIGGER redact BEFORE INSERT ON credential_uses FOR EACH ROW WHEN (concat(new.host,
    new.method, new.path) ~* 'e2b_') EXECUTE FUNCTION redact_row();


-- Secrets that gateways add to outbound requests. The owner is an organisation, a project or a
-- sandbox.
CREATE TABLE credentials (
    id text NOT NULL,
    name text NOT NULL,
    scope text NOT NULL,
    owner_id text NOT NULL,
    organisation_id text NOT NULL,
    project_id text,
    hosts text[] NOT NULL,
    path_prefix text NOT NULL,
    methods text[],
    header text NOT NULL,
    format text,
    username text,
    env text,
    -- The encrypted value. Null if the value is in a secrets manager, or was revoked.
    sealed jsonb,
    secret_id text,
    secret_key text,
    version integer NOT NULL DEFAULT 1,
    uses_per_minute integer NOT NULL,
    -- The rate limit. Each use adds its share of a minute, up to one minute ahead.
    used_until timestamptz NOT NULL DEFAULT now(),
    created_at timestamptz NOT NULL DEFAULT now(),
    revoked_at timestamptz,
    is_rule boolean NOT NULL DEFAULT false,
    -- The API key that gave the credential its current value.
    set_by_key text,
    set_at timestamptz,
    PRIMARY KEY (id),
    FOREIGN KEY (organisation_id) REFERENCES organisations(id),
    FOREIGN KEY (project_id) REFERENCES projects(id),
    CHECK (scope = ANY (ARRAY['organisation', 'project', 'sandbox']))
);
CREATE INDEX credentials_organisation_id_id_idx ON credentials (organisation_id, id);
CREATE INDEX credentials_revoked_at_idx ON credentials (revoked_at) WHERE revoked_at IS NOT NULL;
CREATE UNIQUE INDEX credentials_owner_id_name_idx ON credentials (owner_id, name) WHERE revoked_at
    IS NULL;
-- Counts a new or revoked credential in its owner's egress_changes.
CREATE TRIGGER note_credential_change AFTER INSERT OR UPDATE OF revoked_at ON credentials FOR EACH
    ROW EXECUTE FUNCTION note_credential_change();


-- The first of the two requests with which an E2B client starts a build.
CREATE TABLE e2b_builds (
    id text NOT NULL,
    project_id text NOT NULL,
    announcement jsonb NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (id),
    FOREIGN KEY (project_id) REFERENCES projects(id)
);
CREATE INDEX e2b_builds_created_at_idx ON e2b_builds (created_at);


-- Named secrets that network rules made through the E2B API refer to.
CREATE TABLE e2b_secrets (
    id text NOT NULL,
    project_id text NOT NULL,
    name text NOT NULL,
    sealed jsonb NOT NULL,
    version integer NOT NULL DEFAULT 1,
    metadata jsonb NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    updated_at timestamptz NOT NULL DEFAULT now(),
    UNIQUE (project_id, name),
    PRIMARY KEY (id),
    FOREIGN KEY (project_id) REFERENCES projects(id)
);


-- Which API keys were issued an access token for which sandboxes. A signed URL names no sandbox, so
-- these pairs are tried against it.
CREATE TABLE e2b_tokens (
    sandbox_id text NOT NULL,
    key_id text NOT NULL,
    issued_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (sandbox_id, key_id),
    FOREIGN KEY (key_id) REFERENCES api_keys(id),
    FOREIGN KEY (sandbox_id) REFERENCES sandboxes(id) ON DELETE CASCADE
);
CREATE INDEX e2b_tokens_issued_at_idx ON e2b_tokens (issued_at);


-- The newest egress decisions for each sandbox.
CREATE TABLE egress_decisions (
    sandbox_id text NOT NULL,
    number bigint NOT NULL,
    decision jsonb NOT NULL,
    PRIMARY KEY (sandbox_id, number),
    FOREIGN KEY (sandbox_id) REFERENCES sandboxes(id) ON DELETE CASCADE
);
-- Removes API keys from the row.
CREATE TRIGGER redact BEFORE INSERT OR UPDATE ON egress_decisions FOR EACH ROW WHEN
    (new.decision::text ~* 'e2b_') EXECUTE FUNCTION redact_row();


-- The events of all sandboxes. Rows become visible in order of position, so a reader skips none.
CREATE TABLE event_feed (
    position bigint NOT NULL,
    sandbox_id text NOT NULL,
    organisation_id text NOT NULL,
    project_id text NOT NULL,
    at timestamptz NOT NULL,
    kind text NOT NULL,
    detail text NOT NULL,
    facts jsonb,
    PRIMARY KEY ("position")
);
CREATE INDEX event_feed_organisation_id_position_idx ON event_feed (organisation_id, "position");
CREATE INDEX event_feed_sandbox_id_position_idx ON event_feed (sandbox_id, "position");


-- One row: the last position that was purged from event_feed, and the last that was given out.
CREATE TABLE event_feed_bounds (
    purged_through bigint NOT NULL,
    head bigint NOT NULL
);


-- Events that have no position in event_feed yet.
CREATE TABLE event_outbox (
    number bigint NOT NULL GENERATED ALWAYS AS IDENTITY,
    sandbox_id text NOT NULL,
    organisation_id text NOT NULL,
    project_id text NOT NULL,
    at timestamptz NOT NULL,
    kind text NOT NULL,
    detail text NOT NULL,
    facts jsonb,
    PRIMARY KEY (number)
);


-- Exposed ports. A token is derived from the nonce and the platform's seed, so this table alone
-- gives no access.
CREATE TABLE exposed_ports (
    sandbox_id text NOT NULL,
    port integer NOT NULL,
    is_public boolean NOT NULL,
    nonce text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    -- The API key that exposed the port, or last changed whether the port is public.
    exposed_by_key text,
    exposed_at timestamptz,
    -- The server gets the Host header that the client sent, and not localhost.
    keeps_host boolean NOT NULL DEFAULT true,
    PRIMARY KEY (sandbox_id, port),
    FOREIGN KEY (sandbox_id) REFERENCES sandboxes(id) ON DELETE CASCADE
);


-- One row: the key that encrypts sent_values, itself encrypted by the master key.
CREATE TABLE fingerprint_key (
    id text NOT NULL,
    sealed jsonb NOT NULL,
    PRIMARY KEY (id),
    CHECK (id = 'fingerprint-key')
);


-- One row: the settings, state and latest decision of the autoscaler.
CREATE TABLE fleet (
    -- The minimum fleet size that an operator has set, and when it expires.
    floor jsonb,
    growing text NOT NULL DEFAULT 'on',
    retiring text NOT NULL DEFAULT 'on',
    memory jsonb NOT NULL DEFAULT '{}',
    decision jsonb,
    groups jsonb NOT NULL DEFAULT '[]',
    alerts jsonb NOT NULL DEFAULT '{}'
);


-- What the autoscaler and rolls have done to hosts.
CREATE TABLE fleet_events (
    at timestamptz NOT NULL DEFAULT clock_timestamp(),
    kind text NOT NULL,
    detail text NOT NULL,
    is_dry_run boolean NOT NULL
);
CREATE INDEX fleet_events_at_idx ON fleet_events (at);


-- The sandboxes that failed with their host, as they were at that time.
CREATE TABLE host_losses (
    sandbox_id text NOT NULL,
    host text NOT NULL,
    generation integer NOT NULL,
    fenced_at timestamptz NOT NULL DEFAULT now(),
    last_heard_at timestamptz,
    saved_at timestamptz,
    volume_loss text,
    -- The result of the latest attempt to recover the sandbox.
    outcome text,
    PRIMARY KEY (sandbox_id),
    FOREIGN KEY (sandbox_id) REFERENCES sandboxes(id) ON DELETE CASCADE
);
CREATE INDEX host_losses_host_idx ON host_losses (host);


-- The machines that run sandboxes. Triggers on sandboxes maintain the used_* columns.
CREATE TABLE hosts (
    name text NOT NULL,
    url text NOT NULL,
    vmm text NOT NULL,
    vmm_version text NOT NULL,
    worker_release text NOT NULL,
    memory_mib integer NOT NULL,
    max_sandboxes integer NOT NULL,
    used_memory_mib integer NOT NULL DEFAULT 0,
    used_sandboxes integer NOT NULL DEFAULT 0,
    unknown_vms text[] NOT NULL DEFAULT '{}',
    last_heartbeat_at timestamptz,
    has_gateway boolean NOT NULL DEFAULT false,
    -- Which snapshots the host can restore.
    loads jsonb NOT NULL DEFAULT '{}',
    lost_at timestamptz,
    status text NOT NULL DEFAULT 'in_service',
    cause text,
    problem text,
    -- Identifies the data disk. A host with the same name and another disk is a new host.
    volume_id text,
    joined_at timestamptz NOT NULL DEFAULT now(),
    instance_id text,
    usage jsonb,
    -- Identifies the CAs that the host has. Empty while its guests are being updated.
    authorities text,
    -- The vCPUs that the host offers to sandboxes. Null, for no limit, with a worker of release
    -- 0.1.0.
    vcpus integer,
    used_vcpus integer NOT NULL DEFAULT 0,
    PRIMARY KEY (name),
    CHECK (status = ANY (ARRAY['on_trial', 'in_service', 'cordoned', 'draining', 'ending',
        'ended']))
);


-- The conversions in progress, which other requests wait for.
CREATE TABLE image_conversions (
    project_id text NOT NULL,
    -- The lowest chain that no converted image has, or else the image itself.
    subject text NOT NULL,
    holder text NOT NULL,
    leased_until timestamptz NOT NULL,
    PRIMARY KEY (project_id, subject),
    FOREIGN KEY (project_id) REFERENCES projects(id)
);


-- The layers of each converted image in build_cache.
CREATE TABLE image_layers (
    project_id text NOT NULL,
    -- A hash of one layer and of all the layers below it.
    chain text NOT NULL,
    key text NOT NULL,
    PRIMARY KEY (project_id, chain, key),
    FOREIGN KEY (project_id, key) REFERENCES build_cache(project_id, key) ON DELETE CASCADE
);
CREATE INDEX image_layers_project_id_key_idx ON image_layers (project_id, key);


-- How many requests each API key made, for each sandbox, route and hour.
CREATE TABLE key_requests (
    key_id text NOT NULL,
    -- Empty if the request concerned no sandbox.
    sandbox_id text NOT NULL,
    action text NOT NULL,
    hour timestamptz NOT NULL,
    requests bigint NOT NULL,
    failures bigint NOT NULL,
    first_at timestamptz NOT NULL,
    last_at timestamptz NOT NULL,
    PRIMARY KEY (key_id, sandbox_id, action, hour)
);
CREATE INDEX key_requests_hour_idx ON key_requests (hour);


-- The worker CA as release 0.1.0 stores it, unencrypted. Control moves the row to
-- sealed_link_authority.
CREATE TABLE link_authority (
    is_the_one boolean NOT NULL DEFAULT true,
    certificate text NOT NULL,
    private_key text NOT NULL,
    PRIMARY KEY (is_the_one),
    CHECK (is_the_one)
);


-- The first change to an organisation's meters in each minute. Nothing changed between since and
-- at, so a row gives exact readings for that period.
CREATE TABLE meter_changes (
    organisation_id text NOT NULL,
    since timestamptz NOT NULL,
    at timestamptz NOT NULL,
    starts bigint NOT NULL,
    sandbox_hours double precision NOT NULL,
    vcpu_hours double precision NOT NULL,
    memory_gib_hours double precision NOT NULL,
    stored_gib_hours double precision NOT NULL,
    used_sandboxes bigint NOT NULL,
    used_vcpus bigint NOT NULL,
    used_memory_mib bigint NOT NULL,
    used_stored_bytes bigint NOT NULL,
    PRIMARY KEY (organisation_id, at),
    FOREIGN KEY (organisation_id) REFERENCES organisations(id)
);
CREATE INDEX meter_changes_at_idx ON meter_changes (at);


-- Hourly meter readings that release 0.1.0 took. They are still read.
CREATE TABLE meter_readings (
    organisation_id text NOT NULL,
    at timestamptz NOT NULL,
    starts bigint NOT NULL,
    sandbox_hours double precision NOT NULL,
    vcpu_hours double precision NOT NULL,
    memory_gib_hours double precision NOT NULL,
    stored_gib_hours double precision NOT NULL,
    PRIMARY KEY (organisation_id, at),
    FOREIGN KEY (organisation_id) REFERENCES organisations(id)
);
CREATE INDEX meter_readings_at_idx ON meter_readings (at);


-- The good and bad events of the service level objectives, summed over all replicas.
CREATE TABLE objective_counts (
    minute timestamptz NOT NULL,
    requests bigint NOT NULL,
    failed_requests bigint NOT NULL,
    creates bigint NOT NULL,
    slow_creates bigint NOT NULL,
    PRIMARY KEY (minute)
);


-- Tenants, with their quotas and meters. Triggers maintain the used_* columns and the meters.
CREATE TABLE organisations (
    id text NOT NULL,
    name text NOT NULL,
    is_operator boolean NOT NULL DEFAULT false,
    max_sandboxes integer,
    max_vcpus integer,
    max_memory_mib integer,
    requests_per_second integer,
    used_sandboxes bigint NOT NULL DEFAULT 0,
    used_vcpus bigint NOT NULL DEFAULT 0,
    used_memory_mib bigint NOT NULL DEFAULT 0,
    created_at timestamptz NOT NULL DEFAULT now(),
    network_default jsonb,
    -- The maximum network policy.
    network_ceiling jsonb,
    -- The version of a sandbox's egress settings is the sum of this counter in its organisation,
    -- its project and its own row.
    egress_changes bigint NOT NULL DEFAULT 0,
    max_stored_mib integer,
    used_stored_bytes bigint NOT NULL DEFAULT 0,
    metered_since timestamptz NOT NULL DEFAULT now(),
    metered_at timestamptz NOT NULL DEFAULT now(),
    starts bigint NOT NULL DEFAULT 0,
    sandbox_hours double precision NOT NULL DEFAULT 0,
    vcpu_hours double precision NOT NULL DEFAULT 0,
    memory_gib_hours double precision NOT NULL DEFAULT 0,
    stored_gib_hours double precision NOT NULL DEFAULT 0,
    -- When and why an operator locked the organisation out.
    suspension jsonb,
    UNIQUE (name),
    PRIMARY KEY (id)
);
CREATE UNIQUE INDEX one_operator ON organisations (is_operator) WHERE is_operator;
-- Adds the usage since the last change to the meters.
CREATE TRIGGER advance_meters BEFORE UPDATE OF used_sandboxes, used_stored_bytes, metered_at ON
    organisations FOR EACH ROW EXECUTE FUNCTION advance_meters();
-- Copies the meters to meter_changes at their first change in each minute.
CREATE TRIGGER note_meter_change AFTER UPDATE ON organisations FOR EACH ROW WHEN
    (date_trunc('minute', new.metered_at) > old.metered_at) EXECUTE FUNCTION note_meter_change();


-- How many stored_objects of an organisation have a pack. Each organisation has its own counts, so
-- that saves from a shared template do not wait for each other.
CREATE TABLE pack_uses (
    pack_id bigint NOT NULL,
    organisation_id text NOT NULL,
    holders integer NOT NULL,
    -- How many of the holders are in use, and not free.
    charges integer NOT NULL,
    PRIMARY KEY (pack_id, organisation_id),
    FOREIGN KEY (pack_id) REFERENCES packs(id)
);


-- Packs and manifests in the object store. A row with no pack_uses is waiting to be deleted.
CREATE TABLE packs (
    id bigint NOT NULL GENERATED ALWAYS AS IDENTITY,
    key text NOT NULL,
    -- Null for boot snapshots and the base template.
    payer_id text,
    bytes bigint NOT NULL,
    -- The version that the object store reported for the intact pack.
    tag text NOT NULL,
    is_damaged boolean NOT NULL DEFAULT false,
    UNIQUE (key),
    PRIMARY KEY (id),
    FOREIGN KEY (payer_id) REFERENCES organisations(id)
);


-- One row: the egress CA and the seed of port tokens and gateway keys, encrypted.
CREATE TABLE platform_secrets (
    is_the_one boolean NOT NULL DEFAULT true,
    sealed jsonb NOT NULL,
    PRIMARY KEY (is_the_one),
    CHECK (is_the_one)
);


-- Changes to the settings of a sandbox or an organisation, with the value before each.
CREATE TABLE policy_changes (
    number bigint NOT NULL GENERATED ALWAYS AS IDENTITY,
    at timestamptz NOT NULL DEFAULT now(),
    key_id text NOT NULL,
    owner_id text NOT NULL,
    -- The name of the column that changed.
    setting text NOT NULL,
    previous jsonb NOT NULL,
    PRIMARY KEY (number)
);
CREATE INDEX policy_changes_at_idx ON policy_changes (at);
CREATE INDEX policy_changes_key_id_at_idx ON policy_changes (key_id, at);
CREATE INDEX policy_changes_owner_id_setting_number_idx ON policy_changes (owner_id, setting,
    number);


-- VMs that wait in warm pools. They reserve no room, and are evicted for any sandbox. A claim
-- replaces the row with a sandbox of the same id.
CREATE TABLE pooled_vms (
    id text NOT NULL,
    pool text NOT NULL,
    -- The pool key. VMs with the same key are interchangeable.
    shape text NOT NULL,
    memory_mib integer NOT NULL,
    host text NOT NULL,
    state text NOT NULL DEFAULT 'starting',
    created_at timestamptz NOT NULL DEFAULT now(),
    ready_at timestamptz,
    -- Set if the VM can take another root disk. It identifies the vCPUs and memory.
    generic_shape text,
    PRIMARY KEY (id),
    FOREIGN KEY (host) REFERENCES hosts(name),
    CHECK (state = ANY (ARRAY['starting', 'ready', 'leaving']))
);
CREATE INDEX pooled_vms_generic_shape_host_created_at_idx ON pooled_vms (generic_shape, host,
    created_at) WHERE state = 'ready';
CREATE INDEX pooled_vms_host_idx ON pooled_vms (host);
CREATE INDEX pooled_vms_shape_host_created_at_idx ON pooled_vms (shape, host, created_at) WHERE
    state = 'ready';


-- Warm pools, with their targets and statistics.
CREATE TABLE pools (
    name text NOT NULL,
    spec jsonb NOT NULL,
    declared jsonb,
    shape text,
    size jsonb,
    hits bigint NOT NULL DEFAULT 0,
    misses bigint NOT NULL DEFAULT 0,
    arrivals_seen bigint NOT NULL DEFAULT 0,
    observed_at timestamptz NOT NULL DEFAULT now(),
    demand jsonb NOT NULL DEFAULT '{}',
    target integer NOT NULL DEFAULT 0,
    problem text,
    refill_seconds double precision,
    start_error text,
    start_again_at timestamptz,
    generic_shape text,
    PRIMARY KEY (name)
);


-- The template names of each project. A name here hides the same name in template_tags.
CREATE TABLE project_tags (
    project_id text NOT NULL,
    name text NOT NULL,
    release_id text NOT NULL,
    set_by_key text,
    set_at timestamptz,
    PRIMARY KEY (project_id, name),
    FOREIGN KEY (project_id) REFERENCES projects(id),
    FOREIGN KEY (release_id) REFERENCES template_releases(id)
);
CREATE INDEX project_tags_project_id_split_part_idx ON project_tags (project_id, split_part(name,
    ':', 1));
CREATE INDEX project_tags_release_id_idx ON project_tags (release_id);


-- The groups of keys, sandboxes, templates and volumes within an organisation.
CREATE TABLE projects (
    id text NOT NULL,
    organisation_id text NOT NULL,
    name text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    egress_changes bigint NOT NULL DEFAULT 0,
    UNIQUE (organisation_id, name),
    PRIMARY KEY (id),
    FOREIGN KEY (organisation_id) REFERENCES organisations(id)
);


-- A host with to_kernel has restored a snapshot that was made under from_kernel.
CREATE TABLE proven_kernels (
    cpu_model text NOT NULL,
    from_kernel text NOT NULL,
    to_kernel text NOT NULL,
    proven_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (cpu_model, to_kernel, from_kernel)
);


-- Unmet demand: requests that found no room. A retry has the same key, and so counts once.
CREATE TABLE refusals (
    project_id text NOT NULL,
    key text NOT NULL,
    sandboxes integer NOT NULL,
    vcpus bigint NOT NULL,
    memory_mib bigint NOT NULL,
    is_resume boolean NOT NULL,
    refused_at timestamptz NOT NULL DEFAULT now(),
    -- The hosts that had room and could not take the resume. No room is reserved there.
    unsuitable_hosts text[] NOT NULL DEFAULT '{}',
    reserved_until timestamptz,
    PRIMARY KEY (project_id, key),
    FOREIGN KEY (project_id) REFERENCES projects(id)
);
CREATE INDEX refusals_refused_at_idx ON refusals (refused_at) WHERE is_resume;
CREATE INDEX refusals_reserved_until_idx ON refusals (reserved_until) WHERE is_resume;


-- The token bucket for each organisation's rate limit. Losing this table in a crash only refills
-- the buckets.
CREATE UNLOGGED TABLE request_buckets (
    organisation_id text NOT NULL,
    full_at double precision NOT NULL,
    PRIMARY KEY (organisation_id)
);


-- Replacements of the hosts in batches. At most one roll is unfinished.
CREATE TABLE rolls (
    id bigint NOT NULL GENERATED ALWAYS AS IDENTITY,
    state text NOT NULL DEFAULT 'running',
    replaces_all boolean NOT NULL,
    batch integer NOT NULL,
    may_strand boolean NOT NULL DEFAULT false,
    progress jsonb NOT NULL DEFAULT '{}',
    reason text NOT NULL DEFAULT 'It is about to begin.',
    stranded jsonb,
    started_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (id),
    CHECK (state = ANY (ARRAY['running', 'paused', 'failed', 'done', 'cancelled']))
);
CREATE UNIQUE INDEX one_roll ON rolls ((true)) WHERE state = ANY (ARRAY['running', 'paused',
    'failed']);


-- When each of the platform's secrets was last rotated.
CREATE TABLE rotations (
    secret text NOT NULL,
    rotated_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (secret)
);


-- The timeline of each sandbox. The created event is read from the sandbox's own row instead.
CREATE TABLE sandbox_events (
    sandbox_id text NOT NULL,
    kind text NOT NULL,
    detail text NOT NULL,
    at timestamptz NOT NULL DEFAULT clock_timestamp(),
    number bigint NOT NULL GENERATED ALWAYS AS IDENTITY,
    -- If not null, control makes the text of the event from these, and ignores detail.
    facts jsonb,
    PRIMARY KEY (sandbox_id, number),
    FOREIGN KEY (sandbox_id) REFERENCES sandboxes(id) ON DELETE CASCADE
);
CREATE INDEX sandbox_events_at_idx ON sandbox_events (at);
-- Copies the event to event_outbox.
CREATE TRIGGER queue_event AFTER INSERT ON sandbox_events FOR EACH ROW EXECUTE FUNCTION
    queue_event();
-- Removes API keys from the row.
CREATE TRIGGER redact BEFORE INSERT ON sandbox_events FOR EACH ROW WHEN (new.detail ~* 'e2b_')
    EXECUTE FUNCTION redact_row();


-- Sandboxes, each with at most one operation in progress. SandboxRow in lifecycle/sandbox_rows.py
-- explains the columns.
CREATE TABLE sandboxes (
    id text NOT NULL,
    organisation_id text NOT NULL,
    project_id text NOT NULL,
    state text NOT NULL,
    reason text,
    template text NOT NULL,
    release_id text NOT NULL,
    vcpus integer NOT NULL,
    memory_mib integer NOT NULL,
    disk_mib integer NOT NULL,
    env jsonb NOT NULL,
    metadata jsonb NOT NULL,
    host text NOT NULL,
    generation integer NOT NULL DEFAULT 1,
    -- True until the worker confirms that the VM is gone, whatever the state is.
    holds_host boolean NOT NULL DEFAULT true,
    vmm text NOT NULL,
    source text NOT NULL,
    -- The work that the host still has to do. Any replica may finish it.
    operation text,
    idempotency_key text,
    request_fingerprint text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    state_changed_at timestamptz NOT NULL DEFAULT now(),
    network jsonb NOT NULL DEFAULT '{"mode": "none"}',
    credentials text[],
    egress_changes bigint NOT NULL DEFAULT 0,
    egress_version_in_force bigint NOT NULL DEFAULT 0,
    operation_detail jsonb NOT NULL DEFAULT '{}',
    -- Rises with each change of state or operation. It is a time, so that it still rises after a
    -- restore from a backup.
    sequence bigint NOT NULL DEFAULT 0,
    -- The restore epoch. Rises whenever the sandbox goes back in time.
    timeline integer NOT NULL DEFAULT 0,
    last_rollback_key text,
    snapshot_id text,
    pending_snapshot_id text,
    left_disk boolean NOT NULL DEFAULT false,
    paused_at timestamptz,
    parent text,
    -- The id of the first sandbox of the fork or the batch that created this sandbox.
    fork_id text,
    idle jsonb NOT NULL DEFAULT '{}',
    active_at timestamptz NOT NULL DEFAULT now(),
    may_keep_awake boolean NOT NULL DEFAULT false,
    expires_at timestamptz,
    checkpoint_every integer,
    save_again_at timestamptz,
    next_host text,
    copy_generation integer NOT NULL DEFAULT 0,
    volumes jsonb NOT NULL DEFAULT '[]',
    e2b jsonb,
    suspends_at timestamptz,
    quarantine jsonb,
    volume_loss text,
    disk_snapshot_id text,
    -- Release 0.1.0 created the sandbox, so a null checkpoint_every means the default, not never.
    has_default_saves boolean NOT NULL DEFAULT true,
    -- When the sandbox was last created or resumed.
    started_at timestamptz NOT NULL DEFAULT now(),
    created_by_key text,
    slow_create jsonb,
    history boolean NOT NULL DEFAULT false,
    UNIQUE (project_id, idempotency_key),
    PRIMARY KEY (id),
    FOREIGN KEY (disk_snapshot_id) REFERENCES snapshots(id),
    FOREIGN KEY (host) REFERENCES hosts(name),
    FOREIGN KEY (next_host) REFERENCES hosts(name),
    FOREIGN KEY (organisation_id) REFERENCES organisations(id),
    FOREIGN KEY (pending_snapshot_id) REFERENCES snapshots(id),
    FOREIGN KEY (project_id) REFERENCES projects(id),
    FOREIGN KEY (release_id) REFERENCES template_releases(id),
    FOREIGN KEY (snapshot_id) REFERENCES snapshots(id),
    CHECK (operation = ANY (ARRAY['create', 'pause', 'unpause', 'save', 'suspend', 'release',
        'resume', 'stop', 'delete', 'move'])),
    CHECK (state = ANY (ARRAY['creating', 'running', 'paused', 'suspended', 'deleted', 'failed']))
);
CREATE INDEX sandboxes_disk_snapshot_id_idx ON sandboxes (disk_snapshot_id) WHERE disk_snapshot_id
    IS NOT NULL;
CREATE INDEX sandboxes_fork_id_idx ON sandboxes (fork_id) WHERE fork_id IS NOT NULL;
CREATE INDEX sandboxes_host_idx ON sandboxes (host) WHERE holds_host;
CREATE INDEX sandboxes_host_idx1 ON sandboxes (host) WHERE left_disk;
CREATE INDEX sandboxes_id_idx ON sandboxes (id) WHERE state <> 'deleted' AND ((state = ANY
    (ARRAY['running', 'paused'])) OR expires_at IS NOT NULL OR (idle ->> 'delete_after') IS NOT
    NULL);
CREATE INDEX sandboxes_id_idx1 ON sandboxes (id) WHERE quarantine IS NOT NULL;
CREATE INDEX sandboxes_organisation_id_created_at_id_idx ON sandboxes (organisation_id, created_at,
    id);
CREATE INDEX sandboxes_pending_snapshot_id_idx ON sandboxes (pending_snapshot_id) WHERE
    pending_snapshot_id IS NOT NULL;
CREATE INDEX sandboxes_project_id_created_at_id_idx ON sandboxes (project_id, created_at, id);
CREATE INDEX sandboxes_snapshot_id_idx ON sandboxes (snapshot_id) WHERE snapshot_id IS NOT NULL;
CREATE INDEX sandboxes_state_changed_at_idx ON sandboxes (state_changed_at) WHERE operation IS NOT
    NULL;
CREATE INDEX sandboxes_state_state_changed_at_idx ON sandboxes (state, state_changed_at) WHERE
    state = ANY (ARRAY['failed', 'deleted']);
-- Maintains the usage counts of the organisation and the hosts, and rejects a change that exceeds a
-- quota or a host's capacity.
CREATE TRIGGER account_for_sandbox AFTER INSERT OR UPDATE OF state, operation, host, holds_host ON
    sandboxes FOR EACH ROW EXECUTE FUNCTION account_for_sandbox();
-- Adds the attachments of a new sandbox, and rejects a volume that is deleted or in conflicting
-- use.
CREATE TRIGGER attach_volumes AFTER INSERT ON sandboxes FOR EACH ROW WHEN (new.volumes <> '[]')
    EXECUTE FUNCTION attach_volumes();
-- Ensures that only a failed sandbox has a disk_snapshot_id.
CREATE TRIGGER drop_disk_snapshot BEFORE UPDATE OF state ON sandboxes FOR EACH ROW WHEN
    (new.disk_snapshot_id IS NOT NULL AND new.state <> 'failed') EXECUTE FUNCTION
    drop_disk_snapshot();
-- Rejects a fork of a quarantined sandbox.
CREATE TRIGGER forbid_quarantined_fork AFTER INSERT ON sandboxes FOR EACH ROW WHEN (new.parent IS
    NOT NULL) EXECUTE FUNCTION forbid_quarantined_fork();
-- Deletes the attachments once the sandbox's deletion has finished, or its create was undone.
CREATE TRIGGER free_volumes AFTER UPDATE OF state, operation, volumes ON sandboxes FOR EACH ROW
    WHEN (old.volumes <> '[]' AND (new.volumes = '[]' OR new.state = 'deleted' AND new.operation IS
    NULL)) EXECUTE FUNCTION free_volumes();
-- Counts disk_snapshot_id in snapshots.holders. Triggers fire in order of name, and this one must
-- come before hold_snapshots.
CREATE TRIGGER hold_disk_snapshot AFTER UPDATE OF state, disk_snapshot_id ON sandboxes FOR EACH ROW
    WHEN (old.disk_snapshot_id IS DISTINCT FROM new.disk_snapshot_id) EXECUTE FUNCTION
    hold_disk_snapshot();
-- Counts snapshot_id and pending_snapshot_id in snapshots.holders.
CREATE TRIGGER hold_snapshots AFTER INSERT OR UPDATE OF snapshot_id, pending_snapshot_id ON
    sandboxes FOR EACH ROW EXECUTE FUNCTION hold_sandbox_snapshots();
-- Rejects waking, rolling back, editing or deleting a quarantined sandbox.
CREATE TRIGGER keep_quarantine BEFORE UPDATE ON sandboxes FOR EACH ROW WHEN (old.quarantine IS NOT
    NULL AND new.quarantine IS NOT NULL) EXECUTE FUNCTION keep_quarantine();
-- Only for release 0.1.0. Deletes the periodic checkpoint of a deleted sandbox at commit, by when
-- lifecycle/transitions.py has already done so.
CREATE CONSTRAINT TRIGGER legacy_delete_periodic_checkpoint AFTER UPDATE OF state ON sandboxes
    DEFERRABLE INITIALLY DEFERRED FOR EACH ROW WHEN (new.state = 'deleted' AND old.snapshot_id IS
    NOT NULL) EXECUTE FUNCTION legacy_delete_periodic_checkpoint();
-- Only for release 0.1.0. Restarts a timeout that has passed when the sandbox runs again.
-- lifecycle/timeouts.py does so first, which leaves nothing to do.
CREATE TRIGGER legacy_restart_timeout BEFORE UPDATE OF state ON sandboxes FOR EACH ROW WHEN
    (old.state <> 'running' AND new.state = 'running' AND old.suspends_at <= now()) EXECUTE
    FUNCTION legacy_restart_timeout();
-- Ensures that a suspended sandbox has the vCPUs and memory of the VM in its snapshot.
CREATE TRIGGER match_snapshot_size BEFORE UPDATE OF state, holds_host ON sandboxes FOR EACH ROW
    WHEN (new.state = 'suspended' AND NOT new.holds_host) EXECUTE FUNCTION match_snapshot_size();
-- Adds the created event to event_outbox.
CREATE TRIGGER queue_created_event AFTER INSERT ON sandboxes FOR EACH ROW EXECUTE FUNCTION
    queue_created_event();
-- Records each change of state, host, network or quarantine in sandbox_events.
CREATE TRIGGER record_events AFTER UPDATE OF state, host, timeline, network, quarantine ON
    sandboxes FOR EACH ROW EXECUTE FUNCTION record_events();
-- Adds step 0 of a sandbox with history.
CREATE TRIGGER record_first_step AFTER INSERT ON sandboxes FOR EACH ROW WHEN (new.history) EXECUTE
    FUNCTION record_first_step();
-- Records a fork in the parent's sandbox_events.
CREATE TRIGGER record_fork_event AFTER INSERT ON sandboxes FOR EACH ROW WHEN (new.parent IS NOT
    NULL) EXECUTE FUNCTION record_fork_event();
-- Ensures that a deleted sandbox owns no live credential.
CREATE TRIGGER revoke_own_credentials AFTER UPDATE OF state ON sandboxes FOR EACH ROW WHEN
    (new.state = 'deleted') EXECUTE FUNCTION revoke_own_credentials();


-- The migrations that have been applied.
CREATE TABLE schema_migrations (
    version integer NOT NULL,
    applied_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (version)
);


-- One row: the worker CA, with its private key encrypted.
CREATE TABLE sealed_link_authority (
    id text NOT NULL,
    certificate text NOT NULL,
    sealed jsonb NOT NULL,
    PRIMARY KEY (id),
    CHECK (id = 'link-authority')
);


-- Encrypted fingerprints of the credential values that gateways have sent, so that gateways can
-- mask them in responses.
CREATE TABLE sent_values (
    id text NOT NULL,
    number bigint NOT NULL GENERATED ALWAYS AS IDENTITY,
    owner_id text NOT NULL,
    credential_id text NOT NULL,
    hosts text[] NOT NULL,
    encrypted bytea NOT NULL,
    is_announced boolean NOT NULL DEFAULT false,
    last_sent_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (id)
);
CREATE INDEX sent_values_owner_id_number_idx ON sent_values (owner_id, number);
-- Counts a new destination host in the owner's egress_changes.
CREATE TRIGGER note_masked_host AFTER INSERT ON sent_values FOR EACH ROW EXECUTE FUNCTION
    note_masked_host();


-- Saved states of sandboxes. The content is the row of stored_objects with the same id, except for
-- a snapshot that has a base_object, which release 0.1.0 stored.
CREATE TABLE snapshots (
    id text NOT NULL,
    organisation_id text NOT NULL,
    sandbox_id text NOT NULL,
    timeline integer NOT NULL,
    host text NOT NULL,
    traits jsonb,
    base_id text,
    base_object text,
    sha256 text,
    -- What is charged for a snapshot of release 0.1.0.
    bytes bigint NOT NULL DEFAULT 0,
    -- The number of references. The snapshot is discarded for good when this falls to 0.
    holders integer NOT NULL DEFAULT 0,
    created_at timestamptz NOT NULL DEFAULT now(),
    discarded_at timestamptz,
    volumes text[] NOT NULL DEFAULT '{}',
    -- The last time that the sandbox was found not to have changed since this snapshot.
    current_at timestamptz,
    vcpus integer,
    -- With vcpus, the size of the VM in the snapshot. Set when a sandbox is resized away from it.
    memory_mib integer,
    -- The latest step of the sandbox when the snapshot was taken, if the sandbox has history.
    after_step integer,
    PRIMARY KEY (id),
    FOREIGN KEY (base_object) REFERENCES bases(object_id),
    FOREIGN KEY (organisation_id) REFERENCES organisations(id)
);
CREATE INDEX snapshots_base_object_idx ON snapshots (base_object);
CREATE INDEX snapshots_discarded_at_idx ON snapshots (discarded_at) WHERE discarded_at IS NOT NULL;
-- Marks the content of a discarded snapshot as unused.
CREATE TRIGGER release_snapshot_object AFTER UPDATE OF discarded_at ON snapshots FOR EACH ROW WHEN
    (old.discarded_at IS NULL AND new.discarded_at IS NOT NULL) EXECUTE FUNCTION
    release_snapshot_object();


-- The state of a sandbox with history after each command. A step has its own copy of its entry in
-- command_log, because the two tables are trimmed separately.
CREATE TABLE steps (
    sandbox_id text NOT NULL,
    step integer NOT NULL,
    organisation_id text NOT NULL,
    timeline integer NOT NULL,
    previous integer,
    is_abandoned boolean NOT NULL DEFAULT false,
    status text NOT NULL DEFAULT 'pending',
    problem text,
    command_id text,
    key_id text,
    command text,
    user text,
    cwd text,
    started_at timestamptz NOT NULL DEFAULT now(),
    ended_at timestamptz NOT NULL DEFAULT now(),
    exit_code integer,
    reason text,
    output text,
    overlaps_with text[] NOT NULL DEFAULT '{}',
    captured_at timestamptz,
    retry_at timestamptz NOT NULL DEFAULT now(),
    snapshot_id text,
    -- The size, environment and volumes that a fork of the step gets. Null once the step is not
    -- kept.
    settings jsonb,
    PRIMARY KEY (sandbox_id, step),
    FOREIGN KEY (sandbox_id) REFERENCES sandboxes(id) ON DELETE CASCADE,
    FOREIGN KEY (snapshot_id) REFERENCES snapshots(id),
    CHECK (status = ANY (ARRAY['pending', 'uploading', 'stored', 'thinned', 'over_quota', 'lost',
        'deleted']))
);
CREATE INDEX steps_organisation_id_ended_at_idx ON steps (organisation_id, ended_at);
CREATE INDEX steps_sandbox_id_step_idx ON steps (sandbox_id, step) WHERE status = ANY
    (ARRAY['pending', 'uploading']);
CREATE INDEX steps_snapshot_id_idx ON steps (snapshot_id) WHERE snapshot_id IS NOT NULL;
-- Counts snapshot_id in snapshots.holders.
CREATE TRIGGER hold_snapshot AFTER DELETE OR UPDATE OF snapshot_id ON steps FOR EACH ROW EXECUTE
    FUNCTION hold_checkpoint_snapshot();


-- What each host may read or write. An expired grant still lets the host use the object as the
-- parent of a save, because the host has had its content.
CREATE TABLE storage_grants (
    object_id text NOT NULL,
    host text NOT NULL,
    may_write boolean NOT NULL,
    expires_at timestamptz NOT NULL,
    PRIMARY KEY (object_id, host)
);


-- Snapshots, boot snapshots, template disks, volume versions and uploads. A row exists from before
-- its content is written until no backup of the database can need it. The view objects_in_use lists
-- those that are needed now.
CREATE TABLE stored_objects (
    id text NOT NULL,
    kind text NOT NULL,
    organisation_id text NOT NULL,
    -- The size of the content that the organisation pays for. Null until the content is stored.
    bytes bigint,
    unused_since timestamptz,
    -- The platform saved this of its own accord, so it counts against no quota.
    is_free boolean NOT NULL DEFAULT false,
    -- The key of the manifest. Null for a whole object: an upload, or what release 0.1.0 stored.
    manifest text,
    -- The manifest, and every pack that it refers to.
    packs bigint[] NOT NULL DEFAULT '{}'::bigint[],
    -- Where a save in progress writes. Its packs get their rows when the prefix is cleared, and no
    -- prefix is used again, so the collector never meets a pack that is being written.
    prefix text,
    -- The object whose packs a save in progress reuses. It is not removed meanwhile.
    parent_id text,
    -- When the last link to the prefix expires.
    writable_until timestamptz,
    PRIMARY KEY (id),
    FOREIGN KEY (organisation_id) REFERENCES organisations(id),
    FOREIGN KEY (parent_id) REFERENCES stored_objects(id),
    CHECK (kind = ANY (ARRAY['snapshot', 'base', 'disk', 'volume', 'upload']))
);
CREATE INDEX stored_objects_organisation_id_idx ON stored_objects (organisation_id);
CREATE INDEX stored_objects_parent_id_idx ON stored_objects (parent_id) WHERE parent_id IS NOT
    NULL;
CREATE INDEX stored_objects_unused_since_idx ON stored_objects (unused_since) WHERE unused_since IS
    NOT NULL;
-- Maintains pack_uses, and counts each pack and whole object that is in use once in
-- organisations.used_stored_bytes.
CREATE TRIGGER charge_for_object AFTER INSERT OR DELETE OR UPDATE ON stored_objects FOR EACH ROW
    EXECUTE FUNCTION charge_for_object();


-- Template versions, which never change.
CREATE TABLE template_releases (
    id text NOT NULL,
    release jsonb NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (id)
);
CREATE INDEX template_releases_expr_idx ON template_releases ((release ->> 'disk_sha256'));


-- The template names that every organisation shares.
CREATE TABLE template_tags (
    name text NOT NULL,
    release_id text NOT NULL,
    set_by_key text,
    set_at timestamptz,
    PRIMARY KEY (name),
    FOREIGN KEY (release_id) REFERENCES template_releases(id)
);


-- Build contexts and image archives, by project and hash.
CREATE TABLE uploads (
    object_id text NOT NULL,
    project_id text NOT NULL,
    sha256 text NOT NULL,
    used_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (object_id),
    FOREIGN KEY (project_id) REFERENCES projects(id)
);
CREATE INDEX uploads_project_id_sha256_idx ON uploads (project_id, sha256);


-- Tenants' volumes, and the backups that a rollback or a recovery made of them.
CREATE TABLE volumes (
    id text NOT NULL,
    organisation_id text NOT NULL,
    project_id text NOT NULL,
    name text NOT NULL,
    size_mib integer NOT NULL,
    version text,
    created_at timestamptz NOT NULL DEFAULT now(),
    saved_at timestamptz,
    backup_of text,
    UNIQUE (project_id, name),
    PRIMARY KEY (id),
    FOREIGN KEY (backup_of) REFERENCES volumes(id) ON DELETE CASCADE,
    FOREIGN KEY (organisation_id) REFERENCES organisations(id),
    FOREIGN KEY (project_id) REFERENCES projects(id),
    FOREIGN KEY (version) REFERENCES stored_objects(id)
);
CREATE INDEX volumes_backup_of_idx ON volumes (backup_of) WHERE backup_of IS NOT NULL;
CREATE INDEX volumes_version_idx ON volumes (version);


-- The creates that have `wait`, by idempotency key. A retry keeps the row, and so its place.
CREATE TABLE waiting_creates (
    project_id text NOT NULL,
    key text NOT NULL,
    organisation_id text NOT NULL,
    number bigint NOT NULL GENERATED ALWAYS AS IDENTITY,
    -- Identifies the open request that renews the lease.
    holder text NOT NULL,
    sandboxes integer NOT NULL,
    -- With memory_mib, the size of each sandbox.
    vcpus integer NOT NULL,
    memory_mib integer NOT NULL,
    -- False during a first attempt that did not queue.
    is_queued boolean NOT NULL,
    leased_until timestamptz NOT NULL,
    -- Set when a turn has found no room after all.
    skipped_until timestamptz NOT NULL DEFAULT '-infinity'::timestamptz,
    PRIMARY KEY (project_id, key),
    FOREIGN KEY (project_id) REFERENCES projects(id)
);
CREATE INDEX waiting_creates_holder_idx ON waiting_creates (holder);
CREATE INDEX waiting_creates_organisation_id_number_idx ON waiting_creates (organisation_id,
    number);


-- The memory, sandbox slots and vCPUs that are free on each host in service.
CREATE VIEW free_room AS
    SELECT name AS host, memory_mib - used_memory_mib AS memory_mib,
        max_sandboxes - used_sandboxes AS sandboxes,
        coalesce(vcpus - used_vcpus, 1000000) AS vcpus
    FROM hosts WHERE status = 'in_service' AND lost_at IS NULL;


-- The ids of the stored_objects that something refers to.
CREATE VIEW objects_in_use (id) AS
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


-- The room that reserving_resumes keep on each host. Each resume reserves on the fullest host that
-- can hold it.
CREATE VIEW reserved_room AS
    SELECT fullest.host, sum(refusal.memory_mib) AS memory_mib, count(*) AS sandboxes,
        sum(refusal.vcpus) AS vcpus
    FROM reserving_resumes AS refusal, LATERAL (
        SELECT host FROM free_room AS free
        WHERE free.memory_mib >= refusal.memory_mib AND free.vcpus >= refusal.vcpus
            AND free.sandboxes > 0 AND host <> ALL (unsuitable_hosts)
        ORDER BY free.memory_mib, host LIMIT 1
    ) AS fullest
    GROUP BY 1;


-- The resumes that found no room, and whose reservation has not run out.
CREATE VIEW reserving_resumes AS
    SELECT refusals.project_id, key, refusals.sandboxes, refusals.vcpus, refusals.memory_mib,
        is_resume, refused_at, unsuitable_hosts, organisation_id
    FROM refusals JOIN sandboxes ON id = key
    WHERE is_resume AND reserved_until > now() AND state = 'suspended' AND NOT holds_host;


-- All template names. A null project_id means a shared name.
CREATE VIEW tags AS
    SELECT project_id, name, release_id FROM project_tags
    UNION ALL SELECT NULL, name, release_id FROM template_tags;


-- Only release 0.1.0 reads this. Drop it when upgrades from that release are no longer supported.
CREATE VIEW waiting_resumes AS
    SELECT refusals.memory_mib FROM refusals JOIN sandboxes ON id = key
    WHERE is_resume AND refused_at > now() - interval '15 seconds'
        AND state = 'suspended' AND NOT holds_host;


CREATE FUNCTION account_for_sandbox() RETURNS trigger LANGUAGE plpgsql AS $$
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


CREATE FUNCTION advance_meters() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    hours float;
BEGIN
    NEW.metered_at := greatest(OLD.metered_at, clock_timestamp());
    hours := date_part('epoch', NEW.metered_at - OLD.metered_at) / 3600;
    NEW.starts := OLD.starts + greatest(0, NEW.used_sandboxes - OLD.used_sandboxes);
    NEW.sandbox_hours := OLD.sandbox_hours + hours * OLD.used_sandboxes;
    NEW.vcpu_hours := OLD.vcpu_hours + hours * OLD.used_vcpus;
    NEW.memory_gib_hours := OLD.memory_gib_hours + hours * OLD.used_memory_mib / 2 ^ 10;
    NEW.stored_gib_hours := OLD.stored_gib_hours + hours * OLD.used_stored_bytes / 2 ^ 30;
    RETURN NEW;
END
$$;


-- Marks a list of mounted volumes as private copies, for a fork or a checkpoint.
CREATE FUNCTION as_copies(volumes jsonb)
RETURNS jsonb LANGUAGE sql IMMUTABLE AS $$
    SELECT coalesce(jsonb_agg(volume || '{"is_copy": true}' ORDER BY place), '[]')
    FROM jsonb_array_elements(volumes) WITH ORDINALITY AS listed (volume, place)
$$;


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


CREATE FUNCTION charge_for_object() RETURNS trigger LANGUAGE plpgsql AS $$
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


CREATE FUNCTION drop_disk_snapshot() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    NEW.disk_snapshot_id := NULL;
    RETURN NEW;
END
$$;


CREATE FUNCTION forbid_quarantined_fork() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM sandboxes WHERE id = NEW.parent AND quarantine IS NOT NULL) THEN
        RAISE check_violation USING CONSTRAINT = 'not_quarantined', DETAIL = NEW.parent;
    END IF;
    RETURN NULL;
END
$$;


CREATE FUNCTION free_volumes() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM attachments WHERE sandbox_id = NEW.id;
    RETURN NULL;
END
$$;


CREATE FUNCTION hold_checkpoint_snapshot() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM move_snapshot_holds(
        coalesce(NEW.organisation_id, OLD.organisation_id),
        ARRAY[OLD.snapshot_id],
        ARRAY[NEW.snapshot_id]
    );
    RETURN NULL;
END
$$;


CREATE FUNCTION hold_disk_snapshot() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM move_snapshot_holds(
        NEW.organisation_id, ARRAY[OLD.disk_snapshot_id], ARRAY[NEW.disk_snapshot_id]
    );
    RETURN NULL;
END
$$;


CREATE FUNCTION hold_sandbox_snapshots() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    before constant text[] := ARRAY[OLD.snapshot_id, OLD.pending_snapshot_id];
    after constant text[] := ARRAY[NEW.snapshot_id, NEW.pending_snapshot_id];
BEGIN
    IF before <> after THEN
        PERFORM move_snapshot_holds(NEW.organisation_id, before, after);
    END IF;
    RETURN NULL;
END
$$;


CREATE FUNCTION keep_mounted_backup() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    UPDATE volumes SET backup_of = NULL WHERE id = NEW.volume_id AND backup_of IS NOT NULL;
    RETURN NULL;
END
$$;


CREATE FUNCTION keep_quarantine() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF NEW.state = 'deleted'
        OR OLD.operation IS NULL AND NEW.operation IN ('unpause', 'resume')
        OR NEW.state = 'suspended' AND NEW.timeline <> OLD.timeline
        OR (NEW.env, NEW.metadata) <> (OLD.env, OLD.metadata)
        OR NEW.network <> OLD.network AND NOT EXISTS (
            SELECT FROM policy_changes
            WHERE owner_id = OLD.id AND setting = 'network' AND previous = NEW.network
        )
    THEN
        RAISE check_violation USING CONSTRAINT = 'not_quarantined', DETAIL = OLD.id;
    END IF;
    RETURN NEW;
END
$$;


CREATE FUNCTION legacy_delete_periodic_checkpoint() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM checkpoints WHERE sandbox = NEW.id AND name = 'periodic';
    RETURN NULL;
END
$$;


CREATE FUNCTION legacy_restart_timeout() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    deadline constant timestamptz := now() + (NEW.e2b ->> 'timeout')::integer * interval '1 s';
    pauses constant boolean := (NEW.e2b -> 'pauses')::boolean;
BEGIN
    NEW.suspends_at := CASE WHEN pauses THEN deadline END;
    NEW.expires_at := deadline + interval '1 s'
        * CASE WHEN pauses THEN (NEW.e2b ->> 'paused_retention')::bigint ELSE 0 END;
    NEW.e2b := NEW.e2b || jsonb_build_object('boots', NEW.e2b -> 'boots_after_timeout');
    RETURN NEW;
END
$$;


CREATE FUNCTION match_snapshot_size() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    SELECT coalesce(max(vcpus), NEW.vcpus), coalesce(max(memory_mib), NEW.memory_mib)
    INTO NEW.vcpus, NEW.memory_mib FROM snapshots WHERE id = NEW.snapshot_id;
    RETURN NEW;
END
$$;


-- Adds and removes references to snapshots, and refunds the storage of a snapshot that loses its
-- last. Locks the organisation first.
CREATE FUNCTION move_snapshot_holds(organisation text, released text[], taken text[])
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    snapshot text;
    freed bigint;
BEGIN
    PERFORM FROM organisations WHERE id = organisation FOR NO KEY UPDATE;
    FOREACH snapshot IN ARRAY array_remove(taken, NULL) LOOP
        UPDATE snapshots SET holders = holders + 1 WHERE id = snapshot AND discarded_at IS NULL;
        IF NOT FOUND THEN
            RAISE check_violation USING CONSTRAINT = 'snapshot_is_kept';
        END IF;
    END LOOP;
    FOREACH snapshot IN ARRAY array_remove(released, NULL) LOOP
        UPDATE snapshots
        SET holders = holders - 1, discarded_at = CASE holders WHEN 1 THEN clock_timestamp() END
        WHERE id = snapshot RETURNING CASE holders WHEN 0 THEN bytes ELSE 0 END INTO freed;
        UPDATE organisations SET used_stored_bytes = used_stored_bytes - freed
        WHERE id = organisation AND freed > 0;
    END LOOP;
END
$$;


CREATE FUNCTION note_credential_change() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    CASE NEW.scope
    WHEN 'organisation' THEN
        UPDATE organisations SET egress_changes = egress_changes + 1 WHERE id = NEW.owner_id;
    WHEN 'project' THEN
        UPDATE projects SET egress_changes = egress_changes + 1 WHERE id = NEW.owner_id;
    ELSE
        UPDATE sandboxes SET egress_changes = egress_changes + 1 WHERE id = NEW.owner_id;
    END CASE;
    RETURN NULL;
END
$$;


CREATE FUNCTION note_masked_host() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF NOT EXISTS (
        SELECT FROM sent_values WHERE owner_id = NEW.owner_id AND id <> NEW.id AND hosts @> NEW.hosts
    ) THEN
        UPDATE projects SET egress_changes = egress_changes + 1 WHERE id = NEW.owner_id;
        UPDATE organisations SET egress_changes = egress_changes + 1 WHERE id = NEW.owner_id;
    END IF;
    RETURN NULL;
END
$$;


CREATE FUNCTION note_meter_change() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO meter_changes VALUES (
        OLD.id, OLD.metered_at, NEW.metered_at, OLD.starts,
        OLD.sandbox_hours, OLD.vcpu_hours, OLD.memory_gib_hours, OLD.stored_gib_hours,
        OLD.used_sandboxes, OLD.used_vcpus, OLD.used_memory_mib, OLD.used_stored_bytes
    );
    RETURN NULL;
END
$$;


CREATE FUNCTION queue_created_event() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO event_outbox (sandbox_id, organisation_id, project_id, at, kind, detail, facts)
    VALUES (
        NEW.id, NEW.organisation_id, NEW.project_id, NEW.created_at, 'created', '',
        jsonb_build_object('parent', NEW.parent, 'template', NEW.template, 'source', NEW.source)
    );
    RETURN NULL;
END
$$;


CREATE FUNCTION queue_event() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO event_outbox (sandbox_id, organisation_id, project_id, at, kind, detail, facts)
    SELECT id, organisation_id, project_id, NEW.at, NEW.kind, NEW.detail, NEW.facts
    FROM sandboxes WHERE id = NEW.sandbox_id;
    RETURN NULL;
END
$$;


CREATE FUNCTION record_checkpoint_event() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO sandbox_events VALUES (NEW.sandbox, 'checkpointed', NEW.name);
    RETURN NULL;
END
$$;


CREATE FUNCTION record_events() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    went_back constant boolean := NEW.state = 'suspended' AND NEW.timeline <> OLD.timeline;
    has_become constant text := CASE WHEN NEW.state <> OLD.state AND NOT went_back
        THEN NEW.state END;
    host constant jsonb := jsonb_build_object('host', NEW.host);
BEGIN
    INSERT INTO sandbox_events (sandbox_id, kind, detail, facts)
    SELECT NEW.id, kind, coalesce(detail, ''), facts FROM (VALUES
        (has_become = 'running', CASE OLD.state WHEN 'creating' THEN 'started' ELSE 'resumed' END,
            NULL, host),
        (has_become IN ('paused', 'suspended'), has_become, NULL, host),
        (has_become = 'failed', 'failed', NEW.reason, NULL),
        (has_become = 'deleted', 'deleted',
            NULL, jsonb_build_object('has_expired', OLD.expires_at < now() IS TRUE)),
        (went_back, 'rolled_back', NULL, NULL),
        (OLD.operation = 'move' AND NEW.host <> OLD.host, 'moved',
            NULL, host || jsonb_build_object('previous_host', OLD.host)),
        (NEW.network <> OLD.network, 'network_changed', left(NEW.network::text, 1000), NULL),
        (OLD.quarantine IS NULL AND NEW.quarantine IS NOT NULL, 'quarantined',
            NEW.quarantine ->> 'reason', NULL),
        (OLD.quarantine IS NOT NULL AND NEW.quarantine IS NULL, 'released', NULL, NULL)
    ) AS events (has_happened, kind, detail, facts) WHERE has_happened;
    RETURN NULL;
END
$$;


CREATE FUNCTION record_first_step() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO steps (sandbox_id, step, organisation_id, timeline)
    VALUES (NEW.id, 0, NEW.organisation_id, NEW.timeline);
    RETURN NULL;
END
$$;


CREATE FUNCTION record_fork_event() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO sandbox_events (sandbox_id, kind, detail, facts)
    VALUES (NEW.parent, 'forked', '', jsonb_build_object('child', NEW.id));
    RETURN NULL;
END
$$;


-- Removes API keys from text, like redact_api_keys in model/ids.py.
CREATE FUNCTION redact_api_keys(text)
RETURNS text LANGUAGE sql IMMUTABLE AS $$ SELECT regexp_replace($1, '(e2b_)[0-9a-f]{8,}', '\1[removed]', 'gi') $$;


CREATE FUNCTION redact_row() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RETURN jsonb_populate_record(NEW, redact_api_keys(to_jsonb(NEW)::text)::jsonb);
END
$$;


CREATE FUNCTION release_snapshot_object() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    UPDATE stored_objects SET unused_since = now() WHERE id = NEW.id AND unused_since IS NULL;
    RETURN NULL;
END
$$;


CREATE FUNCTION revoke_own_credentials() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    UPDATE credentials SET revoked_at = now(), sealed = NULL
    WHERE owner_id = NEW.id AND revoked_at IS NULL;
    RETURN NULL;
END
$$;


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
