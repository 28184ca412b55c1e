"""Exposed ports: forwards HTTP and WebSocket traffic to servers in a guest."""
