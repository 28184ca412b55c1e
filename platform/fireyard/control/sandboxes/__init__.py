"""The sandbox lifecycle."""
