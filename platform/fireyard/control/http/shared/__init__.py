"""Middleware and dependencies that every HTTP front end uses."""
