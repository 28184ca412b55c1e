"""Keeps guests' content from running in the API's origin, where the console stores its key.

Guests also answer in that origin, through ports that are addressed by header and through file
downloads. The middleware sandboxes every response except the console's, so no route can be missed.
"""

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fireyard.control.http.console.pages import serve_console
from fireyard.control.http.ports.addressing import is_under_ports_domain
from fireyard.control.wiring import Services
from fireyard.serving.headers import without

# Without `allow-same-origin` a page runs in an origin of its own, which has no storage and no
# service worker. A second policy from the guest can only restrict it further.
_CONFINED = (
    b"content-security-policy",
    b"sandbox allow-scripts allow-forms allow-modals allow-popups allow-downloads",
)
_NO_SNIFFING = (b"x-content-type-options", b"nosniff")


class GuardOrigin:
    """Middleware that adds a sandboxing Content-Security-Policy to responses."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Sandbox the response, unless it is the console's or comes from a port's own origin."""
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        services: Services = scope["app"].state.services
        if is_under_ports_domain(scope, services.settings.ports_url):
            return await self._app(scope, receive, send)

        async def confining(message: Message) -> None:
            if message["type"] == "http.response.start" and not _is_console_response(
                scope, message
            ):
                kept = without(message.get("headers", ()), {_NO_SNIFFING[0]})
                message = {**message, "headers": [*kept, _NO_SNIFFING, _CONFINED]}
            await send(message)

        return await self._app(scope, receive, confining)


def _is_console_response(scope: Scope, start: Message) -> bool:
    """Decide by the route that answered, because a request to a port may have any path."""
    return scope.get("endpoint") is serve_console and start["status"] == 200
