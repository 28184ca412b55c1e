"""Watching and restraining tenants: key activity, suspensions, load, objectives and events."""
