"""A connection to a server inside a guest."""

import asyncio
import time
from typing import Self

from fireyard.control.guest.streams import Stream
from fireyard.guest.framing import WINDOW_BYTES
from fireyard.model import limits
from fireyard.model.errors import Code, GuestError
from fireyard.model.gateway import GUEST_ADDRESS
from fireyard.model.guest_protocol.call import invalid_reply
from fireyard.model.guest_protocol.ports import PortOpen, PortRead, PortWrite

_LISTENING_ADDRESSES = ["127.0.0.1", "::1", GUEST_ADDRESS]


class Tunnel:
    """A TCP connection to a guest's port, carried by calls to the guest agent."""

    def __init__(self, stream: Stream, port: int) -> None:
        self._stream = stream
        self._port = port
        self.organisation_id = stream.guest.sandbox.organisation_id
        self.stall_seconds = stream.stall_seconds
        self._read = self._written = 0
        self._writing = asyncio.Lock()

    @classmethod
    async def open(cls, stream: Stream, port: int) -> Self:
        """Connect to a port in the stream's guest."""
        stream.is_held_by_agent = True
        await stream.guest.call(
            PortOpen(
                most=limits.PORT_CONNECTIONS_IN_ALL,
                stream=stream.id,
                lease_seconds=stream.lease_seconds,
                port=port,
                addresses=_LISTENING_ADDRESSES,
            )
        )
        return cls(stream, port)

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
                    detail = f"The server on port {self._port} has stopped reading."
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

    def broken(self, protocol: str) -> GuestError:
        """Return the error for a server that closed early or does not speak `protocol`."""
        detail = f"The server on port {self._port} closed, or did not answer in {protocol}."
        return GuestError(Code.PORT_NOT_ANSWERING, detail)
