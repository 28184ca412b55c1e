"""Carries TCP connections between this machine and a sandbox, each over its own WebSocket."""

import asyncio
import logging
import math
import socket
import struct
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any

from websockets.asyncio.client import ClientConnection
from websockets.exceptions import ConnectionClosed, ConnectionClosedOK

from fireyard.client.transport import Backoff, Transport
from fireyard.model import limits
from fireyard.model.errors import FireyardError
from fireyard.model.tunnels import Incoming

log = logging.getLogger("fireyard")

_READ_BYTES = 256 * limits.KIB

_Ends = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class _Tasks:
    """The tasks of one tunnel. A connection that fails is logged, and does not end the others."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._finish)

    async def wait_for_room(self) -> None:
        """Wait while the tunnel is at its limit of connections, which a guest may not obey."""
        while len(self._running) > limits.PORT_CONNECTIONS_IN_ALL:
            await asyncio.wait(self._running, return_when=asyncio.FIRST_COMPLETED)

    async def close(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    def _finish(self, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, ConnectionResetError | BrokenPipeError):
            log.warning("fireyard: a forwarded connection failed. %s", error)


@asynccontextmanager
async def forward(
    transport: Transport, path: str, query: dict[str, object], local_address: str, local_port: int
) -> AsyncIterator[int]:
    """Listen on this machine, and connect each client to the sandbox. Yield the local port."""
    tasks = _Tasks()

    async def serve(ends: _Ends) -> None:
        async with _resetting_on_error(ends[1]):
            await _relay(await transport.open_websocket(f"{path}/connect", query), ends)

    listener = socket.create_server(
        (local_address, local_port),
        family=socket.AF_INET6 if ":" in local_address else socket.AF_INET,
    )
    server = await asyncio.start_server(lambda *ends: tasks.start(serve(ends)), sock=listener)
    try:
        yield listener.getsockname()[1]
    finally:
        server.close()
        await tasks.close()


@asynccontextmanager
async def reverse(
    transport: Transport, path: str, query: dict[str, object], local_host: str, local_port: int
) -> AsyncIterator[None]:
    """Listen in the sandbox, and connect each client to a server that this machine can reach."""
    tasks = _Tasks()
    listening = await transport.open_websocket(f"{path}/listen", query)

    async def serve(connection: str) -> None:
        accepted = await transport.open_websocket(f"{path}/accept", {"connection": connection})
        async with accepted:
            ends = await asyncio.open_connection(local_host, local_port)
            async with _resetting_on_error(ends[1]):
                await _relay(accepted, ends)

    async def listen_again() -> ClientConnection:
        """Never give up, because the sandbox may come back while the caller still needs this."""
        backoff, reported = Backoff(math.inf), None
        while True:
            try:
                return await transport.open_websocket(f"{path}/listen", query)
            except FireyardError as error:
                if error.code != reported:
                    log.warning("fireyard: a reverse tunnel is down, and will retry. %s", error)
                reported = error.code
                await backoff.wait_or_raise(error)

    async def accept_forever() -> None:
        nonlocal listening
        while True:
            with suppress(ConnectionClosed):
                async for message in listening:
                    await tasks.wait_for_room()
                    tasks.start(serve(Incoming.model_validate_json(message).connection))
            listening = await listen_again()

    tasks.start(accept_forever())
    try:
        yield
    finally:
        await tasks.close()
        await listening.close()


async def _relay(websocket: ClientConnection, ends: _Ends) -> None:
    """Copy both ways until both directions have ended, and then close the WebSocket."""
    reader, writer = ends

    async def send() -> None:
        while data := await reader.read(_READ_BYTES):
            await websocket.send(data)
        await websocket.send(b"")

    async def receive() -> None:
        while data := await websocket.recv(decode=False):
            writer.write(data)
            await writer.drain()
        with suppress(OSError):  # The local end has already closed.
            writer.write_eof()
        await websocket.wait_closed()  # The server closes once it has delivered every byte.
        if not isinstance(closed := websocket.protocol.close_exc, ConnectionClosedOK):
            raise closed

    async with websocket:
        directions = [asyncio.create_task(send()), asyncio.create_task(receive())]
        try:
            await asyncio.gather(*directions)
        finally:
            for task in directions:
                task.cancel()


@asynccontextmanager
async def _resetting_on_error(writer: asyncio.StreamWriter) -> AsyncIterator[None]:
    """Close the connection after the block. After an error, the peer gets a reset, not an end."""
    try:
        yield
    except BaseException:
        with suppress(OSError):
            local = writer.get_extra_info("socket")
            local.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        writer.transport.abort()
        raise
    writer.close()
