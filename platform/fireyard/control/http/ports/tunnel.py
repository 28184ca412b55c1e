"""TCP connections to and from a guest, carried by calls to its agent."""

import asyncio
import time
from contextlib import suppress
from typing import Self

from fireyard.control.guest.streams import Stream
from fireyard.guest.framing import WINDOW_BYTES
from fireyard.model import limits
from fireyard.model.errors import Code, GuestError
from fireyard.model.gateway import GUEST_ADDRESS
from fireyard.model.guest_protocol.call import invalid_reply
from fireyard.model.guest_protocol.ports import (
    PortAccept,
    PortEndInput,
    PortListen,
    PortOpen,
    PortRead,
    PortWrite,
)
from fireyard.model.ids import new_id

_LISTENING_ADDRESSES = ["127.0.0.1", "::1", GUEST_ADDRESS]


class Tunnel:
    """One TCP connection whose other end is in a guest."""

    def __init__(self, stream: Stream, peer: str) -> None:
        self._stream = stream
        self._peer = peer
        self.organisation_id = stream.guest.sandbox.organisation_id
        self.stall_seconds = stream.stall_seconds
        self._read = self._written = 0
        self._writing = asyncio.Lock()

    @classmethod
    async def open(cls, stream: Stream, port: int, address: str | None = None) -> Self:
        """Connect to a port from inside the guest. The default address is the guest's own."""
        stream.is_held_by_agent = True
        await stream.guest.call(
            PortOpen(
                most=limits.PORT_CONNECTIONS_IN_ALL,
                stream=stream.id,
                lease_seconds=stream.lease_seconds,
                port=port,
                addresses=[address] if address else _LISTENING_ADDRESSES,
            )
        )
        return cls(stream, f"The server on port {port}")

    @classmethod
    def adopt(cls, stream: Stream, connection_id: str) -> Self:
        """Take over a connection that a `Listener` has accepted."""
        stream.id, stream.is_held_by_agent = connection_id, True
        return cls(stream, "The sandbox's client")

    async def read(self) -> bytes:
        """Return the server's next bytes, or empty bytes once the server has closed."""
        while True:
            reply = await self._stream.guest.call_if_awake(
                PortRead(stream=self._stream.id, offset=self._read, wait=self._stream.wait_seconds)
            )
            if reply and (reply.data or reply.has_ended):
                self._read += len(reply.data)
                return reply.data

    async def write(self, data: bytes) -> None:
        """Send bytes to the server. If the server has closed, drop the bytes; `read` reports it."""
        async with self._writing:
            progressed_at = time.monotonic()
            while data:
                # While this loop waits, a client's disconnection goes unnoticed.
                if time.monotonic() - progressed_at > self._stream.stall_seconds:
                    detail = f"{self._peer} has stopped reading."
                    raise GuestError(Code.PORT_NOT_ANSWERING, detail)
                written = await self._stream.guest.call(
                    PortWrite(
                        stream=self._stream.id,
                        offset=self._written,
                        wait=self._stream.wait_seconds,
                        data=data[:WINDOW_BYTES],
                    )
                )
                if not self._written <= written.offset <= self._written + len(data):
                    raise invalid_reply()
                data = b"" if written.is_closed else data[written.offset - self._written :]
                if written.offset > self._written:
                    self._written, progressed_at = written.offset, time.monotonic()

    async def end_input(self) -> None:
        """Tell the other end that no more bytes will be written."""
        with suppress(GuestError):  # The agent in a snapshot of release 0.1.0 lacks this call.
            await self._stream.guest.call(PortEndInput(stream=self._stream.id))

    def broken(self, protocol: str) -> GuestError:
        """Return the error for a server that closed early or does not speak `protocol`."""
        detail = f"{self._peer} closed, or did not answer in {protocol}."
        return GuestError(Code.PORT_NOT_ANSWERING, detail)


class Listener:
    """A port in a guest, to which the guest's own processes connect."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    @classmethod
    async def open(cls, stream: Stream, address: str, port: int) -> Self:
        """Start listening."""
        stream.is_held_by_agent = True
        lease = stream.lease_seconds
        await stream.guest.call(
            PortListen(stream=stream.id, lease_seconds=lease, address=address, port=port)
        )
        return cls(stream)

    async def accept(self) -> str:
        """Wait for a connection, and return its id. A connection that nobody adopts is closed."""
        call = PortAccept(
            stream=self._stream.id,
            connection=new_id(),
            lease_seconds=self._stream.lease_seconds,
            wait=self._stream.wait_seconds,
            most=limits.PORT_CONNECTIONS_IN_ALL,
        )
        while not ((reply := await self._stream.guest.call_if_awake(call)) and reply.has_accepted):
            pass
        return call.connection
