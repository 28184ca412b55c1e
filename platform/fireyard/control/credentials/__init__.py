"""Credentials that the gateway adds to a sandbox's requests, and that the guest never sees."""
