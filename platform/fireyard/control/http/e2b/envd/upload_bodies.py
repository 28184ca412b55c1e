"""Streaming parsers for upload bodies: gzip and multipart forms."""

import asyncio
import re
import zlib
from collections import deque
from collections.abc import AsyncIterator
from typing import Literal

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from fireyard.control.http.e2b.common.wire import invalid
from fireyard.guest.framing import WINDOW_BYTES
from fireyard.model import limits

_FILE_NAME = re.compile(rb';\s*filename="((?:\\"(?!;|$)|[^"])*)"', re.IGNORECASE)
_BACKSLASH_ESCAPE = re.compile(r'\\([\\"])')
# Clients do not escape `%` itself, so only the escapes of likely characters are read as escapes.
_PERCENT_ESCAPE = re.compile(r"%(22|0A|0D|09)")

_Event = tuple[Literal["header", "head_end", "data", "part_end", "end"], bytes]


async def decoded(body: AsyncIterator[bytes], encoding: str) -> AsyncIterator[bytes]:
    """Decode a body according to its Content-Encoding."""
    if encoding.lower() in ("", "identity"):
        async for part in body:
            yield part
        return
    if encoding.lower() != "gzip":
        raise invalid("Content-Encoding", "only gzip is supported")
    member = zlib.decompressobj(wbits=31)
    try:
        async for part in body:
            while part:
                if member.eof:
                    member = zlib.decompressobj(wbits=31)
                yield member.decompress(part, WINDOW_BYTES)
                await asyncio.sleep(0)  # A small input can inflate hugely, so let other tasks run.
                part = member.unused_data if member.eof else member.unconsumed_tail
        yield member.flush()
    except zlib.error as error:
        raise invalid("body", f"the data is not gzip ({error})") from None
    if not member.eof:
        raise invalid("body", "the gzip data is truncated")


class Form:
    """A streaming multipart form. Read each file's content fully before calling `next_file`."""

    def __init__(self, body: AsyncIterator[bytes], content_type: str) -> None:
        if not (boundary := parse_options_header(content_type)[1].get(b"boundary")):
            raise invalid("Content-Type", "the header has no boundary")
        self._body = body
        # Browsers, Node and curl follow HTML, and begin a boundary with dashes. httpx does neither.
        self._escapes_backslashes = not boundary.startswith(b"-")
        self._events: deque[_Event] = deque()
        self._header = bytearray()
        self._parts = 0
        try:
            self._parser = MultipartParser(
                boundary,
                {
                    "on_header_field": self._note_header,
                    "on_header_value": self._note_header,
                    "on_header_end": self._end_header,
                    "on_headers_finished": lambda: self._events.append(("head_end", b"")),
                    "on_part_data": self._note_data,
                    "on_part_end": lambda: self._events.append(("part_end", b"")),
                    "on_end": lambda: self._events.append(("end", b"")),
                },
            )
        except FormParserError as error:
            raise invalid("Content-Type", str(error)) from None

    async def next_file(self) -> str | None:
        """Return the next file's name, which may be empty, or None at the end of the form."""
        options: dict[bytes, bytes] = {}
        while (event := await self._next())[0] != "end":
            kind, data = event
            self._parts += kind == "head_end"
            if self._parts > limits.FILES_PER_UPLOAD:
                most = limits.FILES_PER_UPLOAD
                cause = f"the limit is {most} parts. The first {most} have been written"
                raise invalid("body", cause)
            if kind == "header" and data.lower().startswith(b"content-disposition"):
                options = parse_options_header(data[len("content-disposition") :])[1]
                # That parser takes a name such as `C:\x` for a Windows path, and shortens it.
                if quoted := _FILE_NAME.search(data):
                    options[b"filename"] = quoted[1]
            elif kind == "head_end" and options.get(b"name") == b"file":
                return self._unescape(options.get(b"filename", b"").decode(errors="replace"))
            elif kind == "part_end":
                options = {}
        return None

    async def content(self) -> AsyncIterator[bytes]:
        """Yield the current file's bytes."""
        while (event := await self._next())[0] == "data":
            yield event[1]

    def _unescape(self, name: str) -> str:
        if self._escapes_backslashes:
            name = _BACKSLASH_ESCAPE.sub(r"\1", name)
        return _PERCENT_ESCAPE.sub(lambda match: chr(int(match[1], 16)), name)

    async def _next(self) -> _Event:
        while not self._events:
            if (part := await anext(self._body, None)) is None:
                raise invalid("body", "the form is truncated")
            try:
                self._parser.write(part)
            except FormParserError as error:
                raise invalid("body", f"the data is not a multipart form ({error})") from None
        return self._events.popleft()

    def _note_header(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def _end_header(self) -> None:
        self._events.append(("header", bytes(self._header)))
        self._header.clear()

    def _note_data(self, data: bytes, start: int, end: int) -> None:
        self._events.append(("data", data[start:end]))
