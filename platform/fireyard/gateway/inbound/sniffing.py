"""Detect a connection's protocol and server name, without consuming its first bytes."""

import re
import socket
import ssl
from contextlib import suppress
from weakref import WeakKeyDictionary

from fireyard.gateway.quotas.rate_limiter import REQUEST_BYTES, TrafficRateLimiter
from fireyard.gateway.routing import SniffedProtocol
from fireyard.model import limits
from fireyard.model.destinations import parse_name
from fireyard.serving.local_link import until_readable

_TLS_HANDSHAKE = b"\x16"
_HTTP_REQUEST = re.compile(rb"[A-Z-]{3,16} (/|\*|https?://)|CONNECT ")
_HELLO_BYTES = 32 * limits.KIB

_names: WeakKeyDictionary[object, str | None] = WeakKeyDictionary()


def _note_name(sock: object, name: str | None, _: object) -> int:
    _names[sock] = name
    return ssl.ALERT_DESCRIPTION_HANDSHAKE_FAILURE


# OpenSSL reads the hello, in a handshake that is abandoned as soon as it has given the name.
_READER = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
_READER.sni_callback = _note_name


async def sniff_protocol(sock: socket.socket, rate_limiter: TrafficRateLimiter) -> SniffedProtocol:
    """Peek until enough bytes have arrived to identify the protocol."""
    length = 0
    while isinstance(found := _interpret(await _peek_past(sock, length), length), int):
        length = found
        await rate_limiter.spend(REQUEST_BYTES)
    return found


def looks_like_http(first: bytes) -> bool:
    """Return whether a stream's first bytes begin an HTTP request."""
    return _HTTP_REQUEST.match(first) is not None


def _interpret(seen: bytes, earlier_length: int) -> SniffedProtocol | int:
    """Return the protocol, or the length of `seen` if more bytes are needed.

    Each attempt starts from the beginning, so that no memory is held between attempts.
    """
    if not seen.startswith(_TLS_HANDSHAKE):
        return SniffedProtocol("http" if looks_like_http(seen) else "tcp")
    incoming = ssl.MemoryBIO()
    incoming.write(seen)
    handshake = _READER.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True)
    try:
        handshake.do_handshake()
    except ssl.SSLWantReadError:
        if earlier_length < len(seen) < _HELLO_BYTES:
            return len(seen)
    except ssl.SSLError:
        pass
    if handshake not in _names:
        return SniffedProtocol()
    with suppress(ValueError):
        return SniffedProtocol("tls", parse_name(_names[handshake] or ""))
    return SniffedProtocol("tls")


async def _peek_past(sock: socket.socket, length: int) -> bytes:
    """Return all that has arrived, once there are more than `length` bytes or the peer closes."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, length + 1)
    try:
        await until_readable(sock)
    finally:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
    return sock.recv(_HELLO_BYTES, socket.MSG_PEEK)
