"""Sockets and TLS that read nothing ahead, for both sides of the gateway."""
