"""Process-wide plumbing: background tasks, retries, the clock, metrics and fair sharing."""
