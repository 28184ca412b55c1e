"""E2B's routes for sandboxes, their snapshots and their metrics."""
