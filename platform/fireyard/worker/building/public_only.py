"""A network namespace from which only public addresses can be reached.

A registry can redirect to other hosts for tokens and layers, so checking the registry's own address
is not enough. The namespace contains only a proxy, which checks each address that it connects to.
"""

import asyncio
import os
import socket
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from ipaddress import IPv4Address
from pathlib import Path

import h11

from fireyard.model import limits
from fireyard.model.address_space import AddressSpace
from fireyard.system.threads import in_thread
from fireyard.worker.building.workspace import ToolNetwork
from fireyard.worker.network import enter_empty_network

_CONNECT_SECONDS = 30
_ADVICE = "an operator can list the registry in FIREYARD_PRIVATE_REGISTRIES"


@asynccontextmanager
async def public_network() -> AsyncIterator[ToolNetwork]:
    """Yield a new namespace and its proxy, which last for the block."""

    def make() -> tuple[int, socket.socket]:
        enter_empty_network()
        return os.open("/proc/thread-self/ns/net", os.O_RDONLY), socket.create_server(
            ("127.0.0.1", 0)
        )

    with ThreadPoolExecutor(max_workers=1) as single_use:
        namespace, listener = await in_thread(make, single_use)
    proxy = f"http://127.0.0.1:{listener.getsockname()[1]}"
    server = await asyncio.start_server(_serve, sock=listener, limit=limits.MIB)
    try:
        yield ToolNetwork(Path(f"/proc/{os.getpid()}/fd/{namespace}"), proxy)
    finally:
        server.close()
        os.close(namespace)


async def resolve_public(host: str) -> str:
    """Return an IPv4 address of `host`. Raise `PermissionError` if any address is not public."""
    found = await asyncio.get_running_loop().getaddrinfo(host, None, family=socket.AF_INET)
    addresses = [str(address[0]) for *_, address in found]
    if any(AddressSpace().find_bar(IPv4Address(address)) for address in addresses):
        raise PermissionError(f"{host} has an address that is not public; {_ADVICE}")
    return addresses[0]


async def _serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    connection = h11.Connection(h11.SERVER)
    with suppress(OSError, h11.ProtocolError):
        while (request := connection.next_event()) is h11.NEED_DATA:
            connection.receive_data(await reader.read(limits.KIB))
        if isinstance(request, h11.Request) and request.method == b"CONNECT":
            await _tunnel(request.target.decode(), reader, writer)
    writer.close()


async def _tunnel(target: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    host, _, port = target.rpartition(":")
    try:
        async with asyncio.timeout(_CONNECT_SECONDS):
            address = await resolve_public(host)
            far_reader, far_writer = await asyncio.open_connection(address, int(port))
    except (OSError, ValueError, OverflowError) as error:
        # The client shows the reason phrase.
        return writer.write(f"HTTP/1.1 502 {str(error) or 'no answer'}\r\n\r\n".encode())
    writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
    await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))
    return None


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError, RuntimeError):
        while data := await reader.read(limits.MIB):
            writer.write(data)
            await writer.drain()
    writer.close()
