"""Messages over a Unix socket, each of which may carry open file descriptors with it."""

import array
import asyncio
import os
import socket
import struct
from collections.abc import Sequence
from typing import TypeVar

from pydantic import BaseModel

from fireyard.model import limits

Message = TypeVar("Message", bound=BaseModel)

_LENGTH = struct.Struct(">I")
_CREDENTIALS = struct.Struct("iII")
_MAX_MESSAGE_BYTES = 16 * limits.MIB
_MAX_DESCRIPTORS = 8


def socket_address(setting: str) -> str:
    """Return a Unix socket's address: a path, or an abstract name if it starts with `@`."""
    return f"\0{setting[1:]}" if setting.startswith("@") else setting


async def until_readable(source: socket.socket) -> None:
    """Wait until the socket is readable, without reading."""
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    descriptor = source.fileno()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)


class LocalLink:
    """One end of a link on which the two ends send in turn.

    Every failure is an `OSError`, after which the link must be closed.
    """

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._socket = connection

    @property
    def peer_uid(self) -> int:
        """The user id of the process at the other end, according to the kernel."""
        found = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        return int(_CREDENTIALS.unpack(found)[1])

    async def send(self, message: BaseModel, descriptors: Sequence[int] = ()) -> None:
        """Send a message as JSON, with copies of the descriptors."""
        body = message.model_dump_json().encode()
        passed = array.array("i", descriptors)
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, passed)] if passed else []
        # The peer has read all that came before, so there is room for these few bytes.
        self._socket.sendmsg([_LENGTH.pack(len(body))], rights)
        await asyncio.get_running_loop().sock_sendall(self._socket, body)

    async def receive(self, kind: type[Message]) -> tuple[Message, list[int]]:
        """Return a message and its descriptors, which the caller must close."""
        await until_readable(self._socket)
        head, descriptors, _, _ = socket.recv_fds(self._socket, _LENGTH.size, _MAX_DESCRIPTORS)
        try:
            (length,) = _LENGTH.unpack(head + await self._read(_LENGTH.size - len(head)))
            if length > _MAX_MESSAGE_BYTES:
                raise ValueError(f"a message of {length} bytes is too long")
            return kind.model_validate_json(await self._read(length)), descriptors
        except BaseException as error:
            for passed in descriptors:
                os.close(passed)
            if isinstance(error, ValueError):
                # The cause would quote the message, which may hold a key.
                raise ConnectionError(f"the peer sent an invalid {kind.__name__}") from None
            raise

    def close(self) -> None:
        """Close the socket."""
        self._socket.close()

    async def _read(self, length: int) -> bytes:
        received = bytearray()
        while len(received) < length:
            part = await asyncio.get_running_loop().sock_recv(self._socket, length - len(received))
            if not part:
                raise ConnectionResetError("the peer closed the link")
            received += part
        return bytes(received)
