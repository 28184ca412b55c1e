"""Relaying a protocol other than HTTP to a name, without letting HTTP or TLS through unread.

Sniffing sees only the first packet, and a guest can send anything first. So the start of the stream
is checked as it passes. A server never gets a whole request line or a whole TLS record.
"""

import re

from fireyard.gateway.denial import DenialError
from fireyard.gateway.transport.connection import Connection, copy

_HEADER_BYTES = 16
_LINE_BYTES = 64
# A TLS record, a hello in SSL 2's format, or a PROXY header, after which a server starts afresh.
_HIDDEN_START = re.compile(
    rb"[\x14-\x18]\x03|[\x80-\xff].\x01\x03|PROXY |\r\n\r\n\x00\r\nQUIT", re.DOTALL
)
_REQUEST_START = re.compile(rb"[A-Za-z-]+ (/|https?://)", re.IGNORECASE)
_VERSION = re.compile(rb" HTTP/", re.IGNORECASE)
_END_OF_LINE = re.compile(rb"[\n\x00]")
_BLANKS = re.compile(rb"[ \t\v\f\r]+")


class HttpDetector:
    """Watches the first line of a stream, in whatever pieces the line arrives."""

    def __init__(self) -> None:
        self._header = self._line_start = self._line_end = b""
        self._has_line_ended = False

    @property
    def is_satisfied(self) -> bool:
        """Whether no later byte can make the stream HTTP or TLS."""
        return self._has_line_ended and len(self._header) == _HEADER_BYTES

    def detects(self, data: bytes) -> bool:
        """Take the next piece, and return whether the stream is HTTP or TLS."""
        self._header += data[: _HEADER_BYTES - len(self._header)]
        if _HIDDEN_START.match(self._header):
            return True
        if self._has_line_ended:
            return False
        # Servers skip empty lines before a request.
        line, *rest = _END_OF_LINE.split(data if self._line_start else data.lstrip(), 1)
        self._has_line_ended = bool(rest)
        self._line_start = _BLANKS.sub(b" ", self._line_start + line)[:_LINE_BYTES]
        recent = _BLANKS.sub(b" ", self._line_end + line)
        self._line_end = recent[-_HEADER_BYTES:]
        return bool(_VERSION.search(recent) or _REQUEST_START.match(self._line_start))


async def copy_unless_http(guest: Connection, upstream: Connection, first: bytes = b"") -> None:
    """Like `copy`, starting with `first`. Raise `DenialError` if the guest sends HTTP or TLS."""
    detector, data = HttpDetector(), first
    while not detector.is_satisfied and (data := data or await guest.read(may_be_large=False)):
        if detector.detects(data):
            raise DenialError("it began as another protocol, and then sent HTTP or TLS")
        upstream.write(data)
        data = b""
        await upstream.drain()
    await copy(guest, upstream)
