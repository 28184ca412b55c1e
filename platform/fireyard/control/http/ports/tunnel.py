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
    def __init__(self, stream: Stream, port: int) -> None:
        self._stream = stream
        self._port = port
        self.organisation_id = stream.guest.sandbox.organisation_id
        self.stall_seconds = stream.stall_seconds
        self._read = self._written = 0
        self._writing = asyncio.Lock()

    @classmethod
    async def open(cls, stream: Stream, port: int) -> Self:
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
        """Whatever comes next; or nothing, once the server has closed."""
        while True:
            reply = await self._stream.guest.call_if_awake(
                PortRead(stream=self._stream.id, offset=self._read, wait=self._stream.wait_seconds)
            )
            if reply and (reply.data or reply.has_ended):
                self._read += len(reply.data)
                return reply.data

    async def write(self, data: bytes) -> None:
        """If the server has stopped reading this is dropped, and `read` says what became of it."""
        async with self._writing:
            progressed_at = time.monotonic()
            while data:
                # Meanwhile nothing reads from the client, which may have left long ago.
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
        detail = f"The server on port {self._port} closed, or did not answer in {protocol}."
        return GuestError(Code.PORT_NOT_ANSWERING, detail)
