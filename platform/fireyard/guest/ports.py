"""The `port.*` calls: TCP connections inside this guest, read and written by offset."""

import os
import select
import socket
import threading
from contextlib import suppress
from typing import Any

from .errors import CallError
from .framing import WINDOW_BYTES, Message
from .streams import Streams

_CONNECT_SECONDS = 10


class _Tunnel:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = connection
        self._reading, self._writing = threading.Lock(), threading.Lock()
        self._unacknowledged = b""
        self._read_offset = self._written = 0
        self._has_ended = False

    def read(self, offset: int, wait: float) -> Message:
        with self._reading:
            if offset > self._read_offset:
                self._unacknowledged = self._unacknowledged[offset - self._read_offset :]
                self._read_offset = offset
            if not (self._unacknowledged or self._has_ended) and self._wait(select.POLLIN, wait):
                with suppress(ConnectionError):
                    self._unacknowledged = self._socket.recv(WINDOW_BYTES)
                self._has_ended = not self._unacknowledged
            return Message({"has_ended": self._has_ended}, self._unacknowledged)

    def write(self, offset: int, data: bytes, wait: float) -> dict[str, Any]:
        with self._writing:
            unwritten = memoryview(data)[self._written - offset :]
            try:
                while unwritten and self._wait(select.POLLOUT, wait):
                    sent = self._socket.send(unwritten)
                    unwritten, self._written = unwritten[sent:], self._written + sent
            except ConnectionError:
                return {"offset": self._written, "is_closed": True}
            return {"offset": self._written, "is_closed": False}

    def end_input(self) -> None:
        with suppress(OSError):  # The other end has closed.
            self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # This wakes any call that is waiting.
        with self._reading, self._writing:
            self._socket.close()

    def _wait(self, event: int, seconds: float) -> bool:
        ready = select.poll()
        ready.register(self._socket, event)
        return bool(ready.poll(seconds * 1000))


class _Listener:
    def __init__(self, address: str, port: int) -> None:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._socket = socket.create_server((address, port), family=family)
        self.accepting = threading.Lock()

    def accept(self, wait: float) -> socket.socket | None:
        with suppress(OSError):  # The wait has ended, or the listener was closed.
            self._socket.settimeout(wait)
            return self._socket.accept()[0]
        return None

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # This wakes any call that is waiting.
        self._socket.close()


class Ports:
    """Opens, accepts, reads and writes TCP connections. Each connection or listener is a stream."""

    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._opening = threading.Lock()

    def open(
        self, *, stream: str, lease_seconds: float, port: int, addresses: list[str], most: int
    ) -> None:
        """Connect to `port` on the first address that accepts, unless `most` are connected."""
        self._hold(stream, _connect(port, addresses), lease_seconds, most)

    def listen(self, *, stream: str, lease_seconds: float, address: str, port: int) -> None:
        """Listen for connections from the guest's processes, unless this stream already does."""
        with self._opening:
            if stream not in self._streams.of_kind(_Listener):
                try:
                    self._streams.open(stream, _Listener(address, port), lease_seconds)
                except OSError as error:
                    cause = os.strerror(error.errno or 0)
                    detail = f"The sandbox cannot listen on {address} port {port}: {cause}."
                    raise CallError("port_unavailable", detail, "port") from error

    def accept(
        self, *, stream: str, connection: str, lease_seconds: float, wait: float, most: int
    ) -> dict[str, Any]:
        """Wait for the listener's next connection, and hold that as the stream `connection`."""
        listener = self._streams.get(stream, _Listener)
        with listener.accepting:
            is_repeated = connection in self._streams.of_kind(_Tunnel)
            if not is_repeated and (accepted := listener.accept(wait)):
                with suppress(CallError):  # The process sees its connection closed.
                    self._hold(connection, accepted, lease_seconds, most)
            return {"has_accepted": connection in self._streams.of_kind(_Tunnel)}

    def end_input(self, *, stream: str) -> None:
        """Tell the connection's other end that no more bytes will be written."""
        self._streams.get(stream, _Tunnel).end_input()

    def read(self, *, stream: str, offset: int, wait: float) -> Message:
        """Acknowledge the bytes before `offset`, and wait up to `wait` seconds for more."""
        return self._streams.get(stream, _Tunnel).read(offset, wait)

    def write(self, *, stream: str, offset: int, wait: float, data: bytes) -> dict[str, Any]:
        """Write `data` at `offset`, skipping any bytes that an earlier call already wrote."""
        return self._streams.get(stream, _Tunnel).write(offset, data, wait)

    def _hold(
        self, stream: str, connection: socket.socket, lease_seconds: float, most: int
    ) -> None:
        with self._opening:
            existing = self._streams.of_kind(_Tunnel)
            if stream not in existing and len(existing) < most:
                return self._streams.open(stream, _Tunnel(connection), lease_seconds)
        connection.close()
        if stream not in existing:  # Otherwise the call was repeated.
            detail = f"The sandbox's ports have {most} connections, the limit."
            raise CallError("too_many_streams", detail)
        return None


def _connect(port: int, addresses: list[str]) -> socket.socket:
    for address in addresses:
        connection = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
        connection.settimeout(_CONNECT_SECONDS)
        # Connecting to an unused local port can connect the socket to itself.
        if connection.connect_ex((address, port)) == 0 and connection.getsockname()[1] != port:
            return connection
        connection.close()
    raise CallError("port_not_answering", f"Nothing in the sandbox listens on port {port}.")
