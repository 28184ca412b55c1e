"""Serve one inspected connection. Every request is checked against the current policy."""

import asyncio
import math
import string
from contextlib import aclosing, suppress
from http import HTTPStatus
from urllib.parse import quote

from fireyard.gateway.context import SandboxContext
from fireyard.gateway.denial import DenialError
from fireyard.gateway.http.bodies import MaskedReply
from fireyard.gateway.http.holding import Question, approval_of
from fireyard.gateway.http.http1 import Http1Guest, Http1Upstream
from fireyard.gateway.http.http2 import Http2Session, Http2Stream
from fireyard.gateway.http.messages import BodyEnd, GuestLeg, HttpError, HttpRequest, HttpResponse
from fireyard.gateway.http.relay import NoResponseError, relay
from fireyard.gateway.http.screening import (
    as_rules_see,
    screen,
    with_credentials,
    with_readable_reply,
)
from fireyard.gateway.http.upstreams import Host, Upstreams
from fireyard.gateway.journal import Attempt
from fireyard.gateway.quotas.rate_limiter import REQUEST_BYTES
from fireyard.gateway.transport.connection import Connection
from fireyard.model import limits
from fireyard.model.credentials import Binding
from fireyard.model.gateway import CredentialHeader
from fireyard.model.policy_entries import WebRequest

_REPEATABLE = (b"GET", b"HEAD", b"OPTIONS")
# The tasks, frames and parsers of one request, apart from its headers.
_EXCHANGE_BYTES = 8 * limits.KIB


class Proxy:
    """Screens each request, adds its credentials, and relays it to the host."""

    def __init__(
        self,
        sandbox: SandboxContext,
        connection: Connection,
        host: Host,
        port: int,
        is_tls: bool,
        denial: DenialError | None,
    ) -> None:
        """With a `denial`, which is already recorded, answer every request with that denial."""
        self._sandbox = sandbox
        self._connection = connection
        self._dialled = host
        self._port = port
        self._is_tls = is_tls
        self._denial = denial
        self._upstreams = Upstreams(sandbox, port, is_tls)
        self._approved: Host | None = None
        self._in_flight: dict[WebRequest, bool] = {}
        """Each request that is being served, and whether it has, or awaits, an approval."""
        self._credential_ids: set[str] = set()
        self._unmasked_replies = 0

    async def serve(self, first: bytes) -> None:
        """Serve the guest's requests until the connection ends. `first` has already been read."""
        guest = self._connection
        await (self._serve_http2(guest) if guest.speaks_http2 else self._serve_http1(guest, first))

    def find_denial_reason(self) -> str | None:
        """Return why the current settings forbid what this connection has done, if they do."""
        router = self._sandbox.router
        if (
            self._approved
            and not (verdict := router.evaluate(self._approved, self._port)).is_allowed
        ):
            return verdict.rule
        for seen, is_asked in self._in_flight.items():
            verdict = router.evaluate(self._approved or self._dialled, self._port, seen)
            if not verdict.is_allowed or (verdict.needs_approval and not is_asked):
                return verdict.rule
        if self._credential_ids - {binding.id for binding in router.credentials}:
            return "a credential that the connection used was withdrawn"
        if self._unmasked_replies and router.is_masked(str(self._approved)):
            return "the host now has a credential, so its replies must be masked"
        reasons = (router.find_denial_reason(to, self._port) for to in self._upstreams.addresses)
        return next(filter(None, reasons), None)

    def abort(self) -> None:
        """Abort the connections to the host."""
        self._upstreams.abort()

    async def _serve_http1(self, connection: Connection, first: bytes) -> None:
        guest = Http1Guest(connection, first)
        while True:
            try:
                request = await guest.next_request()
            except HttpError as error:
                denial = DenialError(str(error), HTTPStatus.BAD_REQUEST)
                self._sandbox.record_decision(
                    self._attempt(self._dialled, None), False, denial.rule
                )
                await self._explain(guest, self._dialled, denial, has_body=True)
                return await connection.discard_briefly()
            if request is None:
                return None
            await connection.rate_limiter.spend(REQUEST_BYTES)
            await self._exchange(request, guest)
            if not guest.prepare_for_reuse():
                return await connection.discard_briefly() if request.has_body else None
            del request
            await connection.drain()

    async def _serve_http2(self, connection: Connection) -> None:
        async def serve_stream(stream: Http2Stream, request: HttpRequest) -> None:
            with suppress(OSError, HttpError):  # Closing the stream resets it.
                await self._exchange(request, stream)

        session = Http2Session(connection, client_side=False)
        async with asyncio.TaskGroup() as tasks, aclosing(session.run()) as requests:
            async for stream, request in requests:
                task = tasks.create_task(serve_stream(stream, request))
                stream.tie_to(task)
                del stream, request, task
                await connection.rate_limiter.spend(REQUEST_BYTES)

    async def _exchange(self, request: HttpRequest, guest: GuestLeg) -> None:
        sandbox, host = self._sandbox, self._dialled
        sandbox.requests_in_flight += 1
        try:
            if self._denial:
                raise self._denial
            host, request = screen(request, host if self._is_tls else None, self._port)
            with sandbox.memory.claim(_EXCHANGE_BYTES):
                await self._forward(host, request, guest)
        except DenialError as denial:
            if denial is not self._denial:
                sandbox.record_decision(self._attempt(host, request), False, denial.rule)
            await self._explain(guest, host, denial, has_body=request.method != b"HEAD")
        finally:
            sandbox.requests_in_flight -= 1

    async def _forward(self, host: Host, request: HttpRequest, guest: GuestLeg) -> None:
        """Apply the policy to a screened request, and deliver the request if it is allowed."""
        sandbox, seen = self._sandbox, as_rules_see(request)
        if not (verdict := sandbox.router.evaluate(host, self._port, seen)).is_allowed:
            raise DenialError(verdict.rule)
        if sandbox.requests_in_flight > (cap := sandbox.shared.settings.egress_connections):
            raise DenialError(f"the sandbox has {cap} open requests, the limit", 429, 1)
        self._approved, self._in_flight[seen] = host, verdict.needs_approval
        try:
            if not verdict.needs_approval:
                return await self._deliver(host, request, guest, verdict.rule)
            attempt = self._attempt(host, request)
            names = [binding.name for binding in self._bindings_for(attempt)]
            origin = f"{attempt.protocol}://{request.authority.decode()}"
            async with approval_of(
                sandbox,
                request,
                guest,
                Question(origin, names, verdict.rule),
                lambda: self._connection.has_peer_left,
            ) as approved:
                if {binding.name for binding in self._bindings_for(attempt)} - set(names):
                    raise DenialError("a credential was added while the request waited. Retry")
                rule = f"{verdict.rule}, and approval {approved.approval_id} allows it"
                return await self._deliver(host, approved.request, approved.guest, rule, True)
        finally:
            del self._in_flight[seen]

    async def _deliver(
        self, host: Host, request: HttpRequest, guest: GuestLeg, rule: str, only_once: bool = False
    ) -> None:
        for may_reuse in (not only_once, False):
            async with self._upstreams.open(host, request.wants_trailers, may_reuse) as upstream:
                is_reused = isinstance(upstream, Http1Upstream) and upstream.was_used
                try:
                    return await self._send(host, request, guest, upstream, rule)
                except NoResponseError as error:
                    # A host may close an idle connection just as it is used again.
                    if not (is_reused and request.method in _REPEATABLE and not request.has_body):
                        rule = f"the host is allowed, but gave no usable response ({error})"
                        raise DenialError(rule, HTTPStatus.BAD_GATEWAY) from None
        return None

    async def _send(
        self,
        host: Host,
        request: HttpRequest,
        guest: GuestLeg,
        upstream: Http1Upstream | Http2Stream,
        rule: str,
    ) -> None:
        """Add credentials and relay the request. The host's certificate is verified by now."""
        sandbox, attempt = self._sandbox, self._attempt(host, request)
        if not sandbox.router.is_masked(str(host)):
            sandbox.record_decision(attempt, True, rule)
            self._unmasked_replies += 1
            try:
                return await relay(request, guest, upstream, None)
            finally:
                self._unmasked_replies -= 1
        mask = await sandbox.credentials.mask_for(str(host))
        with MaskedReply(request, mask, sandbox.resources) as masked:
            added = await self._fetch_credentials(attempt)
            sandbox.record_decision(
                attempt, True, rule, tuple(credential.name for credential in added)
            )
            with sandbox.memory.claim(sum(4 * len(header.content) for header in added)):
                sent = with_credentials(with_readable_reply(request), added)
                return await relay(sent, guest, upstream, masked)

    async def _fetch_credentials(self, attempt: Attempt) -> list[CredentialHeader]:
        if not (matching := frozenset(found.id for found in self._bindings_for(attempt))):
            return []
        self._credential_ids |= matching
        asked = (attempt.host, self._port, str(attempt.method), str(attempt.path))
        return await self._sandbox.credentials.fetch(matching, *asked)

    def _bindings_for(self, attempt: Attempt) -> list[Binding]:
        bindings = self._sandbox.router.credentials if self._is_tls else []
        asked = (attempt.host, self._port, str(attempt.method), str(attempt.path))
        return [found for found in bindings if found.is_for(*asked)]

    async def _explain(
        self, guest: GuestLeg, host: Host, denial: DenialError, has_body: bool
    ) -> None:
        """Send the denial. Its reason is repeated, as clients show different parts of a reply."""
        line = denial.explain(host, self._port)
        headers = [
            (b"Content-Type", b"text/plain"),
            (b"Content-Length", b"%d" % (len(line) + 1)),
            (b"Cache-Control", b"no-store"),
            (b"Connection", b"close"),
            (b"Fireyard-Refusal", line),
        ]
        if denial.retry_after:
            headers.append((b"Retry-After", b"%d" % math.ceil(denial.retry_after)))
        await guest.respond(HttpResponse(denial.status, headers, line))
        if has_body:
            guest.send(line + b"\n")
        await guest.end(BodyEnd())

    def _attempt(self, host: Host, request: HttpRequest | None) -> Attempt:
        protocol = "https" if self._is_tls else "http"
        if request is None:
            return Attempt(protocol, str(host), self._port)
        path = request.target.partition(b"?")[0]
        return Attempt(protocol, str(host), self._port, _as_text(request.method), _as_text(path))


def _as_text(raw: bytes) -> str:
    """Percent-encode unprintable bytes. A request that passed screening has none."""
    return quote(raw, safe=string.punctuation)
