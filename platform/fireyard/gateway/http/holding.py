"""Holding a whole request while a person decides, so that what is sent is what was shown."""

import asyncio
import base64
import hashlib
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from http import HTTPStatus

from fireyard.gateway.context import SandboxContext
from fireyard.gateway.denial import DenialError
from fireyard.gateway.http.messages import BodyEnd, GuestLeg, HttpRequest, HttpResponse
from fireyard.gateway.http.screening import overrides_of
from fireyard.gateway.quotas.memory import MemoryClaim, MemoryLimitError
from fireyard.gateway.transport.connection import SMALL_PIECE_BYTES
from fireyard.model import limits
from fireyard.model.gateway import HeldRequest
from fireyard.model.ids import derived_id
from fireyard.serving.headers import values_of, without

_REPORTED_BODY_BYTES = limits.SHOWN_BODY_BYTES + 3 * limits.CREDENTIAL_BYTES


@dataclass(frozen=True)
class Question:
    """What a person must know about a request, besides the request itself."""

    origin: str
    """The scheme, host and port."""
    credentials: list[str]
    rule: str


@dataclass(frozen=True)
class Approved:
    """A request that may be sent, and the side from which to read its body."""

    approval_id: str
    request: HttpRequest
    guest: GuestLeg


class _Replay:
    """A `GuestLeg` whose request body has already been read."""

    def __init__(self, guest: GuestLeg, body: bytearray) -> None:
        self.send, self.drain, self.end = guest.send, guest.drain, guest.end
        self.respond = guest.respond
        self._body = body

    async def receive(self) -> bytes | BodyEnd:
        part = bytes(self._body[:SMALL_PIECE_BYTES])
        del self._body[:SMALL_PIECE_BYTES]
        return part or BodyEnd()


@asynccontextmanager
async def approval_of(
    sandbox: SandboxContext,
    request: HttpRequest,
    guest: GuestLeg,
    question: Question,
    has_client_left: Callable[[], bool],
) -> AsyncIterator[Approved]:
    """Yield once the request is allowed, or raise `DenialError`. The body lasts for the block."""
    approvals, path = sandbox.approvals, request.target.partition(b"?")[0]
    scope = derived_id(question.origin, repr((request.method, path, overrides_of(request))))
    approved = None
    with sandbox.memory.claim(is_data=True) as claim:
        if not (approval_id := approvals.find_cached(scope)):
            with approvals.holding():
                if not (approval_id := await approvals.find_remembered(scope)):
                    body, held = await _read_whole(sandbox, request, guest, question, claim)
                    approval_id = await approvals.await_approval(scope, held, has_client_left)
                    sent = replace(request, headers=without(request.headers, {b"expect"}))
                    replay = _Replay(guest, body) if request.has_body else guest
                    approved = Approved(approval_id, sent, replay)
        yield approved or Approved(approval_id, request, guest)


async def _read_whole(
    sandbox: SandboxContext,
    request: HttpRequest,
    guest: GuestLeg,
    question: Question,
    claim: MemoryClaim,
) -> tuple[bytearray, HeldRequest]:
    headers = without(request.headers, {b"expect"})
    if len(request.target) + sum(len(name + value) for name, value in headers) > (
        limits.HELD_HEAD_BYTES
    ):
        raise _too_large(question, f"its URL and headers pass {limits.HELD_HEAD_BYTES} bytes")
    seconds = sandbox.router.ask_seconds
    try:
        async with asyncio.timeout(seconds):
            body = await _read_body(request, guest, question, claim)
    except TimeoutError:
        rule = f"{question.rule}, but its body did not end within {seconds} seconds"
        raise DenialError(rule, HTTPStatus.REQUEST_TIMEOUT) from None
    except MemoryLimitError:
        raise DenialError(sandbox.memory.rule, HTTPStatus.TOO_MANY_REQUESTS, 10) from None
    upgrade = [(b"Upgrade", b"websocket")] if request.wants_websocket else []
    return body, HeldRequest(
        method=request.method.decode(),
        url=question.origin + request.target.decode(),
        headers=[
            (name.decode("latin-1"), value.decode("latin-1")) for name, value in headers + upgrade
        ],
        credentials=question.credentials,
        body_start=base64.b64encode(body[:_REPORTED_BODY_BYTES]).decode(),
        body_bytes=len(body),
        body_sha256=hashlib.sha256(body).hexdigest(),
        rule=question.rule,
        seconds=seconds,
    )


async def _read_body(
    request: HttpRequest, guest: GuestLeg, question: Question, claim: MemoryClaim
) -> bytearray:
    body = bytearray()
    if request.has_body and values_of(request.headers, b"expect"):
        await guest.respond(HttpResponse(100, []))
    while request.has_body and not isinstance(part := await guest.receive(), BodyEnd):
        if (size := len(body) + len(part)) > limits.HELD_BODY_BYTES:
            raise _too_large(question, f"its body passes {limits.HELD_BODY_BYTES} bytes")
        claim.resize(size + size // 4)  # A bytearray grows ahead of its contents.
        body += part
    return body


def _too_large(question: Question, cause: str) -> DenialError:
    rule = f"{question.rule}, but the request cannot be held, because {cause}"
    return DenialError(rule, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
