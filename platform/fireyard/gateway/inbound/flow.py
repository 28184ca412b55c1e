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
from fireyard.gateway.inbound.sniffing import looks_like_http, sniff_protocol
from fireyard.gateway.inbound.unparsed import (
    SILENCE_BEFORE_DENYING,
    SILENCE_BEFORE_DIALLING,
    Unparsed,
)
from fireyard.gateway.journal import Attempt
from fireyard.gateway.quotas.rate_limiter import REQUEST_BYTES
from fireyard.gateway.routing import Action, Route, SniffedProtocol
from fireyard.gateway.transport.connection import Connection
from fireyard.model import limits

_DNS_PORT = 53
_AFTER_GUEST_LEFT_SECONDS = 5
_HANDSHAKE_SECONDS = 60
# The tasks, frames and objects of one connection, apart from its two `Connection` objects.
_FLOW_BYTES = 8 * limits.KIB


class Flow:
    """Sniffs a guest connection's protocol, and then copies, inspects or denies it."""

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
        self._unparsed: Unparsed | None = None
        self._proxy: Proxy | None = None
        self._is_inside_tls = False
        self._claim = sandbox.memory.claim()

    async def run(self) -> None:
        """Serve the connection until it ends. The caller must always call `release` afterwards."""
        try:
            self._claim.resize(_FLOW_BYTES)
            async with asyncio.timeout(None) as self._deadline:
                await self._serve()
                async with asyncio.timeout(self._timeout):
                    upstream = self._unparsed.upstream if self._unparsed else None
                    for connection in filter(None, (self._guest, upstream)):
                        await connection.close()
        except* DenialError as denials:  # Bytes have already passed, so no explanation is sent.
            self._sandbox.record_decision(self._attempt, False, str(denials.exceptions[0]))
        except* (OSError, HttpError):
            pass  # One end disconnected, or violated its protocol.

    def recheck(self) -> bool:
        """Return whether the current settings allow the connection, and abort it if not."""
        reason = self._proxy.find_denial_reason() if self._proxy else None
        if self._unparsed:
            reason = self._unparsed.find_denial_reason(self._route())
        if reason:
            self._sandbox.record_decision(self._attempt, False, f"cut by a change: {reason}")
            self.abort()
        return not reason

    def abort(self) -> None:
        """Abort the connections to the guest and to the host, and discard unsent data."""
        for part in (self._guest, self._unparsed, self._proxy):
            if part:
                part.abort()

    def release(self) -> None:
        """Free the socket and the memory that the flow holds."""
        self.abort()
        self._socket.close()  # This does nothing if a `Connection` owns the socket.
        self._claim.release()

    @property
    def _attempt(self) -> Attempt:
        name = self._sniffed.server_name or (self._unparsed and self._unparsed.route.name)
        return Attempt(self._sniffed.protocol, name or str(self._address), self._port)

    def _route(self) -> Route:
        """Route the connection under the current settings. A connection keeps its first name."""
        router, chosen = self._sandbox.router, self._unparsed and self._unparsed.route
        if chosen and chosen.action == Action.RELAY and self._is_inside_tls:
            relay = router.find_relay(str(chosen.name), self._address, self._port)
            return relay or Route(Action.DENY, "no entry allows this protocol")
        names = [chosen.name] if chosen and chosen.name else self._sandbox.names.of(self._address)
        return router.route(self._address, self._port, self._sniffed, names)

    async def _find_route(self) -> Route:
        """Like `_route`. If the address is unknown, look for it among the allowed names first."""
        if (route := self._route()).action != Action.DENY or self._sniffed.protocol != "tcp":
            return route
        hosts = self._sandbox.router.list_relayed_hosts(self._port)
        await self._sandbox.names.look_for(self._address, hosts)
        return self._route()

    async def _serve(self) -> None:
        if self._port == _DNS_PORT:
            return None if self._denial else await self._answer_queries()
        try:
            has_spoken = await self._sniff()
            if self._denial:
                raise self._denial
            if (route := await self._find_route()).action == Action.DENY:
                raise DenialError(route.rule if has_spoken else self._explain_silence(route))
            if unparsed := self._follow(route):
                await unparsed.dial()
        except DenialError as denial:
            return await self._deny(denial)
        if unparsed:
            self._sandbox.record_decision(self._attempt, True, route.rule)
            return await unparsed.join(await self._accept())
        return await self._speak_http(denial=None)

    async def _sniff(self) -> bool:
        """Identify the protocol. Return False if the guest has sent nothing."""
        reading = asyncio.create_task(sniff_protocol(self._socket, self._sandbox.rate_limiter))
        try:
            await asyncio.wait([reading], timeout=SILENCE_BEFORE_DIALLING)
            if not reading.done():
                if not self._denial and (unparsed := self._follow(await self._find_route())):
                    await unparsed.await_either(reading)
                else:
                    is_http = self._sandbox.router.expects_http(self._port)
                    timeout = self._timeout if is_http else SILENCE_BEFORE_DENYING
                    await asyncio.wait([reading], timeout=timeout)
            if has_spoken := reading.done():
                self._sniffed = reading.result()
            return has_spoken
        finally:
            reading.cancel()
            await asyncio.wait([reading])

    def _explain_silence(self, route: Route) -> str:
        for name in self._sandbox.names.of(self._address):
            if self._sandbox.router.evaluate(name, self._port).is_allowed:
                return f"timed out: {name} is allowed, but the client sent nothing"
        return route.rule

    def _follow(self, route: Route | None) -> Unparsed | None:
        """Prepare to copy bytes if the route says so, and drop any connection of another route."""
        if self._unparsed and self._unparsed.route != route:
            self._unparsed.abort()
            self._unparsed = None
        if route and route.copies_bytes and not self._unparsed:
            self._unparsed = Unparsed(
                self._sandbox, self._address, self._port, route, self._is_inside_tls
            )
        return self._unparsed

    async def _deny(self, denial: DenialError) -> None:
        self._sandbox.record_decision(self._attempt, False, denial.rule)
        self._follow(None)
        async with asyncio.timeout(self._timeout):
            if self._sniffed.protocol != "tcp":
                return await self._speak_http(denial)
            guest = await self._accept()
            guest.write(denial.explain(self._address, self._port) + b"\r\n")
            await guest.finish_writing()
            return await guest.discard_briefly()

    async def _speak_http(self, denial: DenialError | None) -> None:
        host, first = self._sniffed.server_name or self._address, b""
        is_tls = self._is_inside_tls = self._sniffed.protocol == "tls"
        guest = await self._accept(host if is_tls else None, offers_http2=not denial)
        if isinstance(host, str) and not (denial or guest.has_chosen_http):
            relay = self._sandbox.router.find_relay(host, self._address, self._port)
            if unparsed := self._follow(relay):
                first = await self._read_first(guest, unparsed)
                if not looks_like_http(first):
                    await unparsed.dial()
                    self._sandbox.record_decision(self._attempt, True, unparsed.route.rule)
                    return await unparsed.join(guest, first)
                self._follow(None)
        self._proxy = Proxy(self._sandbox, guest, host, self._port, is_tls, denial)
        return await self._proxy.serve(first)

    async def _read_first(self, guest: Connection, unparsed: Unparsed) -> bytes:
        """Return the first bytes inside TLS, or nothing if the host speaks first."""
        reading = asyncio.create_task(guest.read(may_be_large=False))
        try:
            await asyncio.wait([reading], timeout=SILENCE_BEFORE_DIALLING)
            if not reading.done():
                await unparsed.await_either(reading)
            return reading.result() if reading.done() else b""
        finally:
            reading.cancel()
            await asyncio.wait([reading])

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
