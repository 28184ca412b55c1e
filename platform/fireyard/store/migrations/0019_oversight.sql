-- What each API key did.
ALTER TABLE api_keys ADD created_by_key text;
ALTER TABLE sandboxes ADD created_by_key text;
ALTER TABLE credentials ADD set_by_key text, ADD set_at timestamptz;
ALTER TABLE exposed_ports ADD exposed_by_key text, ADD exposed_at timestamptz;
ALTER TABLE project_tags ADD set_by_key text, ADD set_at timestamptz;
ALTER TABLE template_tags ADD set_by_key text, ADD set_at timestamptz;
COMMENT ON COLUMN credentials.set_by_key IS 'The API key that gave the credential its current value.';
COMMENT ON COLUMN exposed_ports.exposed_by_key IS
    'The API key that exposed the port, or last changed whether the port is public.';
CREATE INDEX ON api_keys (created_by_key);

CREATE TABLE key_requests (
    key_id text NOT NULL,
    sandbox_id text NOT NULL,
    action text NOT NULL,
    hour timestamptz NOT NULL,
    requests bigint NOT NULL,
    failures bigint NOT NULL,
    first_at timestamptz NOT NULL,
    last_at timestamptz NOT NULL,
    PRIMARY KEY (key_id, sandbox_id, action, hour)
);
CREATE INDEX ON key_requests (hour);
COMMENT ON TABLE key_requests IS
    'How many requests each API key made, for each sandbox, route and hour.';
COMMENT ON COLUMN key_requests.sandbox_id IS 'Empty if the request concerned no sandbox.';

CREATE TABLE policy_changes (
    number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    at timestamptz NOT NULL DEFAULT now(),
    key_id text NOT NULL,
    owner_id text NOT NULL,
    setting text NOT NULL,
    previous jsonb NOT NULL
);
CREATE INDEX ON policy_changes (key_id, at);
CREATE INDEX ON policy_changes (owner_id, setting, number);
CREATE INDEX ON policy_changes (at);
COMMENT ON TABLE policy_changes IS
    'Changes to the settings of a sandbox or an organisation, with the value before each.';
COMMENT ON COLUMN policy_changes.setting IS 'The name of the column that changed.';

-- A quarantined sandbox's network policy may now go back to an earlier policy, to undo a leak.
CREATE OR REPLACE FUNCTION keep_quarantine() RETURNS trigger LANGUAGE plpgsql AS $$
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

-- Locking a tenant out.
ALTER TABLE organisations ADD suspension jsonb;
COMMENT ON COLUMN organisations.suspension IS 'When and why an operator locked the organisation out.';

-- Why a create was slow.
ALTER TABLE sandboxes ADD slow_create jsonb;

-- Who lost what with a host.
CREATE TABLE host_losses (
    sandbox_id text PRIMARY KEY REFERENCES sandboxes ON DELETE CASCADE,
    host text NOT NULL,
    generation integer NOT NULL,
    fenced_at timestamptz NOT NULL DEFAULT now(),
    last_heard_at timestamptz,
    saved_at timestamptz,
    volume_loss text,
    outcome text
);
CREATE INDEX ON host_losses (host);
COMMENT ON TABLE host_losses IS
    'The sandboxes that failed with their host, as they were at that time.';
COMMENT ON COLUMN host_losses.outcome IS 'The result of the latest attempt to recover the sandbox.';
INSERT INTO host_losses
SELECT sandbox.id, sandbox.host, generation, state_changed_at, NULL,
    greatest(snapshot.created_at, snapshot.current_at), volume_loss
FROM sandboxes AS sandbox LEFT JOIN snapshots AS snapshot ON snapshot.id = sandbox.snapshot_id
WHERE state = 'failed' AND reason = format('Its host, %s, was lost.', sandbox.host);

-- The objectives.
CREATE TABLE objective_counts (
    minute timestamptz PRIMARY KEY,
    requests bigint NOT NULL,
    failed_requests bigint NOT NULL,
    creates bigint NOT NULL,
    slow_creates bigint NOT NULL
);
COMMENT ON TABLE objective_counts IS
    'The good and bad events of the service level objectives, summed over all replicas.';

-- The event feed.
CREATE TABLE event_outbox (
    number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    sandbox_id text NOT NULL,
    organisation_id text NOT NULL,
    project_id text NOT NULL,
    at timestamptz NOT NULL,
    kind text NOT NULL,
    detail text NOT NULL,
    facts jsonb
);
COMMENT ON TABLE event_outbox IS 'Events that have no position in event_feed yet.';

CREATE TABLE event_feed (
    position bigint PRIMARY KEY,
    sandbox_id text NOT NULL,
    organisation_id text NOT NULL,
    project_id text NOT NULL,
    at timestamptz NOT NULL,
    kind text NOT NULL,
    detail text NOT NULL,
    facts jsonb
);
CREATE INDEX ON event_feed (organisation_id, position);
CREATE INDEX ON event_feed (sandbox_id, position);
COMMENT ON TABLE event_feed IS
    'The events of all sandboxes. Rows become visible in order of position, so a reader skips none.';

CREATE TABLE event_feed_bounds (purged_through bigint NOT NULL, head bigint NOT NULL);
INSERT INTO event_feed_bounds VALUES (0, 0);
COMMENT ON TABLE event_feed_bounds IS
    'One row: the last position that was purged from event_feed, and the last that was given out.';

CREATE FUNCTION queue_event() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO event_outbox (sandbox_id, organisation_id, project_id, at, kind, detail, facts)
    SELECT id, organisation_id, project_id, NEW.at, NEW.kind, NEW.detail, NEW.facts
    FROM sandboxes WHERE id = NEW.sandbox_id;
    RETURN NULL;
END
$$;
CREATE TRIGGER queue_event AFTER INSERT ON sandbox_events
    FOR EACH ROW EXECUTE FUNCTION queue_event();
COMMENT ON TRIGGER queue_event ON sandbox_events IS 'Copies the event to event_outbox.';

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
CREATE TRIGGER queue_created_event AFTER INSERT ON sandboxes
    FOR EACH ROW EXECUTE FUNCTION queue_created_event();
COMMENT ON TRIGGER queue_created_event ON sandboxes IS 'Adds the created event to event_outbox.';
