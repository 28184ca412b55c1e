"""SQL for templates and their builds."""
