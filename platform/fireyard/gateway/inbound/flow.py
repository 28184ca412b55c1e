"""One TCP connection from a guest, from its first bytes to its end."""

import asyncio
import socket
from contextlib import suppress
from ipaddress import IPv4Address

from fireyard.gateway.context import SandboxContext
from fireyard.gateway.denial import DenialError
from fireyard.gateway.http.messages import HttpError
from fireyard.gateway.http.proxy import Proxy
from fireyard.gateway.inbound import dns_server
from fireyard.gateway.inbound.sniffing import sniff_protocol
from fireyard.gateway.journal import Attempt
from fireyard.gateway.quotas.rate_limiter import REQUEST_BYTES
from fireyard.gateway.routing import Action, SniffedProtocol
from fireyard.gateway.transport.connection import Connection, copy
from fireyard.model import limits

_DNS_PORT = 53
# A client that stays silent is waiting for its server to speak first, as with MySQL or SMTP.
_SILENCE_BEFORE_DIALLING = 0.25
_SILENCE_BEFORE_DENYING = 3
_AFTER_GUEST_LEFT_SECONDS = 5
_HANDSHAKE_SECONDS = 60
# The tasks, frames and objects of one connection, apart from its two `Connection` objects.
_FLOW_BYTES = 8 * limits.KIB


class Flow:
    """Sniffs a guest connection's protocol, and then passes, inspects or denies it."""

    def __init__(
        self, sandbox: SandboxContext, sock: socket.socket, denial: DenialError | None
    ) -> None:
        sock.setblocking(False)
        self._sandbox = sandbox
        self._socket = sock
        self._denial = denial
        self._timeout = sandbox.shared.settings.egress_connect_seconds
        # The listener is transparent, so its local address is the one that the guest dialled.
        address, self._port = sock.getsockname()
        self._address = IPv4Address(address)
        self._sniffed = SniffedProtocol()
        self._guest: Connection | None = None
        self._upstream: Connection | None = None
        self._proxy: Proxy | None = None
        self._is_passing = False
        self._claim = sandbox.memory.claim()

    async def run(self) -> None:
        """Serve the connection until it ends. The caller must always call `release` afterwards."""
        try:
            self._claim.resize(_FLOW_BYTES)
            async with asyncio.timeout(None) as self._deadline:
                await self._serve()
                async with asyncio.timeout(self._timeout):
                    for connection in filter(None, (self._guest, self._upstream)):
                        await connection.close()
        except* (OSError, HttpError):
            pass  # One end disconnected, or violated its protocol.

    def recheck(self) -> bool:
        """Return whether the current settings allow the connection, and abort it if not."""
        reason = self._proxy.find_denial_reason() if self._proxy else None
        if self._is_passing:
            route = self._sandbox.router.route(self._address, self._port, self._sniffed)
            if route.action != Action.PASS:
                reason = route.rule or "the connection's requests must now be inspected"
        if reason:
            self._sandbox.record_decision(self._attempt, False, f"cut by a change: {reason}")
            self.abort()
        return not reason

    def abort(self) -> None:
        """Abort the connections to the guest and to the host, and discard unsent data."""
        for part in (self._guest, self._upstream, self._proxy):
            if part:
                part.abort()

    def release(self) -> None:
        """Free the socket and the memory that the flow holds."""
        self.abort()
        self._socket.close()  # This does nothing if a `Connection` owns the socket.
        self._claim.release()

    @property
    def _attempt(self) -> Attempt:
        sniffed = self._sniffed
        return Attempt(sniffed.protocol, sniffed.server_name or str(self._address), self._port)

    async def _serve(self) -> None:
        if self._port == _DNS_PORT:
            return None if self._denial else await self._answer_queries()
        try:
            await self._sniff()
            if self._denial:
                raise self._denial
            route = self._sandbox.router.route(self._address, self._port, self._sniffed)
            if route.action == Action.DENY:
                raise DenialError(route.rule)
            if route.action == Action.PASS:
                return await self._pass(route.rule)
        except DenialError as denial:
            return await self._deny(denial)
        self._stop_passing()
        return await self._speak_http(denial=None)

    async def _sniff(self) -> None:
        router = self._sandbox.router
        may_pass = router.route(self._address, self._port, SniffedProtocol()).action == Action.PASS
        if may_pass and not self._denial:
            timeout: float = _SILENCE_BEFORE_DIALLING
        else:
            is_http = router.expects_http(self._port)
            timeout = self._timeout if is_http else _SILENCE_BEFORE_DENYING
        reading = asyncio.create_task(sniff_protocol(self._socket, self._sandbox.rate_limiter))
        waiting: list[asyncio.Task[object]] = [reading]
        try:
            await asyncio.wait(waiting, timeout=timeout)
            route = self._sandbox.router.route(self._address, self._port, SniffedProtocol())
            if not (reading.done() or self._denial) and route.action == Action.PASS:
                with suppress(DenialError):  # `_pass` dials again, and reports the error.
                    waiting.append(asyncio.create_task(_until_host_speaks(await self._dial())))
                timeout = _SILENCE_BEFORE_DENYING
                await asyncio.wait(
                    waiting,
                    timeout=None if self._upstream else timeout,
                    return_when=asyncio.FIRST_COMPLETED,
                )
            if reading.done():
                self._sniffed = reading.result()
        finally:
            for task in waiting:
                task.cancel()
            await asyncio.wait(waiting)

    async def _dial(self) -> Connection:
        self._is_passing = True
        if self._upstream is None:
            self._upstream = await self._sandbox.shared.dialer.dial(
                self._sandbox.resources, self._address, self._port
            )
        return self._upstream

    def _stop_passing(self) -> None:
        if self._upstream:
            self._upstream.abort()
        self._upstream, self._is_passing = None, False

    async def _pass(self, rule: str) -> None:
        upstream = await self._dial()
        self._sandbox.record_decision(self._attempt, True, rule)
        guest = await self._accept()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(copy(guest, upstream))
            tasks.create_task(copy(upstream, guest))

    async def _deny(self, denial: DenialError) -> None:
        self._stop_passing()
        self._sandbox.record_decision(self._attempt, False, denial.rule)
        async with asyncio.timeout(self._timeout):
            if self._sniffed.protocol != "tcp":
                return await self._speak_http(denial)
            guest = await self._accept()
            guest.write(denial.explain(self._address, self._port) + b"\r\n")
            await guest.finish_writing()
            return await guest.discard_briefly()

    async def _speak_http(self, denial: DenialError | None) -> None:
        host = self._sniffed.server_name or self._address
        is_tls = self._sniffed.protocol == "tls"
        guest = await self._accept(host if is_tls else None, offers_http2=not denial)
        self._proxy = Proxy(self._sandbox, host, self._port, is_tls, denial)
        await self._proxy.serve(guest)

    async def _answer_queries(self) -> None:
        guest, unread = await self._accept(), bytearray()
        claim = guest.claim(is_data=True)
        while data := await guest.read(may_be_large=False):
            unread += data
            del data
            claim.resize(2 * len(unread))
            while len(unread) >= (end := 2 + int.from_bytes(unread[:2])):
                query = bytes(unread[2:end][: dns_server.QUERY_BYTES])
                del unread[:end]
                await guest.rate_limiter.spend(REQUEST_BYTES)
                if not (answer := await dns_server.answer(self._sandbox, query, over_tcp=True)):
                    return
                guest.write(len(answer).to_bytes(2) + answer)
                await guest.drain()
            claim.resize(2 * len(unread))

    async def _accept(
        self, as_host: str | IPv4Address | None = None, offers_http2: bool = False
    ) -> Connection:
        issuer = self._sandbox.shared.issuer
        if as_host and not issuer:
            raise ConnectionRefusedError("the worker has not yet sent the gateway its CA")
        loop, deadline = asyncio.get_running_loop(), self._deadline

        def end_soon() -> None:
            with suppress(RuntimeError):  # The flow has already ended.
                deadline.reschedule(loop.time() + _AFTER_GUEST_LEFT_SECONDS)

        self._guest = Connection(
            self._socket, self._sandbox.resources, is_guest_side=True, on_lost=end_soon
        )
        if as_host and issuer:
            context = self._sandbox.tls_contexts.context_for(issuer, as_host, offers_http2)
            async with asyncio.timeout(_HANDSHAKE_SECONDS):
                await self._guest.start_tls(context)
        return self._guest


async def _until_host_speaks(upstream: Connection) -> None:
    with suppress(OSError):  # The flow was aborted.
        await upstream.until_readable()
