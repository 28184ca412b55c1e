"""E2B's routes for templates and their builds."""
