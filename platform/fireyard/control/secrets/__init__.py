"""Encryption of stored secrets, the platform's CAs, and the rotation of its keys."""
