"""The requests of one inspected connection. Each is checked, however many came before it."""

import asyncio
import math
import string
from contextlib import aclosing, suppress
from http import HTTPStatus
from urllib.parse import quote

from fireyard.gateway.allowance import REQUEST_BYTES
from fireyard.gateway.http.bodies import MaskedReply
from fireyard.gateway.http.http1 import Http1Guest, Http1Upstream
from fireyard.gateway.http.http2 import Http2Connection, Http2Stream
from fireyard.gateway.http.messages import End, GuestLeg, HttpError, Request, Response
from fireyard.gateway.http.relay import NoResponseError, relay
from fireyard.gateway.http.screening import screen, with_credentials, with_readable_reply
from fireyard.gateway.http.upstreams import Host, Upstreams
from fireyard.gateway.journal import Attempt
from fireyard.gateway.refusal import RefusalError
from fireyard.gateway.tenant import Tenant
from fireyard.gateway.wire import Wire
from fireyard.model import limits
from fireyard.model.gateway import CredentialHeader

_REPEATABLE = (b"GET", b"HEAD", b"OPTIONS")
# The tasks, frames and parsers of one request, apart from its headers.
_EXCHANGE_BYTES = 8 * limits.KIB


class Proxy:
    def __init__(
        self, tenant: Tenant, host: Host, port: int, is_tls: bool, refusal: RefusalError | None
    ) -> None:
        """With a `refusal`, which is already recorded, its only job is to explain that."""
        self._tenant = tenant
        self._dialled = host
        self._port = port
        self._is_tls = is_tls
        self._refusal = refusal
        self._upstreams = Upstreams(tenant, port, is_tls)
        self._approved: Host | None = None
        self._credential_ids: set[str] = set()
        self._unmasked_replies = 0

    async def serve(self, guest: Wire) -> None:
        await (self._serve_http2(guest) if guest.speaks_http2 else self._serve_http1(guest))

    def find_objection(self) -> str | None:
        """What, in the current settings, forbids something that this connection has done."""
        router = self._tenant.router
        if self._approved and not (verdict := router.judge(self._approved, self._port)).is_allowed:
            return verdict.rule
        if self._credential_ids - {binding.id for binding in router.credentials}:
            return "a credential that it used was withdrawn"
        if self._unmasked_replies and router.is_masked(str(self._approved)):
            return "its host now has a credential, so its replies must be masked"
        objections = (router.find_objection(to, self._port) for to in self._upstreams.addresses)
        return next(filter(None, objections), None)

    def cut(self) -> None:
        self._upstreams.cut()

    async def _serve_http1(self, wire: Wire) -> None:
        guest = Http1Guest(wire)
        while True:
            try:
                request = await guest.next_request()
            except HttpError as error:
                refusal = RefusalError(str(error), HTTPStatus.BAD_REQUEST)
                self._tenant.note(self._attempt(self._dialled, None), False, refusal.rule)
                await self._explain(guest, self._dialled, refusal, has_body=True)
                return await wire.discard_briefly()
            if request is None:
                return None
            await wire.allowance.spend(REQUEST_BYTES)
            await self._exchange(request, guest)
            if not guest.begin_again():
                return await wire.discard_briefly() if request.has_body else None
            del request
            await wire.drain()

    async def _serve_http2(self, wire: Wire) -> None:
        async def serve_stream(stream: Http2Stream, request: Request) -> None:
            with suppress(OSError, HttpError):  # Closing the stream resets it.
                await self._exchange(request, stream)

        connection = Http2Connection(wire, client_side=False)
        async with asyncio.TaskGroup() as tasks, aclosing(connection.run()) as requests:
            async for stream, request in requests:
                task = tasks.create_task(serve_stream(stream, request))
                stream.tie_to(task)
                del stream, request, task
                await wire.allowance.spend(REQUEST_BYTES)

    async def _exchange(self, request: Request, guest: GuestLeg) -> None:
        tenant, host = self._tenant, self._dialled
        tenant.requests_in_flight += 1
        try:
            if self._refusal:
                raise self._refusal
            host, request = screen(request, host if self._is_tls else None, self._port)
            with tenant.memory.claim(_EXCHANGE_BYTES):
                await self._forward(host, request, guest)
        except RefusalError as refusal:
            if refusal is not self._refusal:
                tenant.note(self._attempt(host, request), False, refusal.rule)
            await self._explain(guest, host, refusal, has_body=request.method != b"HEAD")
        finally:
            tenant.requests_in_flight -= 1

    async def _forward(self, host: Host, request: Request, guest: GuestLeg) -> None:
        verdict = self._tenant.router.judge(host, self._port)
        if not verdict.is_allowed:
            raise RefusalError(verdict.rule)
        if self._tenant.requests_in_flight > (
            cap := self._tenant.shared.settings.egress_connections
        ):
            raise RefusalError(f"the sandbox has {cap} open requests, the limit", 429, 1)
        self._approved = host
        for may_reuse in (True, False):
            async with self._upstreams.open(host, request.wants_trailers, may_reuse) as upstream:
                is_reused = isinstance(upstream, Http1Upstream) and upstream.was_used
                try:
                    return await self._send(host, request, guest, upstream, verdict.rule)
                except NoResponseError as error:
                    # A host may close an idle connection just as it is used again.
                    if not (is_reused and request.method in _REPEATABLE and not request.has_body):
                        rule = f"it is allowed, but gave no usable response ({error})"
                        raise RefusalError(rule, HTTPStatus.BAD_GATEWAY) from None
        return None

    async def _send(
        self,
        host: Host,
        request: Request,
        guest: GuestLeg,
        upstream: Http1Upstream | Http2Stream,
        rule: str,
    ) -> None:
        """The host has proved its name by now, so this is where a credential may be added."""
        tenant, attempt = self._tenant, self._attempt(host, request)
        if not tenant.router.is_masked(str(host)):
            tenant.note(attempt, True, rule)
            self._unmasked_replies += 1
            try:
                return await relay(request, guest, upstream, None)
            finally:
                self._unmasked_replies -= 1
        mask = await tenant.credentials.mask_for(str(host))
        with MaskedReply(request, mask, tenant.share) as masked:
            added = await self._fetch_credentials(attempt)
            tenant.note(attempt, True, rule, tuple(credential.name for credential in added))
            with tenant.memory.claim(sum(4 * len(header.content) for header in added)):
                sent = with_credentials(with_readable_reply(request), added)
                return await relay(sent, guest, upstream, masked)

    async def _fetch_credentials(self, attempt: Attempt) -> list[CredentialHeader]:
        bindings = self._tenant.router.credentials if self._is_tls else []
        asked = (attempt.host, self._port, str(attempt.method), str(attempt.path))
        if not (matching := frozenset(found.id for found in bindings if found.is_for(*asked))):
            return []
        self._credential_ids |= matching
        return await self._tenant.credentials.fetch(matching, *asked)

    async def _explain(
        self, guest: GuestLeg, host: Host, refusal: RefusalError, has_body: bool
    ) -> None:
        """Some clients show only the status line, and some only the body."""
        line = refusal.explain(host, self._port)
        headers = [
            (b"Content-Type", b"text/plain"),
            (b"Content-Length", b"%d" % (len(line) + 1)),
            (b"Cache-Control", b"no-store"),
            (b"Connection", b"close"),
            (b"Fireyard-Refusal", line),
        ]
        if refusal.retry_after:
            headers.append((b"Retry-After", b"%d" % math.ceil(refusal.retry_after)))
        await guest.respond(Response(refusal.status, headers, line))
        if has_body:
            guest.send(line + b"\n")
        await guest.end(End())

    def _attempt(self, host: Host, request: Request | None) -> Attempt:
        protocol = "https" if self._is_tls else "http"
        if request is None:
            return Attempt(protocol, str(host), self._port)
        path = request.target.partition(b"?")[0]
        return Attempt(protocol, str(host), self._port, _as_text(request.method), _as_text(path))


def _as_text(raw: bytes) -> str:
    """It changes nothing in a request that passed screening."""
    return quote(raw, safe=string.punctuation)
