"""Relay one approved request and its response."""

import asyncio
from contextlib import suppress
from dataclasses import replace

from fireyard.gateway.credentials.masking import Mask
from fireyard.gateway.http.bodies import MaskedReply, copy_body, copy_masked_messages
from fireyard.gateway.http.http1 import Http1Guest, Http1Upstream
from fireyard.gateway.http.messages import (
    BodyEnd,
    GuestLeg,
    HttpError,
    HttpRequest,
    HttpResponse,
    UpstreamLeg,
)
from fireyard.gateway.transport.connection import copy
from fireyard.serving.headers import without


class NoResponseError(HttpError):
    """The host failed before the guest was told anything."""


async def relay(
    request: HttpRequest, guest: GuestLeg, upstream: UpstreamLeg, masked: MaskedReply | None
) -> None:
    """Send the request to the host, and the response to the guest.

    Raises `NoResponseError` if the host fails before the guest has been sent a response.
    """
    sending = None
    try:
        try:
            await upstream.begin(masked.prepare(request) if masked else request)
            if request.has_body:
                sending = asyncio.create_task(_send_body(guest, upstream))
            response = await _final_response(guest, upstream)
            head = await masked.head(response) if masked else response
        except (OSError, HttpError) as error:
            raise NoResponseError(str(error)) from None
        # Alt-Svc offers other ways to the host, such as QUIC, which a sandbox cannot use.
        await guest.respond(replace(head, headers=without(head.headers, {b"alt-svc"})))
        if response.status == 101:
            await _join_websocket(guest, upstream, masked.mask if masked else None)
        elif masked:
            await masked.copy_body(upstream, guest)
        else:
            await copy_body(upstream, guest)
    finally:
        if sending:
            sending.cancel()
            await asyncio.wait([sending])


async def _send_body(guest: GuestLeg, upstream: UpstreamLeg) -> None:
    while True:
        try:
            part = await guest.receive()
        except (OSError, HttpError):
            return upstream.abandon()
        try:
            if isinstance(part, BodyEnd):
                return await upstream.end(
                    BodyEnd()
                )  # Trailers are headers that nothing has screened.
            upstream.send(part)
            del part
            await upstream.drain()
        except (OSError, HttpError):
            return None  # A host may answer, and stop reading, before it has the whole body.


async def _final_response(guest: GuestLeg, upstream: UpstreamLeg) -> HttpResponse:
    while (response := await upstream.response()).status < 200 and response.status != 101:
        if response.status == 100:
            await guest.respond(HttpResponse(100, []))
            await guest.drain()
    return response


async def _join_websocket(guest: GuestLeg, upstream: UpstreamLeg, mask: Mask | None) -> None:
    # h11 accepts a 101 only in reply to a request to upgrade, which only HTTP/1.1 can make.
    assert isinstance(guest, Http1Guest)
    assert isinstance(upstream, Http1Upstream)
    upstream.connection.write(guest.take_unread())

    async def downward() -> None:
        if mask:
            unread = list(filter(None, [upstream.take_unread()]))
            return await copy_masked_messages(unread, upstream.connection, guest.connection, mask)
        guest.connection.write(upstream.take_unread())
        return await copy(upstream.connection, guest.connection)

    async def upward() -> None:
        with suppress(OSError):  # What the host said before it left is still to be delivered.
            await copy(guest.connection, upstream.connection)

    async with asyncio.TaskGroup() as tasks:
        sending = tasks.create_task(upward())
        await downward()
        sending.cancel()
