-- The CA of the link between control and its workers, with its private key encrypted. Only control
-- has the master key, so control moves the CA here from `link_authority`, and empties that table.
CREATE TABLE sealed_link_authority (
    id text PRIMARY KEY CHECK (id = 'link-authority'),
    certificate text NOT NULL,
    sealed jsonb NOT NULL
);
