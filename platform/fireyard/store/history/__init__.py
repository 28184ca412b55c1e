"""The command log, and the steps of sandboxes with history."""
