"""Choosing a host for a sandbox."""
