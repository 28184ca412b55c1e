"""Exposed ports: HTTP and WebSocket from outside, carried to a guest over its channel."""
