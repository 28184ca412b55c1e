"""The HTTP proxy for inspected connections. Each request is parsed, checked and re-sent."""
