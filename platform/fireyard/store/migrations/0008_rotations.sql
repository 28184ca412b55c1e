-- When each of the platform's own secrets was last replaced. One that never was has no row.
CREATE TABLE rotations (
    secret text PRIMARY KEY,
    rotated_at timestamptz NOT NULL DEFAULT now()
);

-- Names the authorities that its worker and guests hold. It is empty while the guests are being
-- told, and null for a worker that is too old to follow a rotation.
ALTER TABLE hosts ADD authorities text;
