"""Replays demand through the planning functions on a virtual clock, to compare settings."""
