ALTER TABLE sandboxes
    -- The terms of one that was made through E2B's API.
    ADD e2b jsonb,
    -- From then on E2B's API takes it for paused, and it is due to be suspended.
    ADD suspends_at timestamptz;

-- However it comes to run again, it has its time-out afresh.
CREATE FUNCTION restart_clock() RETURNS trigger LANGUAGE plpgsql AS $$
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
CREATE TRIGGER restart_clock BEFORE UPDATE OF state ON sandboxes FOR EACH ROW
    WHEN (OLD.state <> 'running' AND NEW.state = 'running' AND OLD.suspends_at <= now())
    EXECUTE FUNCTION restart_clock();

-- A signed URL names no sandbox, so the tokens that were given out are tried against it. A token
-- is derived from these and the platform's seed: the database alone gives none.
CREATE TABLE e2b_tokens (
    sandbox_id text REFERENCES sandboxes ON DELETE CASCADE,
    key_id text REFERENCES api_keys,
    issued_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (sandbox_id, key_id)
);
CREATE INDEX ON e2b_tokens (issued_at);

CREATE TABLE e2b_secrets (
    id text PRIMARY KEY,
    project_id text NOT NULL REFERENCES projects,
    name text NOT NULL,
    sealed jsonb NOT NULL,
    version integer NOT NULL DEFAULT 1,
    metadata jsonb NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    updated_at timestamptz NOT NULL DEFAULT now(),
    UNIQUE (project_id, name)
);
-- Its value is a whole header's, and may refer to `e2b_secrets`.
ALTER TABLE credentials ADD is_rule boolean NOT NULL DEFAULT false;

-- E2B's clients ask for a build in two requests. This is the first.
CREATE TABLE e2b_builds (
    id text PRIMARY KEY,
    project_id text NOT NULL REFERENCES projects,
    announcement jsonb NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX ON e2b_builds (created_at);
