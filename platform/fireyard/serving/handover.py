"""Moving a client's connection to another process, between two requests.

The socket itself moves, so the first process does no more work for the connection. A TLS session
cannot move: the first process keeps decrypting, and moves one end of a socket pair instead.
"""

import asyncio
import os
import socket
from collections.abc import Callable
from functools import partial
from typing import Any

from fireyard.model import limits
from fireyard.model.fields import Model
from fireyard.serving.budgets import Budgets
from fireyard.serving.connections import HttpConnection, WebSocketConnection

_MESSAGE_BYTES = 64 * limits.KIB
_END_OF_HEAD = b"\r\n\r\n"


class Origin(Model):
    """How the client connected, which a socket pair does not tell."""

    client: tuple[str, int] | None
    server: tuple[str, int | None] | None
    is_tls: bool


class Link:
    """One end of a link between two processes, which carries connections and short reports."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(False)
        self._socket = end

    @staticmethod
    def new_pair() -> tuple[socket.socket, socket.socket]:
        """Return the sockets for the two ends of a link."""
        return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)

    def listen(
        self,
        on_connection: Callable[[socket.socket, Origin, bytes], object],
        on_report: Callable[[bytes], object],
        on_close: Callable[[], object],
    ) -> None:
        """Call back for whatever arrives. A connection comes with the bytes already read."""

        def receive() -> None:
            try:
                message, descriptors, _, _ = socket.recv_fds(self._socket, _MESSAGE_BYTES, 2)
            except ConnectionError:
                message, descriptors = b"", []
            if descriptors:
                connection = socket.socket(fileno=descriptors[0])
                with open(descriptors[1], "rb") as received:
                    on_connection(connection, Origin.model_validate_json(message), received.read())
            elif message:
                on_report(message)
            else:
                self.close()
                on_close()

        asyncio.get_running_loop().add_reader(self._socket, receive)

    def send_connection(self, descriptor: int, origin: Origin, received: bytes) -> None:
        """Send a copy of a connection's descriptor. Raise `OSError` if the peer cannot take it."""
        with open(os.memfd_create("received"), "wb", buffering=0) as file:
            os.pwrite(file.fileno(), received, 0)
            message = origin.model_dump_json().encode()
            socket.send_fds(self._socket, [message], [descriptor, file.fileno()])

    def send_report(self, report: Model) -> None:
        """Send a report. Raise `OSError` if the peer cannot take it."""
        self._socket.send(report.model_dump_json().encode())

    def close(self) -> None:
        """Close this end."""
        if self._socket.fileno() >= 0:
            asyncio.get_running_loop().remove_reader(self._socket)
            self._socket.close()


Route = Callable[[bytes], Link | None]
"""Given a request's line and headers, returns the link to the process that should serve it."""


class MovableConnection(HttpConnection):
    """A connection that moves to whichever process `route` picks for its next request.

    Every process can serve every request, so a connection stays if it cannot move.
    """

    def __init__(
        self,
        budgets: Budgets,
        route: Route,
        origin: Origin | None = None,
        received: bytes = b"",
        **arguments: Any,
    ) -> None:
        super().__init__(budgets, **arguments)
        self._route, self._origin, self._received = route, origin, received

    def connection_made(self, transport: Any) -> None:
        """Take up the request that another process began to read, if there is one."""
        super().connection_made(transport)
        if origin := self._origin:
            _show_origin(self, origin, "https")
            moved: Any = partial(_MovedWebSocket, self._budgets, origin)
            self.ws_protocol_class = moved
            self.loop.call_soon(self._parse_received)

    def data_received(self, data: bytes) -> None:
        """Move the connection if `data` starts a request for another process. Else parse."""
        if self._received:
            self._parse_received()
        elif self.is_between_requests:
            end = data.find(_END_OF_HEAD, 0, limits.HTTP_HEAD_BYTES)
            if end > 0 and (link := self._route(data[:end])) and self._move(link, data):
                return
        super().data_received(data)

    def _parse_received(self) -> None:
        received, self._received = self._received, b""
        if received:
            super().data_received(received)

    def _move(self, link: Link, received: bytes) -> bool:
        transport = self.transport
        origin = self._origin or Origin(
            client=self.client, server=self.server, is_tls=self.scheme == "https"
        )
        try:
            if transport.get_extra_info("sslcontext"):
                _relay_through_pair(transport, link, origin, received)
                self.connections.discard(self)
                self.release()
            else:
                link.send_connection(transport.get_extra_info("socket").fileno(), origin, received)
                transport.abort()  # This closes only this process's descriptor.
        except OSError:
            return False
        return True


class _MovedWebSocket(WebSocketConnection):
    def __init__(self, budgets: Budgets, origin: Origin, **arguments: Any) -> None:
        super().__init__(budgets, **arguments)
        self._origin = origin

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        _show_origin(self, self._origin, "wss")


def _show_origin(protocol: Any, origin: Origin, secure_scheme: str) -> None:
    protocol.client, protocol.server = origin.client, origin.server
    if origin.is_tls:
        protocol.scheme = secure_scheme


def _relay_through_pair(
    outer: asyncio.Transport, link: Link, origin: Origin, received: bytes
) -> None:
    ours, theirs = socket.socketpair()
    with theirs:
        try:
            link.send_connection(theirs.fileno(), origin, received)
        except OSError:
            ours.close()
            raise
    outside, inside = _Relay(), _Relay()
    outside.other, inside.other = inside, outside
    outer.set_protocol(outside)
    outside.connection_made(outer)
    loop = asyncio.get_running_loop()
    inside.opening = loop.create_task(loop.connect_accepted_socket(lambda: inside, ours))


class _Relay(asyncio.Protocol):
    """Writes what one transport receives to another transport, no faster than that one drains."""

    other: "_Relay"
    opening: asyncio.Task[Any]

    def __init__(self) -> None:
        self._transport: asyncio.Transport | None = None
        self._early = bytearray()
        self._is_lost = False

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        if self._early:
            transport.write(bytes(self._early))
            self._early.clear()
        if self.other._is_lost:
            transport.close()

    def data_received(self, data: bytes) -> None:
        if (target := self.other._transport) is None:
            self.other._early += data
        elif not target.is_closing():
            target.write(data)

    def pause_writing(self) -> None:
        if (source := self.other._transport) and not source.is_closing():
            source.pause_reading()

    def resume_writing(self) -> None:
        if (source := self.other._transport) and not source.is_closing():
            source.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        self._is_lost = True
        if self.other._transport:
            self.other._transport.close()
