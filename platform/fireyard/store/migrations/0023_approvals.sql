ALTER TABLE api_keys ADD can_approve boolean NOT NULL DEFAULT false;

CREATE TABLE approvals (
    id text PRIMARY KEY,
    sandbox_id text NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    organisation_id text NOT NULL,
    project_id text NOT NULL,
    scope text NOT NULL,
    shown jsonb NOT NULL,
    status text NOT NULL DEFAULT 'pending'
        CHECK (status IN ('pending', 'allowed', 'denied', 'expired', 'abandoned')),
    answered_by text,
    remember boolean NOT NULL DEFAULT false,
    created_at timestamptz NOT NULL DEFAULT now(),
    expires_at timestamptz NOT NULL,
    polled_at timestamptz NOT NULL DEFAULT now()
);
COMMENT ON TABLE approvals IS 'The requests that gateways have held for a person to answer.';
COMMENT ON COLUMN approvals.scope IS 'Identifies the requests that an answer with remember allows.';
COMMENT ON COLUMN approvals.answered_by IS
    'On a pending row, the key that has allowed the request. The next poll makes the row allowed.';
CREATE INDEX ON approvals (sandbox_id, created_at);
CREATE INDEX ON approvals (organisation_id, created_at, id);
CREATE INDEX ON approvals (organisation_id) WHERE status = 'pending';
