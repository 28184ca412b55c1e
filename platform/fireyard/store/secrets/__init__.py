"""SQL for the platform's own keys and their rotation."""
