"""The wire format of the guest channel, shared by the agent and the host.

The channel may drop at any byte, and a serial port does not say where one connection ended and
the next began. So frames are delimited rather than counted: a frame that lost its head or its
tail is discarded, and the next whole one is read correctly.

    frame   = ESCAPE "B" stuffed(call id, message) ESCAPE "E"
    message = header length, JSON header, raw data

The host calls and the agent replies under the same call id. Bulk data is pulled or pushed one
window at a time, so each stream has its own credit and none can hold up another.
"""

import json
import struct
from dataclasses import dataclass
from typing import Any

PROTOCOL_VERSION = 1
VSOCK_PORT = 1024
SERIAL_PORT_NAME = "fireyard.agent"
IS_A_SOURCE = "FIREYARD.source"
"""In a COPY's tar, this header marks a file that was named directly, not through its folder."""
BUILD_FOLDER = "/.fireyard-build"
"""Where a build keeps the content of its RUN mounts. No template has this folder."""
STEP_FOLDER = f"{BUILD_FOLDER}/step"
"""The part of that content that lasts for only one step."""
WRITES_LOST = "Some writes were lost"
"""The start of the error with which a flush reports a disk's write error."""
UNBOUND = "+"
"""A prefix for the user in a file call. The user owns new files, but has no permission checks."""

WINDOW_BYTES = 256 * 1024
WINDOWS_IN_FLIGHT = 4
MAX_MESSAGE_BYTES = 2 * 1024 * 1024

# No proper prefix of this is also a suffix, so two occurrences never overlap.
ESCAPE = b"\xf7\x9a\xc1FY\x8e\xd3"
_BEGIN, _END, _LITERAL = b"B", b"E", b"L"
_CALL_ID = struct.Struct(">Q")
_HEADER_LENGTH = struct.Struct(">I")


class FramingError(Exception):
    """The peer sent something that no well-behaved peer sends."""


@dataclass(frozen=True)
class Message:
    """A call or a reply: a JSON header, and optional raw data."""

    header: dict[str, Any]
    data: bytes = b""

    def encode(self) -> bytes:
        """Return the message's bytes, without framing."""
        header = json.dumps(self.header, ensure_ascii=False, separators=(",", ":")).encode()
        return b"".join((_HEADER_LENGTH.pack(len(header)), header, self.data))

    @classmethod
    def decode(cls, encoded: bytes) -> "Message":
        """Parse a message. Raise `FramingError` if its header is not a JSON object."""
        try:
            end = _HEADER_LENGTH.size + _HEADER_LENGTH.unpack_from(encoded)[0]
            header = json.loads(encoded[_HEADER_LENGTH.size : end])
        except (struct.error, ValueError, RecursionError) as error:
            raise FramingError("a message has no readable header") from error
        if not isinstance(header, dict):
            raise FramingError("a message's header is not an object")
        return cls(header, encoded[end:])


def encode_frame(call_id: int, message: bytes) -> bytes:
    """Wrap an encoded message in a frame."""
    body = (_CALL_ID.pack(call_id) + message).replace(ESCAPE, ESCAPE + _LITERAL)
    return b"".join((ESCAPE, _BEGIN, body, ESCAPE, _END))


class FrameDecoder:
    """Turns bytes, cut anywhere, into (call id, message) pairs, in bounded memory."""

    def __init__(self) -> None:
        self._unread = b""
        self._body: bytearray | None = None  # None between frames

    def feed(self, received: bytes) -> list[tuple[int, bytes]]:
        """Consume bytes, and return the frames that they complete."""
        buffer = self._unread + received
        frames = []
        position = 0
        # The last byte is left out of the search: an escape means nothing without its successor.
        while (found := buffer.find(ESCAPE, position, len(buffer) - 1)) >= 0:
            self._collect(buffer[position:found])
            position = found + len(ESCAPE)
            mark = buffer[position : position + 1]
            if mark == _LITERAL:
                self._collect(ESCAPE)
            elif mark == _BEGIN:
                self._body = bytearray()
            else:
                body, self._body = self._body, None
                if mark != _END:
                    continue  # The sender was cut off here, and this byte may open a new escape.
                if body is not None and len(body) >= _CALL_ID.size:
                    frames.append((_CALL_ID.unpack_from(body)[0], bytes(body[_CALL_ID.size :])))
            position += 1
        undecided = max(position, len(buffer) - len(ESCAPE))
        self._collect(buffer[position:undecided])
        self._unread = buffer[undecided:]
        return frames

    def _collect(self, part: bytes) -> None:
        if self._body is None:
            return
        if len(self._body) + len(part) > _CALL_ID.size + MAX_MESSAGE_BYTES:
            self._body = None
            raise FramingError(f"a message is longer than {MAX_MESSAGE_BYTES} bytes")
        self._body += part
