"""A sandbox's exposed ports."""

from collections.abc import AsyncGenerator

from fireyard.client.transport import Call, Transport
from fireyard.model.ports import PortInfo


class AsyncPorts:
    """Access from outside to a sandbox's HTTP and WebSocket servers. Use `Sandbox.ports`."""

    def __init__(self, transport: Transport, sandbox_path: str) -> None:
        self._transport = transport
        self._path = f"{sandbox_path}/ports"

    async def expose(self, port: int, *, public: bool = False) -> PortInfo:
        """Make a port reachable from outside, and return its URL and token.

        A client needs the token unless `public=True`. The result's `link` opens in a browser.
        """
        call = Call("PUT", f"{self._path}/{port:d}", json={"public": public})
        return await self._transport.fetch(PortInfo, call)

    def list(self) -> AsyncGenerator[PortInfo, None]:
        """Yield the sandbox's exposed ports."""
        return self._transport.each(PortInfo, self._path)

    async def close(self, port: int) -> None:
        """Stop exposing a port. If the port is exposed again, it gets a new token."""
        await self._transport.send(Call("DELETE", f"{self._path}/{port:d}"))
