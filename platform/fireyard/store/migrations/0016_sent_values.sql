-- The key that encrypts fingerprints. The master key encrypts this one.
CREATE TABLE fingerprint_key (
    id text PRIMARY KEY CHECK (id = 'fingerprint-key'),
    sealed jsonb NOT NULL
);

-- Fingerprints of the credential values that gateways have sent. A host may repeat a value to any
-- sandbox of the project, even after the credential is rotated or revoked.
CREATE TABLE sent_values (
    -- A keyed hash of the owner, the hosts and the value.
    id text PRIMARY KEY,
    -- Within one organisation, rows become visible in the order of this number.
    number bigint GENERATED ALWAYS AS IDENTITY,
    -- The organisation for its own credentials, and the project for all others.
    owner_id text NOT NULL,
    -- The credential that last sent the value. It is no foreign key: the row outlives it.
    credential_id text NOT NULL,
    hosts text[] NOT NULL,
    encrypted bytea NOT NULL,
    -- Every gateway's earlier list has expired, so the value may be sent.
    is_announced boolean NOT NULL DEFAULT false,
    last_sent_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX ON sent_values (owner_id, number);

-- Egress settings list the hosts of these rows, so a new host is a change of settings.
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
CREATE TRIGGER note_masked_host AFTER INSERT ON sent_values
    FOR EACH ROW EXECUTE FUNCTION note_masked_host();
