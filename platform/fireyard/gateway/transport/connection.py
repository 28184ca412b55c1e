"""One TCP or TLS connection that reads nothing ahead, and can be aborted with nothing more sent.

`write` never waits. To relay data, call `drain` on the destination before each `read` of the
source, and keep no reference to the previous piece: a stalled relay then holds no memory.
"""

import asyncio
import errno
import os
import select
import socket
import ssl
import struct
from collections.abc import Callable
from contextlib import suppress

from fireyard.gateway.quotas.memory import BULK_BYTES, MemoryClaim
from fireyard.gateway.quotas.rate_limiter import FRAME_BYTES
from fireyard.gateway.transport.resources import SandboxResources
from fireyard.gateway.transport.tls import HANDSHAKE_BYTES, RECORD_BYTES, TlsSession
from fireyard.model import limits

SMALL_PIECE_BYTES = RECORD_BYTES
LARGE_PIECE_BYTES = 64 * limits.KIB

_CONNECTION_BYTES = 4 * limits.KIB
_RECEIVES_PER_READ = 16
# A byte of a TLS handshake message costs about as much CPU time as this many bytes of data.
_CONTROL_BYTE_COST = 16
_DISCARD_SECONDS = 2
_DISCARD_ON_CLOSE = struct.pack("ii", 1, 0)


class Connection:
    """A non-blocking socket, with optional TLS, that counts against a sandbox's limits."""

    def __init__(
        self,
        sock: socket.socket,
        resources: SandboxResources,
        is_guest_side: bool,
        on_lost: Callable[[], object] | None = None,
    ) -> None:
        """Take over a socket. The caller must always call `abort` afterwards.

        Bytes count against the rate limit once, on the guest's side. Work counts on both sides.
        `on_lost` is called once, when the peer can no longer receive anything.
        """
        self.rate_limiter, self.memory = resources.rate_limiter, resources.memory
        self._resources = resources
        self._socket = sock
        self._is_guest_side = is_guest_side
        self._on_lost = on_lost
        self._tls: TlsSession | None = None
        self._unsent = bytearray()
        self._read_bytes = 0
        self._has_ended = self._has_finished_writing = self._is_closing = self._is_aborted = False
        self._claims: list[MemoryClaim] = []
        self.claim().resize(_CONNECTION_BYTES)
        self._unsent_claim = self.claim(is_data=True)
        self._errno: int | None = None
        self._changed = asyncio.Event()
        self._state = select.poll()
        self._state.register(sock, select.POLLIN | select.POLLOUT | select.POLLRDHUP)
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
        resources.poller.watch(sock, self._handle_events)
        resources.socket_buffers.add(sock, may_grow=not is_guest_side)

    @property
    def is_quiet(self) -> bool:
        """Whether the connection is open and has nothing to read."""
        if self._has_ended or self._is_aborted or (self._tls and not self._tls.is_between_records):
            return False
        return not self._is_ready(select.POLLIN)

    @property
    def is_backed_up(self) -> bool:
        """Whether so much is queued that the caller should `drain`."""
        return len(self._unsent) > LARGE_PIECE_BYTES

    @property
    def speaks_http2(self) -> bool:
        """Whether the TLS handshake selected HTTP/2."""
        return self._tls is not None and self._tls.alpn_protocol == "h2"

    @property
    def has_chosen_http(self) -> bool:
        """Whether the TLS handshake selected any version of HTTP."""
        return self._tls is not None and self._tls.alpn_protocol is not None

    @property
    def has_peer_left(self) -> bool:
        """Whether the peer has closed its side, even if some of its data is still unread."""
        return self._has_ended or self._is_aborted or self._is_ready(select.POLLRDHUP)

    def claim(self, is_data: bool = False) -> MemoryClaim:
        """Return an empty claim on the sandbox's memory, which `abort` releases."""
        self._claims.append(claim := self.memory.claim(is_data=is_data))
        if self._is_aborted:
            claim.release()
        return claim

    async def connect(self, address: str, port: int) -> None:
        """Connect the socket, or raise `OSError`."""
        code = self._socket.connect_ex((address, port))
        if code == errno.EINPROGRESS:
            while not self._is_ready(select.POLLOUT):
                await self._await_change()
            code = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if code:
            raise OSError(code, os.strerror(code))

    async def start_tls(self, context: ssl.SSLContext, server_name: str | None = None) -> None:
        """Perform a TLS handshake, as the client of `server_name` or else as the server."""
        with await self.memory.claim_for_handshake(HANDSHAKE_BYTES):
            self._require_open()
            tls = self._tls = TlsSession(context, server_name, self.memory)
            try:
                tls.advance_handshake()
                while not tls.is_established:
                    self._send(tls.take_output())
                    await self.until_readable()
                    await self.rate_limiter.spend(FRAME_BYTES)
                    if (data := self._receive(tls.wanted_bytes)) == b"":
                        raise ConnectionResetError("the peer closed during the TLS handshake")
                    if data:
                        tls.feed(data)
                        tls.update_claim()
            finally:
                self._send(tls.take_output())
        if self._is_ready(select.POLLRDHUP):
            self._report_lost()

    async def until_readable(self) -> None:
        """Wait until data has arrived or the peer has finished, without reading."""
        while not (self._has_ended or self._is_ready(select.POLLIN)):
            await self._await_change()

    async def read(self, may_be_large: bool = True) -> bytes:
        """Return the next piece of data, or empty bytes once the peer has finished.

        A cancelled read loses no data.
        """
        while True:
            await self.until_readable()
            await self.rate_limiter.throttle()
            if self._has_ended:
                return b""
            is_large = may_be_large and self._read_bytes > BULK_BYTES and self.memory.has_spare
            most = LARGE_PIECE_BYTES if is_large else SMALL_PIECE_BYTES
            if data := self._receive_records(self._tls, most) if self._tls else self._receive(most):
                self._read_bytes += len(data)
                self._count(data, socket.SO_RCVBUF)
                return data

    def write(self, data: bytes) -> None:
        """Send data, or queue it. Raises if the connection is closed."""
        self._require_writable()
        if data:
            self._count(data, socket.SO_SNDBUF)
            self._send(self._tls.encrypt(data) if self._tls else data)
            if self._tls:
                self._tls.update_claim()

    async def drain(self) -> None:
        """Wait until nothing is queued, and the kernel has room for more."""
        while self._unsent or not self._is_ready(select.POLLOUT):
            await self._await_change()
        self._require_writable()
        await self.rate_limiter.throttle()

    async def discard_briefly(self) -> None:
        """Read and discard input for a short time.

        Closing with unread input would reset the connection, and lose what was last written.
        """
        with suppress(TimeoutError):
            async with asyncio.timeout(_DISCARD_SECONDS):
                while await self.read():
                    pass

    async def finish_writing(self) -> None:
        """Send all that is queued, and then the end of the stream."""
        if self._has_finished_writing or self._is_aborted:
            return
        self._has_finished_writing = True
        if self._tls:
            self._send(self._tls.close_notify())
        while self._unsent:
            await self._await_change()
        if self._tls:
            self._has_ended = self._is_closing = True  # TLS has no half-closed state.
            self._changed.set()
        with suppress(OSError):  # The peer has reset the connection.
            self._socket.shutdown(socket.SHUT_WR)

    async def close(self) -> None:
        """Send all that is queued, and then close the connection gracefully."""
        await self.finish_writing()
        self._is_closing = True
        # A TLS peer may still send an alert, which a closed socket would answer with a reset.
        while self._tls and (data := self._receive(SMALL_PIECE_BYTES)) != b"":
            if data:
                del data
                await self.rate_limiter.spend(SMALL_PIECE_BYTES)
            else:
                await self._await_change()
        self.abort()

    def abort(self) -> None:
        """Close at once and free all resources. Unsent data is lost, unless `close` came first."""
        if self._is_aborted:
            return
        if not self._is_closing:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _DISCARD_ON_CLOSE)
        self._is_aborted = True
        self._resources.poller.forget(self._socket)
        self._resources.socket_buffers.remove(self._socket)
        self._socket.close()
        for claim in self._claims:
            claim.release()
        if self._tls:
            self._tls.release()
        self._tls = self._on_lost = None
        self._unsent.clear()
        self._changed.set()

    def _receive(self, most: int) -> bytes | None:
        """Return None if nothing has arrived."""
        self._require_open()
        try:
            data = self._socket.recv(most)
        except BlockingIOError:
            return None
        except OSError as error:
            data, self._errno = b"", error.errno
        if not data:
            # The kernel reports an error only once, and an earlier call may have met it.
            if self._errno and self._errno != errno.EPIPE:
                raise ConnectionResetError(os.strerror(self._errno))
            self._has_ended = True
        return data

    def _receive_records(self, tls: TlsSession, most: int) -> bytes:
        parts, size, control_bytes = [], 0, tls.control_bytes
        for _ in range(_RECEIVES_PER_READ):
            try:
                data = self._receive(tls.wanted_bytes)
            except ConnectionResetError:
                if not size:
                    raise
                break  # The next read raises it again.
            if not data:
                break
            if plain := tls.feed(data):
                parts.append(plain)
                size += len(plain)
            if tls.has_ended or size + RECORD_BYTES > most:
                break
        self._has_ended |= tls.has_ended
        self._send(tls.take_output())
        tls.update_claim()
        self.rate_limiter.charge(
            (not size) * FRAME_BYTES + (tls.control_bytes - control_bytes) * _CONTROL_BYTE_COST
        )
        return b"".join(parts)

    def _send(self, data: bytes) -> None:
        if not data or self._is_aborted or self._errno:
            return
        if not self._unsent and (sent := self._send_some(data)):
            data = data[sent:]
        if data and not self._errno:
            try:
                # A bytearray keeps up to twice its contents allocated.
                self._unsent_claim.resize(2 * (len(self._unsent) + len(data)))
            except OSError:
                self.abort()  # Nothing may follow the bytes that are lost.
                raise
            self._unsent += data

    def _send_some(self, data: bytes | bytearray) -> int:
        try:
            return self._socket.send(data)
        except BlockingIOError:
            return 0
        except OSError as error:
            self._errno = error.errno
            self._unsent.clear()
            return 0

    def _handle_events(self, events: int) -> None:
        if self._unsent:
            del self._unsent[: self._send_some(self._unsent)]
            self._unsent_claim.resize(2 * len(self._unsent))
        self._changed.set()
        if events & select.EPOLLERR or (self._tls and events & select.EPOLLRDHUP):
            self._report_lost()

    def _report_lost(self) -> None:
        on_lost, self._on_lost = self._on_lost, None
        if on_lost:
            on_lost()

    def _is_ready(self, wanted: int) -> bool:
        """Whether the socket is ready for `wanted` now, or has failed."""
        self._require_open()
        ready = self._state.poll(0)
        return bool(ready and ready[0][1] & (wanted | select.POLLERR | select.POLLHUP))

    async def _await_change(self) -> None:
        self._require_open()
        self._changed.clear()
        await self._changed.wait()

    def _count(self, data: bytes, buffer: int) -> None:
        self.rate_limiter.charge(max(len(data) * self._is_guest_side, FRAME_BYTES))
        self._resources.socket_buffers.note_traffic(self._socket, buffer, len(data))

    def _require_open(self) -> None:
        if self._is_aborted:
            raise ConnectionResetError("the connection is closed")

    def _require_writable(self) -> None:
        if self._is_aborted or self._errno or self._has_finished_writing:
            raise ConnectionResetError("the connection is closed")


async def copy(source: Connection, destination: Connection) -> None:
    """Relay one direction of a connection, up to and including its end."""
    while data := await source.read():
        destination.write(data)
        del data
        await destination.drain()
    await destination.finish_writing()
