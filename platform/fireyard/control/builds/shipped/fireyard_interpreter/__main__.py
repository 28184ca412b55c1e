"""Starts the interpreter's HTTP server."""

from aiohttp import web

from .routes import create_app

PORT = 49999

# Exposed ports arrive on loopback. A handler is cancelled when its client goes away.
web.run_app(create_app(), host="127.0.0.1", port=PORT, handler_cancellation=True, access_log=None)
