"""API key authentication and per-organisation rate limits."""
