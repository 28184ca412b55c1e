"""Forwards one HTTP request to an exposed port."""

import asyncio
import re
from contextlib import suppress

import h11
from starlette.types import Message, Receive, Send

from fireyard.control.http.ports.addressing import PortRequest
from fireyard.control.http.ports.tunnel import Tunnel
from fireyard.control.runtime.background import until_first_ends
from fireyard.model import limits
from fireyard.model.errors import Code, InvalidRequestError, RequestTimeoutError
from fireyard.serving.headers import Headers, capitalised, end_to_end, values_of, without

_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")
_COOKIE_DOMAIN = re.compile(rb";\s*domain\s*=[^;]*", re.IGNORECASE)
_BODILESS = (204, 304)
# Under the API's host name, these headers would let a guest configure the API's whole origin.
_ORIGIN_WIDE_HEADERS = {
    *(b"alt-svc", b"strict-transport-security", b"clear-site-data"),
    *(b"nel", b"report-to", b"service-worker-allowed"),
}


async def forward_http(request: PortRequest, tunnel: Tunnel, receive: Receive, send: Send) -> None:
    """Send a request through the tunnel, and stream the guest's response to the client."""
    connection = h11.Connection(h11.CLIENT, max_incomplete_event_size=limits.HTTP_HEAD_BYTES)
    headers = [(b"host", request.host), *without(request.headers, {b"expect"})]
    if values_of(request.scope["headers"], b"transfer-encoding"):
        headers.append((b"transfer-encoding", b"chunked"))
    # ASGI gives names in lower case, and simple servers look for the conventional case.
    headers = capitalised(headers)

    async def upload() -> None:
        try:
            head = h11.Request(
                method=request.scope["method"], target=request.target, headers=headers
            )
            unsent = connection.send(head)
            # After the body, the next message comes when the client disconnects.
            seconds: float | None = tunnel.stall_seconds
            while (message := await _receive_within(seconds, receive))["type"] == "http.request":
                if message["body"]:
                    unsent += connection.send(h11.Data(message["body"]))
                if not message.get("more_body"):
                    unsent += connection.send(h11.EndOfMessage())
                    seconds = None
                await tunnel.write(unsent)
                unsent = b""
        except h11.LocalProtocolError as error:
            raise InvalidRequestError(Code.INVALID_REQUEST, "The request is malformed.") from error

    async def download() -> None:
        with suppress(h11.RemoteProtocolError):
            while not isinstance(event := connection.next_event(), h11.ConnectionClosed):
                if event is h11.NEED_DATA:
                    connection.receive_data(await tunnel.read())
                elif isinstance(event, h11.Response) and event.status_code < 600:
                    head = response_headers(request, event.status_code, event.headers.raw_items())
                    await send(
                        {
                            "type": "http.response.start",
                            "status": event.status_code,
                            "headers": head,
                        }
                    )
                elif isinstance(event, h11.Data):
                    await send(
                        {"type": "http.response.body", "body": event.data, "more_body": True}
                    )
                elif isinstance(event, h11.EndOfMessage):
                    return await send({"type": "http.response.body"})
                elif not isinstance(event, h11.InformationalResponse):
                    break
        raise tunnel.broken("HTTP")

    await until_first_ends(upload(), download())


async def _receive_within(seconds: float | None, receive: Receive) -> Message:
    try:
        async with asyncio.timeout(seconds):
            return await receive()
    except TimeoutError:
        detail = f"body: no bytes arrived for {seconds:g} seconds. Send the request again."
        raise RequestTimeoutError(Code.REQUEST_TIMEOUT, detail, "body") from None


def response_headers(request: PortRequest, status: int, headers: Headers) -> Headers:
    """Return a guest's response headers, without those that could affect other sandboxes."""
    unwanted = {b"date", *([b"content-length"] if status in _BODILESS else [])}
    # Clearing cookies would clear them for the whole site, which holds every sandbox's ports.
    headers = [
        (name, _without_cookies(value) if name.lower() == b"clear-site-data" else value)
        for name, value in headers
    ]
    headers = [
        (name, request.for_client(value) if name.lower() == b"location" else value)
        for name, value in headers
    ]
    if request.is_from_another_sandbox:
        unwanted.add(b"set-cookie")
    kept = without(
        end_to_end(headers), unwanted if request.is_by_name else unwanted | _ORIGIN_WIDE_HEADERS
    )
    if not request.is_by_name:
        names = request.address_headers
        kept.append((b"vary", f"{names.sandbox}, {names.port}".encode()))
    return [
        # A cookie for the whole domain would reach other tenants' ports.
        (name, _COOKIE_DOMAIN.sub(b"", value) if name.lower() == b"set-cookie" else value)
        for name, value in kept
        if not _CONTROL_CHARACTER.search(value)
    ]


def _without_cookies(clear_site_data: bytes) -> bytes:
    kinds = [kind for kind in (b'"cache"', b'"storage"') if kind in clear_site_data]
    return b'"cache", "storage"' if b"*" in clear_site_data else b", ".join(kinds)
