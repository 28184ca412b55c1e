"""One TCP connection from a guest, from its first bytes to its end."""

import asyncio
import socket
from contextlib import suppress
from ipaddress import IPv4Address

from fireyard.gateway import names
from fireyard.gateway.allowance import REQUEST_BYTES
from fireyard.gateway.http.messages import HttpError
from fireyard.gateway.http.proxy import Proxy
from fireyard.gateway.journal import Attempt
from fireyard.gateway.opening import read_opening
from fireyard.gateway.refusal import RefusalError
from fireyard.gateway.routing import Action, Opening
from fireyard.gateway.tenant import Tenant
from fireyard.gateway.wire import Wire, copy
from fireyard.model import limits

_DNS_PORT = 53
# A client that stays silent is waiting for its server to speak first, as with MySQL or SMTP.
_SILENCE_BEFORE_DIALLING = 0.25
_SILENCE_BEFORE_REFUSING = 3
_AFTER_GUEST_LEFT_SECONDS = 5
_HANDSHAKE_SECONDS = 60
# The tasks, frames and objects of one connection, apart from its wires.
_FLOW_BYTES = 8 * limits.KIB


class Flow:
    def __init__(
        self, tenant: Tenant, connection: socket.socket, refusal: RefusalError | None
    ) -> None:
        connection.setblocking(False)
        self._tenant = tenant
        self._socket = connection
        self._refusal = refusal
        self._patience = tenant.shared.settings.egress_connect_seconds
        # The listener is transparent, so its local address is the one that the guest dialled.
        address, self._port = connection.getsockname()
        self._address = IPv4Address(address)
        self._opening = Opening()
        self._guest: Wire | None = None
        self._upstream: Wire | None = None
        self._proxy: Proxy | None = None
        self._is_passing = False
        self._claim = tenant.memory.claim()

    async def run(self) -> None:
        """The caller must `release` it afterwards, however this ends."""
        try:
            self._claim.resize(_FLOW_BYTES)
            async with asyncio.timeout(None) as self._deadline:
                await self._serve()
                async with asyncio.timeout(self._patience):
                    for wire in filter(None, (self._guest, self._upstream)):
                        await wire.close()
        except* (OSError, HttpError):
            pass  # One end broke off, or broke its protocol.

    def confirm(self) -> bool:
        """Check it against new settings. If they no longer allow it, it is cut."""
        objection = self._proxy.find_objection() if self._proxy else None
        if self._is_passing:
            route = self._tenant.router.route(self._address, self._port, self._opening)
            if route.action != Action.PASS:
                objection = route.rule or "its requests must now be inspected"
        if objection:
            self._tenant.note(self._attempt, False, f"cut by a change: {objection}")
            self.cut()
        return not objection

    def cut(self) -> None:
        for part in (self._guest, self._upstream, self._proxy):
            if part:
                part.cut()

    def release(self) -> None:
        self.cut()
        self._socket.close()  # If a wire took it over, this does nothing.
        self._claim.release()

    @property
    def _attempt(self) -> Attempt:
        opening = self._opening
        return Attempt(opening.protocol, opening.server_name or str(self._address), self._port)

    async def _serve(self) -> None:
        if self._port == _DNS_PORT:
            return None if self._refusal else await self._answer_queries()
        try:
            await self._await_opening()
            if self._refusal:
                raise self._refusal
            route = self._tenant.router.route(self._address, self._port, self._opening)
            if route.action == Action.REFUSE:
                raise RefusalError(route.rule)
            if route.action == Action.PASS:
                return await self._pass(route.rule)
        except RefusalError as refusal:
            return await self._refuse(refusal)
        self._stop_passing()
        return await self._speak_http(refusal=None)

    async def _await_opening(self) -> None:
        router = self._tenant.router
        may_pass = router.route(self._address, self._port, Opening()).action == Action.PASS
        if may_pass and not self._refusal:
            patience: float = _SILENCE_BEFORE_DIALLING
        else:
            is_http = router.expects_http(self._port)
            patience = self._patience if is_http else _SILENCE_BEFORE_REFUSING
        reading = asyncio.create_task(read_opening(self._socket, self._tenant.allowance))
        waiting: list[asyncio.Task[object]] = [reading]
        try:
            await asyncio.wait(waiting, timeout=patience)
            route = self._tenant.router.route(self._address, self._port, Opening())
            if not (reading.done() or self._refusal) and route.action == Action.PASS:
                with suppress(RefusalError):  # It is met again, once the client can be told.
                    waiting.append(asyncio.create_task(_until_spoken(await self._dial())))
                patience = _SILENCE_BEFORE_REFUSING
                await asyncio.wait(
                    waiting,
                    timeout=None if self._upstream else patience,
                    return_when=asyncio.FIRST_COMPLETED,
                )
            if reading.done():
                self._opening = reading.result()
        finally:
            for task in waiting:
                task.cancel()
            await asyncio.wait(waiting)

    async def _dial(self) -> Wire:
        self._is_passing = True
        if self._upstream is None:
            self._upstream = await self._tenant.shared.outside.dial(
                self._tenant.share, self._address, self._port
            )
        return self._upstream

    def _stop_passing(self) -> None:
        if self._upstream:
            self._upstream.cut()
        self._upstream, self._is_passing = None, False

    async def _pass(self, rule: str) -> None:
        upstream = await self._dial()
        self._tenant.note(self._attempt, True, rule)
        guest = await self._accept()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(copy(guest, upstream))
            tasks.create_task(copy(upstream, guest))

    async def _refuse(self, refusal: RefusalError) -> None:
        self._stop_passing()
        self._tenant.note(self._attempt, False, refusal.rule)
        async with asyncio.timeout(self._patience):
            if self._opening.protocol != "tcp":
                return await self._speak_http(refusal)
            guest = await self._accept()
            guest.write(refusal.explain(self._address, self._port) + b"\r\n")
            await guest.finish_writing()
            return await guest.discard_briefly()

    async def _speak_http(self, refusal: RefusalError | None) -> None:
        host = self._opening.server_name or self._address
        is_tls = self._opening.protocol == "tls"
        guest = await self._accept(host if is_tls else None, offers_http2=not refusal)
        self._proxy = Proxy(self._tenant, host, self._port, is_tls, refusal)
        await self._proxy.serve(guest)

    async def _answer_queries(self) -> None:
        guest, unread = await self._accept(), bytearray()
        claim = guest.claim(is_data=True)
        while data := await guest.read(may_be_large=False):
            unread += data
            del data
            claim.resize(2 * len(unread))
            while len(unread) >= (end := 2 + int.from_bytes(unread[:2])):
                query = bytes(unread[2:end][: names.QUERY_BYTES])
                del unread[:end]
                await guest.allowance.spend(REQUEST_BYTES)
                if not (answer := await names.answer(self._tenant, query, over_tcp=True)):
                    return
                guest.write(len(answer).to_bytes(2) + answer)
                await guest.drain()
            claim.resize(2 * len(unread))

    async def _accept(
        self, as_host: str | IPv4Address | None = None, offers_http2: bool = False
    ) -> Wire:
        identities = self._tenant.shared.identities
        if as_host and not identities:
            raise ConnectionRefusedError("the worker has not yet given the gateway an authority")
        loop, deadline = asyncio.get_running_loop(), self._deadline

        def end_soon() -> None:
            with suppress(RuntimeError):  # It has ended already.
                deadline.reschedule(loop.time() + _AFTER_GUEST_LEFT_SECONDS)

        self._guest = Wire(self._socket, self._tenant.share, is_guests=True, on_lost=end_soon)
        if as_host and identities:
            context = self._tenant.identity_cache.context_for(identities, as_host, offers_http2)
            async with asyncio.timeout(_HANDSHAKE_SECONDS):
                await self._guest.start_tls(context)
        return self._guest


async def _until_spoken(upstream: Wire) -> None:
    with suppress(OSError):  # The flow was cut.
        await upstream.until_readable()
