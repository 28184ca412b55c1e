"""The connection to a host, for a guest connection whose bytes are copied and not parsed."""

import asyncio
from contextlib import suppress
from ipaddress import IPv4Address

from fireyard.gateway.context import SandboxContext
from fireyard.gateway.denial import DenialError
from fireyard.gateway.inbound.other_protocols import copy_unless_http
from fireyard.gateway.outbound.by_name import dial_host
from fireyard.gateway.routing import Action, Route
from fireyard.gateway.transport.connection import Connection, copy

SILENCE_BEFORE_DIALLING = 0.25
"""A client that stays silent is waiting for its server to speak first, as with MySQL or SMTP."""
SILENCE_BEFORE_DENYING = 3


class Unparsed:
    """Dials the host of a route that copies bytes, and joins the guest to that host."""

    def __init__(
        self,
        sandbox: SandboxContext,
        address: IPv4Address,
        port: int,
        route: Route,
        is_tls: bool = False,
    ) -> None:
        """`is_tls` means that the gateway has ended the guest's TLS, and must start its own."""
        self.route = route
        self.upstream: Connection | None = None
        self._sandbox = sandbox
        self._address = address
        self._port = port
        self._is_tls = is_tls
        self._dialled: set[IPv4Address] = set()

    def find_denial_reason(self, route: Route) -> str | None:
        """Return why the connection must end, given its route under the current settings."""
        if route.action == Action.DENY:
            return route.rule
        # Bytes that have passed unread may have been anything, so they cannot become a relay.
        if route.action not in (Action.PASS, self.route.action):
            return "the connection's requests must now be inspected"
        router = self._sandbox.router
        reasons = (router.find_denial_reason(address, self._port) for address in self._dialled)
        return next(filter(None, reasons), None)

    async def dial(self) -> Connection:
        """Connect unless that is done, or raise `DenialError`."""
        if self.upstream is None:
            host = self.route.name or self._address
            self.upstream = await dial_host(
                self._sandbox, host, self._port, self._dialled, self._is_tls
            )
        return self.upstream

    async def await_either(self, guest_speaks: asyncio.Task[object]) -> None:
        """Connect for a silent guest, and wait until the guest or the host has sent something."""
        try:
            upstream = await self.dial()
        except DenialError:  # The next `dial` reports the error.
            await asyncio.wait([guest_speaks], timeout=SILENCE_BEFORE_DENYING)
            return
        host_speaks = asyncio.create_task(_until_readable(upstream))
        try:
            await asyncio.wait([guest_speaks, host_speaks], return_when=asyncio.FIRST_COMPLETED)
        finally:
            host_speaks.cancel()
            await asyncio.wait([host_speaks])

    async def join(self, guest: Connection, first: bytes = b"") -> None:
        """Copy both directions until they end. `first` was already read from the guest."""
        upstream = await self.dial()
        async with asyncio.TaskGroup() as tasks:
            if self.route.action == Action.RELAY:
                tasks.create_task(copy_unless_http(guest, upstream, first))
            else:
                tasks.create_task(copy(guest, upstream))
            tasks.create_task(copy(upstream, guest))

    def abort(self) -> None:
        """Abort the connection to the host."""
        if self.upstream:
            self.upstream.abort()


async def _until_readable(upstream: Connection) -> None:
    with suppress(OSError):  # The flow was aborted.
        await upstream.until_readable()
