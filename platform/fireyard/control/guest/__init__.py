"""Calls to the agent inside a sandbox: commands, files and streams."""
