"""Reading uploads as they arrive: gzip, and forms of several files."""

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
                await asyncio.sleep(0)  # A little may inflate to a lot, and others are waiting.
                part = member.unused_data if member.eof else member.unconsumed_tail
        yield member.flush()
    except zlib.error as error:
        raise invalid("body", f"it is not gzip ({error})") from None
    if not member.eof:
        raise invalid("body", "its gzip is cut short")


class Form:
    """Each file's content must be read to its end before the next file is asked for."""

    def __init__(self, body: AsyncIterator[bytes], content_type: str) -> None:
        if not (boundary := parse_options_header(content_type)[1].get(b"boundary")):
            raise invalid("Content-Type", "it gives no boundary")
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
        """Its name, which may be empty; or None after the last. Other fields are passed over."""
        options: dict[bytes, bytes] = {}
        while (event := await self._next())[0] != "end":
            kind, data = event
            self._parts += kind == "head_end"
            if self._parts > limits.FILES_PER_UPLOAD:
                most = limits.FILES_PER_UPLOAD
                raise invalid("body", f"it may have {most} parts. Those have been written")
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
        while (event := await self._next())[0] == "data":
            yield event[1]

    def _unescape(self, name: str) -> str:
        if self._escapes_backslashes:
            name = _BACKSLASH_ESCAPE.sub(r"\1", name)
        return _PERCENT_ESCAPE.sub(lambda match: chr(int(match[1], 16)), name)

    async def _next(self) -> _Event:
        while not self._events:
            if (part := await anext(self._body, None)) is None:
                raise invalid("body", "the form is cut short")
            try:
                self._parser.write(part)
            except FormParserError as error:
                raise invalid("body", f"it is not a form ({error})") from None
        return self._events.popleft()

    def _note_header(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def _end_header(self) -> None:
        self._events.append(("header", bytes(self._header)))
        self._header.clear()

    def _note_data(self, data: bytes, start: int, end: int) -> None:
        self._events.append(("data", data[start:end]))
