-- Each organisation's rate limit, shared by all replicas of control. Losing it in a crash only
-- refills the buckets.
CREATE UNLOGGED TABLE request_buckets (
    organisation_id text PRIMARY KEY,
    -- When the bucket will be full again, in seconds since 1970. It holds one second's requests.
    full_at float NOT NULL
);
