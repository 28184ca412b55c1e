"""HTTP/1.1, as a server to guests and as a client of hosts."""

import time
from typing import Any

import h11

from fireyard.gateway.http.messages import BodyEnd, HttpError, HttpRequest, HttpResponse, memory_for
from fireyard.gateway.quotas.rate_limiter import FRAME_BYTES
from fireyard.gateway.transport.connection import Connection
from fireyard.model import limits
from fireyard.serving.headers import end_to_end, values_of

_UPGRADE = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
_IDLE_SECONDS = 30


def _new_state(role: Any) -> h11.Connection:
    return h11.Connection(role, max_incomplete_event_size=limits.HTTP_HEAD_BYTES)


class _Http1Leg:
    """The parts of a `Leg` that both sides share, on top of h11's state machine."""

    def __init__(self, connection: Connection, role: Any) -> None:
        self.connection = connection
        self._state = _new_state(role)
        self._head_claim = connection.claim()
        self._unparsed_claim = connection.claim(is_data=True)

    def take_unread(self) -> bytes:
        """After an upgrade, return what has already arrived of the new protocol."""
        unread = self._state.trailing_data[0]
        self._state = _new_state(self._state.our_role)
        self._unparsed_claim.resize(0)
        return unread

    def prepare_for_reuse(self) -> bool:
        """Prepare for the next request, and return whether the connection can be reused."""
        self._head_claim.resize(0)
        is_reusable = self._state.our_state is self._state.their_state is h11.DONE
        if is_reusable:
            self._state.start_next_cycle()
        return is_reusable

    async def receive(self) -> bytes | BodyEnd:
        await self.connection.rate_limiter.spend(
            FRAME_BYTES
        )  # A chunk costs something, however small.
        event = await self._next_event()
        if isinstance(event, h11.Data):
            return bytes(event.data)
        if isinstance(event, h11.EndOfMessage):
            trailers = event.headers.raw_items()
            self._head_claim.resize(self._head_claim.size + memory_for(trailers))
            return BodyEnd(trailers)
        raise HttpError("the body was cut short")

    def send(self, part: bytes) -> None:
        if part:
            self._send_event(h11.Data(part))

    async def drain(self) -> None:
        await self.connection.drain()

    async def end(self, end: BodyEnd) -> None:
        # Trailers are dropped. Only gRPC needs them, and gRPC uses HTTP/2 on both sides.
        self._send_event(h11.EndOfMessage())

    async def _next_event(self) -> object:
        try:
            while True:
                event = self._state.next_event()
                self._unparsed_claim.resize(2 * len(self._state.trailing_data[0]))
                if event is not h11.NEED_DATA:
                    return event
                self._state.receive_data(await self.connection.read(may_be_large=False))
        except h11.ProtocolError:
            # h11's own message quotes what it was sent, and a host may have sent a credential.
            raise HttpError("the peer violated HTTP/1.1") from None

    def _send_event(self, event: h11.Event) -> None:
        try:
            data = self._state.send(event)
        except h11.ProtocolError:
            raise HttpError("a message did not fit its own framing") from None
        if data:
            self.connection.write(data)


class Http1Guest(_Http1Leg):
    """A guest's HTTP/1.1 connection. It implements `GuestLeg`."""

    def __init__(self, connection: Connection, first: bytes = b"") -> None:
        """`first` has already been read from the connection."""
        super().__init__(connection, h11.SERVER)
        if first:
            self._state.receive_data(first)

    async def next_request(self) -> HttpRequest | None:
        """Return the next request's head, or None once the guest has closed the connection."""
        event = await self._next_event()
        if not isinstance(event, h11.Request):
            return None
        headers = event.headers.raw_items()
        is_chunked = bool(values_of(headers, b"transfer-encoding"))
        lengths = values_of(headers, b"content-length")
        if is_chunked and lengths:
            raise HttpError("the request has both Content-Length and Transfer-Encoding")
        has_body = is_chunked or bool(lengths and int(lengths[0]))
        self._head_claim.resize(memory_for(headers, event.target))
        if not has_body:
            await self._next_event()
        return HttpRequest(
            event.method,
            event.target,
            authority=dict(event.headers).get(b"host", b""),
            headers=end_to_end(headers),
            has_body=has_body,
            wants_websocket=(event.method, has_body, values_of(headers, b"upgrade"))
            == (b"GET", False, [b"websocket"]),
        )

    async def respond(self, response: HttpResponse) -> None:
        """Send a response's head, with the upgrade headers if the status is 101."""
        status, headers = response.status, response.headers
        kind = h11.InformationalResponse if status < 200 else h11.Response
        try:
            event = kind(
                status_code=status,
                headers=headers + _UPGRADE if status == 101 else headers,
                reason=response.reason,
            )
        except h11.ProtocolError:
            raise HttpError("a response has a header that HTTP/1.1 cannot carry") from None
        self._send_event(event)


class Http1Upstream(_Http1Leg):
    """An HTTP/1.1 connection to a host. It implements `UpstreamLeg`.

    h11 copies a body three times, so a body of known length bypasses h11 after its first piece.
    """

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection, h11.CLIENT)
        self._idle_since: float | None = None
        self._length = 0
        self._left: int | None = None
        """The bytes left of a body that bypasses h11. Negative if the host has sent too much."""

    @property
    def was_used(self) -> bool:
        """Whether the connection has carried an earlier request."""
        return self._idle_since is not None

    @property
    def is_fresh(self) -> bool:
        """Whether the connection was used recently, and the host has sent nothing since."""
        is_recent = time.monotonic() - (self._idle_since or 0) < _IDLE_SECONDS
        return is_recent and self.connection.is_quiet and not self._state.trailing_data[0]

    def prepare_for_reuse(self) -> bool:
        """Mark the connection as idle, and return whether it can be reused."""
        self._idle_since = time.monotonic()
        if self._left is None:
            return super().prepare_for_reuse()
        self._head_claim.resize(0)
        is_reusable = self._left == 0 and self._state.our_state is h11.DONE
        if is_reusable:
            self._state, self._left = _new_state(h11.CLIENT), None
        return is_reusable

    async def receive(self) -> bytes | BodyEnd:
        """Return the next piece of the response's body, or its end."""
        if self._left is None:
            part = await super().receive()
            if isinstance(part, bytes) and len(part) < self._length:
                self._left = self._length - len(part)
            return part
        if self._left <= 0:
            return BodyEnd()
        if not (data := await self.connection.read()):
            raise HttpError("the body was cut short")
        part, self._left = data[: self._left], self._left - len(data)
        return part

    async def begin(self, request: HttpRequest) -> None:
        """Send a request's head, and end the request if it has no body."""
        headers = [(b"Host", request.authority), *request.headers]
        if request.has_body and not values_of(headers, b"content-length"):
            headers.append((b"Transfer-Encoding", b"chunked"))
        if request.wants_websocket:
            headers += _UPGRADE
        try:
            event = h11.Request(method=request.method, target=request.target, headers=headers)
        except h11.ProtocolError:
            raise HttpError("the request has a header that HTTP/1.1 cannot carry") from None
        self._send_event(event)
        if not request.has_body:
            await self.end(BodyEnd())

    def abandon(self) -> None:
        """Abort the connection, which ends any wait for the response."""
        self.connection.abort()

    async def response(self) -> HttpResponse:
        """Return the next response's head, without hop-by-hop headers."""
        event = await self._next_event()
        if not isinstance(event, h11.Response | h11.InformationalResponse):
            raise HttpError("the host closed the connection")
        headers = event.headers.raw_items()
        self._head_claim.resize(memory_for(headers, event.reason))
        await self.connection.rate_limiter.spend(FRAME_BYTES * (1 + len(headers) // 4))
        if event.status_code == 101 and values_of(headers, b"upgrade") != [b"websocket"]:
            raise HttpError("the host switched to a protocol other than WebSocket")
        checked = dict(event.headers)
        is_chunked = b"transfer-encoding" in checked
        self._length = 0 if is_chunked else int(checked.get(b"content-length", 0))
        return HttpResponse(event.status_code, end_to_end(headers), event.reason)
