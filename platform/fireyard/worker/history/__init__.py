"""The worker's part of the command log and of history."""
