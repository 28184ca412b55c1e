"""A sandbox's exposed and forwarded ports."""

from collections.abc import AsyncGenerator
from contextlib import AbstractAsyncContextManager

from fireyard.client.transport import Call, Transport
from fireyard.model.ports import PortInfo


class AsyncPorts:
    """Connections between a sandbox and the outside. Use `Sandbox.ports`."""

    def __init__(self, transport: Transport, sandbox_path: str) -> None:
        self._transport = transport
        self._path = f"{sandbox_path}/ports"
        self._tunnels_path = f"{sandbox_path}/tunnels"

    async def expose(self, port: int, *, public: bool = False, keep_host: bool = False) -> PortInfo:
        """Give an HTTP or WebSocket server a URL, and return the URL and its token.

        A client needs the token unless `public=True`. The result's `link` opens in a browser.
        With `keep_host=True`, the server gets the URL's host name instead of `localhost`.
        """
        call = Call(
            "PUT", f"{self._path}/{port:d}", json={"public": public, "keep_host": keep_host}
        )
        return await self._transport.fetch(PortInfo, call)

    def list(self) -> AsyncGenerator[PortInfo, None]:
        """Yield the sandbox's exposed ports."""
        return self._transport.each(PortInfo, self._path)

    async def close(self, port: int) -> None:
        """Stop exposing a port. If the port is exposed again, it gets a new token."""
        await self._transport.send(Call("DELETE", f"{self._path}/{port:d}"))

    def forward(
        self,
        port: int,
        *,
        address: str | None = None,
        local_port: int = 0,
        local_address: str = "127.0.0.1",
    ) -> AbstractAsyncContextManager[int]:
        """Reach a TCP port of the sandbox from this machine, as `ssh -L` does.

        The context manager gives the local port, which by default is any free port. `address` is an
        IP address to connect to from inside the sandbox, such as a container's. A connection that
        fails is reset, and its cause is logged.

        Raises `OSError` if the local port is in use.
        """
        from fireyard.client.tunnels import forward

        query: dict[str, object] = {"port": port, "address": address}
        return forward(self._transport, self._tunnels_path, query, local_address, local_port)

    def reverse(
        self,
        port: int,
        *,
        address: str = "127.0.0.1",
        local_port: int | None = None,
        local_host: str = "localhost",
    ) -> AbstractAsyncContextManager[None]:
        """Let the sandbox reach a TCP server through this machine, as `ssh -R` does.

        Inside the context manager, a connection to `address` and `port` in the sandbox reaches
        `local_host` and `local_port`, whatever the network policy. `local_port` defaults to `port`.

        Raises `ConflictError` (`port_unavailable`) if the sandbox cannot listen on the port.
        """
        from fireyard.client.tunnels import reverse

        query: dict[str, object] = {"port": port, "address": address}
        return reverse(self._transport, self._tunnels_path, query, local_host, local_port or port)
