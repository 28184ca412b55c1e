"""A command's input: a bounded queue in front of its pipe or terminal."""

import os
import select
import threading
from collections import deque

from .errors import CallError
from .framing import WINDOW_BYTES

_END_OF_TRANSMISSION = b"\x04"
_POLL_MILLISECONDS = 1000


class Input:
    """Queues a command's input, and writes the input from a separate thread."""

    def __init__(self, descriptor: int, is_terminal: bool) -> None:
        self._descriptor = descriptor
        self._is_terminal = is_terminal
        self._queue: deque[bytes] = deque()
        self._queued_bytes = 0
        self._is_mid_line = False
        self._closing = False
        self._abandoned = False
        self._changed = threading.Condition()
        threading.Thread(target=self._deliver, daemon=True).start()

    def write(self, data: bytes, close: bool, wait_seconds: float) -> None:
        """Queue all of `data`, or none of it."""
        with self._changed:
            if not self._changed.wait_for(
                lambda: self._queued_bytes < WINDOW_BYTES or self._closing, wait_seconds
            ):
                raise CallError("stdin_full", "The command is not reading its input.")
            if self._closing and data:
                raise CallError("stdin_closed", "The command's input is closed.")
            if data:
                self._is_mid_line = not data.endswith((b"\n", b"\r"))
            if close and self._is_terminal:
                # A terminal has no write end to close. Its user types Ctrl-D, twice in mid-line.
                data += _END_OF_TRANSMISSION * (2 if self._is_mid_line else 1)
                close = self._is_mid_line = False
            self._queue.append(data)
            self._queued_bytes += len(data)
            self._closing |= close
            self._changed.notify_all()

    def abandon(self) -> None:
        """Close the input, and discard any data that is still queued."""
        with self._changed:
            self._closing = self._abandoned = True
            self._changed.notify_all()

    def _deliver(self) -> None:
        try:
            while (data := self._next()) is not None:
                self._write_all(memoryview(data))
                with self._changed:
                    self._queued_bytes -= len(data)
                    self._changed.notify_all()
        except OSError:  # The command closed its end.
            self.abandon()
        finally:
            self._queue.clear()
            os.close(self._descriptor)

    def _next(self) -> bytes | None:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._closing)
            return self._queue.popleft() if self._queue else None

    def _write_all(self, data: memoryview) -> None:
        writable = select.poll()
        writable.register(self._descriptor, select.POLLOUT)
        while data and not self._abandoned:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:
                writable.poll(_POLL_MILLISECONDS)
