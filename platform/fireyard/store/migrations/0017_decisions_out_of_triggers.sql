-- Control now restarts timeouts, deletes periodic checkpoints, words events and times
-- reservations. Release 0.1.0 does none of that, and keeps running during an upgrade and after a
-- rollback, so two triggers named `legacy_*` stay for its sake.

ALTER TRIGGER restart_clock ON sandboxes RENAME TO legacy_restart_timeout;
ALTER FUNCTION restart_clock RENAME TO legacy_restart_timeout;

CREATE OR REPLACE FUNCTION hold_sandbox_snapshots() RETURNS trigger LANGUAGE plpgsql AS $$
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

CREATE FUNCTION legacy_delete_periodic_checkpoint() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM checkpoints WHERE sandbox = NEW.id AND name = 'periodic';
    RETURN NULL;
END
$$;
CREATE CONSTRAINT TRIGGER legacy_delete_periodic_checkpoint AFTER UPDATE OF state ON sandboxes
    INITIALLY DEFERRED FOR EACH ROW WHEN (NEW.state = 'deleted' AND OLD.snapshot_id IS NOT NULL)
    EXECUTE FUNCTION legacy_delete_periodic_checkpoint();

-- Release 0.1.0 shows only `detail`, so it shows these events with their kind and no text.
ALTER TABLE sandbox_events ADD facts jsonb;

ALTER TRIGGER note_change ON sandboxes RENAME TO record_events;
ALTER FUNCTION note_sandbox_change RENAME TO record_events;
CREATE OR REPLACE FUNCTION record_events() RETURNS trigger LANGUAGE plpgsql AS $$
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

ALTER TRIGGER note_checkpoint ON checkpoints RENAME TO record_checkpoint_event;
ALTER FUNCTION note_checkpoint RENAME TO record_checkpoint_event;

DROP TRIGGER note_fork ON sandboxes;
DROP FUNCTION note_fork;

CREATE FUNCTION forbid_quarantined_fork() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM sandboxes WHERE id = NEW.parent AND quarantine IS NOT NULL) THEN
        RAISE check_violation USING CONSTRAINT = 'not_quarantined', DETAIL = NEW.parent;
    END IF;
    RETURN NULL;
END
$$;
CREATE TRIGGER forbid_quarantined_fork AFTER INSERT ON sandboxes
    FOR EACH ROW WHEN (NEW.parent IS NOT NULL) EXECUTE FUNCTION forbid_quarantined_fork();

CREATE FUNCTION record_fork_event() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO sandbox_events (sandbox_id, kind, detail, facts)
    VALUES (NEW.parent, 'forked', '', jsonb_build_object('child', NEW.id));
    RETURN NULL;
END
$$;
CREATE TRIGGER record_fork_event AFTER INSERT ON sandboxes
    FOR EACH ROW WHEN (NEW.parent IS NOT NULL) EXECUTE FUNCTION record_fork_event();

-- Release 0.1.0 leaves this null. It checks no quota first, so its rows reserve nothing here.
ALTER TABLE refusals ADD reserved_until timestamptz;
CREATE INDEX ON refusals (reserved_until) WHERE is_resume;
CREATE OR REPLACE VIEW reserving_resumes AS
    SELECT refusals.project_id, key, refusals.sandboxes, refusals.vcpus, refusals.memory_mib,
        is_resume, refused_at, unsuitable_hosts, organisation_id
    FROM refusals JOIN sandboxes ON id = key
    WHERE is_resume AND reserved_until > now() AND state = 'suspended' AND NOT holds_host;

-- These comments appear in schema.sql. A later migration may replace any of them.

COMMENT ON TABLE api_keys IS
    'API keys. Only a hash and the last four characters of each key are stored.';
COMMENT ON TABLE attachments IS
    'Which sandbox has which volume, and in which drive slot. A volume has one writer or any '
    'number of readers.';
COMMENT ON TABLE audit_log IS
    'Administrative requests. A row is written before the action, and its outcome afterwards.';
COMMENT ON TABLE bases IS
    'Boot snapshots in the object store. A snapshot is stored as changes to a boot snapshot.';
COMMENT ON TABLE build_cache IS
    'The results of build steps, by a hash of their inputs. A step has a snapshot. An image or a '
    'finished stage has only a template version.';
COMMENT ON TABLE build_logs IS 'The log entries of each build.';
COMMENT ON TABLE builds IS
    'Template builds. A replica that stops renewing its attempt loses the build to the leader.';
COMMENT ON TABLE checkpoints IS
    'Named snapshots. All but the periodic checkpoint outlive their sandbox.';
COMMENT ON TABLE continuity IS
    'One row, for detecting outages and restores from a backup. A gap in the updates of ticked_at '
    'is an outage.';
COMMENT ON TABLE credential_uses IS
    'Each request for which a gateway asked for a credential, with its outcome.';
COMMENT ON TABLE credentials IS
    'Secrets that gateways add to outbound requests. The owner is an organisation, a project or a '
    'sandbox.';
COMMENT ON TABLE e2b_builds IS
    'The first of the two requests with which an E2B client starts a build.';
COMMENT ON TABLE e2b_secrets IS
    'Named secrets that network rules made through the E2B API refer to.';
COMMENT ON TABLE e2b_tokens IS
    'Which API keys were issued an access token for which sandboxes. A signed URL names no '
    'sandbox, so these pairs are tried against it.';
COMMENT ON TABLE egress_decisions IS 'The newest egress decisions for each sandbox.';
COMMENT ON TABLE exposed_ports IS
    'Exposed ports. A token is derived from the nonce and the platform''s seed, so this table '
    'alone gives no access.';
COMMENT ON TABLE fingerprint_key IS
    'One row: the key that encrypts sent_values, itself encrypted by the master key.';
COMMENT ON TABLE fleet IS 'One row: the settings, state and latest decision of the autoscaler.';
COMMENT ON TABLE fleet_events IS 'What the autoscaler and rolls have done to hosts.';
COMMENT ON TABLE hosts IS
    'The machines that run sandboxes. Triggers on sandboxes maintain the used_* columns.';
COMMENT ON TABLE link_authority IS
    'The worker CA as release 0.1.0 stores it, unencrypted. Control moves the row to '
    'sealed_link_authority.';
COMMENT ON TABLE meter_changes IS
    'The first change to an organisation''s meters in each minute. Nothing changed between since '
    'and at, so a row gives exact readings for that period.';
COMMENT ON TABLE meter_readings IS
    'Hourly meter readings that release 0.1.0 took. They are still read.';
COMMENT ON TABLE organisations IS
    'Tenants, with their quotas and meters. Triggers maintain the used_* columns and the meters.';
COMMENT ON TABLE platform_secrets IS
    'One row: the egress CA and the seed of port tokens and gateway keys, encrypted.';
COMMENT ON TABLE pooled_vms IS
    'VMs that wait in warm pools. They reserve no room, and are evicted for any sandbox. A claim '
    'replaces the row with a sandbox of the same id.';
COMMENT ON TABLE pools IS 'Warm pools, with their targets and statistics.';
COMMENT ON TABLE project_tags IS
    'The template names of each project. A name here hides the same name in template_tags.';
COMMENT ON TABLE projects IS
    'The groups of keys, sandboxes, templates and volumes within an organisation.';
COMMENT ON TABLE proven_kernels IS
    'A host with to_kernel has restored a snapshot that was made under from_kernel.';
COMMENT ON TABLE refusals IS
    'Unmet demand: requests that found no room. A retry has the same key, and so counts once.';
COMMENT ON TABLE request_buckets IS
    'The token bucket for each organisation''s rate limit. Losing this table in a crash only '
    'refills the buckets.';
COMMENT ON TABLE rolls IS 'Replacements of the hosts in batches. At most one roll is unfinished.';
COMMENT ON TABLE rotations IS 'When each of the platform''s secrets was last rotated.';
COMMENT ON TABLE sandbox_events IS
    'The timeline of each sandbox. The created event is read from the sandbox''s own row instead.';
COMMENT ON TABLE sandboxes IS
    'Sandboxes, each with at most one operation in progress. SandboxRow in '
    'lifecycle/sandbox_rows.py explains the columns.';
COMMENT ON TABLE schema_migrations IS 'The migrations that have been applied.';
COMMENT ON TABLE sealed_link_authority IS 'One row: the worker CA, with its private key encrypted.';
COMMENT ON TABLE sent_values IS
    'Encrypted fingerprints of the credential values that gateways have sent, so that gateways '
    'can mask them in responses.';
COMMENT ON TABLE snapshots IS
    'Saved states of sandboxes. A row exists from before its object is written until after the '
    'object is removed.';
COMMENT ON TABLE stored_objects IS
    'Template disks, volume versions and uploads in the object store. The view objects_in_use '
    'lists those that are needed.';
COMMENT ON TABLE template_releases IS 'Template versions, which never change.';
COMMENT ON TABLE template_tags IS 'The template names that every organisation shares.';
COMMENT ON TABLE uploads IS 'Build contexts and image archives, by project and hash.';
COMMENT ON TABLE volumes IS
    'Tenants'' volumes, and the backups that a rollback or a recovery made of them.';

COMMENT ON COLUMN bases.base_id IS
    'Identifies the content. The same content gets a new object_id if it is stored again.';
COMMENT ON COLUMN credentials.sealed IS
    'The encrypted value. Null if the value is in a secrets manager, or was revoked.';
COMMENT ON COLUMN credentials.used_until IS
    'The rate limit. Each use adds its share of a minute, up to one minute ahead.';
COMMENT ON COLUMN fleet.floor IS
    'The minimum fleet size that an operator has set, and when it expires.';
COMMENT ON COLUMN hosts.authorities IS
    'Identifies the CAs that the host has. Empty while its guests are being updated.';
COMMENT ON COLUMN hosts.loads IS 'Which snapshots the host can restore.';
COMMENT ON COLUMN hosts.volume_id IS
    'Identifies the data disk. A host with the same name and another disk is a new host.';
COMMENT ON COLUMN organisations.egress_changes IS
    'The version of a sandbox''s egress settings is the sum of this counter in its organisation, '
    'its project and its own row.';
COMMENT ON COLUMN organisations.network_ceiling IS 'The maximum network policy.';
COMMENT ON COLUMN pooled_vms.shape IS 'The pool key. VMs with the same key are interchangeable.';
COMMENT ON COLUMN refusals.unsuitable_hosts IS
    'The hosts that had room and could not take the resume. No room is reserved there.';
COMMENT ON COLUMN sandbox_events.facts IS
    'If not null, control makes the text of the event from these, and ignores detail.';
COMMENT ON COLUMN sandboxes.holds_host IS
    'True until the worker confirms that the VM is gone, whatever the state is.';
COMMENT ON COLUMN sandboxes.operation IS
    'The work that the host still has to do. Any replica may finish it.';
COMMENT ON COLUMN sandboxes.sequence IS
    'Rises with each change of state or operation. It is a time, so that it still rises after a '
    'restore from a backup.';
COMMENT ON COLUMN sandboxes.timeline IS
    'The restore epoch. Rises whenever the sandbox goes back in time.';
COMMENT ON COLUMN snapshots.holders IS
    'The number of references. The snapshot is discarded for good when this falls to 0.';

COMMENT ON VIEW free_room IS 'The memory and sandbox slots that are free on each host in service.';
COMMENT ON VIEW objects_in_use IS 'The ids of the stored_objects that something refers to.';
COMMENT ON VIEW reserved_room IS
    'The room that reserving_resumes keep on each host. Each resume reserves on the fullest host '
    'that can hold it.';
COMMENT ON VIEW reserving_resumes IS
    'The resumes that found no room, and whose reservation has not run out.';
COMMENT ON VIEW tags IS 'All template names. A null project_id means a shared name.';
COMMENT ON VIEW waiting_resumes IS
    'Only release 0.1.0 reads this. Drop it when upgrades from that release are no longer '
    'supported.';

COMMENT ON FUNCTION as_copies IS
    'Marks a list of mounted volumes as private copies, for a fork or a checkpoint.';
COMMENT ON FUNCTION move_snapshot_holds IS
    'Adds and removes references to snapshots, and refunds the storage of a snapshot that loses '
    'its last. Locks the organisation first.';
COMMENT ON FUNCTION redact_api_keys IS
    'Removes API keys from text, like redact_api_keys in model/ids.py.';
COMMENT ON FUNCTION take_room IS
    'Adds to or subtracts from the usage of a host. Raises host_capacity if the host is full or '
    'terminating.';

COMMENT ON TRIGGER account_for_sandbox ON sandboxes IS
    'Maintains the usage counts of the organisation and the hosts, and rejects a change that '
    'exceeds a quota or a host''s capacity.';
COMMENT ON TRIGGER attach_volumes ON sandboxes IS
    'Adds the attachments of a new sandbox, and rejects a volume that is deleted or in '
    'conflicting use.';
COMMENT ON TRIGGER drop_disk_snapshot ON sandboxes IS
    'Ensures that only a failed sandbox has a disk_snapshot_id.';
COMMENT ON TRIGGER forbid_quarantined_fork ON sandboxes IS
    'Rejects a fork of a quarantined sandbox.';
COMMENT ON TRIGGER free_volumes ON sandboxes IS
    'Deletes the attachments once the sandbox''s deletion has finished, or its create was undone.';
COMMENT ON TRIGGER hold_disk_snapshot ON sandboxes IS
    'Counts disk_snapshot_id in snapshots.holders. Triggers fire in order of name, and this one '
    'must come before hold_snapshots.';
COMMENT ON TRIGGER hold_snapshots ON sandboxes IS
    'Counts snapshot_id and pending_snapshot_id in snapshots.holders.';
COMMENT ON TRIGGER keep_quarantine ON sandboxes IS
    'Rejects waking, rolling back, editing or deleting a quarantined sandbox.';
COMMENT ON TRIGGER legacy_delete_periodic_checkpoint ON sandboxes IS
    'Only for release 0.1.0. Deletes the periodic checkpoint of a deleted sandbox at commit, by '
    'when lifecycle/transitions.py has already done so.';
COMMENT ON TRIGGER legacy_restart_timeout ON sandboxes IS
    'Only for release 0.1.0. Restarts a timeout that has passed when the sandbox runs again. '
    'lifecycle/timeouts.py does so first, which leaves nothing to do.';
COMMENT ON TRIGGER record_events ON sandboxes IS
    'Records each change of state, host, network or quarantine in sandbox_events.';
COMMENT ON TRIGGER record_fork_event ON sandboxes IS
    'Records a fork in the parent''s sandbox_events.';
COMMENT ON TRIGGER revoke_own_credentials ON sandboxes IS
    'Ensures that a deleted sandbox owns no live credential.';
COMMENT ON TRIGGER hold_snapshot ON checkpoints IS 'Counts snapshot_id in snapshots.holders.';
COMMENT ON TRIGGER record_checkpoint_event ON checkpoints IS
    'Records a new checkpoint in sandbox_events.';
COMMENT ON TRIGGER hold_snapshot ON build_cache IS 'Counts snapshot_id in snapshots.holders.';
COMMENT ON TRIGGER keep_mounted_backup ON attachments IS
    'Ensures that an attached volume is not marked as a backup, which could be deleted '
    'automatically.';
COMMENT ON TRIGGER charge_for_object ON stored_objects IS
    'Counts the objects that are in use in organisations.used_stored_bytes.';
COMMENT ON TRIGGER note_credential_change ON credentials IS
    'Counts a new or revoked credential in its owner''s egress_changes.';
COMMENT ON TRIGGER note_masked_host ON sent_values IS
    'Counts a new destination host in the owner''s egress_changes.';
COMMENT ON TRIGGER advance_meters ON organisations IS
    'Adds the usage since the last change to the meters.';
COMMENT ON TRIGGER note_meter_change ON organisations IS
    'Copies the meters to meter_changes at their first change in each minute.';
COMMENT ON TRIGGER redact ON audit_log IS 'Removes API keys from the row.';
COMMENT ON TRIGGER redact ON build_logs IS 'Removes API keys from the row.';
COMMENT ON TRIGGER redact ON credential_uses IS 'Removes API keys from the row.';
COMMENT ON TRIGGER redact ON egress_decisions IS 'Removes API keys from the row.';
COMMENT ON TRIGGER redact ON sandbox_events IS 'Removes API keys from the row.';
