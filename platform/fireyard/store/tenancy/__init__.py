"""SQL for organisations, projects, API keys, usage and the audit log."""
