"""The middleware that charges each request to a tenant's memory budget."""

from starlette.types import ASGIApp, Receive, Scope, Send

from fireyard.control.runtime.admission import open_request


class TrackRequests:
    """The outermost middleware. It needs the connections of `serving.connections`."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Track the request until it ends."""
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        with open_request(scope):
            return await self._app(scope, receive, send)
