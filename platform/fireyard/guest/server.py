"""The agent's end of the channel: vsock under Firecracker, a virtio serial port under QEMU."""

import os
import select
import socket
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from .dispatch import Dispatcher, error_reply
from .framing import (
    MAX_MESSAGE_BYTES,
    SERIAL_PORT_NAME,
    VSOCK_PORT,
    WINDOW_BYTES,
    FrameDecoder,
    FramingError,
    Message,
    encode_frame,
)

_THREADS = 512
_UNSOLICITED = 0

Send = Callable[[bytes], None]


class _Session:
    """The calls since one `hello`. Their replies are discarded after the next `hello`."""

    def __init__(self, send: Send, sending: threading.Lock) -> None:
        self._send = send
        self._sending = sending
        self.is_current = True

    def reply(self, call_id: int, message: Message) -> None:
        encoded = message.encode()
        if len(encoded) > MAX_MESSAGE_BYTES:  # The host would drop the channel, and ask again.
            encoded = error_reply("guest_error", "The agent's reply was too long.").encode()
        frame = encode_frame(call_id, encoded)
        # The host repeats any call whose reply is lost with the connection.
        with self._sending, suppress(OSError):
            if self.is_current:
                self._send(frame)


class Server:
    """Reads calls from the host, and answers each call on a thread."""

    def __init__(self, channel: str) -> None:
        self._dispatcher = Dispatcher(channel)
        self._threads = ThreadPoolExecutor(_THREADS)

    def serve_vsock(self) -> None:
        """Serve the host's vsock connections forever."""
        listener = socket.socket(socket.AF_VSOCK, socket.SOCK_STREAM)
        listener.bind((socket.VMADDR_CID_ANY, VSOCK_PORT))
        listener.listen()
        while True:
            with suppress(ConnectionError):
                connection, (peer, _) = listener.accept()
                if peer != socket.VMADDR_CID_HOST:  # The agent is root, and serves only the host.
                    connection.close()
                    continue
                threading.Thread(target=self._serve_socket, args=(connection,)).start()

    def serve_serial(self) -> None:
        """Serve the virtio serial port forever."""
        port = os.open(_find_serial_port(), os.O_RDWR)
        # With no host connected the port reads as empty at once, so wait for a change instead.
        changes = select.epoll()
        changes.register(port, select.EPOLLIN | select.EPOLLET)

        def receive() -> bytes:
            while not (received := os.read(port, WINDOW_BYTES)):
                changes.poll()
            return received

        def send(frame: bytes) -> None:
            remaining = memoryview(frame)
            while remaining:
                remaining = remaining[os.write(port, remaining) :]

        # A serial port stays connected through a restart of the agent. A frame that answers no
        # call makes the host reconnect.
        send(encode_frame(_UNSOLICITED, b""))
        self._serve(receive, send)

    def _serve_socket(self, connection: socket.socket) -> None:
        with connection, suppress(OSError, FramingError):
            self._serve(partial(connection.recv, WINDOW_BYTES), connection.sendall)

    def _serve(self, receive: Callable[[], bytes], send: Send) -> None:
        decoder = FrameDecoder()
        sending = threading.Lock()
        session = _Session(send, sending)
        while received := receive():
            for call_id, encoded in decoder.feed(received):
                call = Message.decode(encoded)
                if call.header["method"] == "hello":
                    session.is_current = False
                    session = _Session(send, sending)
                # With no memory for another thread, the call waits for an existing thread.
                with suppress(RuntimeError):
                    self._threads.submit(self._answer, session, call_id, call)

    def _answer(self, session: _Session, call_id: int, call: Message) -> None:
        session.reply(call_id, self._dispatcher.answer(call))


def _find_serial_port() -> str:
    for name in Path("/sys/class/virtio-ports").glob("*/name"):
        if name.read_text().strip() == SERIAL_PORT_NAME:
            return f"/dev/{name.parent.name}"
    raise FileNotFoundError(f"no virtio serial port is named {SERIAL_PORT_NAME}")
