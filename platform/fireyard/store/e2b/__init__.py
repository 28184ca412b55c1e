"""SQL that only E2B's API uses."""
