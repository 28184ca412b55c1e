"""The connections that one guest connection has caused. No other guest's request shares them."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus
from ipaddress import IPv4Address

from fireyard.gateway.allowance import CONNECTION_BYTES
from fireyard.gateway.http.http1 import Http1Upstream
from fireyard.gateway.http.http2 import Http2Connection, Http2Stream
from fireyard.gateway.http.messages import HttpError
from fireyard.gateway.refusal import RefusalError
from fireyard.gateway.tenant import Tenant
from fireyard.gateway.wire import Wire

Host = str | IPv4Address

_IDLE_CONNECTIONS = 8
_ADDRESSES_TRIED = 3


class Upstreams:
    def __init__(self, tenant: Tenant, port: int, is_tls: bool) -> None:
        self.addresses: set[IPv4Address] = set()
        """All that were dialled for the current host, or are about to be."""
        self._tenant = tenant
        self._port = port
        self._is_tls = is_tls
        self._host: Host | None = None
        self._wires: set[Wire] = set()
        self._idle: list[Http1Upstream] = []
        self._shared: dict[Http2Connection, asyncio.Task[None]] = {}

    @asynccontextmanager
    async def open(
        self, host: Host, prefers_http2: bool, may_reuse: bool
    ) -> AsyncIterator[Http1Upstream | Http2Stream]:
        if host != self._host:  # Only plain HTTP/1.1, one request at a time, can change hosts.
            self.cut()
            self._host, self.addresses = host, set()
        leg = (self._reuse() if may_reuse else None) or await self._connect(host, prefers_http2)
        try:
            yield leg
        finally:
            if isinstance(leg, Http2Stream):
                leg.close()
                self._drop_spare_http2()
            elif leg.begin_again() and self._may_keep_idle():
                self._idle.append(leg)
            else:
                self._drop(leg.wire)

    def cut(self) -> None:
        self._idle.clear()
        for wire in list(self._wires):
            self._drop(wire)

    def _may_keep_idle(self) -> bool:
        most = _IDLE_CONNECTIONS if self._tenant.memory.is_half_free else 1
        return len(self._idle) < most

    def _reuse(self) -> Http1Upstream | Http2Stream | None:
        if shared := next((shared for shared in self._shared if shared.has_room), None):
            return Http2Stream(shared)
        while self._idle:
            if (leg := self._idle.pop()).is_fresh:
                return leg
            self._drop(leg.wire)
        return None

    async def _connect(self, host: Host, prefers_http2: bool) -> Http1Upstream | Http2Stream:
        await self._tenant.allowance.spend(CONNECTION_BYTES)
        wire = await self._dial(host, prefers_http2)
        self._wires.add(wire)
        if not wire.speaks_http2:
            return Http1Upstream(wire)
        connection = Http2Connection(wire, client_side=True)
        self._shared[connection] = asyncio.create_task(self._read(connection))
        return Http2Stream(connection)

    async def _dial(self, host: Host, prefers_http2: bool) -> Wire:
        outside = self._tenant.shared.outside
        found = await outside.resolve(host, self._tenant.share) if isinstance(host, str) else [host]
        if not (verdict := self._tenant.router.judge(host, self._port)).is_allowed:
            raise RefusalError(verdict.rule)  # The policy changed while the name was resolved.
        refusal, tried = RefusalError("it has no IPv4 address", HTTPStatus.BAD_GATEWAY), 0
        for address in found:
            if objection := self._tenant.router.find_objection(address, self._port):
                refusal = RefusalError(objection)
            elif (tried := tried + 1) <= _ADDRESSES_TRIED:
                self.addresses.add(address)
                name = str(host) if self._is_tls else None
                try:
                    return await outside.dial(
                        self._tenant.share, address, self._port, name, prefers_http2
                    )
                except RefusalError as error:
                    refusal = error
        try:
            raise refusal
        finally:
            del refusal  # Its traceback has this frame, and the cycle would outlive the request.

    async def _read(self, connection: Http2Connection) -> None:
        try:
            with suppress(OSError, HttpError):  # Each of its streams is told.
                async for _ in connection.run():
                    pass
        finally:
            del self._shared[connection]
            self._drop(connection.wire)

    def _drop_spare_http2(self) -> None:
        unused = [connection for connection in self._shared if not connection.users]
        for connection in unused[:-1]:
            connection.retire()
            self._drop(connection.wire)

    def _drop(self, wire: Wire) -> None:
        self._wires.discard(wire)
        wire.cut()
