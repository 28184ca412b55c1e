"""Calls to workers, and authentication of calls from workers."""
