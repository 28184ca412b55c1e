-- No record of the past may hold an API key. Triggers enforce that, because other triggers write
-- most events, and because an older control may still be running.

-- The same pattern as `redact_api_keys` in model/ids.py.
CREATE FUNCTION redact_api_keys(text) RETURNS text LANGUAGE sql IMMUTABLE
    AS $$ SELECT regexp_replace($1, '(e2b_)[0-9a-f]{8,}', '\1[removed]', 'gi') $$;

CREATE FUNCTION redact_row() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RETURN jsonb_populate_record(NEW, redact_api_keys(to_jsonb(NEW)::text)::jsonb);
END
$$;

-- A revocation by value used to fail, so such a key is probably still valid. Its id takes the
-- value's place, so that an admin can find the key and revoke it.
UPDATE audit_log SET path = '/v1/keys/' || api_keys.id FROM api_keys
WHERE action = 'revoke_key' AND api_keys.hash =
    sha256(convert_to('e2b_' || lower(substring(path FROM '([0-9a-fA-F]{40})')), 'UTF8'));

UPDATE audit_log SET path = redact_api_keys(path), body = redact_api_keys(body),
    request_id = redact_api_keys(request_id)
WHERE concat(path, body, request_id) ~* 'e2b_';
UPDATE sandbox_events SET detail = redact_api_keys(detail) WHERE detail ~* 'e2b_';
UPDATE build_logs SET text = redact_api_keys(text) WHERE text ~* 'e2b_';
UPDATE builds SET error = redact_api_keys(error) WHERE error ~* 'e2b_';
UPDATE credential_uses SET host = redact_api_keys(host), method = redact_api_keys(method),
    path = redact_api_keys(path)
WHERE concat(host, method, path) ~* 'e2b_';
UPDATE egress_decisions SET decision = redact_api_keys(decision::text)::jsonb
WHERE decision::text ~* 'e2b_';

CREATE TRIGGER redact BEFORE INSERT ON audit_log FOR EACH ROW
    WHEN (concat(NEW.path, NEW.body, NEW.request_id) ~* 'e2b_') EXECUTE FUNCTION redact_row();
CREATE TRIGGER redact BEFORE INSERT ON sandbox_events FOR EACH ROW
    WHEN (NEW.detail ~* 'e2b_') EXECUTE FUNCTION redact_row();
CREATE TRIGGER redact BEFORE INSERT ON build_logs FOR EACH ROW
    WHEN (NEW.text ~* 'e2b_') EXECUTE FUNCTION redact_row();
CREATE TRIGGER redact BEFORE INSERT ON credential_uses FOR EACH ROW
    WHEN (concat(NEW.host, NEW.method, NEW.path) ~* 'e2b_') EXECUTE FUNCTION redact_row();
CREATE TRIGGER redact BEFORE INSERT OR UPDATE ON egress_decisions FOR EACH ROW
    WHEN (NEW.decision::text ~* 'e2b_') EXECUTE FUNCTION redact_row();
