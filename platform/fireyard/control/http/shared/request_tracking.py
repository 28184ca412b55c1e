"""The middleware that charges each request to a tenant, and counts it for its API key."""

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fireyard.control.runtime.admission import open_request
from fireyard.control.wiring import Services


class TrackRequests:
    """The outermost middleware. It needs the connections of `serving.connections`."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Track the request until it ends."""
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)

        def count(has_failed: bool) -> None:
            if request.key_id and (endpoint := scope.get("endpoint")):
                services: Services = scope["app"].state.services
                key_id, request.key_id = request.key_id, None
                services.request_log.count(
                    key_id, request.sandbox_id, endpoint.__name__, has_failed
                )

        # A stream is counted when it starts, so that an open stream is already on record.
        async def counting(message: Message) -> None:
            if message["type"].endswith(("http.response.start", "websocket.accept")):
                count(has_failed=message.get("status", 101) >= 400)
            await send(message)

        with open_request(scope) as request:
            try:
                return await self._app(scope, receive, counting)
            except Exception:
                count(has_failed=True)
                raise
