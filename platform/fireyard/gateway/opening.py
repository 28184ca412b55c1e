"""Learning a connection's protocol and server name, while its bytes stay in the kernel unread."""

import re
import socket
import ssl
from contextlib import suppress
from weakref import WeakKeyDictionary

from fireyard.gateway.allowance import REQUEST_BYTES, Allowance
from fireyard.gateway.routing import Opening
from fireyard.model import limits
from fireyard.model.destinations import parse_name
from fireyard.serving.local_link import until_readable

_TLS_HANDSHAKE = b"\x16"
_HTTP_REQUEST = re.compile(rb"[A-Z-]{3,16} (/|\*|https?://)|CONNECT ")
_HELLO_BYTES = 32 * limits.KIB

_names: WeakKeyDictionary[object, str | None] = WeakKeyDictionary()


def _note_name(connection: object, name: str | None, _: object) -> int:
    _names[connection] = name
    return ssl.ALERT_DESCRIPTION_HANDSHAKE_FAILURE


# OpenSSL reads the hello, in a handshake that is abandoned as soon as it has given the name.
_READER = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
_READER.sni_callback = _note_name


async def read_opening(connection: socket.socket, allowance: Allowance) -> Opening:
    """Wait for enough of a connection's first bytes to tell what the connection is."""
    length = 0
    while isinstance(found := _interpret(await _peek_past(connection, length), length), int):
        length = found
        await allowance.spend(REQUEST_BYTES)
    return found


def _interpret(seen: bytes, earlier_length: int) -> Opening | int:
    """Return the length of `seen` if more is needed. Each try starts afresh, to hold no memory."""
    if not seen.startswith(_TLS_HANDSHAKE):
        return Opening("http" if _HTTP_REQUEST.match(seen) else "tcp")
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
        return Opening()
    with suppress(ValueError):
        return Opening("tls", parse_name(_names[handshake] or ""))
    return Opening("tls")


async def _peek_past(connection: socket.socket, length: int) -> bytes:
    """All that has arrived, once that is more than `length` bytes or no more will come."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, length + 1)
    try:
        await until_readable(connection)
    finally:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
    return connection.recv(_HELLO_BYTES, socket.MSG_PEEK)
