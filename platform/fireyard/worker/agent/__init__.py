"""Calls from the worker to the agent in a guest."""
