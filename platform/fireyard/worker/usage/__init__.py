"""Measuring what guests use, and protecting a host that is running out of memory or disk."""
