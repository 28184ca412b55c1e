"""The pool of connections to hosts that belongs to one guest connection."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from ipaddress import IPv4Address

from fireyard.gateway.context import SandboxContext
from fireyard.gateway.http.http1 import Http1Upstream
from fireyard.gateway.http.http2 import Http2Session, Http2Stream
from fireyard.gateway.http.messages import HttpError
from fireyard.gateway.outbound.by_name import dial_host
from fireyard.gateway.quotas.rate_limiter import CONNECTION_BYTES
from fireyard.gateway.transport.connection import Connection

Host = str | IPv4Address

_IDLE_CONNECTIONS = 8


class Upstreams:
    """Opens and reuses connections to a host. No other guest connection shares them."""

    def __init__(self, sandbox: SandboxContext, port: int, is_tls: bool) -> None:
        self.addresses: set[IPv4Address] = set()
        """The addresses that were dialled for the current host, or are about to be."""
        self._sandbox = sandbox
        self._port = port
        self._is_tls = is_tls
        self._host: Host | None = None
        self._connections: set[Connection] = set()
        self._idle: list[Http1Upstream] = []
        self._sessions: dict[Http2Session, asyncio.Task[None]] = {}

    @asynccontextmanager
    async def open(
        self, host: Host, prefers_http2: bool, may_reuse: bool
    ) -> AsyncIterator[Http1Upstream | Http2Stream]:
        """Yield a connection or stream for one request, and keep it afterwards if reusable."""
        if host != self._host:  # Only plain HTTP/1.1, one request at a time, can change hosts.
            self.abort()
            self._host, self.addresses = host, set()
        leg = (self._reuse() if may_reuse else None) or await self._connect(host, prefers_http2)
        try:
            yield leg
        finally:
            if isinstance(leg, Http2Stream):
                leg.close()
                self._drop_spare_http2()
            elif leg.prepare_for_reuse() and self._may_keep_idle():
                self._idle.append(leg)
            else:
                self._drop(leg.connection)

    def abort(self) -> None:
        """Abort every connection in the pool."""
        self._idle.clear()
        for connection in list(self._connections):
            self._drop(connection)

    def _may_keep_idle(self) -> bool:
        most = _IDLE_CONNECTIONS if self._sandbox.memory.is_half_free else 1
        return len(self._idle) < most

    def _reuse(self) -> Http1Upstream | Http2Stream | None:
        if session := next((session for session in self._sessions if session.has_room), None):
            return Http2Stream(session)
        while self._idle:
            if (leg := self._idle.pop()).is_fresh:
                return leg
            self._drop(leg.connection)
        return None

    async def _connect(self, host: Host, prefers_http2: bool) -> Http1Upstream | Http2Stream:
        await self._sandbox.rate_limiter.spend(CONNECTION_BYTES)
        connection = await dial_host(
            self._sandbox, host, self._port, self.addresses, self._is_tls, prefers_http2
        )
        self._connections.add(connection)
        if not connection.speaks_http2:
            return Http1Upstream(connection)
        session = Http2Session(connection, client_side=True)
        self._sessions[session] = asyncio.create_task(self._read(session))
        return Http2Stream(session)

    async def _read(self, session: Http2Session) -> None:
        try:
            with suppress(OSError, HttpError):  # The error reaches each stream as a reset.
                async for _ in session.run():
                    pass
        finally:
            del self._sessions[session]
            self._drop(session.connection)

    def _drop_spare_http2(self) -> None:
        unused = [session for session in self._sessions if not session.users]
        for session in unused[:-1]:
            session.retire()
            self._drop(session.connection)

    def _drop(self, connection: Connection) -> None:
        self._connections.discard(connection)
        connection.abort()
