"""Only the console may be a page of the API's origin, where a browser keeps its key.

Guests answer there too: a port that is reached by header, and a file that is downloaded. Rather
than list those routes, this confines every response but the console's own.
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
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        services: Services = scope["app"].state.services
        if is_under_ports_domain(scope, services.settings.ports_url):
            return await self._app(scope, receive, send)

        async def confining(message: Message) -> None:
            if message["type"] == "http.response.start" and not _is_the_consoles(scope, message):
                kept = without(message.get("headers", ()), {_NO_SNIFFING[0]})
                message = {**message, "headers": [*kept, _NO_SNIFFING, _CONFINED]}
            await send(message)

        return await self._app(scope, receive, confining)


def _is_the_consoles(scope: Scope, start: Message) -> bool:
    """Known by the route that answered, since a port may be asked for any path."""
    return scope.get("endpoint") is serve_console and start["status"] == 200
