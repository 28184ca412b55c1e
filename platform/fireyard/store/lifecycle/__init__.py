"""SQL for sandboxes: their rows, state transitions, activity and timelines."""
