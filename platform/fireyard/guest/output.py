"""A command's output: one bounded log of stdout and stderr, addressed by byte offset.

An attached reader applies backpressure to the writer. Output that has been read stays until the log
is full, so that a client can resume from slightly earlier. With no reader, the oldest bytes are
dropped, and a later reader is told where the log now starts.
"""

import codecs
import threading
from collections import deque
from dataclasses import dataclass

from .framing import WINDOW_BYTES

_CHUNK_BYTES = 64 * 1024
# Charged against the capacity, so that many tiny writes cannot outgrow it in bookkeeping.
_CHUNK_OVERHEAD_BYTES = 128
_CHUNKS_PER_READ = 1024


@dataclass(slots=True)
class _Chunk:
    offset: int
    source: str
    data: bytearray

    @property
    def end(self) -> int:
        return self.offset + len(self.data)


@dataclass(frozen=True)
class Excerpt:
    """Consecutive output from `offset`. `is_last` means that no more output will follow."""

    offset: int
    chunks: list[tuple[str, bytes]]
    is_last: bool


class OutputLog:
    """A thread-safe log with one writer and any number of readers."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._chunks: deque[_Chunk] = deque()
        self._readers: dict[str, int] = {}
        self._changed = threading.Condition()
        self._finished = False
        self.end = 0
        self.held_bytes = 0

    @property
    def readers(self) -> list[str]:
        """The ids of the attached readers."""
        return list(self._readers)

    def wait_for_room(self, timeout: float) -> bool:
        """Wait for the slowest reader to catch up. Return False after `timeout` seconds."""
        with self._changed:
            return self._changed.wait_for(self._has_room, timeout)

    def append(self, source: str, data: bytes) -> None:
        """Add output from `source`, which is `stdout` or `stderr`."""
        if not data:
            return
        with self._changed:
            last = self._chunks[-1] if self._chunks else None
            if last and last.source == source and len(last.data) + len(data) <= _CHUNK_BYTES:
                last.data += data
            else:
                self._chunks.append(_Chunk(self.end, source, bytearray(data)))
                self.held_bytes += _CHUNK_OVERHEAD_BYTES
            self.end += len(data)
            self.held_bytes += len(data)
            self._trim()
            self._changed.notify_all()

    def finish(self) -> None:
        """Mark the end of the output."""
        with self._changed:
            self._finished = True
            self._changed.notify_all()

    def attach(self, reader: str, offset: int) -> None:
        """Add or advance a reader. Output from `offset` on is kept for that reader."""
        with self._changed:
            self._readers[reader] = offset
            self._trim()
            self._changed.notify_all()

    def detach(self, reader: str) -> None:
        """Remove a reader."""
        with self._changed:
            self._readers.pop(reader, None)
            self._trim()
            self._changed.notify_all()

    def read(self, reader: str, offset: int, wait_seconds: float) -> Excerpt:
        """Return up to a window from `offset`, or from the oldest byte that is still held."""
        with self._changed:
            self._changed.wait_for(
                lambda: self.end > offset or self._finished or reader not in self._readers,
                wait_seconds,
            )
            start = max(offset, self._chunks[0].offset) if self._chunks else self.end
            position = start
            chunks: list[tuple[str, bytes]] = []
            for chunk in self._chunks:
                if position - start >= WINDOW_BYTES or len(chunks) == _CHUNKS_PER_READ:
                    break
                if chunk.end > position:
                    chunks.append((chunk.source, bytes(chunk.data[position - chunk.offset :])))
                    position = chunk.end
            return Excerpt(start, chunks, is_last=self._finished and position == self.end)

    def _slowest_reader(self) -> int:
        return min(self._readers.values(), default=self.end)

    def _has_room(self) -> bool:
        # Twice the window: one is on its way to the reader while the next one fills.
        unread = self.end - self._slowest_reader()
        return unread == 0 or (unread < 2 * WINDOW_BYTES and self.held_bytes < 2 * self._capacity)

    def _trim(self) -> None:
        needed_from = self._slowest_reader()
        while self.held_bytes > self._capacity and self._chunks[0].end <= needed_from:
            self.held_bytes -= len(self._chunks.popleft().data) + _CHUNK_OVERHEAD_BYTES


def split_unfinished_character(data: bytes) -> tuple[bytes, bytes]:
    """Split off the trailing bytes that begin a UTF-8 character without completing it."""
    tail = data[-3:]
    _, consumed = codecs.utf_8_decode(tail, "ignore", False)
    cut = len(data) - len(tail) + consumed
    return data[:cut], data[cut:]
