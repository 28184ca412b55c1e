"""E2B's network features: egress options, header rules, secrets and access to ports."""
