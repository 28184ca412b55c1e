"""Requests that a gateway holds until a person answers."""
