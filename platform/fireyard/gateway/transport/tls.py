"""One TLS session, with no I/O of its own and with small buffers.

An event loop's TLS transport reads 256 KiB ahead and keeps buffers of that size. This class takes
one record at a time, so a stalled connection holds no data, and a peer's records can be metered.
"""

import ssl
from contextlib import suppress

from fireyard.gateway.quotas.memory import BULK_BYTES, MemoryAccount, MemoryClaim
from fireyard.model import limits

RECORD_BYTES = 16 * limits.KIB
HANDSHAKE_BYTES = 192 * limits.KIB
"""The most that OpenSSL allocates for a handshake message, whose size the peer declares."""

_HEADER_BYTES = 5
_SESSION_BYTES = 18 * limits.KIB
_RECORD_BUFFER_BYTES = 17 * limits.KIB
# A session keeps its peer's certificates and last ticket, which are larger once they are parsed.
_PARSED_GROWTH = 4
_MOST_PARSED_BYTES = limits.MIB
# A BIO keeps the largest buffer that it ever needed, so records pass through it in small steps.
# Only a session that has carried much traffic takes whole records, and only if memory is spare.
_SMALL_STEP_BYTES = 4 * limits.KIB


class _Pipe:
    """A memory BIO, and the size of the steps in which it is filled."""

    def __init__(self, memory: MemoryAccount) -> None:
        self.bio = ssl.MemoryBIO()
        self.peak = 0
        self.large_buffer: MemoryClaim = memory.claim(is_data=True)
        self._memory = memory
        self._carried = 0

    def step_for(self, size: int) -> int:
        """Count `size` bytes of traffic, and return how many bytes to pass through at a time."""
        self._carried += size
        if not self.large_buffer.size and self._carried > BULK_BYTES and self._memory.has_spare:
            self.large_buffer.resize(RECORD_BYTES * 3 // 2)
        self.peak = max(self.peak, min(size, _SMALL_STEP_BYTES))
        return _RECORD_BUFFER_BYTES if self.large_buffer.size else _SMALL_STEP_BYTES


class TlsSession:
    """Encrypts and decrypts one connection's records, and claims the memory that this needs."""

    def __init__(
        self, context: ssl.SSLContext, server_name: str | None, memory: MemoryAccount
    ) -> None:
        """Start a client's session with a `server_name`, and a server's without."""
        self.is_established = False
        self.has_ended = False
        """The peer has sent its `close_notify`."""
        self.control_bytes = 0
        """The size of all received records that carried no application data."""
        self._claim = memory.claim(_SESSION_BYTES)
        self._incoming, self._outgoing = _Pipe(memory), _Pipe(memory)
        self._header = b""
        self._record_left = self._record_size = 0
        self._ssl = context.wrap_bio(
            self._incoming.bio, self._outgoing.bio, server_name is None, server_name
        )

    @property
    def wanted_bytes(self) -> int:
        """The most that `feed` takes next: the rest of this record, and the next header."""
        return self._record_left + _HEADER_BYTES - len(self._header)

    @property
    def is_between_records(self) -> bool:
        """Whether no record is partly received."""
        return not (self._record_left or self._header)

    @property
    def alpn_protocol(self) -> str | None:
        """The application protocol that the handshake selected, if any."""
        return self._ssl.selected_alpn_protocol()

    def advance_handshake(self) -> None:
        """Continue the handshake as far as the received bytes allow."""
        with suppress(ssl.SSLWantReadError):
            self._ssl.do_handshake()
            self.is_established = True

    def feed(self, data: bytes) -> bytes:
        """Take bytes from the peer, and return the application data that they complete."""
        size = min(len(data), self._record_left)
        plain = self._feed_body(memoryview(data)[:size]) if size else b""
        if not self.has_ended:
            self._feed_header(data[size:])
        return plain

    def encrypt(self, data: bytes) -> bytes:
        """Return application data as TLS records to send."""
        records, step = [], min(RECORD_BYTES, self._outgoing.step_for(len(data)))
        view = memoryview(data)
        for start in range(0, len(data), step):
            self._ssl.write(view[start : start + step])
            records.append(self._outgoing.bio.read())
        return b"".join(records)

    def take_output(self) -> bytes:
        """Return what the protocol itself has to send: handshake messages and alerts."""
        return self._outgoing.bio.read()

    def close_notify(self) -> bytes:
        """Return the alert that ends the session."""
        with suppress(ssl.SSLError):  # `unwrap` also wants the peer's alert, which is not needed.
            self._ssl.unwrap()
        return self.take_output()

    def update_claim(self) -> None:
        """Resize the memory claim to an estimate of what OpenSSL holds now."""
        size = _SESSION_BYTES + (self._incoming.peak + self._outgoing.peak) * 4 // 3
        size += min(_PARSED_GROWTH * self.control_bytes, _MOST_PARSED_BYTES)
        if 0 < self._record_left < self._record_size:
            size += _RECORD_BUFFER_BYTES
        # A session has no version while a later handshake message is incomplete.
        if self.is_established and self._ssl.version() is None:
            size += HANDSHAKE_BYTES
        self._claim.resize(size)

    def release(self) -> None:
        """Release all of the session's memory claims."""
        for claim in (self._claim, self._incoming.large_buffer, self._outgoing.large_buffer):
            claim.release()

    def _feed_body(self, data: memoryview) -> bytes:
        self._record_left -= len(data)
        plain, step = b"", self._incoming.step_for(len(data))
        for start in range(0, len(data), step):
            self._incoming.bio.write(data[start : start + step])
            plain += self._decrypt()
        if not (plain or self._record_left):
            self.control_bytes += self._record_size
        return plain

    def _feed_header(self, data: bytes) -> None:
        self._header += data
        if len(self._header) == _HEADER_BYTES:
            self._incoming.bio.write(self._header)
            self._record_left = self._record_size = int.from_bytes(self._header[3:])
            self._header = b""
            if not (self.is_established and self._record_left):
                self._decrypt()  # OpenSSL rejects a peer that does not speak TLS by this header.

    def _decrypt(self) -> bytes:
        if not self.is_established:
            self.advance_handshake()
            return b""
        try:
            plain = self._ssl.read(RECORD_BYTES)
        except ssl.SSLWantReadError:
            return b""
        except ssl.SSLZeroReturnError:
            plain = b""
        self.has_ended = not plain
        return plain
