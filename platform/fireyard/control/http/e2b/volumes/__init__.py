"""E2B's routes for volumes and their files."""
