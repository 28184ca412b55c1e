"""Requests and responses, independent of the version of HTTP that carries them."""

from dataclasses import dataclass, field
from typing import Protocol

from fireyard.serving.headers import Headers

# A head is copied as it is screened and masked, and each header is several Python objects.
_HEAD_COPIES = 3
_HEADER_OVERHEAD_BYTES = 400


class HttpError(Exception):
    """A peer violated the protocol, or disconnected in the middle of a message."""


@dataclass(frozen=True)
class HttpRequest:
    """A request's head. `authority` is the Host header, or HTTP/2's `:authority`."""

    method: bytes
    target: bytes
    authority: bytes
    headers: Headers
    has_body: bool
    wants_websocket: bool = False
    wants_trailers: bool = False


@dataclass(frozen=True)
class HttpResponse:
    """A response's head."""

    status: int
    headers: Headers
    reason: bytes = b""
    is_whole: bool = False
    """No body follows. gRPC sends errors this way, and its clients depend on the difference."""


@dataclass(frozen=True)
class BodyEnd:
    """The end of a body, with any trailers."""

    trailers: Headers = field(default_factory=list)


def memory_for(headers: Headers, first_line: bytes = b"") -> int:
    """Estimate the memory that a head holds for as long as its exchange lasts."""
    size = len(first_line) + sum(len(name) + len(value) for name, value in headers)
    return _HEAD_COPIES * size + _HEADER_OVERHEAD_BYTES * len(headers)


class Leg(Protocol):
    """One side of a proxied request: the guest's side, or the host's."""

    async def receive(self) -> bytes | BodyEnd:
        """Return the next piece of the body. A cancelled call loses no data."""

    def send(self, part: bytes) -> None:
        """Send or queue a piece of the body. Call `drain` before fetching another."""

    async def drain(self) -> None:
        """Wait until the peer can accept more of the body."""

    async def end(self, end: BodyEnd) -> None:
        """Send the end of the body."""


class GuestLeg(Leg, Protocol):
    """The side on which the gateway is the server."""

    async def respond(self, response: HttpResponse) -> None:
        """Send a response's head."""


class UpstreamLeg(Leg, Protocol):
    """The side on which the gateway is the client."""

    async def begin(self, request: HttpRequest) -> None:
        """Send a request's head."""

    async def response(self) -> HttpResponse:
        """Return the next response's head. Another follows an informational response."""

    def abandon(self) -> None:
        """End any wait for the response, because the request will never be complete."""
