"""Forwards WebSockets to exposed ports."""

from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import suppress

from starlette.types import Receive, Send
from wsproto import ConnectionType, WSConnection, events
from wsproto.utilities import LocalProtocolError, RemoteProtocolError

from fireyard.control.http.ports.addressing import PortRequest
from fireyard.control.http.ports.http import response_headers
from fireyard.control.http.ports.tunnel import Tunnel
from fireyard.control.runtime.background import until_first_ends
from fireyard.model import limits
from fireyard.model.errors import Code, FireyardError, InvalidRequestError
from fireyard.serving.headers import Headers, capitalised

_NORMAL, _GOING_AWAY, _TOO_BIG, _SERVER_ERROR = 1000, 1001, 1009, 1011
# RFC 6455 reserves these close codes for local use, so they must not be sent.
_UNSENDABLE = {1005: _NORMAL, 1006: _GOING_AWAY}


class WebSockets:
    """Forwards WebSockets, and limits the memory of each organisation's partial messages.

    A message is buffered until it is complete, and a guest may never complete a message.
    """

    def __init__(self) -> None:
        self._unfinished: defaultdict[str, dict[Tunnel, bytearray]] = defaultdict(dict)

    async def forward(
        self, request: PortRequest, tunnel: Tunnel, receive: Receive, send: Send
    ) -> None:
        """Relay one WebSocket until either side closes."""
        of_organisation = self._unfinished[tunnel.organisation_id]
        try:
            await _forward(request, tunnel, receive, send, of_organisation)
        finally:
            of_organisation.pop(tunnel, None)


async def _forward(
    request: PortRequest,
    tunnel: Tunnel,
    receive: Receive,
    send: Send,
    unfinished: dict[Tunnel, bytearray],
) -> None:
    server = WSConnection(ConnectionType.CLIENT)
    await receive()
    try:
        handshake = events.Request(
            host=request.host.decode(),
            target=request.target.decode(),
            subprotocols=request.scope["subprotocols"],
            extra_headers=capitalised(_without_handshake_headers(request.headers)),
        )
        await tunnel.write(server.send(handshake))
    except (ValueError, LocalProtocolError) as error:
        raise InvalidRequestError(Code.INVALID_REQUEST, "The request is malformed.") from error

    async def to_guest() -> None:
        with suppress(LocalProtocolError):  # The server has closed first.
            while (message := await receive())["type"] == "websocket.receive":
                data = message["bytes"] if message.get("text") is None else message["text"]
                await tunnel.write(server.send(events.Message(data)))
            code = _UNSENDABLE.get(message["code"]) or int(message["code"])
            await tunnel.write(server.send(events.CloseConnection(code, message.get("reason"))))

    async def to_client() -> None:
        async for event in server_events:
            if isinstance(event, events.Ping):
                await tunnel.write(server.send(event.response()))
            elif isinstance(event, events.CloseConnection):
                with suppress(LocalProtocolError):
                    await tunnel.write(server.send(event.response()))
                return await close(_UNSENDABLE.get(event.code, event.code), event.reason)
            elif isinstance(event, events.Message):
                content = unfinished.setdefault(tunnel, bytearray())
                content += event.data.encode() if isinstance(event.data, str) else event.data
                held = sum(map(len, unfinished.values()))
                if (
                    len(content) > limits.WEBSOCKET_MESSAGE_BYTES
                    or held > limits.UNFINISHED_MESSAGE_BYTES
                ):
                    return await close(_TOO_BIG, "The message is over the platform's size limit.")
                if event.message_finished:
                    is_text = isinstance(event, events.TextMessage)
                    whole = {"text": content.decode()} if is_text else {"bytes": bytes(content)}
                    await send({"type": "websocket.send", **whole})
                    del unfinished[tunnel]
        return None

    async def close(code: int, reason: str | None) -> None:
        await send({"type": "websocket.close", "code": code, "reason": reason or ""})

    server_events = _events_of(server, tunnel)
    with suppress(OSError):  # The client has disconnected.
        if await _answer_handshake(request, tunnel, server_events, send):
            try:
                await until_first_ends(to_guest(), to_client())
            except FireyardError as error:
                await close(_SERVER_ERROR, error.code)


async def _answer_handshake(
    request: PortRequest, tunnel: Tunnel, server_events: AsyncIterator[events.Event], send: Send
) -> bool:
    answer = await anext(server_events)
    if isinstance(answer, events.AcceptConnection):
        headers = response_headers(request, 101, _without_handshake_headers(answer.extra_headers))
        await send(
            {"type": "websocket.accept", "subprotocol": answer.subprotocol, "headers": headers}
        )
        return True
    if not (isinstance(answer, events.RejectConnection) and 200 <= answer.status_code < 600):
        raise tunnel.broken("WebSocket")
    headers = response_headers(request, answer.status_code, list(answer.headers))
    await send(
        {"type": "websocket.http.response.start", "status": answer.status_code, "headers": headers}
    )
    while isinstance(part := await anext(server_events), events.RejectData):
        has_more = not part.body_finished
        await send(
            {"type": "websocket.http.response.body", "body": part.data, "more_body": has_more}
        )
        if not has_more:
            break
    return False


async def _events_of(server: WSConnection, tunnel: Tunnel) -> AsyncIterator[events.Event]:
    with suppress(RemoteProtocolError):
        while data := await tunnel.read():
            server.receive_data(data)
            for event in server.events():
                yield event
    raise tunnel.broken("WebSocket")


def _without_handshake_headers(headers: Headers) -> Headers:
    return [pair for pair in headers if not pair[0].lower().startswith(b"sec-websocket-")]
