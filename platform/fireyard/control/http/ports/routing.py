"""The middleware that separates port traffic from API requests, before any route runs."""

import asyncio
import hmac
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from weakref import WeakValueDictionary

from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fireyard.control.guest.client import Guest
from fireyard.control.http.ports.addressing import PortRequest
from fireyard.control.http.ports.env_file import refresh_env_file
from fireyard.control.http.ports.exposure import may_be_public
from fireyard.control.http.ports.extension import PortExtension
from fireyard.control.http.ports.http import forward_http
from fireyard.control.http.ports.tunnel import Tunnel
from fireyard.control.http.ports.websocket import WebSockets
from fireyard.control.runtime.background import until_first_ends
from fireyard.control.wiring import Services
from fireyard.model import limits
from fireyard.model.errors import Code, FireyardError, ForbiddenError, NotFoundError, RateLimitError
from fireyard.model.ports import TOKEN_HEADER, TOKEN_PARAMETER
from fireyard.serving.problems import problem_response
from fireyard.store.lifecycle import ports


class RoutePorts:
    """Middleware that authorises requests for exposed ports and forwards them to the guest."""

    def __init__(self, app: ASGIApp, extension: PortExtension) -> None:
        self._app = app
        self._extension = extension
        self._websockets = WebSockets()
        self._slots: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Forward a request that addresses a port, and pass on any other request."""
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        services: Services = scope["app"].state.services
        has_answered = False

        async def send_and_record(message: Message) -> None:
            nonlocal has_answered
            has_answered = True
            await send(message)

        try:
            ports_url = services.settings.ports_url
            if request := PortRequest.recognise(scope, ports_url, self._extension.headers):
                return await self._serve(services, request, receive, send_and_record)
        except FireyardError as error:
            # Leaving a started response unfinished closes the connection, so the client sees it.
            return None if has_answered else await problem_response(error)(scope, receive, send)
        return await self._app(scope, receive, send)

    async def _serve(
        self, services: Services, request: PortRequest, receive: Receive, send: Send
    ) -> None:
        exposed = await _require_admitted(services, self._extension, request)
        await services.callers.recognise_visitor(request.sandbox_id)
        if request.is_by_name and request.token_in_query and request.scope.get("method") == "GET":
            redirect = _move_token_to_cookie(services, request)
            if request.is_from_a_browser:
                return await redirect(request.scope, receive, send)
            send = _adding_header(send, b"set-cookie", redirect.headers["set-cookie"])
        forward = forward_http if request.scope["type"] == "http" else self._websockets.forward
        async with self._connection_slot(
            request.sandbox_id, services.settings.worker_outage_seconds
        ):
            guest = await self._reach(services, request.sandbox_id)
            request = replace(
                request,
                host_mask=self._extension.host_mask(guest.sandbox),
                keeps_host=exposed is None or exposed.keeps_host,
            )

            async def authorise() -> None:
                await _require_admitted(services, self._extension, request)
                await self._extension.require_time_left(services, guest.sandbox)

            async with services.streams.lease(guest, authorise) as stream:
                await refresh_env_file(stream, services.egress)
                tunnel = await Tunnel.open(stream, request.port)
                forwarding = forward(request, tunnel, receive, send)
                return await until_first_ends(forwarding, stream.raise_when_revoked())

    async def _reach(self, services: Services, sandbox_id: str) -> Guest:
        if guest := await self._extension.reach(services, sandbox_id):
            return guest
        return await services.guests.reach(await services.executor.get(sandbox_id))

    @asynccontextmanager
    async def _connection_slot(self, sandbox_id: str, timeout: float) -> AsyncIterator[None]:
        """Wait for a free connection slot. A page may request hundreds of files at once."""
        slots = self._slots.setdefault(sandbox_id, asyncio.Semaphore(limits.PORT_CONNECTIONS))
        try:
            await asyncio.wait_for(slots.acquire(), timeout)
        except TimeoutError:
            detail = (
                f"The sandbox's ports have {limits.PORT_CONNECTIONS} connections, the limit. "
                "Close some connections, and retry."
            )
            raise RateLimitError(Code.TOO_MANY_STREAMS, detail) from None
        try:
            yield
        finally:
            slots.release()


async def _require_admitted(
    services: Services, extension: PortExtension, request: PortRequest
) -> ports.PortRow | None:
    """Raise unless the request may reach its port. Return the port, if it is exposed."""
    exposed = await ports.find(services.database, request.sandbox_id, request.port)
    if await extension.admits(services, request, is_exposed=exposed is not None):
        return exposed
    if exposed is None:
        detail = (
            f"Port {request.port} of sandbox {request.sandbox_id} is not exposed. "
            f"Run `fireyard sandbox expose {request.sandbox_id} {request.port}`."
        )
        raise NotFoundError(Code.PORT_NOT_EXPOSED, detail)
    expected = services.secrets.port_token(exposed.nonce).encode()
    is_public = exposed.is_public and may_be_public(exposed.port)
    if not (is_public or any(hmac.compare_digest(token, expected) for token in request.tokens)):
        detail = f"This port is private. Send its token in the header {TOKEN_HEADER}."
        raise ForbiddenError(Code.FORBIDDEN, detail)
    return exposed


def _adding_header(send: Send, name: bytes, value: str) -> Send:
    async def send_with_header(message: Message) -> None:
        if message["type"] == "http.response.start":
            message["headers"] = [*message["headers"], (name, value.encode("latin-1"))]
        await send(message)

    return send_with_header


def _move_token_to_cookie(services: Services, request: PortRequest) -> Response:
    """Redirect, and store the token in a cookie that the page's scripts cannot read."""
    response = RedirectResponse("/" + request.target.decode("latin-1").lstrip("/\\"), 303)
    response.set_cookie(
        TOKEN_PARAMETER,
        (request.token_in_query or b"").decode("latin-1"),
        httponly=True,
        secure=str(services.settings.ports_url).startswith("https:"),
    )
    return response
