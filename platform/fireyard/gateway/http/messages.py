"""Requests and responses, apart from the version of HTTP that carries them."""

from dataclasses import dataclass, field
from typing import Protocol

from fireyard.serving.headers import Headers

# A head is copied as it is screened and masked, and each header is several Python objects.
_HEAD_COPIES = 3
_HEADER_OVERHEAD_BYTES = 400


class HttpError(Exception):
    """A peer broke the protocol, or broke off."""


@dataclass(frozen=True)
class Request:
    method: bytes
    target: bytes
    authority: bytes
    headers: Headers
    has_body: bool
    wants_websocket: bool = False
    wants_trailers: bool = False


@dataclass(frozen=True)
class Response:
    status: int
    headers: Headers
    reason: bytes = b""
    is_whole: bool = False
    """No body follows. gRPC sends an error so, and its clients must be able to tell."""


@dataclass(frozen=True)
class End:
    trailers: Headers = field(default_factory=list)


def memory_for(headers: Headers, first_line: bytes = b"") -> int:
    """Estimate the memory that a head holds for as long as its exchange lasts."""
    size = len(first_line) + sum(len(name) + len(value) for name, value in headers)
    return _HEAD_COPIES * size + _HEADER_OVERHEAD_BYTES * len(headers)


class Leg(Protocol):
    """One side of an exchange, once its head has passed."""

    async def receive(self) -> bytes | End:
        """Return the next piece of the body. A cancelled call loses no data."""

    def send(self, part: bytes) -> None:
        """Send or queue a piece of the body. Call `drain` before fetching another."""

    async def drain(self) -> None: ...

    async def end(self, end: End) -> None: ...


class GuestLeg(Leg, Protocol):
    async def respond(self, response: Response) -> None: ...


class UpstreamLeg(Leg, Protocol):
    async def begin(self, request: Request) -> None: ...

    async def response(self) -> Response:
        """It may be an informational one, after which another follows."""

    def abandon(self) -> None:
        """The request will never be whole, so end any wait for its response."""
